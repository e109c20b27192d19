"""Plots, pages and exports. Nothing here computes a statistic."""
