"""What one pass over the tiles can collect.

A `Reduction` is shown each tile in turn and adds what it needs to a table with one entry for each row or key. So its
memory is linear in the number of tokens, though it has seen every edge. Statistics are built from these tables.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.engine.blocks import Blocks, recomputed_walk
from headwalk.engine.compiling import fusable
from headwalk.engine.scales import Scales
from headwalk.engine.sparse import Weights, pair_weights
from headwalk.engine.tiles import EdgeTile, Tile, edge_tile
from headwalk.record import Attention, upload
from headwalk.record.axes import take
from headwalk.record.hashing import uniform
from headwalk.record.reindexing import ChosenRows
from headwalk.transport.ov import head_pairs
from headwalk.transport.precision import above_zero
from headwalk.transport.products import are_untracked, inner_products

# A walk of up to this many entries, or twice that off the CPU, is kept for the next layer, not recomputed there.
KEPT_WALK_ELEMENTS = 2**23
# With more heads the gain's compiled loop outgrows a CPU's registers. At 32 it took 46 s to build, and was no faster.
_MOST_FUSED_CPU_HEADS = 16
R = TypeVar("R", bound="Reduction")


class Reduction(ABC):
    """Something summed over a call's tiles, in memory linear in the tokens.

    A statistic adds one to the `Sweep`, and reads its `outputs` once that has run. `add` is the PyTorch path.
    A fused kernel that lists the class in its `Support` writes the same outputs directly.
    """

    outputs: tuple[str, ...] = ()
    # Where the queries run in each output.
    _query_dim = 1
    # Where the heads run in each output, if each head's result depends on that head alone.
    head_dim: int | None = None

    @abstractmethod
    def add(self, tile: Tile) -> None: ...

    def finish(self) -> None:
        """Called after the last tile, for work that is cheaper in one go."""

    def features(self) -> set[str]:
        """The options in use. A kernel must list each, and is checked for each combination."""
        return set()

    def other_layers(self) -> list[Attention]:
        """Those whose tiles it recomputes too."""
        return []

    def with_outputs(self: R, change: Callable[[Tensor], Tensor]) -> R:
        changed = copy.copy(self)
        vars(changed).update({name: change(getattr(self, name)) for name in self.outputs})
        return changed

    def focused_on(self, chosen: Bool[Tensor, "batch query"], attention: Attention) -> "Reduction":
        """What to compare on these rows: this one, or a new one that the kernels have yet to fill."""
        return self

    def on_rows(self: R, rows: ChosenRows, part: Attention) -> R:
        """The same results, as a reduction over `part`, which holds only these rows."""

        def cut(table: Tensor) -> Tensor:
            own = rows.of(table.movedim(self._query_dim, 1))
            return part.visibility.without_padding(own, "query_real").movedim(1, self._query_dim)

        return self.with_outputs(cut)

    def on_heads(self: R, heads: slice) -> R:
        """One that fills these heads' part of the outputs, from tiles that hold only them."""
        dim = self.head_dim
        assert dim is not None
        return self.with_outputs(lambda table: table.narrow(dim, heads.start, heads.stop - heads.start))

    def agrees_with(self, twin: Any) -> bool:
        return all(nearly_equal(getattr(self, name), getattr(twin, name)) for name in self.outputs)


def nearly_equal(a: Tensor, b: Tensor) -> bool:
    """To 1e-4 on average, and to 1e-2 of the largest entry everywhere."""
    error, size = (a - b).abs(), b.abs()
    return bool((error.mean() <= 1e-4 * size.mean() + 1e-7) & (error.max() <= 1e-2 * size.max() + 1e-6))


def zeros(attention: Attention, *shape: int) -> Float[Tensor, "..."]:
    return torch.zeros(shape, dtype=attention.dtype, device=attention.device)


