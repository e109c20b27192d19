"""Moved. This file goes once nothing imports it."""

from headwalk.results.merging import first_difference  # noqa: F401
