"""Estimates a statistic from a sample of each input's rows, and the error that this adds.

The rows are cut into strata, and two are drawn from each. Eight replicates each lean on one row of every pair.
A statistic is worked out for every replicate as if it were another input, and their spread is its sampling error
(balanced repeated replication). So ratios and roots need no formula of their own. A maximum is biased upwards by
the sample's noise, so it goes through `highest_of`.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from scipy.linalg import hadamard
from torch import Tensor

from headwalk.record.hashing import uniform
from headwalk.stats.sums import Sums, padded_to
from headwalk.transport.tally import SAMPLING_VARIANCE

REPLICATES = 8
# Sums under a name with this ending are how far each replicate's differ from the estimate's.
SHIFT = "\0shift"
# Early rows see few keys, so they change fastest. This share of the strata is spread evenly in log position.
_EARLY_SHARE = 0.25
# Relative. No estimate is closer to the exact value than fp32 sums allow.
_ROUNDING = 1e-6


class Repeats:
    """Inputs with the same tokens draw the same sample, so their errors add up rather than average out."""

    _REMEMBERED = 2**16

    def __init__(self) -> None:
        self._seen: OrderedDict[Hashable, int] = OrderedDict()

    def count(self, stack: Hashable, hashes: UInt64[np.ndarray, "batch"]) -> list[int]:
        """How many earlier inputs each of these repeats."""
        counts = []
        for key in ((stack, content) for content in hashes.tolist()):
            counts.append(self._seen.pop(key, 0))
            self._seen[key] = counts[-1] + 1
            if len(self._seen) > self._REMEMBERED:
                self._seen.popitem(last=False)
        return counts


def _strata(rows: int, count: int) -> Int[np.ndarray, "bound"]:
    """The bounds of `count` strata, each of at least two rows."""
    spare = np.arange(rows - 2 * count + 1)
    covered = (1 - _EARLY_SHARE) * spare / spare[-1] + _EARLY_SHARE * np.log1p(spare) / np.log1p(spare[-1])
    bounds = np.interp(np.linspace(0, 1, count + 1), covered, spare).round().astype(np.int64)
    return bounds + 2 * np.arange(count + 1)


def _draw(rows: int, most: int, seed: int) -> Float[np.ndarray, "set row"]:
    weights, (count, odd) = np.zeros((1 + REPLICATES, rows)), divmod(most, 2)
    weights[:, :odd] = 1
    bounds, numbers = _strata(rows - odd, count) + odd, np.arange(count)
    sizes = np.diff(bounds)
    first = (uniform(seed, numbers, 0).astype(float) * sizes).astype(np.int64)
    second = (first + 1 + (uniform(seed, numbers, 1).astype(float) * (sizes - 1)).astype(np.int64)) % sizes
    # A stratum that the pair covers whole adds no error.
    lean = np.pad(hadamard(REPLICATES), ((1, 0), (0, 0)))[:, numbers % REPLICATES] * np.sqrt(1 - 2 / sizes)
    weights[:, bounds[:-1] + first] = sizes / 2 * (1 + lean)
    weights[:, bounds[:-1] + second] = sizes / 2 * (1 - lean)
    return weights


def sampled_weights(
    chosen: Bool[Tensor, "batch query"], most: int, seeds: UInt64[np.ndarray, "batch query"]
) -> Float[Tensor, "batch set query"]:
    """The estimate's weight on each row, and then each replicate's. An input's first chosen row seeds its sample."""
    weights = np.repeat(chosen.numpy()[:, None].astype(float), 1 + REPLICATES, 1)
    for own, marks, seed in zip(weights, chosen.numpy(), seeds, strict=True):
        if len(rows := marks.nonzero()[0]) > most:
            own[:, rows] = _draw(len(rows), most, int(seed[rows[0]]))
    return torch.from_numpy(weights)


def with_shifts(replicated: Sums) -> Sums:
    """From sums in which each input is followed by its replicates."""
    sums = {}
    for name, part in replicated.items():
        part = part.unflatten(0, (-1, 1 + REPLICATES))
        sums[name], sums[name + SHIFT] = part[:, 0].clone(), (part[:, 1:] - part[:, :1]).float()
    return sums


def with_errors(finish: Callable[[Sums], dict[str, Tensor]], sums: Sums, always: bool) -> dict[str, Tensor]:
    """`finish(sums)`, with each key's sampling variance if rows were sampled, or `always`.

    For the estimate itself, `finish` is shown the replicates' shifts too.
    """
    estimate = {name: part for name, part in sums.items() if not name.endswith(SHIFT)}
    values, replicates = finish(sums), None
    if len(estimate) < len(sums):
        replicates = finish({name: _replicated(part, sums[name + SHIFT]) for name, part in estimate.items()})
    elif not always:
        return values
    for key in [key for key in values if not key.endswith(SAMPLING_VARIANCE)]:
        value, variance = values[key], values.get(key + SAMPLING_VARIANCE, values[key] * 0)
        if replicates is not None:
            gaps = replicates[key].unflatten(0, (-1, REPLICATES)) - value[:, None]
            spread = gaps.square().nanmean(1).nan_to_num()
            variance = variance + spread + (spread > 0) * (_ROUNDING * value) ** 2
        values[key + SAMPLING_VARIANCE] = variance
    return values


def _replicated(estimate: Tensor, shifts: Tensor) -> Tensor:
    # Decoding may have added slots since the rows were drawn.
    shifts = padded_to(shifts, estimate.shape[-1]) if estimate.ndim > 1 else shifts
    return (estimate[:, None] + shifts).flatten(0, 1)


def highest_of(
    scores: Float[Tensor, "inputs *middle key"],
    shifts: Float[Tensor, "inputs replicate *middle drawn_key"] | None,
) -> tuple[Float[Tensor, "inputs *middle"], Int[Tensor, "inputs *middle choice"]]:
    """The highest score, and the keys that were taken for it.

    The key that leads a sample is often one that the sample happened to favour. So each replicate, which leans on
    half of the rows, chooses a key, and its mirror image, which leans on the other half, gives that key's score.
    """
    if shifts is None:
        highest, keys = scores.max(-1)
        return highest, keys[..., None]
    shifts = padded_to(shifts, scores.shape[-1])
    shifts = torch.cat([shifts, -shifts], 1)
    keys = (scores[:, None] + shifts).argmax(-1, keepdim=True)
    highest = (scores[:, None] - shifts).gather(-1, keys).mean((1, -1))
    return highest, keys[..., 0].movedim(1, -1)
