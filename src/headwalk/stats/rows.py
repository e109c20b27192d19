"""Which rows of attention a statistic adds up, and with what weights.

Most often that is every real row, each with a weight of 1. `queries=` keeps only some of them. `max_rows` draws a
sample: an input's rows are cut into strata, and two are drawn from each. Beside the sample's own weights come those of
eight replicates, each of which leans on one row of every pair. `stats/sums.py` turns their spread into an error.

All of this is worked out on the CPU, once for a forward call, and its layers share the answer.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor

from headwalk.record.hashing import uniform
from headwalk.record.reindexing import ChosenRows
from headwalk.select import Selection

REPLICATES = 8
_HADAMARD = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 3)
# Early rows see few keys, so they change fastest. This share of the strata is spread evenly in log position.
_EARLY_SHARE = 0.25


class RowChoice(NamedTuple):
    """The rows that a statistic asks for."""

    queries: Selection | None
    # An input with more rows than this is sampled.
    max_rows: int | None = None
    # Whether the sweep must visit the other rows too. Nothing is then sampled.
    visits_all: bool = False


@dataclass(frozen=True, eq=False)
class Weighting:
    """One set of weights on the rows; or for a sample, one for the estimate and one for each replicate. In float64."""

    weights: Float[Tensor, "batch set row"]
    # Set where only these rows are visited. `weights` then covers them alone.
    only: ChosenRows | None = None

    @classmethod
    def of_only(cls, weights: Float[Tensor, "batch set query"]) -> "Weighting":
        only = ChosenRows.where(weights[:, 0] > 0)
        return cls(only.of(weights, 2) * only.real[:, None], only)

    @cached_property
    def sets(self) -> int:
        return self.weights.shape[1]

    @cached_property
    def mask(self) -> Bool[Tensor, "batch row"]:
        return self.weights[:, 0] > 0

    @cached_property
    def has_every_row(self) -> bool:
        return bool(self.mask.all())


def _strata(rows: int, count: int) -> Int[np.ndarray, "bound"]:
    """The bounds of `count` strata, each of at least two rows."""
    spare = np.arange(rows - 2 * count + 1)
    covered = (1 - _EARLY_SHARE) * spare / spare[-1] + _EARLY_SHARE * np.log1p(spare) / np.log1p(spare[-1])
    bounds = np.interp(np.linspace(0, 1, count + 1), covered, spare).round().astype(np.int64)
    return bounds + 2 * np.arange(count + 1)


def _draw(rows: int, most: int, seed: int) -> Float[np.ndarray, "set row"]:
    count, odd = divmod(most, 2)
    weights = np.zeros((1 + REPLICATES, rows))
    weights[:, :odd] = 1
    bounds = _strata(rows - odd, count) + odd
    numbers = np.arange(count)
    sizes = np.diff(bounds)
    first = (uniform(seed, numbers, 0).astype(float) * sizes).astype(np.int64)
    second = (first + 1 + (uniform(seed, numbers, 1).astype(float) * (sizes - 1)).astype(np.int64)) % sizes
    # A stratum that the pair covers whole adds no error.
    lean = np.pad(_HADAMARD, ((1, 0), (0, 0)))[:, numbers % REPLICATES] * np.sqrt(1 - 2 / sizes)
    weights[:, bounds[:-1] + first] = sizes / 2 * (1 + lean)
    weights[:, bounds[:-1] + second] = sizes / 2 * (1 - lean)
    return weights


def sampled_weights(
    chosen: Bool[Tensor, "batch query"], most: int, seeds: UInt64[np.ndarray, "batch query"]
) -> Float[Tensor, "batch set query"]:
    """The estimate's weight on each row, and then each replicate's. An input's first chosen row seeds its sample."""
    weights = np.repeat(chosen.numpy()[:, None].astype(float), 1 + REPLICATES, 1)
    for own, marks, seed in zip(weights, chosen.numpy(), seeds, strict=True):
        rows = marks.nonzero()[0]
        if len(rows) > most:
            own[:, rows] = _draw(len(rows), most, int(seed[rows[0]]))
    return torch.from_numpy(weights)
