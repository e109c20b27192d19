"""Fills `EdgeMeans`: lists its edges, draws the sampled ones, and evaluates the forms in chunks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import triton
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.engine.edge_means import EdgeMeans
from headwalk.engine.triton.bands import ROWS
from headwalk.engine.triton.device import cdiv, dense, launch, upload_together
from headwalk.engine.triton.kernels.edges import EDGES, SIZES, draw_keys, edge_forms, edge_shares, edge_totals
from headwalk.engine.triton.layers import Prepared
from headwalk.record import upload

# The heads' shares that are held at once, unless a single row has more.
SHARE_ELEMENTS = 2**23
_DRAWS_EACH = 8
_EDGES_EACH = 16


class Listed(NamedTuple):
    """Some rows, and the number of edges in all the listed rows before each."""

    lines: Int[Tensor, "row"]
    starts: Int[Tensor, "row_and_end"]


class Forms(NamedTuple):
    trace: Float[Tensor, "pair"]
    residuals: Float[Tensor, "2 pair pair"]
    # The two heads of each pair.
    first: Int[Tensor, "pair"]
    second: Int[Tensor, "pair"]
    pairs: int
    width: float
    off_diagonal_scale: float
    # The heads that share a W_V, and its shape.
    groups: int
    group_size: int
    input_width: float
    d_head: float


class PlannedEdges:
    """The edges of a plan's exact rows, or those of its sampled rows. `draw` must have seen all of the latter."""

    def __init__(
        self, call: Prepared, means: EdgeMeans, rows: Bool[Tensor, "batch query"], is_sampled: bool
    ) -> None:
        self.call, self.means = call, means
        plan, widths, device = means.plan, call.bands.widths, call.mass.device
        inputs, queries = np.nonzero(rows.numpy() & (widths[:, : rows.shape[1]] > 0))
        counts = plan.draws.numpy()[inputs] if is_sampled else widths[inputs, queries]
        self.lines, self.starts = inputs * widths.shape[1] + queries, np.concatenate([[0], counts.cumsum()])
        lines, starts, *self._pairs = upload_together(
            device, np.int64, self.lines, self.starts, *np.triu_indices(call.layer.heads)
        )
        self.listed = Listed(lines, starts)
        self.draws = int(counts.max(initial=0)) if is_sampled else 0
        self.drawn = call.mass.new_empty(max(1, len(counts) * self.draws), dtype=torch.int32)
        if self.draws:
            assert plan.row_seeds is not None
            # As one input, so that no row outside the list is drawn for.
            flat = replace(
                plan,
                rows=rows.new_ones(1, len(counts)),
                draws=plan.draws.new_full((1,), self.draws),
                row_seeds=plan.row_seeds[None, inputs, queries],
            )
            self._quantiles = dense(upload(flat.quantiles(plan.draws.new_zeros(1)), device))

    def draw(self, stored: Float[Tensor, "row key"], first_block: int, end_block: int) -> None:
        """From the walk of these blocks."""
        low, high = self.lines.searchsorted([first_block * ROWS, end_block * ROWS]).tolist()
        launch(
            draw_keys, ((high - low) * cdiv(self.draws, _DRAWS_EACH),), self.call.layer, self.listed, stored,
            self.means.weight, self._quantiles, self.drawn, *self.call.lengths, low, first_block, self.draws,
            DRAWS=_DRAWS_EACH, N=512,
        )  # fmt: skip

    def evaluate(self) -> None:
        call, means, given = self.call, self.means, self.means.forms
        head_norms, trace, residuals = (
            dense(t.float()) for t in (given.head_norms, given.trace, given.residuals)
        )
        scale = max(1, given.width * (given.width - 1)) ** 0.5
        heads, low = call.layer.heads, 0
        forms = Forms(
            trace, residuals, self._pairs[0], self._pairs[1], len(trace), float(given.width), scale,
            given.groups, heads // given.groups, float(given.input_width), float(given.d_head),
        )  # fmt: skip
        while low < len(self.lines):
            most = self.starts[low] + SHARE_ELEMENTS // max(heads, 8)
            high = max(low + 1, int(self.starts.searchsorted(most, "right")) - 1)
            stride = cdiv(int(self.starts[high] - self.starts[low]), EDGES.value) * EDGES.value
            shares, values = call.empty(heads, stride), call.empty(SIZES.value + 1, stride)
            launch(
                edge_shares, (stride // _EDGES_EACH,), call.layer, self.listed, self.drawn, head_norms, shares, values,
                *call.lengths, low, high, self.draws, SIZE=call.size, H=triton.next_power_of_2(heads), E=_EDGES_EACH,
            )  # fmt: skip
            launch(
                edge_forms, (stride // EDGES.value,), forms, shares, values, OUTER=32, INNER=32, num_stages=2
            )
            launch(
                edge_totals, (high - low,), self.listed, values, means.weight, means.sums, means.variances,
                stride, call.lengths[0], low, self.draws, E=128,
            )  # fmt: skip
            low = high


def edge_lists(call: Prepared, means: EdgeMeans) -> list[PlannedEdges]:
    """Also fills in the rows' weights, which the draws need."""
    torch.mean(call.mass, 1, out=means.weight)
    exact = means.plan.exact_rows
    kinds = (exact, False), (means.plan.rows & ~exact, True)
    return [PlannedEdges(call, means, rows, is_sampled) for rows, is_sampled in kinds if rows.any()]