class ColumnSums(Reduction):
    """The attention that each key receives, under each of several sets of weights on the rows."""

    outputs = ("sums",)
    head_dim = 2

    def __init__(self, attention: Attention, weights: Float[Tensor, "batch set query"]) -> None:
        batch, heads, _, keys = attention.shape
        self.weights = upload(weights, attention.device).to(attention.dtype)
        self.sums = zeros(attention, batch, weights.shape[1], heads, keys)

    def features(self) -> set[str]:
        return {"several sets"} if self.weights.shape[1] > 1 else set()

    def focused_on(self, chosen: Bool[Tensor, "batch query"], attention: Attention) -> Reduction:
        # Its sums mix all the rows, so the others must weigh nothing.
        noise = torch.from_numpy(uniform(np.arange(self.weights.numel()))).view(self.weights.shape)
        return ColumnSums(attention, noise * chosen[:, None])

    def on_rows(self, rows: ChosenRows, part: Attention) -> "ColumnSums":
        cut = copy.copy(self)
        cut.weights = rows.of(self.weights, 2)
        return cut

    def add(self, tile: Tile) -> None:
        by_head = tile.of_rows(self.weights.mT).mT[:, None] @ tile.pattern
        tile.add_to_keys(self.sums.movedim(3, 1), by_head.permute(0, 3, 2, 1))


class RowEntropy(Reduction):
    outputs = ("entropy",)
    _query_dim = 2
    head_dim = 1

    def __init__(self, attention: Attention) -> None:
        self.entropy = zeros(attention, *attention.shape[:3])

    def add(self, tile: Tile) -> None:
        tile.add_to_rows(self.entropy.mT, tile.entropy.mT)


class RowMass(Reduction):
    outputs = ("mass",)
    _query_dim = 2
    head_dim = 1

    def __init__(self, attention: Attention) -> None:
        self.mass = zeros(attention, *attention.shape[:3])

    def add(self, tile: Tile) -> None:
        tile.add_to_rows(self.mass.mT, tile.pattern.sum(-1).mT)


class WalkProducts(Reduction):
    """Per row, the walk's squared norm and its inner product with the previous layer's walk."""

    outputs: tuple[str, ...] = ("square", "overlap")
    _previous_weights: Weights | None = None
    _previous_walks: Blocks | None = None

    def __init__(
        self,
        attention: Attention,
        previous: "WalkProducts | None",
        keep: bool,
        places: Int[Tensor, "key"] | None = None,
    ) -> None:
        """Where eviction has left the layers other tokens, `places` has each key's among the previous one's, or -1."""
        batch, _, queries, self.key_count = attention.shape
        self.places = None if places is None else upload(places, attention.device)
        self.square = zeros(attention, batch, queries)
        self.overlap = zeros(attention, batch, queries)
        # Only what the next layer needs, so that no chain of layers stays alive.
        self.previous = None if previous is None else previous.kept
        self.kept: Tensor | Attention | None = attention if keep else None
        shape = batch, queries, self.key_count
        fits = math.prod(shape) <= KEPT_WALK_ELEMENTS * (1 if self.square.is_cpu else 2)
        if keep and attention.edges is None and (fits or attention.is_given):
            self.kept = zeros(attention, *shape)
            self.outputs += ("kept",)

    def features(self) -> set[str]:
        if self.places is not None:
            return {"walk over other keys"}
        if isinstance(self.previous, Tensor):
            is_here = (self.previous.device, self.previous.dtype) == (self.square.device, self.square.dtype)
            return {"kept walk" if is_here else "kept walk elsewhere"}
        return set() if self.previous is None else {"recomputed walk"}

    def other_layers(self) -> list[Attention]:
        return [self.previous] if isinstance(self.previous, Attention) else []

    def on_rows(self, rows: ChosenRows, part: Attention) -> "WalkProducts":
        cut = super().on_rows(rows, part)
        if (previous := self.previous) is not None:
            cut.previous = rows.of(previous) if isinstance(previous, Tensor) else rows.attention(previous)
        return cut

    def finish(self) -> None:
        self._previous_walks = None

    def walk_to_keep(self) -> Float[Tensor, "batch query key"] | None:
        """Where to store the walk for the next layer, if it is wanted there and fits the budget."""
        return self.kept if isinstance(self.kept, Tensor) else None

    def add(self, tile: Tile) -> None:
        tile.add_to_rows(self.square, tile.walk.square().sum(-1))
        if (kept := self.walk_to_keep()) is not None:
            tile.put(kept, tile.walk)
        if self.previous is None:
            return
        if isinstance(tile, EdgeTile):
            assert isinstance(self.previous, Attention)
            self._previous_weights = self._previous_weights or pair_weights(self.previous)
            other = edge_tile(self.previous, self._previous_weights, *tile.triples).walk
            tile.add_to_rows(self.overlap, (tile.walk * other).sum(-1))
            return
        if isinstance(self.previous, Tensor):
            other = self.previous[tile.batch, tile.rows]
            first, count = 0, other.shape[-1]
        else:
            self._previous_walks = self._previous_walks or recomputed_walk(self.previous)
            other, other_keys = self._previous_walks.rows_of(tile)
            first, count = other_keys.start, self.previous.shape[-1]
        if self.places is not None:
            places = self.places[tile.keys] - first
            inside = places.clamp(0, other.shape[-1] - 1)
            theirs = other.to(tile.walk)[..., inside] * (inside == places)
            self.overlap[tile.batch, tile.rows] = (tile.walk * theirs).sum(-1)
            return
        # Sliding and full layers hold different numbers of keys; both end at the newest token.
        other_start = first + self.key_count - count
        start = max(tile.keys.start, other_start)
        stop = min(tile.keys.stop, other_start + other.shape[-1])
        mine = tile.walk[..., start - tile.keys.start : stop - tile.keys.start]
        theirs = other[..., start - other_start : stop - other_start].to(mine)
        self.overlap[tile.batch, tile.rows] = (mine * theirs).sum(-1)


