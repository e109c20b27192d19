"""Moved to `inputs.py`. This file goes once nothing imports it."""

from headwalk.record.inputs import Packing

__all__ = ["Packing"]
