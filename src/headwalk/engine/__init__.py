"""Recomputes attention in tiles of bounded size and reduces each tile at once.

Nothing here reads a value back from the device: shapes and loops depend only on what the host has put
in the record's CPU-side masks.
"""
