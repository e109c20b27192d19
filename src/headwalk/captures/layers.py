"""Moved to `api/layers.py`. This file goes once nothing imports it."""

from headwalk.api.layers import Layers, load_capture

__all__ = ["Layers", "load_capture"]
