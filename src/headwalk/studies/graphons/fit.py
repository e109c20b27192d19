"""From each input's blocks to a kernel, its variance curve and the calibrations of that curve."""

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwalk._typing import checked, one_of
from headwalk._version import __version__
from headwalk.errors import InputError, warn
from headwalk.results.arrays import size_bins
from headwalk.studies.experiment import per_input
from headwalk.studies.graphons.cut_norm import as_matrix, cut_norms
from headwalk.studies.graphons.matrices import (
    BY_SCORES,
    Symmetric,
    block_means,
    kernel_summaries,
    symmetrised,
)
from headwalk.studies.graphons.result import Graphon

_RESAMPLES = 999
_NULL_INPUTS = 64
# A larger matrix of random scores is drawn in blocks of the second size.
_WHOLE_NULL = 1024
_NULL_SIDE = 512
MAX_RESOLUTION = 1024


def check_options(resolution: int, bins: int | Iterable[int]) -> None:
    if not 1 <= resolution <= MAX_RESOLUTION:
        raise InputError(f"resolution is from 1 to {MAX_RESOLUTION}, not {resolution}.")
    if isinstance(bins, int):
        size_bins(np.ones(1), bins)


def fitted(
    blocks: Float[Tensor, "input *lead r r"],
    sizes: np.ndarray,
    numbers: Int[Tensor, "input"],
    coords: dict[str, Any],
    order: str,
    bins: int | Iterable[int],
    seed: int,
) -> xr.Dataset:
    """The arrays of a `Graphon`, but for its `centre`. `coords` labels the leading dimensions."""
    lead = list(coords)
    kernel = reduce(add, (part.double().sum(0) for part in blocks.split(64))) / len(blocks)
    residuals = torch.cat([cut_norms(part - kernel.to(part), seed) for part in blocks.split(64)]).double()
    data = per_input(numbers, {"residual": residuals, "squared_residual": residuals**2}, **coords)
    for name, summary in kernel_summaries(kernel).items():
        data[name] = lead, summary.numpy()
    data["kernel"] = [*lead, "row", "column"], kernel.numpy()

    labels, members = size_bins(sizes, bins)
    data = data.assign_coords(size_bin=labels, input_size=("input", sizes))
    random = np.random.default_rng(seed)
    for name, curve in _variance_curves(residuals.numpy(), members, random).items():
        data[name] = [*lead, "size_bin"], np.moveaxis(curve, 0, -1)
    slope, p_value = _slope_test(residuals.numpy(), sizes, members, random)
    data["slope"] = lead, slope
    data["slope_p_value"] = lead, p_value
    data["null_variance"] = "size_bin", _null_curve(sizes, members, kernel.shape[-1], order, seed)
    data["bin_size"] = "size_bin", [sizes[chosen].mean() for chosen in members]
    data["bin_count"] = "size_bin", list(map(len, members))
    data["variance_bound"] = 1 / data["bin_size"]
    data["rejected"] = (data["variance"] > data["variance_bound"]).where(data["variance"].notnull())

    notes = []
    if lone := [label for label, chosen in zip(labels, members, strict=True) if len(chosen) < 2]:
        notes.append(f"The size bins {lone} hold one input each, so they have no variance and no test.")
    if np.isnan(slope).any():
        notes.append(
            "A slope needs two size bins with a variance above zero; where there are fewer it is NaN."
        )
    return data.assign_attrs(order=order, resolution=kernel.shape[-1], seed=seed, notes=notes)


def _variances(values: np.ndarray, members: list[np.ndarray]) -> np.ndarray:
    blank = np.full(values.shape[1:], np.nan)
    return np.array([values[chosen].var(0, ddof=1) if len(chosen) > 1 else blank for chosen in members])


def _variance_curves(
    residuals: np.ndarray, members: list[np.ndarray], random: np.random.Generator
) -> dict[str, np.ndarray]:
    """The variance in each bin, with its bootstrap interval."""
    resampled = [
        _variances(residuals, [random.choice(chosen, len(chosen)) for chosen in members])
        for _ in range(_RESAMPLES)
    ]
    low, high = np.quantile(resampled, [0.025, 0.975], axis=0)
    return {"variance": _variances(residuals, members), "variance_low": low, "variance_high": high}


