"""Moved to `tables.py`. This file goes once nothing imports it."""

from headwalk.record.tables import upload

__all__ = ["upload"]
