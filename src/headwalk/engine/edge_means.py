"""Means of the transport statistics over a layer's edges.

An edge's transport is a mixture of the heads' OV maps, so its statistics follow from its heads' shares alone. A short
input has every edge visited. A long one has a few keys drawn in each row, and the draws' spread gives the error. An
`EdgePlan` says which, and the three reductions differ only in how they evaluate one edge.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor

from headwalk.engine.reductions import Reduction, nearly_equal, zeros
from headwalk.engine.scales import Scales
from headwalk.engine.tiles import EdgeTile, Tile
from headwalk.record import Attention, upload
from headwalk.record.axes import take
from headwalk.record.hashing import bits, mix, uniform
from headwalk.record.reindexing import ChosenRows
from headwalk.transport.forms import TransportForms
from headwalk.transport.ov import OVWeights
from headwalk.transport.precision import above_zero
from headwalk.transport.probes import built, edges_at_once, probed

_PROBES = 16
# A kernel holds every row's draws, whether or not the row is compared.
_MOST_COMPARED_DRAWS = 2**21
_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class EdgePlan:
    """Which edges to visit. On the CPU, and the same for an input whatever batch it is in."""

    rows: Bool[Tensor, "batch query"]
    # Keys to draw in each row, with probability in proportion to the edge's weight; 0 visits them all.
    draws: Int[Tensor, "batch"]
    # Needed only if some rows draw.
    row_seeds: UInt64[np.ndarray, "batch query"] | None
    weighted: bool

    @cached_property
    def is_sampled(self) -> bool:
        return bool(self.draws.any())

    @cached_property
    def features(self) -> set[str]:
        used = {"exact rows": self.exact_rows.any(), "draws": self.is_sampled, "uniform": not self.weighted}
        return {name for name, is_used in used.items() if is_used}

    @cached_property
    def exact_rows(self) -> Bool[Tensor, "batch query"]:
        return self.rows & (self.draws == 0)[:, None]

    def quantiles(self, inputs: Int[Tensor, "n"]) -> Float[Tensor, "n query draw"]:
        assert self.row_seeds is not None
        seeds = self.row_seeds[inputs.numpy(), :, None]
        return torch.from_numpy(uniform(seeds, np.arange(int(self.draws[inputs].max()))))


def draws_per_row(
    edge_counts: Int[Tensor, "batch query"], rows: Bool[Tensor, "batch query"], max_edges: int | None
) -> Int[Tensor, "batch"]:
    if max_edges is None:
        return torch.zeros(len(rows), dtype=torch.long, device="cpu")
    # Two draws a row are the fewest that can estimate their own error.
    draws = (max_edges // rows.sum(-1).clamp(min=1)).clamp(min=2)
    return torch.where((edge_counts * rows).sum(-1) > max_edges, draws, 0)


def random_signs(
    seeds: UInt64[np.ndarray, "edge"], probes: int, width: int, like: Tensor
) -> Float[Tensor, "edge probe d"]:
    ones = upload(torch.from_numpy(bits(seeds, probes * width)), like.device)
    return ones.view(-1, probes, width).to(like.dtype).mul_(2).sub_(1)


class _Draws(NamedTuple):
    """The draws of the inputs that the latest tiles have held. They are evaluated together, not tile by tile."""

    batch: slice
    # Those that draw, on the CPU; and their places in a tile.
    inputs: Int[Tensor, "all"]
    places: Int[Tensor, "all"] | slice
    quantiles: Float[Tensor, "all query draw"]
    mixing: Float[Tensor, "layer head n query draw"]


class EdgeMeans(Reduction):
    """Per row: the total edge weight, the weighted sums of the forms, and those sums' sampling variances."""

    outputs = ("weight", "sums", "variances")

    def __init__(
        self, attention: Attention, forms: TransportForms, plan: EdgePlan, scales: Scales | None = None
    ) -> None:
        self.forms = forms
        self._start(attention, plan, scales or Scales())

    def _start(self, attention: Attention, plan: EdgePlan, scales: Scales) -> None:
        batch, _, queries, _ = attention.shape
        self.plan = plan
        self.scales = scales
        self._layer_inputs = attention.visibility.layer_inputs
        self._draws: _Draws | None = None
        self.weight = zeros(attention, batch, queries)
        self.sums = zeros(attention, batch, queries, 5)
        self.variances = zeros(attention, batch, queries, 5)

    def features(self) -> set[str]:
        return self.plan.features | self.scales.features

    def focused_on(self, chosen: Bool[Tensor, "batch query"], attention: Attention) -> Reduction:
        # The tolerance rests on the number of draws, so all of them go to the chosen rows.
        plan = self.plan
        rows = plan.rows & chosen
        draws = plan.draws * plan.rows.sum(1) // rows.sum(1).clamp(min=1)
        draws = draws.clamp(max=_MOST_COMPARED_DRAWS // rows.numel()).maximum(plan.draws)
        return EdgeMeans(attention, self.forms, replace(plan, rows=rows, draws=draws), self.scales)

    def on_rows(self, rows: ChosenRows, part: Attention) -> "EdgeMeans":
        cut = super().on_rows(rows, part)
        seeds = self.plan.row_seeds
        seeds = None if seeds is None else np.take_along_axis(seeds, rows.queries.numpy(), 1)
        cut.plan = replace(self.plan, rows=rows.of(self.plan.rows) & rows.real, row_seeds=seeds)
        cut.scales = take(self.scales, {"query": rows})
        return cut

    def agrees_with(self, twin: Any) -> bool:
        # Rounding can tip a draw on to the next key, so sampled rows need agree only within their error.
        rows = self.plan.rows.to(self.sums.device)[..., None]
        mine, theirs, variances = (
            torch.where(rows, part, 0).sum(1) for part in (self.sums, twin.sums, twin.variances)
        )
        close = (mine - theirs).abs() <= 1e-4 * theirs.abs() + 2 * variances.sqrt() + 1e-12
        return nearly_equal(self.weight, twin.weight) and bool(close.all())

    def add(self, tile: Tile) -> None:
        plan = self.plan
        weight = tile.walk if plan.weighted else tile.is_edge.to(tile.attention.dtype)
        tile.add_to_rows(self.weight, weight.sum(-1))
        if isinstance(tile, EdgeTile):
            edges = torch.arange(len(weight), device=weight.device)
            values = self._values_at(tile, edges, edges * 0, edges * 0)[0]
            tile.add_to_rows(self.sums, weight * values.T[:, None])
            return
        if plan.exact_rows[tile.batch, tile.rows].any():
            self._add_every_edge(tile, weight)
        if plan.is_sampled:
            self._add_sample(tile, weight)

    def _layers_of(self, batch: slice) -> slice:
        """Which of a stack's layers these inputs are. They all visit the same rows and keys."""
        if self._layer_inputs is None:
            return slice(0, 1)
        return slice(batch.start // self._layer_inputs, batch.stop // self._layer_inputs)

    def _by_layer(self, tile: Tile, table: Tensor) -> Tensor:
        """From `[input, ...]` to `[layer, input, ...]`."""
        if self._layer_inputs is None:
            return table[None]
        layers = self._layers_of(tile.batch)
        return table.unflatten(0, (layers.stop - layers.start, -1))

    def _add_every_edge(self, tile: Tile, weight: Float[Tensor, "b r c"]) -> None:
        weight = self._by_layer(tile, weight)
        layers, inputs = weight.shape[:2]
        first_layer = slice(tile.batch.start, tile.batch.start + inputs)
        wanted = tile.attention.visibility.real_band(first_layer, tile.rows, tile.keys, _CPU)
        wanted = wanted & self.plan.exact_rows[first_layer, tile.rows, None]
        b, r, c = upload(wanted.nonzero(), weight.device).unbind(1)
        values = weight.new_zeros(layers, 5, *weight.shape[1:])
        values[:, :, b, r, c] = self._values_at(tile, b, r, c)
        sums = values.mul_(weight[:, None]).sum(-1).movedim(1, -1)
        self._by_layer(tile, self.sums[tile.batch, tile.rows]).add_(sums)

    def _values_at(self, tile: Tile, b: Tensor, r: Tensor, c: Tensor) -> Float[Tensor, "layer 5 edge"]:
        forms = (
            self.forms if isinstance(tile, EdgeTile) else self.forms.of_layers(self._layers_of(tile.batch))
        )
        return forms.evaluate(self._mixing_at(tile, b, r, c))

    def _mixing_at(self, tile: Tile, b: Tensor, r: Tensor, c: Tensor) -> Float[Tensor, "layer head edge"]:
        return self._mixing(
            tile, lambda by_head: self._by_layer(tile, by_head).transpose(1, 2)[:, :, b, r, c]
        )

    def _add_sample(self, tile: Tile, weight: Float[Tensor, "b r c"]) -> None:
        if self._draws is None or self._draws.batch != tile.batch:
            self.finish()
            self._draws = self._new_draws(tile)
        if (draws := self._draws) is None:
            return
        running = weight[draws.places].cumsum(-1)
        keys = torch.searchsorted(running, draws.quantiles[:, tile.rows] * running[..., -1:])
        keys = keys.clamp_(max=running.shape[-1] - 1)[:, None].expand(-1, tile.pattern.shape[1], -1, -1)

        def pick(by_head: Tensor) -> Tensor:
            return self._by_layer(tile, by_head[draws.places].gather(3, keys)).transpose(1, 2)

        draws.mixing[..., tile.rows, :] = self._mixing(tile, pick)

    def _new_draws(self, tile: Tile) -> _Draws | None:
        local = self.plan.draws[tile.batch].nonzero()[:, 0]
        if not len(local):
            return None
        device, heads = self.weight.device, tile.pattern.shape[1]
        inputs = local + tile.batch.start
        places = upload(local, device) if len(local) < len(tile.pattern) else slice(None)
        quantiles = upload(self.plan.quantiles(inputs), device)
        layers, *sizes = self._by_layer(tile, quantiles).shape
        return _Draws(tile.batch, inputs, places, quantiles, self.weight.new_zeros(layers, heads, *sizes))

    def finish(self) -> None:
        """Estimate rows' sums from the draws that wait. An input uses only as many as its plan gives it."""
        waiting, self._draws = self._draws, None
        if waiting is None:
            return
        values = self._values_of(waiting)
        draws = upload(self.plan.draws[waiting.inputs], values.device)[:, None]
        used = torch.arange(values.shape[-1], device=values.device) < draws[..., None]
        mean = (values * used).sum(-1) / draws
        variance = ((values - mean[..., None]) * used).square().sum(-1) / (draws * (draws - 1))
        inputs = upload(waiting.inputs, values.device)
        total = self.weight[inputs]
        self.sums[inputs] = (mean * total).permute(1, 2, 0)
        self.variances[inputs] = (variance * total**2).permute(1, 2, 0)

    def _values_of(self, draws: _Draws) -> Float[Tensor, "5 all query draw"]:
        values = self.forms.of_layers(self._layers_of(draws.batch)).evaluate(draws.mixing.flatten(2))
        return values.transpose(0, 1).reshape(5, *draws.quantiles.shape)

    def _mixing(self, tile: Tile, pick: Callable[[Tensor], Tensor]) -> Float[Tensor, "layer head *edge"]:
        """The heads' shares, times their scales, on the edges that `pick` takes from a `[b, head, r, c]` table."""
        if self.plan.weighted:
            pattern = pick(tile.pattern)
            shares = pattern / above_zero(pattern.sum(1, keepdim=True))
        else:
            # An edge counts even where all of its attention underflows.
            shares = pick(tile.head_logs).softmax(1)
        factors = self.scales.on_edges(tile)
        return shares if factors is None else shares * pick(factors)


class BuiltMeans(EdgeMeans):
    """Exact under a vector gate, at the price of a d x d matrix for each edge. Its plan draws nothing."""

    def __init__(self, attention: Attention, weights: OVWeights, plan: EdgePlan, scales: Scales) -> None:
        self._start(attention, plan, scales)
        self._weights = weights

    def _values_at(self, tile: Tile, b: Tensor, r: Tensor, c: Tensor) -> Float[Tensor, "1 5 edge"]:
        assert self.scales.gate is not None
        mixing = self._mixing_at(tile, b, r, c)[0].T[..., None]
        gates = tile.of_rows(self.scales.gate)
        values = mixing.new_zeros(5, len(b))
        step = edges_at_once(self._weights, self._weights.W_O.shape[2])
        for start in range(0, len(b), step):
            part = slice(start, start + step)
            values[:, part] = built(self._weights, mixing[part] * gates[b[part], r[part]])
        return values[None]


class ProbedMeans(EdgeMeans):
    """For a layer with no forms. Every row is drawn from, and each draw has probes of its own, so that the spread
    of a row's draws takes in the probes' error too.
    """

    def __init__(self, attention: Attention, weights: OVWeights, plan: EdgePlan, scales: Scales) -> None:
        self._start(attention, plan, scales)
        self._weights = weights

    def _values_of(self, draws: _Draws) -> Float[Tensor, "5 all query draw"]:
        plan, drawn = self.plan, draws.mixing[0]
        width = self._weights.W_O.shape[2]
        assert plan.row_seeds is not None
        seeds = plan.row_seeds[draws.inputs.numpy()]
        is_used = torch.arange(drawn.shape[3], device="cpu") < plan.draws[draws.inputs, None, None]
        is_used = is_used & plan.rows[draws.inputs, :, None]
        values = drawn.new_zeros(5, *drawn.shape[1:])
        for edges in is_used.nonzero().split(edges_at_once(self._weights, _PROBES)):
            inputs, rows, numbers = edges.numpy().T
            signs = random_signs(mix(seeds[inputs, rows], numbers), _PROBES, width, drawn)
            places = (slice(None), *upload(edges, drawn.device).T)
            values[places] = probed(self._weights, drawn[places].T[..., None], signs)
        return values