def _slope_test(
    residuals: np.ndarray, sizes: np.ndarray, members: list[np.ndarray], random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The slope of log variance against log size, and how often shuffled inputs give one as steep."""
    usable = [chosen for chosen in members if len(chosen) > 1]
    if len(usable) < 2:
        blank = np.full(residuals.shape[1:], np.nan)
        return blank, blank.copy()
    logs = np.log([sizes[chosen].mean() for chosen in usable])

    def slope(values: np.ndarray) -> np.ndarray:
        curve = _variances(values, usable)
        log_curve = np.log(np.where(curve > 0, curve, np.nan))
        return np.asarray(np.tensordot(logs - logs.mean(), log_curve, 1) / (len(logs) * logs.var()))

    observed = slope(residuals)
    steeper = sum(slope(random.permutation(residuals)) <= observed for _ in range(_RESAMPLES))
    return observed, np.where(np.isnan(observed), np.nan, (steeper + 1) / (_RESAMPLES + 1))


def _random_weights(size: int, generator: torch.Generator) -> Symmetric:
    """From symmetric standard normal scores."""
    is_whole = size <= _WHOLE_NULL
    seed = 0 if is_whole else int(torch.randint(2**31, (), generator=generator, device="cpu"))

    def block(rows: slice, columns: slice) -> Tensor:
        # A block that is asked for again must come out the same.
        own = (
            generator if is_whole else torch.Generator().manual_seed(seed + rows.start * size + columns.start)
        )
        scores = torch.randn(
            rows.stop - rows.start, columns.stop - columns.start, generator=own, device="cpu"
        )
        if rows == columns:
            scores = symmetrised(scores, causal=True)
        return scores.sigmoid().double()

    return Symmetric(size, size if is_whole else _NULL_SIDE, block)


def _null_curve(
    sizes: np.ndarray, members: list[np.ndarray], resolution: int, order: str, seed: int
) -> list[float]:
    """The variance curve for random scores, at some of each bin's sizes."""
    generator = torch.Generator().manual_seed(seed)
    random = np.random.default_rng(seed)
    groups = []
    for chosen in members:
        drawn = []
        for size in random.permutation(sizes[chosen])[:_NULL_INPUTS].tolist():
            key = order if order in BY_SCORES else torch.arange(size, device="cpu")
            drawn.append(block_means(_random_weights(size, generator), resolution, key).float())
        groups.append(torch.stack(drawn))
    kernel = torch.cat(groups).mean(0)
    return [float(cut_norms(group - kernel, seed).var()) if len(group) > 1 else np.nan for group in groups]


@checked
def estimate_graphon(
    score_matrices: Iterable[Any],
    *,
    resolution: int = 64,
    order: str = "degree",
    causal: bool = False,
    bins: int | Iterable[int] = 4,
    seed: int = 0,
) -> Graphon:
    """The common kernel of square matrices of scores before the softmax, of any sizes.

    Args:
        resolution: The kernel has this many blocks a side, or as many as the largest matrix has rows.
        order: Sort nodes by their row sum, `"degree"`, or by the Fiedler vector, `"spectral"`.
        causal: Mirror the lower triangle, and ignore the upper.
        bins: For the variance curve: a number of equally full size bins, or the sizes at which they start.
    """
    check_options(resolution, bins)
    one_of(order, "order", *BY_SCORES)
    given = list(score_matrices) if iter(score_matrices) is score_matrices else score_matrices

    def matrices() -> Iterable[Tensor]:
        for number, value in enumerate(given):
            scores = as_matrix(value, f"Score matrix {number}")
            is_square = len(scores) == scores.shape[1]
            if is_square:
                scores = symmetrised(scores, causal)
            if not is_square or not scores.isfinite().all():
                raise InputError(
                    f"Score matrix {number} must be square and finite. For a masked upper half, pass causal=True."
                )
            yield scores

    totals = [(len(scores), float(scores.sum())) for scores in matrices()]
    if not totals:
        raise InputError("There are no score matrices.")
    sizes = np.array([size for size, _ in totals])
    centre = sum(total for _, total in totals) / float(np.square(sizes).sum())
    side = min(resolution, int(sizes.max()))
    blocks = [block_means(Symmetric.of((scores - centre).sigmoid()), side, order) for scores in matrices()]
    data = fitted(torch.stack(blocks), sizes, torch.arange(len(sizes), device="cpu"), {}, order, bins, seed)
    data["centre"] = centre
    for note in data.attrs["notes"]:
        warn(note)
    return Graphon(data.assign_attrs(inputs=len(sizes), skipped={}, interrupted=False, headwalk=__version__))
