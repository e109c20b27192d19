"""The public names. Importing this file also registers every statistic, key and kind of result."""

from headwalk._version import __version__
from headwalk.adapters import DenseAttention, EdgeAttention
from headwalk.api.attach import attach, attached, detach
from headwalk.api.capture import capture
from headwalk.api.intervene import intervene
from headwalk.api.layers import load_capture
from headwalk.api.profile import profile
from headwalk.api.trainer_callback import TrainingMonitor
from headwalk.api.watch import watch
from headwalk.captures import Connection
from headwalk.edits import (
    AblateHeads,
    AblateSink,
    Edit,
    KeepOnly,
    Knockout,
    LowRankOV,
    Patch,
    RouteHeads,
    ScaleAttention,
    ScaleToken,
    Steer,
    Temperature,
)
from headwalk.errors import (
    FileError,
    HeadwalkError,
    HeadwalkWarning,
    InputError,
    NotApplicableError,
    UnsupportedModelError,
)
from headwalk.results import Report, Result
from headwalk.results.series import series
from headwalk.select.per_input import each, matching
from headwalk.select.recent import recent
from headwalk.select.roles import role
from headwalk.stats import Statistic
from headwalk.stats.bounds import Bounds
from headwalk.stats.contribution import Contribution
from headwalk.stats.coverage import Coverage
from headwalk.stats.distance import Distance
from headwalk.stats.energy import Energy
from headwalk.stats.laplacian import Laplacian
from headwalk.stats.logits import MaxLogit
from headwalk.stats.norms import Norms
from headwalk.stats.received import Received
from headwalk.stats.roles import HeadRoles
from headwalk.stats.sinks import Sinks
from headwalk.stats.spans import AttentionTo
from headwalk.stats.transport import Transport
from headwalk.stats.walk import Walk
from headwalk.stats.writes import HeadWrites
from headwalk.studies.circuits.copying import copying_scores
from headwalk.studies.circuits.edge_effects import edge_effects
from headwalk.studies.circuits.patching import patch_heads
from headwalk.studies.comparisons.compare import compare
from headwalk.studies.comparisons.length_sweep import length_sweep
from headwalk.studies.evaluation.function import evaluate
from headwalk.studies.graphons.cut_norm import cut_norm
from headwalk.studies.graphons.edit import GraphonAttention
from headwalk.studies.graphons.fit import estimate_graphon
from headwalk.studies.graphons.function import graphons
from headwalk.studies.metrics import log_prob, logit_diff, prob_diff, set_metric
from headwalk.studies.overlay import overlay
from headwalk.studies.paths.function import patch_paths
from headwalk.studies.routing.asymmetry import route_asymmetry
from headwalk.studies.routing.cross_head import CrossHeadRouting
from headwalk.studies.sinks.ablation import sink_ablation
from headwalk.studies.sinks.massive import massive_activations
from headwalk.studies.sinks.norm_sweep import norm_sweep
from headwalk.studies.sinks.sink_sets import find_sinks
from headwalk.studies.sinks.sink_table import sink_tokens

__all__ = [
    "AblateHeads",
    "AblateSink",
    "AttentionTo",
    "Bounds",
    "Connection",
    "Contribution",
    "Coverage",
    "CrossHeadRouting",
    "DenseAttention",
    "Distance",
    "EdgeAttention",
    "Edit",
    "Energy",
    "FileError",
    "GraphonAttention",
    "HeadRoles",
    "HeadWrites",
    "HeadwalkError",
    "HeadwalkWarning",
    "InputError",
    "KeepOnly",
    "Knockout",
    "Laplacian",
    "LowRankOV",
    "MaxLogit",
    "Norms",
    "NotApplicableError",
    "Patch",
    "Received",
    "Report",
    "Result",
    "RouteHeads",
    "ScaleAttention",
    "ScaleToken",
    "Sinks",
    "Statistic",
    "Steer",
    "Temperature",
    "TrainingMonitor",
    "Transport",
    "UnsupportedModelError",
    "Walk",
    "__version__",
    "attach",
    "attached",
    "capture",
    "compare",
    "copying_scores",
    "cut_norm",
    "detach",
    "each",
    "edge_effects",
    "estimate_graphon",
    "evaluate",
    "find_sinks",
    "graphons",
    "intervene",
    "length_sweep",
    "load_capture",
    "log_prob",
    "logit_diff",
    "massive_activations",
    "matching",
    "norm_sweep",
    "overlay",
    "patch_heads",
    "patch_paths",
    "prob_diff",
    "profile",
    "recent",
    "role",
    "route_asymmetry",
    "series",
    "set_metric",
    "sink_ablation",
    "sink_tokens",
    "watch",
]
