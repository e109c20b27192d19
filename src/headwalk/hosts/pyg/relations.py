"""Moved. This file goes once nothing imports it."""

# ruff: noqa: F401
from headwalk.hosts.pyg.node_types import node_sets
