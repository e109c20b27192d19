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
from headwalk.report import Report
from headwalk.runs.capturing import capture
from headwalk.runs.profiling import profile
from headwalk.runs.watching import watch
from headwalk.stats import Energy, Sinks, Statistic, Transport, Walk

__all__ = [
    "Connection",
    "Energy",
    "HeadwalkError",
    "HeadwalkWarning",
    "InputError",
    "NotApplicableError",
    "Report",
    "Sinks",
    "Statistic",
    "Transport",
    "UnsupportedModelError",
    "Walk",
    "__version__",
    "capture",
    "profile",
    "watch",
]
