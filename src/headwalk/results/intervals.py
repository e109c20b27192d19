"""The interval of a mean over inputs, which stays within the values that its key can take.

It needs only the mean, its standard error and the count, so a merged report or an old file has it too.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# Values stray this far out of their range by rounding alone.
_ROUNDING = 1e-5
# The standard error of equal values is rounding in float64, and not always 0.
_NO_SPREAD = 1e-12


class Range(NamedTuple):
    """The values that a key can take. A share is a part of a whole, or a rate among inputs."""

    low: float = -math.inf
    high: float = math.inf
    is_share: bool = False


ANY = Range()
SHARE = Range(0, 1, is_share=True)
NOT_NEGATIVE = Range(0)
# For a distance, which is exactly 0 between equal things however few the inputs are.
UP_TO_ONE = Range(0, 1)

OF_STATISTICS = {
    **dict.fromkeys((
        "first_token_score", "first_token_sink_rate", "sink_score", "sink_rate", "received", "received_per_query",
        "attention_to", "top_key_in", "previous_token_score", "duplicate_token_score", "induction_score",
        "first_token_contribution", "head_first_token_share", "first_token_cancellation", "skew_share",
        "is_reversible", "is_transpose_consistent", "is_inverse_consistent", "is_laplacian",
        "spread_rules_out", "locality_rules_out", "orbit_rules_out", "any_rules_out", "structure_rules_out",
    ), SHARE),
    **dict.fromkeys((
        "walk_drift", "reversibility_defect", "spread_bound", "locality_bound", "orbit_bound", "consensus_distance",
        "first_token_chance", "sink_chance",
    ), UP_TO_ONE),
    **dict.fromkeys((
        "entropy", "row_mass", "peak_share", "walk_norm", "write_from", "logit_range",
        "isometry_deviation", "isometry_chance", "gram_diagonal", "gram_off_diagonal",
        "connection_energy", "dirichlet_energy", "graph_dirichlet_energy", "transport_gain",
        "head_write", "head_gain", "head_energy", "inverse_defect", "max_norm_ratio", "edge_specific",
    ), NOT_NEGATIVE),
    **dict.fromkeys((
        "transport_alignment", "head_alignment", "max_logit",
        "mean_route", "mean_route_by_type", "effective_route", "effective_route_by_type",
    ), ANY),
    "transpose_defect": Range(0, 2),
    "update_cosine": Range(-1, 1),
}  # fmt: skip

# By the kind of result. A metric and its changes can take any value.
_OF_EXPERIMENTS: dict[str | None, dict[str, Range]] = {
    "ablation": {"has_sink": SHARE, "target_is_sink": SHARE},
    "norm-sweep": {"sink_share": SHARE, "token_score": SHARE},
    "comparison": {"walk_distance": UP_TO_ONE, "transport_distance": NOT_NEGATIVE},
    "graphon": dict.fromkeys(("residual", "squared_residual"), NOT_NEGATIVE),
}


def range_of(key: str, kind: str | None, protocol: Mapping[str, Any]) -> Range:
    """A user's own key can take any value, even if its name ends as a built-in one does."""
    if kind in _OF_EXPERIMENTS:
        return _OF_EXPERIMENTS[kind].get(key, ANY)
    statistics = " ".join(protocol.get("statistics", ()))
    for name, known in OF_STATISTICS.items():
        if key == name or (key.endswith(name) and f"prefix={key.removesuffix(name)!r}" in statistics):
            return known
    return ANY


def bounds(
    mean: np.ndarray, stderr: np.ndarray, count: np.ndarray, within: Range, confidence: float
) -> np.ndarray:
    """The low and the high end, along a new last axis. They are NaN where the standard error is.

    A share gets Wilson's interval, another key that cannot be negative gets Student's on the log scale, and the rest
    get Student's.
    """
    from scipy.stats import norm, t

    mean, stderr, count = mean[..., None], stderr[..., None], count[..., None]
    sides, tail = np.array([-1, 1]), (1 + confidence) / 2
    # A long text has millions of means, but few different counts.
    counts, places = np.unique(count, return_inverse=True)
    reach = sides * t.ppf(tail, counts - 1)[places].reshape(count.shape)
    student = mean + reach * stderr
    inside = mean.clip(within.low, within.high)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if within.is_share:
            has_spread = stderr > _NO_SPREAD
            # No share varies more than a coin does, whose effective size is count - 1.
            size = np.where(has_spread, np.maximum(inside * (1 - inside) / stderr**2, count - 1), count)
            ends = _wilson(inside, size, np.where(has_spread, reach, sides * norm.ppf(tail)))
        elif within.low == 0:
            # Only a sampled estimate, which can be negative for one input, has an error larger than its mean.
            has_log = (inside > 0) & (stderr <= inside * (1 + _ROUNDING))
            ends = np.where(has_log, inside * np.exp(reach * stderr / inside), student)
        else:
            ends = student
    ends = np.where(np.isnan(student), np.nan, ends.clip(within.low, within.high))
    # An edit can take a key out of its range, as when it scales a row of attention past 1.
    return np.where(abs(mean - inside) > _ROUNDING, student, ends)


def _wilson(share: np.ndarray, size: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """`reach` is the quantile, which is negative for the low end."""
    pull = reach**2 / size
    ends = (share + pull / 2 + reach * np.sqrt(share * (1 - share) / size + pull / (4 * size))) / (1 + pull)
    # Rounding must not leave a rate of 0 or 1 outside its own interval.
    return np.where(reach < 0, np.minimum(ends, share), np.maximum(ends, share))
