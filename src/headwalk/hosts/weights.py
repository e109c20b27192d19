"""Moved. This file goes once nothing imports it."""

# ruff: noqa: F401
from headwalk.hosts.finding.linears import affine_weights
from headwalk.hosts.fingerprints import adapter_states
