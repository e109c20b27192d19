"""Moved. This file goes once nothing imports it."""

# ruff: noqa: F401
from headwalk.hosts.finding.recognising import FUSED, PRODUCTS, sums_over_edges
from headwalk.hosts.finding.recognising import computes_softmax as is_innermost_attention
