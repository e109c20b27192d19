"""Moved. This file goes once nothing imports it."""

# ruff: noqa: F401
from headwalk.hosts.finding.scalings import OutputScaling, ValueSource, find_output_scaling, find_values
