"""Moved. This file goes once nothing imports it."""

from headwalk.results.merging import lowest  # noqa: F401
