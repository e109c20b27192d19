"""Moved to `inputs.py`. This file goes once nothing imports it."""

from headwalk.record.inputs import Roster

__all__ = ["Roster"]
