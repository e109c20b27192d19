"""Moved to `reindexing.py`. This file goes once nothing imports it."""

from headwalk.record.reindexing import joined_tokens, joined_visibility

__all__ = ["joined_tokens", "joined_visibility"]
