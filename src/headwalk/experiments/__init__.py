"""Experiments: several runs of the same inputs, with paired differences and their intervals."""

from headwalk.experiments.ablation import sink_ablation
from headwalk.experiments.comparison import compare
from headwalk.experiments.lengths import length_sweep
from headwalk.experiments.sink_table import sink_tokens
from headwalk.experiments.sweeps import norm_sweep

__all__ = ["compare", "length_sweep", "norm_sweep", "sink_ablation", "sink_tokens"]
