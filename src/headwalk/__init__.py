"""Measure where attention reads from (the walk) and what it does on the way (the transport)."""

from headwalk._version import __version__
from headwalk.connection import Connection
from headwalk.errors import (
    HeadwalkError,
    HeadwalkWarning,
    InputError,
    NotApplicableError,
    UnsupportedModelError,
)
from headwalk.experiments import compare, length_sweep, norm_sweep, sink_ablation, sink_tokens
from headwalk.interventions import (
    AblateHeads,
    AblateSink,
    CrossHeadRouting,
    Knockout,
    LowRankOV,
    RouteHeads,
    ScaleToken,
    Temperature,
)
from headwalk.report import Report, Result
from headwalk.runs.capturing import capture
from headwalk.runs.intervening import intervene
from headwalk.runs.profiling import profile
from headwalk.runs.watching import watch
from headwalk.stats import (
    Bounds,
    Contribution,
    Energy,
    HeadRoles,
    Laplacian,
    Norms,
    Sinks,
    Statistic,
    Transport,
    Walk,
)

__all__ = [
    "AblateHeads",
    "AblateSink",
    "Bounds",
    "Connection",
    "Contribution",
    "CrossHeadRouting",
    "Energy",
    "HeadRoles",
    "HeadwalkError",
    "HeadwalkWarning",
    "InputError",
    "Knockout",
    "Laplacian",
    "LowRankOV",
    "Norms",
    "NotApplicableError",
    "Report",
    "Result",
    "RouteHeads",
    "ScaleToken",
    "Sinks",
    "Statistic",
    "Temperature",
    "Transport",
    "UnsupportedModelError",
    "Walk",
    "__version__",
    "capture",
    "compare",
    "intervene",
    "length_sweep",
    "norm_sweep",
    "profile",
    "sink_ablation",
    "sink_tokens",
    "watch",
]
