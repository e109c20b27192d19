"""Moved. This file goes once nothing imports it."""

# ruff: noqa: F401
from headwalk.hosts.finding.norms import is_norm, read_norm
from headwalk.hosts.finding.norms import outer_norms as _outer


def outer_norms(host):
    return _outer(host.sublayers[-1])
