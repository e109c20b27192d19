"""Moved. This file goes once nothing imports it."""

from headwalk.results.arrays import size_bins  # noqa: F401
