"""Moved. This file goes once nothing imports it."""

# ruff: noqa: F401
from headwalk.hosts.lens.host import factored_matrix
