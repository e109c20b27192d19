"""What one pass over the tiles can collect.

A `Reduction` is shown each tile in turn and adds what it needs to a table with one entry for each row or key. So its
memory is linear in the number of tokens, though it has seen every edge. Statistics are built from these tables.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.engine.compiling import fusable
from headwalk.engine.scales import Scales
from headwalk.engine.sparse import Weights, pair_weights
from headwalk.engine.tiles import EdgeTile, Tile, edge_tile, mix_values, top_columns, with_k_converted
from headwalk.record import Attention, upload
from headwalk.record.axes import take
from headwalk.record.hashing import uniform
from headwalk.record.reindexing import ChosenRows
from headwalk.transport.ov import head_pairs, head_squares
from headwalk.transport.precision import above_zero
from headwalk.transport.products import inner_products

# A walk of up to this many entries, or twice that off the CPU, is kept for the next layer, not recomputed there.
KEPT_WALK_ELEMENTS = 2**23
_KEY_BITS = 32
R = TypeVar("R", bound="Reduction")


class Reduction(ABC):
    """Something summed over a call's tiles, in memory linear in the tokens.

    A statistic adds one to the `Sweep`, and reads its `outputs` once that has run. `add` is the PyTorch path.
    A fused kernel that lists the class in its `Support` writes the same outputs directly.
    """

    outputs: tuple[str, ...] = ()
    # Where the queries run in each output.
    _query_dim = 1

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

    def __init__(self, attention: Attention) -> None:
        self.entropy = zeros(attention, *attention.shape[:3])

    def add(self, tile: Tile) -> None:
        tile.add_to_rows(self.entropy.mT, tile.entropy.mT)


class RowMass(Reduction):
    outputs = ("mass",)
    _query_dim = 2

    def __init__(self, attention: Attention) -> None:
        self.mass = zeros(attention, *attention.shape[:3])

    def add(self, tile: Tile) -> None:
        tile.add_to_rows(self.mass.mT, tile.pattern.sum(-1).mT)


class WalkProducts(Reduction):
    """Per row, the walk's squared norm and its inner product with the previous layer's walk."""

    outputs: tuple[str, ...] = ("square", "overlap")
    _previous_weights: Weights | None = None

    def __init__(self, attention: Attention, previous: "WalkProducts | None", keep: bool) -> None:
        batch, _, queries, self.key_count = attention.shape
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
            other_start = self.key_count - other.shape[-1]
        else:
            self.previous = with_k_converted(self.previous)
            other_tile = Tile(self.previous, tile.batch, tile.rows)
            other = other_tile.walk
            other_start = other_tile.keys.start + self.key_count - self.previous.shape[-1]
        # Sliding and full layers hold different numbers of keys; both end at the newest token.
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
        squares = _mixed_squares(
            self.scales.times(tile, tile.pattern), tile.of_keys(self._pairs).movedim(1, 3)
        )
        tile.add_to_rows(self.gain, (squares / above_zero(tile.walk)).sum(-1) / tile.pattern.shape[1] ** 2)


class Spread(Reduction):
    """Per row, sum_j A_ij norm(x_i - x_j)^2. `x` is in the model's own dtype, and zero at padding."""

    outputs = ("spread",)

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
    def _queries(self) -> list[Tensor]:
        if self._visibility.own_keys is None:
            return [table[:, self._visibility.offset :] for table in self.centred]
        inputs = torch.arange(len(self.x), device=self.x.device)[:, None]
        return [table[inputs, self._visibility.on(table.device, "own")] for table in self.centred]

    def on_rows(self, rows: ChosenRows, part: Attention) -> "Spread":
        cut = super().on_rows(rows, part)
        cut._visibility = part.visibility
        vars(cut).pop("_queries", None)
        return cut

    def add(self, tile: Tile) -> None:
        (x, square), (own_x, own_square) = self.centred, self._queries
        distance = tile.of_rows(own_square)[..., None] + tile.of_keys(square)[:, None]
        distance.sub_(inner_products(tile.of_rows(own_x), tile.of_keys(x)), alpha=2)
        tile.add_to_rows(self.spread, distance.clamp_(min=0).mul_(tile.walk).sum(-1))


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


@fusable
def _mixed_squares(
    weights: Float[Tensor, "b head r c"], pairs: Float[Tensor, "b head step c"]
) -> Float[Tensor, "b r c"]:
    heads, steps = pairs.shape[1:3]
    ring = weights[:, torch.arange(heads + steps - 1, device=weights.device) % heads]
    sums = weights * pairs[:, :, :1]
    for step in range(1, steps):
        sums.addcmul_(ring[:, step : step + heads], pairs[:, :, step, None])
    return sums.mul_(weights).sum(1)


class RowSums(Reduction):
    """Per row, the sum of `terms(tile)`, which is `[b, r, *shape]`."""

    def __init__(self, attention: Attention, terms: Callable[[Tile], Tensor], *shape: int) -> None:
        batch, _, queries, _ = attention.shape
        self.terms = terms
        self.sums = zeros(attention, batch, queries, *shape)

    def add(self, tile: Tile) -> None:
        tile.add_to_rows(self.sums, self.terms(tile).to(self.sums.dtype).to(self.sums.device))


