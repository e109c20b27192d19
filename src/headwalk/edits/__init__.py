"""Edits: values that say what to change in a model's attention.

`base.py` has `Edit`, which the built-in edits subclass as a user's do. `applier.py` puts edits on a model, `plan.py`
works out where each acts, and `methods.py` runs its methods there. The other files hold the built-in edits.
"""

from headwalk.edits.ablation import AblateHeads, fitted
from headwalk.edits.base import Edit
from headwalk.edits.keep_only import KeepOnly
from headwalk.edits.patching import Patch
from headwalk.edits.states import ScaleToken
from headwalk.edits.steering import Steer
from headwalk.edits.values import LowRankOV, RouteHeads
from headwalk.edits.walks import AblateSink, Knockout, ScaleAttention, Temperature

__all__ = [
    "AblateHeads",
    "AblateSink",
    "Edit",
    "KeepOnly",
    "Knockout",
    "LowRankOV",
    "Patch",
    "RouteHeads",
    "ScaleAttention",
    "ScaleToken",
    "Steer",
    "Temperature",
    "fitted",
]
