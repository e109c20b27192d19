"""Moved to `call.py`. This file goes once nothing imports it."""

from headwalk.record.call import EdgeRoutes, Routes

__all__ = ["EdgeRoutes", "Routes"]