class LogitRange(Reduction):
    """Per row and head: the highest log-attention, minus the lowest, and the number of keys."""

    def __init__(self, attention: Attention) -> None:
        batch, heads, queries, _ = attention.shape
        self.ends = zeros(attention, batch, queries, 2, heads).fill_(torch.finfo(attention.dtype).min)
        self.keys = zeros(attention, batch, queries, heads)

    def add(self, tile: Tile) -> None:
        lowest = torch.finfo(self.ends.dtype).min
        allowed = tile.allowed.expand(tile.pattern.shape)
        ends = [torch.where(allowed, sign * tile.log_pattern, lowest).amax(-1).mT for sign in (1, -1)]
        tile.raise_rows(self.ends, torch.stack(ends, 2))
        tile.add_to_rows(self.keys, allowed.sum(-1).mT.to(self.keys.dtype))


class Span:
    """One set of keys, laid out so that a tile multiplies only the columns that some input has in it."""

    def __init__(self, keys: Bool[Tensor, "batch key"], device: torch.device) -> None:
        columns = keys.any(0).nonzero()[:, 0]
        first, stop = (int(columns[0]), int(columns[-1]) + 1) if len(columns) else (0, 0)
        # Copying scattered columns out of a tile pays only if that leaves out most of them.
        self._is_run = 4 * len(columns) >= stop - first
        self._columns = torch.arange(first, stop, device="cpu") if self._is_run else columns
        self._first = first
        self._device = device
        self.keys = upload(keys, device)

    @cached_property
    def _index(self) -> Int[Tensor, "column"]:
        return upload(self._columns, self._device)

    def columns_of(self, table: Tensor, dim: int, part: slice = slice(None), start: int = 0) -> Tensor:
        """A part of the span's columns, from a table whose keys run along `dim` and begin at key `start`."""
        low, high, _ = part.indices(len(self._columns))
        if self._is_run:
            return table.narrow(dim, self._first + low - start, high - low)
        index = self._index[part] - start if start else self._index[part]
        table = table.movedim(dim, -1)
        return table.gather(-1, index.expand(*table.shape[:-1], -1)).movedim(-1, dim)

    def part_in(self, keys: slice) -> slice:
        return slice(*self._columns.numpy().searchsorted([keys.start, keys.stop]).tolist())


class SpanReads(Reduction):
    """Per row and head: the attention on a span, and the squared norm of what its keys write, given W_O's Grams."""

    def __init__(
        self,
        attention: Attention,
        span: Span,
        v: Float[Tensor, "batch group key d"],
        grams: Float[Tensor, "head d d"] | None,
        gate: Float[Tensor, "batch query head #d"] | None = None,
    ) -> None:
        batch, heads, queries, _ = attention.shape
        self._span = span
        self._grams = grams
        self._is_sparse = attention.edges is not None
        self._gate = gate
        self.mass = zeros(attention, batch, queries, heads)
        # A sparse layer's tiles hold parts of rows, whose vectors must be added up before their norm is taken.
        self._sums = zeros(attention, batch, queries, heads, v.shape[3] if self._is_sparse else 1)
        inside = span.keys
        if not self._is_sparse:
            inside = span.columns_of(inside, 1)
            v = span.columns_of(v, 2)
        self._inside = inside.to(attention.dtype)
        self._v = v if grams is None else v.where(inside[:, None, :, None], 0).to(attention.dtype)

    def add(self, tile: Tile) -> None:
        if isinstance(tile, EdgeTile):
            pattern = tile.pattern
            inside = tile.of_keys(self._inside)
            v = tile.of_keys(self._v.transpose(1, 2)).transpose(1, 2)
        else:
            part = self._span.part_in(tile.keys)
            if part.start == part.stop:
                return
            pattern = self._span.columns_of(tile.pattern, 3, part, tile.keys.start)
            inside = self._inside[tile.batch, part]
            v = self._v[tile.batch, :, part]
        tile.add_to_rows(self.mass, (pattern.flatten(1, 2) @ inside[..., None]).view(pattern.shape[:3]).mT)
        if self._grams is not None:
            z = mix_values(pattern, v)
            z = z if self._gate is None else z * tile.of_rows(self._gate).transpose(1, 2)
            tile.add_to_rows(
                self._sums,
                (z if self._is_sparse else head_squares(z, self._grams)[..., None]).transpose(1, 2),
            )

    @property
    def write(self) -> Float[Tensor, "batch head query"]:
        if self._is_sparse and self._grams is not None:
            return head_squares(self._sums.transpose(1, 2), self._grams).sqrt()
        return self._sums[..., 0].mT.sqrt()


class TopKeys(Reduction):
    """Each row's most-attended key: the first, among equals."""

    def __init__(self, attention: Attention) -> None:
        batch, heads, queries, _ = attention.shape
        # An attention's bits and then its key's, counted down, so that one maximum follows both across tiles.
        self._codes = torch.zeros(batch, queries, heads, dtype=torch.long, device=attention.device)
        self._numbers = torch.arange(attention.shape[3], device=attention.device).expand(batch, -1)

    def add(self, tile: Tile) -> None:
        pattern = tile.pattern
        column = top_columns(pattern)
        highest = pattern.gather(3, column[..., None])[..., 0]
        key = column + tile.of_keys(self._numbers)[:, :1, None]
        codes = (highest.float().view(torch.int32).long() << _KEY_BITS) - key
        tile.raise_rows(self._codes, codes.mT)

    def are_in(self, keys: Bool[Tensor, "batch key"]) -> Bool[Tensor, "batch head query"]:
        """False for a row with no attention at all."""
        top = (-self._codes % 2**_KEY_BITS).flatten(1)
        return (keys.gather(1, top).view_as(self._codes) & (self._codes > 0)).mT
