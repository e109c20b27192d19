"""How well scores rank the positives above the negatives, in many resamples at once."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float


class Tallies(NamedTuple):
    """For each distinct score of a positive, how many inputs each resample holds at it and above it."""

    positives: Float[np.ndarray, "level resample"]
    negatives: Float[np.ndarray, "level resample"]
    negatives_above: Float[np.ndarray, "level resample"]
    all_negatives: Float[np.ndarray, "resample"]


def tallies(
    scores: Float[np.ndarray, "input"],
    is_positive: Bool[np.ndarray, "input"],
    copies: Float[np.ndarray, "input resample"],
) -> Tallies:
    """`copies` says how often each resample holds each input."""
    from scipy import sparse

    levels = np.unique(-scores[is_positive])
    # From the top: above the first level, at it, between it and the next, and so on.
    band = np.searchsorted(levels, -scores, "left") + np.searchsorted(levels, -scores, "right")

    def by_band(chosen: Bool[np.ndarray, "input"]) -> Float[np.ndarray, "band resample"]:
        members = np.ones(chosen.sum()), (band[chosen], np.flatnonzero(chosen))
        return sparse.csr_array(members, shape=(2 * len(levels) + 1, len(scores))) @ copies

    negatives = by_band(~is_positive)
    above = negatives.cumsum(0)
    return Tallies(by_band(is_positive)[1::2], negatives[1::2], above[:-1:2], above[-1])


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full_like(top, np.nan), where=bottom > 0)


def roc_auc(counts: Tallies) -> Float[np.ndarray, "resample"]:
    """A tie counts as half. NaN where a class is absent."""
    wrong = (counts.positives * (counts.negatives_above + counts.negatives / 2)).sum(0)
    return 1 - _ratio(wrong, counts.positives.sum(0) * counts.all_negatives)


def average_precision(counts: Tallies) -> Float[np.ndarray, "resample"]:
    """The mean over positives of the precision at their score. NaN where a class is absent."""
    found = counts.positives.cumsum(0)
    precision = found / np.maximum(found + counts.negatives_above + counts.negatives, 1)
    return _ratio((counts.positives * precision).sum(0), counts.positives.sum(0) * (counts.all_negatives > 0))
