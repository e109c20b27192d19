"""Edits: frozen dataclasses that say what to change. An `Applier` runs them, for `intervene` and `attach`.

An edit's public method, such as `scores`, defines it. A built-in edit may also have a closed form: a change to
the record that the model's own kernel can run.
"""

from headwalk.interventions.base import Edit
from headwalk.interventions.graphons import GraphonAttention
from headwalk.interventions.heads import AblateHeads
from headwalk.interventions.patching import Patch
from headwalk.interventions.states import ScaleToken
from headwalk.interventions.values import LowRankOV, RouteHeads
from headwalk.interventions.walks import AblateSink, Knockout, ScaleAttention, Temperature

__all__ = [
    "AblateHeads",
    "AblateSink",
    "Edit",
    "GraphonAttention",
    "Knockout",
    "LowRankOV",
    "Patch",
    "RouteHeads",
    "ScaleAttention",
    "ScaleToken",
    "Temperature",
]
