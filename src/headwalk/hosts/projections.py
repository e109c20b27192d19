"""Moved. This file goes once nothing imports it."""

# ruff: noqa: F401
from headwalk.hosts.finding.linears import Layout, Projections, input_width, linears, output_width, unwrapped
