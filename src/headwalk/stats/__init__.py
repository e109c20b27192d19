"""Statistics: each turns a layer's calls into per-input values, which a tally then averages."""

from headwalk.stats.base import Statistic
from headwalk.stats.energy import Energy
from headwalk.stats.sinks import Sinks
from headwalk.stats.transport import Transport
from headwalk.stats.walk import Walk

__all__ = ["Energy", "Sinks", "Statistic", "Transport", "Walk"]
