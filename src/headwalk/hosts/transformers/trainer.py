"""Moved. This file goes once nothing imports it."""

# ruff: noqa: F401
from headwalk.hosts.transformers.wrappers import Training, running_trainer
