"""Moved. This file goes once nothing imports it."""

from headwalk.studies.comparisons.results import Comparison, LengthSweep  # noqa: F401
from headwalk.studies.sinks.norm_sweep_result import NormSweep  # noqa: F401
