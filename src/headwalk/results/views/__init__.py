"""Plots and pages. Nothing here computes a statistic, and matplotlib loads only when something is drawn."""
