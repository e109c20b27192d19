"""Statistics: each turns a layer's calls into per-input values, which a tally then averages."""

from headwalk.stats.base import Statistic
from headwalk.stats.bounds import Bounds
from headwalk.stats.contribution import Contribution
from headwalk.stats.energy import Energy
from headwalk.stats.laplacian import Laplacian
from headwalk.stats.norms import Norms
from headwalk.stats.roles import HeadRoles
from headwalk.stats.sinks import Sinks
from headwalk.stats.transport import Transport
from headwalk.stats.walk import Walk

__all__ = [
    "Bounds",
    "Contribution",
    "Energy",
    "HeadRoles",
    "Laplacian",
    "Norms",
    "Sinks",
    "Statistic",
    "Transport",
    "Walk",
]
