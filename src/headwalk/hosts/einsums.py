"""Moved. This file goes once nothing imports it."""

# ruff: noqa: F401
from headwalk.hosts.finding.einsums import WeightMap, as_product, weight_maps
