"""Moved to `autograd.py`. This file goes once nothing imports it."""

from headwalk.record.autograd import on_gradient, outside_checkpoints, relaid

__all__ = ["on_gradient", "outside_checkpoints", "relaid"]
