"""What the fused kernels can do, and how their results are checked.

The Triton kernels fill several reductions at once, without making tiles. Their `Support` lists what they
handle, and anything else goes to PyTorch. `compare` checks a kernel's result against PyTorch's, on a spread
of the rows if the input is long.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.engine.edge_means import EdgeMeans
from headwalk.engine.reductions import (
    ColumnSums,
    MessageGain,
    Reduction,
    RowEntropy,
    RowMass,
    Spread,
    WalkProducts,
)
from headwalk.engine.tiles import head_groups, tiles
from headwalk.record import Attention
from headwalk.record.hashing import uniform
from headwalk.record.reindexing import ChosenRows

# An edge is masked where its row and its key share one of the low bits, and dropped where they share a higher one.
SETS_OF_A_KIND = 15
MASKED_BITS = 2**SETS_OF_A_KIND - 1
_RECORD = {"q", "k", "scale", "softcap", "sink_logits", "row_scale", "masked", "dropped"}
_VISIBILITY = {"before", "after", "own_keys"}
_SUMS: dict[type[Reduction], set[str]] = {
    **{kind: set() for kind in (RowEntropy, RowMass, MessageGain, Spread)},
    ColumnSums: {"several sets"},
    WalkProducts: {"kept walk", "recomputed walk"},
    # Not "uniform", which needs the shares of attention that has underflowed.
    EdgeMeans: {"exact rows", "draws"},
}
# An input with more than twice this many rows is compared on this many, spread over its length.
COMPARED_ROWS = 256


def fits_in_bits(attention: Attention) -> bool:
    return max(len(attention.masked), len(attention.dropped)) <= SETS_OF_A_KIND


def edge_bits(attention: Attention) -> tuple[Int[Tensor, "batch head query"], Int[Tensor, "batch key"]]:
    batch, heads, queries, keys = attention.shape
    by_row = torch.zeros(batch, heads, queries, dtype=torch.int32, device=attention.device)
    by_key = by_row.new_zeros(batch, keys)
    for bit, edges in (*enumerate(attention.masked), *enumerate(attention.dropped, SETS_OF_A_KIND)):
        by_row.add_(edges.rows, alpha=2**bit)
        by_key.add_(edges.shared_keys, alpha=2**bit)
    return by_row, by_key


@dataclass(frozen=True)
class Support:
    """`Backend` asks this before it hands a reduction to the `fill` of `module`."""

    name: str
    module: str
    # The `Attention.features` that the kernels read, and each exact class of reduction with its `features()`.
    features: set[str]
    reductions: dict[type[Reduction], set[str]]
    fits: Callable[[Attention], bool]

    def covers(self, attention: Attention) -> bool:
        return (
            attention.features <= self.features and attention.dtype == torch.float32 and self.fits(attention)
        )

    def takes(self, attention: Attention, reduction: Reduction) -> bool:
        known = self.reductions.get(type(reduction))
        others = reduction.other_layers()
        are_covered = all(other.device == attention.device and self.covers(other) for other in others)
        return known is not None and reduction.features() <= known and are_covered

    def fill(self, attention: Attention, reductions: list[Reduction]) -> None:
        while reductions:
            one_of_each = list({type(reduction): reduction for reduction in reductions}.values())
            import_module(self.module).fill(attention, one_of_each)
            reductions = [reduction for reduction in reductions if reduction not in one_of_each]


def _fits_triton(attention: Attention) -> bool:
    q, k = attention.q, attention.k
    if q is None or k is None or q.dtype != k.dtype:
        return False
    return q.shape[3] <= 256 and q.shape[1] <= 128 and fits_in_bits(attention)


TRITON_KERNELS = Support(
    "triton", "headwalk.engine.triton.launch", _RECORD | _VISIBILITY, _SUMS, _fits_triton
)


def fill_by_tiles(attention: Attention, reductions: list[Reduction]) -> None:
    if not reductions:
        return
    keeps_heads_apart = all(reduction.head_dim is not None for reduction in reductions)
    groups = head_groups(attention) if keeps_heads_apart else []
    if len(groups) > 1:
        for heads, part in groups:
            fill_by_tiles(part, [reduction.on_heads(heads) for reduction in reductions])
        return
    # A causal input's last tile is its widest, so each of the others fits in the memory that the one before has freed.
    for tile in tiles(attention, last_first=True):
        for reduction in reductions:
            reduction.add(tile)
    for reduction in reductions:
        reduction.finish()


def compare(kernels: Support, attention: Attention, filled: list[Reduction]) -> dict[Reduction, bool]:
    """Whether each agrees with PyTorch. It is the only step that waits for the device."""
    results = {reduction: reduction for reduction in filled}
    layers = [attention, *(other for reduction in filled for other in reduction.other_layers())]
    if attention.shape[2] > 2 * COMPARED_ROWS and all(layer.visibility.own_keys is None for layer in layers):
        chosen = spread_over(attention.visibility.query_real)
        for means in (reduction for reduction in filled if isinstance(reduction, EdgeMeans)):
            chosen |= spread_over(means.plan.rows)
        rows = ChosenRows.where(chosen)
        part = rows.attention(attention)
        for reduction in filled:
            focused = reduction.focused_on(chosen, attention)
            if focused is not reduction:
                kernels.fill(attention, [focused])
            results[reduction] = focused.on_rows(rows, part)
        attention = part
    twins = {reduction: result.with_outputs(torch.zeros_like) for reduction, result in results.items()}
    fill_by_tiles(attention, list(twins.values()))
    # A non-finite activation says nothing about the kernel, and has an error of its own.
    return {
        reduction: results[reduction].agrees_with(twin)
        for reduction, twin in twins.items()
        if all(getattr(twin, name).isfinite().all() for name in twin.outputs)
    }


def spread_over(wanted: Bool[Tensor, "batch query"]) -> Bool[Tensor, "batch query"]:
    """Of each input's wanted rows, both ends and one from each of equal strata, at no fixed place in a block."""
    chosen = np.zeros(wanted.shape, bool)
    strata = np.arange(COMPARED_ROWS)
    places = np.concatenate([(strata + uniform(strata).astype(float)) / COMPARED_ROWS, [0]])
    for own, row in zip(chosen, wanted.numpy(), strict=True):
        rows = row.nonzero()[0]
        if len(rows):
            own[rows if len(rows) <= 2 * COMPARED_ROWS else rows[(places * len(rows)).astype(int)]] = True
            own[rows[-1]] = True
    return torch.from_numpy(chosen)
