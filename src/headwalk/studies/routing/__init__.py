"""Learned routes between the heads of a layer."""