class MessageGain(Reduction):
    """Per row, sum_j A_ij norm(x_j O_ij)^2. The Grams hold any value scale, and a gate is one number for each head."""

    outputs = ("gain",)

    def __init__(
        self,
        attention: Attention,
        grams: Float[Tensor, "batch key head head"],
        gate: Float[Tensor, "batch query head 1"] | None = None,
    ) -> None:
        batch, _, queries, _ = attention.shape
        self.grams = grams
        self.scales = Scales(gate)
        self.gain = zeros(attention, batch, queries)

    def features(self) -> set[str]:
        return self.scales.features

    def on_rows(self, rows: ChosenRows, part: Attention) -> "MessageGain":
        cut = super().on_rows(rows, part)
        cut.scales = take(self.scales, {"query": rows})
        return cut

    @cached_property
    def _pairs(self) -> Float[Tensor, "batch key head step"]:
        return _by_pairs(self.grams)

    def add(self, tile: Tile) -> None:
        is_fused = not self.gain.is_cpu or self.grams.shape[2] <= _MOST_FUSED_CPU_HEADS
        mix = _fused_squares if is_fused else _mixed_squares
        squares = mix(self.scales.times(tile, tile.pattern), tile.of_keys(self._pairs).movedim(1, 3))
        tile.add_to_rows(self.gain, (squares / above_zero(tile.walk)).sum(-1) / tile.pattern.shape[1] ** 2)


class Spread(Reduction):
    """Per row, sum_j A_ij norm(x_i - x_j)^2. `x` is in the model's own dtype, and zero at padding."""

    outputs = ("spread",)
    _blocks: Blocks | None = None

    def __init__(self, attention: Attention, x: Float[Tensor, "batch key d"]) -> None:
        batch, _, queries, _ = attention.shape
        self.x = x
        self._visibility = attention.visibility
        self.spread = zeros(attention, batch, queries)

    @cached_property
    def centred(self) -> tuple[Float[Tensor, "batch key d"], Float[Tensor, "batch key"]]:
        """x less its mean, and the squared norms of that. It keeps the digits of differences between like tokens."""
        mean = self.x.mean(1, keepdim=True, dtype=self.spread.dtype)
        if self._visibility.padded:
            real = self._visibility.on(self.x.device, "key_real")
            mean *= real.shape[1] / real.sum(1).clamp(min=1)[:, None, None]
        x = self.x - mean
        return x, torch.linalg.vector_norm(x, dim=-1).square()

    @cached_property
    def _queries(self) -> tuple[Tensor, Tensor]:
        x, square = self.centred
        if self._visibility.own_keys is None:
            return x[:, self._visibility.offset :], square[:, self._visibility.offset :]
        own = torch.arange(len(x), device=x.device)[:, None], self._visibility.on(x.device, "own")
        return x[own], square[own]

    def on_rows(self, rows: ChosenRows, part: Attention) -> "Spread":
        cut = super().on_rows(rows, part)
        cut._visibility = part.visibility
        vars(cut).pop("_queries", None)
        return cut

    def add(self, tile: Tile) -> None:
        distances_in = partial(_distances, *self._queries, *self.centred)
        if isinstance(tile, EdgeTile):
            distances = distances_in(tile)
        else:
            self._blocks = self._blocks or Blocks(tile.attention, distances_in)
            distances, keys = self._blocks.rows_of(tile)
            distances = distances[..., tile.keys.start - keys.start : tile.keys.stop - keys.start]
        tile.add_to_rows(self.spread, (tile.walk * distances).sum(-1))

    def finish(self) -> None:
        self._blocks = None


