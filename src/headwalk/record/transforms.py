"""Moved to `autograd.py`. This file goes once nothing imports it."""

from headwalk.record.autograd import (
    in_backward,
    on_fake_tensors,
    require_no_transform,
    require_uncompiled,
    transforms,
)

__all__ = ["in_backward", "on_fake_tensors", "require_no_transform", "require_uncompiled", "transforms"]
