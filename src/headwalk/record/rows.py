"""Moved to `reindexing.py`. This file goes once nothing imports it."""

from headwalk.record.reindexing import ChosenRows

__all__ = ["ChosenRows"]
