"""Moved. This file goes once nothing imports it."""

from headwalk.results.arrays import COUNT, PER_INPUT, RESERVED, SAMPLING_ERROR, STDERR  # noqa: F401
