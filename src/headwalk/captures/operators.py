"""Moved to `captures/linear_maps.py`. This file goes once nothing imports it."""

from headwalk.captures.linear_maps import Operator

__all__ = ["Operator"]
