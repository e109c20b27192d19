"""A few edges of each input, for sums whose every term takes a product with W_O, as it does under a vector gate.

An input's rows are cut into strata. Each draw takes a row of its stratum at random, and then a key in proportion to
its weight. So a stratum's draws are independent, and their spread gives the variance of their mean.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor

from headwalk.engine.edge_means import random_signs
from headwalk.engine.reductions import Reduction, zeros
from headwalk.engine.scales import Scales
from headwalk.engine.sweep import Sweep
from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.record import Attention, AttentionCall, upload
from headwalk.record.hashing import mix, uniform
from headwalk.record.reindexing import ChosenRows
from headwalk.transport.ov import OVWeights, is_absent, per_head
from headwalk.transport.precision import above_zero, fp64
from headwalk.transport.probes import edges_at_once, out_of_heads, probed

# A tile's weights to draw its keys by: one set for all the heads, or one for each.
Weigh = Callable[[Tile], Float[Tensor, "b set r c"]]
# A wide transport averages over more signs, so it needs fewer probes. On GPT-2's weights, 4 leave a bias under 0.5%.
_SIGNS = 4096
_FEWEST_PROBES = 4
_MOST_PROBES = 16


@dataclass(frozen=True, eq=False)
class DrawnEdges:
    """Every input's draws, a stratum after another."""

    inputs: Int[Tensor, "edge"]
    queries: Int[Tensor, "edge"]
    keys: Int[Tensor, "edge set"]
    # The heads' shares of the first set's edge.
    shares: Float[Tensor, "edge head"]
    # The total weight that the draw stands for.
    weight: Float[Tensor, "edge set"]


class _KeyDraws(Reduction):
    """One key for each row."""

    def __init__(
        self, attention: Attention, quantiles: Float[Tensor, "batch row set"], weigh: Weigh, underflows: bool
    ) -> None:
        self._quantiles = quantiles
        self._weigh = weigh
        self._underflows = underflows
        self.keys = torch.zeros_like(quantiles, dtype=torch.long)
        self.weight = zeros(attention, *quantiles.shape)
        self.shares = zeros(attention, *quantiles.shape[:2], attention.shape[1])

    def add(self, tile: Tile) -> None:
        running = self._weigh(tile).cumsum(-1)
        goals = tile.of_rows(self._quantiles).mT[..., None] * running[..., -1:]
        keys = torch.searchsorted(running, goals.contiguous()).clamp(max=running.shape[-1] - 1)
        tile.add_to_rows(self.keys, keys[..., 0].mT + tile.keys.start)
        tile.add_to_rows(self.weight, running[..., -1].mT)
        by_head = tile.head_logs if self._underflows else tile.pattern
        drawn = by_head.take_along_dim(keys[:, :1], 3)[..., 0].mT
        total = above_zero(drawn.sum(-1, keepdim=True))
        tile.add_to_rows(self.shares, drawn.softmax(-1) if self._underflows else drawn / total)


