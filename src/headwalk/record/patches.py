"""Moved to `inputs.py`. This file goes once nothing imports it."""

from headwalk.record.inputs import Images, Patches, Picture

__all__ = ["Images", "Patches", "Picture"]
