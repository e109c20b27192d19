"""Experiments: several runs of the same inputs, with paired differences and their intervals."""

from headwalk.experiments.ablation import sink_ablation
from headwalk.experiments.sweeps import norm_sweep

__all__ = ["norm_sweep", "sink_ablation"]