def _distances(
    own_x: Tensor, own_square: Tensor, x: Tensor, square: Tensor, tile: Tile
) -> Float[Tensor, "b r c"]:
    """norm(x_i - x_j)^2, from the queries' states and squared norms, and the keys'."""
    products = inner_products(tile.of_rows(own_x), tile.of_keys(x)).mul_(-2)
    return products.add_(tile.of_rows(own_square)[..., None]).add_(tile.of_keys(square)[:, None]).relu_()


def squared_messages(
    tile: Tile, grams: Float[Tensor, "batch key head head"], weights: Float[Tensor, "b head r c"]
) -> Float[Tensor, "b r c"]:
    """norm(sum_h weights^h_ij m^h_j)^2, from the Gram matrices of each key's messages m."""
    return _mixed_squares(weights, _by_pairs(tile.of_keys(grams)).movedim(1, 3))


def _by_pairs(grams: Float[Tensor, "batch key head head"]) -> Float[Tensor, "batch key head step"]:
    """The sum of the entries for each of the `HeadPairs`. The keys are side by side in memory, as a tile's are."""
    pairs = head_pairs(grams.shape[2], grams.device)
    entries = grams.flatten(2).mT.index_select(1, pairs.places.flatten()).unflatten(1, pairs.places.shape)
    return (entries * pairs.counts[..., None]).movedim(3, 1)


def _mixed_squares(
    weights: Float[Tensor, "b head r c"], pairs: Float[Tensor, "b head step c"]
) -> Float[Tensor, "b r c"]:
    """sum_ab w_a w_b G_ab. Every step is elementwise along the keys, so the tile is never transposed."""
    heads, steps = pairs.shape[1:3]
    ring = weights.index_select(1, torch.arange(heads + steps - 1, device=weights.device) % heads)
    sums = weights * pairs[:, :, :1]
    # vmap has no rule for the form that works in place.
    add_product = Tensor.addcmul_ if are_untracked(sums) else Tensor.addcmul
    for step in range(1, steps):
        sums = add_product(sums, ring[:, step : step + heads], pairs[:, :, step, None])
    return sums.mul_(weights).sum(1)


_fused_squares = fusable(_mixed_squares)


class RowSums(Reduction):
    """Per row, the sum of `terms(tile)`, which is `[b, r, *shape]`."""

    def __init__(self, attention: Attention, terms: Callable[[Tile], Tensor], *shape: int) -> None:
        batch, _, queries, _ = attention.shape
        self.terms = terms
        self.sums = zeros(attention, batch, queries, *shape)

    def add(self, tile: Tile) -> None:
        tile.add_to_rows(self.sums, self.terms(tile).to(self.sums.dtype).to(self.sums.device))


class LogitRange(Reduction):
    """Per row and head: two ends whose sum is the range of the log-attention, and the number of keys."""

    def __init__(self, attention: Attention) -> None:
        batch, heads, queries, _ = attention.shape
        self.ends = zeros(attention, batch, queries, 2, heads).fill_(torch.finfo(attention.dtype).min)
        self.keys = zeros(attention, batch, queries, heads)

    def add(self, tile: Tile) -> None:
        lowest = torch.finfo(self.ends.dtype).min
        attention, allowed = tile.attention, tile.allowed
        # A softmax shifts all of a row's scores alike, so they have the same range as its logs.
        is_softmax = (
            attention.given_pattern is None and attention.edges is None and not attention.pattern_rewrites
        )
        logs = tile.scores if is_softmax else torch.where(allowed, tile.log_pattern, lowest)
        least = (logs + torch.where(allowed, 0, torch.inf).to(logs)).amin(-1)
        tile.raise_rows(self.ends, torch.stack([logs.amax(-1).mT, -least.mT], 2))
        tile.add_to_rows(self.keys, allowed.sum(-1).expand_as(least).mT.to(self.keys.dtype))