class EdgeSample:
    """`draws` edges from each of at most `strata` strata of an input's `rows`, whatever batch it is in.

    `edges` is ready once the sweep has run. With `underflows`, `weigh` may choose edges whose attention is 0.
    """

    def __init__(
        self,
        sweep: Sweep,
        rows: Bool[Tensor, "batch query"],
        seeds: UInt64[np.ndarray, "batch query"],
        strata: int,
        draws: int,
        weigh: Weigh,
        sets: int = 1,
        underflows: bool = False,
    ) -> None:
        attention = sweep.attention
        if attention.edges is not None:
            raise NotApplicableError("it is a sparse layer whose gate scales each of a head's features")
        chosen, counts = ChosenRows.where(rows).queries.numpy(), rows.sum(-1).numpy()
        own = np.minimum(counts, strata)
        inputs, numbers = np.nonzero(np.arange(own.max()) < own[:, None])
        start, stop = ((numbers + end) * counts[inputs] // own[inputs] for end in (0, 1))
        homes = chosen[inputs, start]
        sizes = (stop - start)[:, None]
        self.seeds = mix(seeds[inputs, homes, None], np.arange(draws)).ravel()
        offsets = (uniform(self.seeds, 0).reshape(-1, draws).astype(float) * sizes).astype(np.int64)
        queries = chosen[inputs[:, None], start[:, None] + np.sort(offsets)].ravel()
        places = inputs.repeat(draws), (numbers[:, None] * draws + np.arange(draws)).ravel()

        shape = len(rows), max(1, int(own.max()) * draws)
        visited = np.full(shape, -1)
        quantiles = np.zeros((*shape, sets), np.float32)
        visited[places] = queries
        quantiles[places] = uniform(self.seeds[:, None], 1, np.arange(sets))
        table = torch.from_numpy(visited)
        device = attention.device
        part = ChosenRows(table.clamp(min=0).cummax(1).values, table >= 0).attention(attention)
        self._keys = sweep.beside(part).add(
            _KeyDraws(part, upload(torch.from_numpy(quantiles), device), weigh, underflows)
        )
        self._places = upload(torch.from_numpy(np.stack([*places, queries, sizes.repeat(draws)])), device)
        self._homes = torch.from_numpy(np.stack([inputs, homes]))
        self._shape = rows.shape
        self._draws = draws

    @property
    def edges(self) -> DrawnEdges:
        inputs, columns, queries, sizes = self._places
        keys, shares, weight = (
            part[inputs, columns] for part in (self._keys.keys, self._keys.shares, self._keys.weight)
        )
        return DrawnEdges(inputs, queries, keys, shares, weight * sizes[:, None])

    def _by_stratum(self, terms: Float[Tensor, "edge term"]) -> Float[Tensor, "stratum draw term"]:
        return fp64(terms).unflatten(0, (-1, self._draws))

    def _at_first_rows(self, table: Float[Tensor, "stratum term"]) -> Float[Tensor, "batch term query"]:
        whole = table.new_zeros(*self._shape, table.shape[1])
        whole[tuple(upload(self._homes, table.device))] = table
        return whole.mT

    def sums(self, terms: Float[Tensor, "edge term"]) -> Float[Tensor, "batch term query"]:
        """From each draw's value times its weight. A stratum's estimate is put at its first row."""
        return self._at_first_rows(self._by_stratum(terms).mean(1))

    def covariances(
        self, first: Float[Tensor, "edge term"], second: Float[Tensor, "edge term"]
    ) -> Float[Tensor, "batch term query"]:
        """Of the `sums` of the two."""
        a, b = (part - part.mean(1, keepdim=True) for part in map(self._by_stratum, (first, second)))
        return self._at_first_rows((a * b).mean(1) / (self._draws - 1))


def drawn_transports(
    weights: OVWeights, scales: Scales, edges: DrawnEdges, seeds: UInt64[np.ndarray, "edge"]
) -> Float[Tensor, "5 edge"]:
    """As `TransportForms.evaluate`. Each draw has probes of its own, so the draws' spread takes in their error."""
    assert scales.gate is not None
    shares = edges.shares
    values = edges.shares.new_zeros(5, len(seeds))
    shares = shares if scales.by_key is None else shares * scales.by_key[edges.inputs, edges.keys[:, 0]]
    width = weights.W_O.shape[2]
    probes = min(max(_SIGNS // width, _FEWEST_PROBES), _MOST_PROBES)
    step = edges_at_once(weights, probes)
    for start in range(0, len(seeds), step):
        part = slice(start, start + step)
        mixing = shares[part, :, None] * scales.gate[edges.inputs[part], edges.queries[part]]
        signs = random_signs(seeds[part], probes, width, mixing)
        values[:, part] = probed(weights, mixing, signs)
    return values


def drawn_values(
    call: AttentionCall, scales: Scales, edges: DrawnEdges, with_bias: bool
) -> Float[Tensor, "edge head d_head"]:
    """g_i * v_j in each head. It is zero where there was no key to draw."""
    assert scales.gate is not None
    heads = call.attention.shape[1]
    b_V = call.transport_weights().b_V
    each = torch.arange(heads, device=call.v.device)
    inputs = edges.inputs[:, None]
    v = call.v[inputs, each // (heads // call.v.shape[1]), edges.keys].to(scales.gate.dtype)
    if not with_bias and not is_absent(b_V):
        scale = 1 if scales.by_key is None else scales.by_key[inputs, edges.keys, each, None]
        v = v - scale * per_head(b_V, heads)
    return v.mul_(scales.gate[edges.inputs, edges.queries]).where(edges.weight[..., None] > 0, 0)


def drawn_squares(
    call: AttentionCall, scales: Scales, edges: DrawnEdges, with_bias: bool
) -> Float[Tensor, "edge 1"]:
    """The squared norm of the heads' messages, mixed by their shares."""
    mixed = drawn_values(call, scales, edges, with_bias).mul_(edges.shares[..., None])
    return out_of_heads(mixed, call.transport_weights().W_O).square().sum(-1, keepdim=True)
