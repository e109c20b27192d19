"""Edits: frozen dataclasses that say what to change. An `Applier` runs them, for `intervene` and `attach`.

An edit's public method, such as `scores`, defines it. A built-in edit may also have a closed form: a change to
the record that the model's own kernel can run.
"""

from headwalk.edits.base import Edit
from headwalk.edits.heads import AblateHeads
from headwalk.edits.patching import Patch
from headwalk.edits.states import ScaleToken
from headwalk.edits.values import LowRankOV, RouteHeads
from headwalk.edits.walks import AblateSink, Knockout, ScaleAttention, Temperature

__all__ = [
    "AblateHeads",
    "AblateSink",
    "Edit",
    "Knockout",
    "LowRankOV",
    "Patch",
    "RouteHeads",
    "ScaleAttention",
    "ScaleToken",
    "Temperature",
]
