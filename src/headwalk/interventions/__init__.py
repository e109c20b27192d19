"""Edits: small immutable values that say what to change. `intervene` applies them."""

from headwalk.interventions.base import Edit
from headwalk.interventions.graphons import GraphonAttention
from headwalk.interventions.heads import AblateHeads
from headwalk.interventions.routing import CrossHeadRouting
from headwalk.interventions.states import ScaleToken
from headwalk.interventions.values import LowRankOV, RouteHeads
from headwalk.interventions.walks import AblateSink, Knockout, Temperature

__all__ = [
    "AblateHeads",
    "AblateSink",
    "CrossHeadRouting",
    "Edit",
    "GraphonAttention",
    "Knockout",
    "LowRankOV",
    "RouteHeads",
    "ScaleToken",
    "Temperature",
]
