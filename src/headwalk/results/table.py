"""Moved. This file goes once nothing imports it."""

from headwalk.results.summary import INTERRUPTED  # noqa: F401
