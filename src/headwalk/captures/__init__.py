"""`Connection`, which shows users one layer's record, and the objects that its methods return."""

from headwalk.captures.connection import Connection

__all__ = ["Connection"]
