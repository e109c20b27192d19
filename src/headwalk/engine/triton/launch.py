"""Hands a sweep's reductions to the Triton kernels. Nothing here waits for the device."""

from typing import Any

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
from headwalk.engine.triton.bands import COLUMNS
from headwalk.engine.triton.device import ALL_REGISTERS, cdiv, dense, launch, selected
from headwalk.engine.triton.edge_means import edge_lists
from headwalk.engine.triton.grams import message_grams
from headwalk.engine.triton.kernels.columns import column_sums
from headwalk.engine.triton.layers import Prepared, prepared
from headwalk.engine.triton.walk_sums import fill_walk_sums
from headwalk.record import Attention

__all__ = ["fill", "message_grams"]


def _fill_columns(call: Prepared, columns: ColumnSums) -> None:
    batch, sets, heads, keys = columns.sums.shape
    # Several sets are a matrix product, whose narrowest side is 16.
    together = 1 if sets == 1 else 16
    launch(
        column_sums, (batch * heads * cdiv(keys, COLUMNS), cdiv(sets, together)),
        call.layer, call.bands.row_spans, dense(columns.weights), columns.sums, batch, *call.lengths, sets,
        SIZE=call.size, M=call.tile_side if sets == 1 else 32, SETS=together,
        maxnreg=None if call.is_half else ALL_REGISTERS,
    )  # fmt: skip


def fill(attention: Attention, reductions: list[Reduction]) -> None:
    """At most one reduction of each kind."""
    wanted: dict[type, Any] = {type(reduction): reduction for reduction in reductions}
    with selected(attention.device):
        call = prepared(attention)
        if rows := wanted.get(RowEntropy):
            rows.entropy.copy_(call.entropy)
        if rows := wanted.get(RowMass):
            rows.mass.copy_(call.mass)
        if columns := wanted.get(ColumnSums):
            _fill_columns(call, columns)
        lists = edge_lists(call, wanted[EdgeMeans]) if EdgeMeans in wanted else []
        sample = next((edges for edges in lists if edges.draws), None)
        walks, gain, spread = (wanted.get(kind) for kind in (WalkProducts, MessageGain, Spread))
        if walks or gain or spread or sample:
            fill_walk_sums(call, walks, gain, spread, sample)
        for edges in lists:
            edges.evaluate()
