"""From each input's blocks to a kernel, its variance curve and the calibrations of that curve."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import checked
from headwalk._version import __version__
from headwalk.errors import InputError, warn
from headwalk.results.arrays import size_bins, summarised
from headwalk.studies.graphons.cut_norm import as_matrix, cut_norms
from headwalk.studies.graphons.matrices import Symmetric, block_means, kernel_summaries, symmetrised
from headwalk.studies.graphons.result import Graphon

_RESAMPLES = 999
_NULL_INPUTS = 64
_WHOLE_NULL, _NULL_SIDE = 1024, 512
MAX_RESOLUTION = 1024


@dataclass(frozen=True)
class Fit:
    """The options that `graphons` and `estimate_graphon` share. `dataset` makes the result of both."""

    resolution: int
    order: str
    bins: int | Iterable[int]
    seed: int

    def check(self, *orders: str) -> None:
        if not 1 <= self.resolution <= MAX_RESOLUTION:
            raise InputError(f"resolution is from 1 to {MAX_RESOLUTION}, not {self.resolution}.")
        if self.order not in orders:
            raise InputError(f"order is one of {', '.join(orders)}, not {self.order!r}.")
        if isinstance(self.bins, int):
            size_bins(np.ones(1), self.bins)

    def dataset(
        self, blocks: Tensor, sizes: np.ndarray, numbers: np.ndarray, centre: Tensor, coords: dict[str, Any]
    ) -> xr.Dataset:
        """`blocks` is `[input, *lead, r, r]`, and `coords` labels its leading dimensions."""
        lead, (labels, members) = list(coords), size_bins(sizes, self.bins)
        kernel = sum(part.double().sum(0) for part in blocks.split(64)) / len(blocks)
        assert isinstance(kernel, Tensor)
        residuals = (
            torch.cat([cut_norms(part - kernel.to(part), self.seed) for part in blocks.split(64)])
            .double()
            .numpy()
        )
        per_input = xr.DataArray(residuals, {"input": numbers, **coords}, ["input", *lead])
        data = summarised({"residual": per_input, "squared_residual": per_input**2})
        by_head = {"centre": centre, **kernel_summaries(kernel)}
        data = data.assign({name: (lead, part.numpy()) for name, part in by_head.items()})
        data["kernel"] = [*lead, "row", "column"], kernel.numpy()
        data = data.assign_coords(size_bin=labels, input_size=("input", sizes))
        curve, slopes = self._curve(residuals, sizes, members)
        null = self._null(sizes, members, kernel.shape[-1])
        data = data.assign(
            {name: ([*lead, "size_bin"], np.moveaxis(part, 0, -1)) for name, part in curve.items()}
        )
        data = data.assign({name: (lead, part) for name, part in slopes.items()}).assign(
            null_variance=("size_bin", null)
        )
        data = data.assign(
            bin_size=("size_bin", [sizes[m].mean() for m in members]),
            bin_count=("size_bin", list(map(len, members))),
        )
        data["variance_bound"] = 1 / data["bin_size"]
        data["rejected"] = (data["variance"] > data["variance_bound"]).where(data["variance"].notnull())
        lone = [label for label, chosen in zip(labels, members, strict=True) if len(chosen) < 2]
        notes = (
            [f"The size bins {lone} hold one input each, so they have no variance and no test."]
            if lone
            else []
        )
        if np.isnan(slopes["slope"]).any():
            notes.append(
                "A slope needs two size bins with a variance above zero; where there are fewer it is NaN."
            )
        return data.assign_attrs(order=self.order, resolution=kernel.shape[-1], seed=self.seed, notes=notes)

    def _curve(
        self, residuals: np.ndarray, sizes: np.ndarray, members: list[np.ndarray]
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        random, blank = np.random.default_rng(self.seed), np.full(residuals.shape[1:], np.nan)

        def variances(values: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
            return np.array(
                [values[chosen].var(0, ddof=1) if len(chosen) > 1 else blank for chosen in groups]
            )

        usable = [chosen for chosen in members if len(chosen) > 1]
        logs = np.log([sizes[chosen].mean() for chosen in usable])

        def slope(values: np.ndarray) -> Any:
            if len(usable) < 2:
                return blank
            curve = variances(values, usable)
            return np.tensordot(logs - logs.mean(), np.log(np.where(curve > 0, curve, np.nan)), 1) / (
                len(logs) * logs.var()
            )

        resampled = [
            variances(residuals, [random.choice(chosen, len(chosen)) for chosen in members])
            for _ in range(_RESAMPLES)
        ]
        low, high = np.quantile(resampled, [0.025, 0.975], axis=0)
        observed = slope(residuals)
        steeper = sum(slope(random.permutation(residuals)) <= observed for _ in range(_RESAMPLES))
        p_value = np.where(np.isnan(observed), np.nan, (steeper + 1) / (_RESAMPLES + 1))
        return {"variance": variances(residuals, members), "variance_low": low, "variance_high": high}, {
            "slope": np.asarray(observed),
            "slope_p_value": p_value,
        }

    def _null(self, sizes: np.ndarray, members: list[np.ndarray], resolution: int) -> list[float]:
        """The same curve for symmetric standard normal scores, at some of each bin's sizes."""
        generator, random = torch.Generator().manual_seed(self.seed), np.random.default_rng(self.seed)

        def drawn(size: int) -> Float[Tensor, "r r"]:
            side = size if size <= _WHOLE_NULL else _NULL_SIDE
            # A block that is asked for again must come out the same.
            seed = None if side == size else int(torch.randint(2**31, (), generator=generator, device="cpu"))

            def block(rows: slice, columns: slice) -> Tensor:
                own = (
                    generator
                    if seed is None
                    else torch.Generator().manual_seed(seed + rows.start * size + columns.start)
                )
                scores = torch.randn(
                    rows.stop - rows.start, columns.stop - columns.start, generator=own, device="cpu"
                )
                return (symmetrised(scores, causal=True) if rows == columns else scores).sigmoid().double()

            return block_means(
                Symmetric(size, side, block),
                resolution,
                self.order if self.order in ("degree", "spectral") else torch.arange(size, device="cpu"),
            ).float()

        groups = [
            torch.stack([drawn(int(size)) for size in random.permutation(sizes[chosen])[:_NULL_INPUTS]])
            for chosen in members
        ]
        kernel = torch.cat(groups).mean(0)
        return [
            float(cut_norms(group - kernel, self.seed).var()) if len(group) > 1 else np.nan
            for group in groups
        ]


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
    fit = Fit(resolution, order, bins, seed)
    fit.check("degree", "spectral")
    given = list(score_matrices) if iter(score_matrices) is score_matrices else score_matrices

    def matrices() -> Iterable[Tensor]:
        for number, value in enumerate(given):
            scores = as_matrix(value, f"Score matrix {number}")
            if len(scores) != scores.shape[1] or not (scores := symmetrised(scores, causal)).isfinite().all():
                raise InputError(
                    f"Score matrix {number} must be square and finite. For a masked upper half, pass causal=True."
                )
            yield scores

    totals = [(len(scores), float(scores.sum())) for scores in matrices()]
    if not totals:
        raise InputError("There are no score matrices.")
    sizes = np.array([size for size, _ in totals])
    centre, blocks = (
        sum(total for _, total in totals) / float(np.square(sizes).sum()),
        min(resolution, int(sizes.max())),
    )
    means = torch.stack(
        [block_means(Symmetric.of((scores - centre).sigmoid()), blocks, order) for scores in matrices()]
    )
    data = fit.dataset(
        means, sizes, np.arange(len(sizes)), torch.tensor(centre, dtype=torch.float64, device="cpu"), {}
    )
    for note in data.attrs["notes"]:
        warn(note)
    return Graphon(data.assign_attrs(inputs=len(sizes), skipped={}, interrupted=False, headwalk=__version__))
