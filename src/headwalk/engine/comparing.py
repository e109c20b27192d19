"""Compares what a fused kernel gave with PyTorch's result.

Each reduction that a kernel has filled gets an empty twin, which PyTorch fills one tile at a time. On a long input that
would cost more than the kernel saves, so the record and the kernel's results are first cut down to a spread of rows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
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
    nearly_equal,
)
from headwalk.engine.scales import Scales
from headwalk.engine.support import Support
from headwalk.engine.tiles import tiles
from headwalk.record import Attention, upload
from headwalk.record.axes import map_tensors
from headwalk.record.hashing import uniform
from headwalk.record.reindexing import ChosenRows

# An input with more than twice this many rows is compared on this many, spread over its length.
COMPARED_ROWS = 256
# The C loop holds every row's draws, whether or not the row is compared.
_MOST_DRAWS = 2**21


def fill_by_tiles(attention: Attention, reductions: list[Reduction]) -> None:
    if not reductions:
        return
    for tile in tiles(attention):
        for reduction in reductions:
            reduction.add(tile)


def kept_walk(reduction: Reduction) -> Tensor | None:
    return reduction.walk_to_keep() if isinstance(reduction, WalkProducts) else None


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
        results = {
            reduction: _on_rows(
                reduction, attention, part, rows, chosen, lambda new: kernels.fill(attention, [new])
            )
            for reduction in filled
        }
        attention = part
    twins: dict[Reduction, Any] = {}
    walks = {}
    for reduction, result in results.items():
        twins[reduction] = result.twin()
        if (walk := kept_walk(result)) is not None:
            walks[reduction] = walk
            twins[reduction].kept = torch.zeros_like(walk)
    fill_by_tiles(attention, list(twins.values()))
    # A non-finite activation says nothing about the kernel, and has an error of its own.
    return {
        reduction: results[reduction].agrees_with(twin)
        and (reduction not in walks or nearly_equal(walks[reduction], twin.kept))
        for reduction, twin in twins.items()
        if twin.is_finite()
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


def _on_rows(
    filled: Reduction,
    whole: Attention,
    part: Attention,
    rows: ChosenRows,
    chosen: Bool[Tensor, "batch query"],
    fill: Callable[[Reduction], None],
) -> Reduction:
    """What the kernels gave for the whole call, as a reduction over `part`, which holds only the chosen rows."""

    def cut(table: Tensor, dim: int = 1) -> Tensor:
        own = rows.of(table, dim).movedim(dim, 1)
        real = upload(rows.real, table.device).view(*rows.real.shape, *[1] * (table.ndim - 2))
        return torch.where(real, own, torch.zeros_like(own)).movedim(1, dim)

    def cut_scales(scales: Scales) -> Scales:
        return map_tensors(scales, lambda table, name, axes: cut(table, axes.index("query")), ("query",))

    result: Reduction
    match filled:
        case ColumnSums():
            # These mix all the rows, so the kernel runs again with weights on the chosen ones alone.
            batch, sets, queries = filled.weights.shape
            noise = torch.from_numpy(uniform(np.arange(batch * sets * queries))).view(batch, sets, queries)
            again = ColumnSums(whole, noise * chosen[:, None])
            fill(again)
            result = ColumnSums(part, cut(again.weights, 2))
            result.sums = again.sums
            return result
        case EdgeMeans():
            # The tolerance rests on the number of draws, so the kernel runs again with all of them in the chosen rows.
            plan = filled.plan
            fewer = plan.rows & chosen
            more = plan.draws * plan.rows.sum(1) // fewer.sum(1).clamp(min=1)
            plan = replace(
                plan, rows=fewer, draws=more.clamp(max=_MOST_DRAWS // fewer.numel()).maximum(plan.draws)
            )
            filled = EdgeMeans(whole, filled.forms, plan, filled.scales)
            fill(filled)
            seeds = plan.row_seeds
            seeds = None if seeds is None else np.take_along_axis(seeds, rows.queries.numpy(), 1)
            result = EdgeMeans(
                part, filled.forms, replace(plan, rows=cut(fewer), row_seeds=seeds), cut_scales(filled.scales)
            )
        case WalkProducts():
            result = WalkProducts(part, None, keep=False)
            previous = filled.previous
            kept = kept_walk(filled)
            if previous is not None:
                result.previous = cut(previous) if isinstance(previous, Tensor) else rows.attention(previous)
            result.kept = None if kept is None else cut(kept)
        case MessageGain():
            result = MessageGain(part, filled.grams, cut_scales(filled.scales).gate)
        case Spread():
            result = Spread(part, filled.x)
        case RowEntropy() | RowMass():
            result = type(filled)(part)
        case _:
            raise NotImplementedError(f"{type(filled).__name__} cannot be compared on a choice of rows")
    dim = 2 if isinstance(filled, RowEntropy | RowMass) else 1
    vars(result).update({name: cut(getattr(filled, name), dim) for name in filled.outputs})
    return result
