"""Choosing tokens: the one parser behind `queries=`, `keys=` and every other choice of positions."""
