"""A tile is a few whole rows of attention, for all heads.

A record holds the recipe for its pattern: q, k, the mask and any edits. A `Tile` works out from that recipe whichever
of its parts is asked for, such as scores, pattern or walk, and only once. `tiles` covers a call with tiles of bounded
size. An `EdgeTile` gives a sparse layer's edges the same shape, so that most code serves both kinds of layer.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.softmax import capped, masked, softmax_beside_sinks, softmax_entropy
from headwalk.engine.sparse import Weights, edited_logs, is_scored, pair_weights, still_kept
from headwalk.record import Attention, EdgeSet, Rewrite, upload
from headwalk.record.attention import edges_in
from headwalk.transport.precision import at_least_fp32
from headwalk.transport.products import ROUND_SIZE, are_untracked, inner_products, laid_out

# Entries in a tile: about a CPU's share of cache, and enough to keep an accelerator busy.
CPU_TILE_ELEMENTS = 2**20
ACCELERATOR_TILE_ELEMENTS = 2**25
# Short causal inputs still get several tiles, so that most of the masked half is skipped.
MAX_CPU_TILE_ROWS = 128
MIN_TILE_ROWS = 32
_MIN_HEAD_ROWS = 384
MAX_BUDGETS = 3
EDGES_PER_TILE = 2**15
# A long causal input's tiles have no more different widths than this.
_MOST_WIDTHS = 32
# The parts of a recipe that can be split by head without more ado.
_ALIKE_FOR_HEADS = {"q", "k", "scale", "softcap", "before", "after", "own_keys"}


def _keys_for(attention: Attention, batch: slice, rows: slice) -> slice:
    """Those that the rows may see. Some more may follow them, so that a CPU's products have few shapes to prepare."""
    visibility = attention.visibility
    span = visibility.key_span(rows, batch)
    step = 2 ** ((attention.shape[3] - 1) // _MOST_WIDTHS).bit_length()
    is_thin = rows.stop - rows.start < ROUND_SIZE
    if step <= ROUND_SIZE or is_thin or span.start or attention.device.type != "cpu":
        return span
    return slice(0, min(-(-span.stop // step) * step, attention.shape[3]))


class Tile:
    """Some rows of some inputs' attention, for all heads, computed from the recipe in `Attention`.

    `tiles` makes them, and each reduction reads the parts that it needs. A part is computed once.
    """

    def __init__(self, attention: Attention, batch: slice, rows: slice, keys: slice | None = None) -> None:
        self.attention = attention
        self.batch = batch
        self.rows = rows
        self.keys = keys or _keys_for(attention, batch, rows)
        self._has_own_keys = keys is None

    # Reductions reach per-token tables, `[batch, token, ...]`, only through these methods.
    def of_rows(self, table: Tensor) -> Tensor:
        # With a cache, a table of all tokens would give the wrong rows.
        assert table.shape[1] == self.attention.visibility.query_real.shape[1], (
            "of_rows takes [batch, query, ...]"
        )
        return table[self.batch, self.rows]

    def of_keys(self, table: Tensor) -> Tensor:
        return table[self.batch, self.keys]

    def add_to_rows(self, table: Tensor, values: Tensor) -> None:
        table[self.batch, self.rows].add_(values)

    def add_to_keys(self, table: Tensor, values: Tensor) -> None:
        table[self.batch, self.keys].add_(values)

    def raise_rows(self, table: Tensor, values: Tensor) -> None:
        table[self.batch, self.rows] = torch.maximum(self.of_rows(table), values)

    def put(self, whole: Tensor, part: Tensor) -> None:
        """Write into a `[batch, ..., query, key]` tensor."""
        whole[self.batch, ..., self.rows, self.keys] = part

    def _cut(self, whole: Float[Tensor, "batch head query key"]) -> Float[Tensor, "b head r c"]:
        return whole[self.batch, :, self.rows, self.keys].to(self.attention.dtype)

    @cached_property
    def _is_plain_band(self) -> bool:
        visibility = self.attention.visibility
        is_band = visibility.irregular is None and not self.attention.masked and self._has_own_keys
        if not is_band or visibility.packing is not None or visibility.own_keys is not None:
            return False
        # Most tiles of a padded batch hold no padding.
        return not visibility.padded or bool(
            visibility.query_real[self.batch, self.rows].all()
            and visibility.key_real[self.batch, self.keys].all()
        )

    def _without(self, sets: tuple[EdgeSet, ...], edges: Bool[Tensor, "b h r c"]) -> Tensor:
        return edges & ~edges_in(sets, self.batch, self.rows, self.keys, edges.device) if sets else edges

    @cached_property
    def _unmasked(self) -> Bool[Tensor, "b h r c"]:
        visible = self.attention.visibility.allowed(self.batch, self.rows, self.keys, self.attention.device)
        return self._without(self.attention.masked, visible)

    @cached_property
    def allowed(self) -> Bool[Tensor, "b h r c"]:
        """The edges that enter the softmax."""
        return is_scored(self.scores) if self.attention.score_rewrites else self._unmasked

    @cached_property
    def _undropped(self) -> Bool[Tensor, "b h r c"]:
        return self._without(self.attention.dropped, self.allowed)

    @cached_property
    def kept(self) -> Bool[Tensor, "b h r c"]:
        """The edges that are still there after the softmax."""
        kept = self._undropped
        return still_kept(kept, self._softmax, self.pattern) if self.attention.pattern_rewrites else kept

    def _cut_from_whole_rows(
        self, part: Callable[["Tile"], Tensor], fill: float
    ) -> Float[Tensor, "b head r c"]:
        """An edit's method is promised whole rows, whichever keys this tile was asked for."""
        pieces = []
        for start in range(self.rows.start, self.rows.stop, MAX_CPU_TILE_ROWS):
            whole = Tile(
                self.attention, self.batch, slice(start, min(start + MAX_CPU_TILE_ROWS, self.rows.stop))
            )
            margins = whole.keys.start, self.attention.shape[3] - whole.keys.stop
            pieces.append(pad(part(whole), margins, value=fill)[..., self.keys].contiguous())
        return torch.cat(pieces, 2)

    def products(self, softcap: float | None = None) -> Float[Tensor, "b head r c"]:
        """q.k times the scale, and under the soft cap if one is given."""
        attention = self.attention
        assert attention.q is not None and attention.k is not None
        q = at_least_fp32(attention.q[self.batch, :, self.rows]) * attention.scale
        k = attention.k[self.batch, :, self.keys].to(q.dtype)
        batch, heads, rows, size = q.shape
        grouped = q.reshape(batch * k.shape[1], -1, size)
        products = inner_products(grouped, k.flatten(0, 1)).view(batch, heads, rows, -1)
        return products if softcap is None else capped(products, softcap)

    @cached_property
    def scores(self) -> Float[Tensor, "b head r c"]:
        """The final scores. Masked ones hold the lowest finite number, so that 0 * score is 0."""
        attention = self.attention
        lowest = torch.finfo(attention.dtype).min
        if attention.score_rewrites and not self._has_own_keys:
            return self._cut_from_whole_rows(lambda tile: tile.scores, lowest)
        if attention.given_scores is not None:
            scores = self._cut(attention.given_scores).clamp(min=lowest)
        else:
            scores = self.products(attention.softcap)
            if attention.bias is not None:
                scores = scores + self._cut(attention.bias)
        if attention.block_scores is not None:
            scores = attention.block_scores.over(scores, self.batch, self.rows, self.keys)
        if attention.row_scale is not None:
            scores = (scores * attention.row_scale[self.batch, :, self.rows, None]).clamp(min=lowest)
        if self._is_plain_band:
            for edge in self._band_edges():
                outside = ~attention.visibility.band(self.rows, edge, attention.device)
                columns = slice(edge.start - self.keys.start, edge.stop - self.keys.start)
                scores[..., columns].masked_fill_(outside, lowest)
        else:
            scores = masked(scores, self._unmasked)
        for rewrite in attention.score_rewrites:
            scores = self._rewritten(rewrite, "scores", scores, is_scored(scores))
        return scores

    def _rewritten(
        self, rewrite: Rewrite, part: str, old: Float[Tensor, "b head r c"], mask: Tensor
    ) -> Float[Tensor, "b head r c"]:
        chosen = rewrite.edges.rows[self.batch, :, self.rows, None]
        if not chosen.any():
            return old
        if rewrite.lender is None:
            return rewrite.of_tile(old, mask, self.batch, self.rows, self.keys)
        lent = getattr(Tile(rewrite.lender, self.batch, self.rows), part)
        return torch.where(upload(chosen, old.device), lent.to(old.dtype), old)

    def _band_edges(self) -> list[slice]:
        """The key ranges in which some of the tile's rows fall outside the band."""
        visibility = self.attention.visibility
        keys = self.keys
        first, last = self.rows.start + visibility.offset, self.rows.stop - 1 + visibility.offset
        edges = []
        if visibility.before is not None:
            edges.append(slice(keys.start, min(keys.stop, last - visibility.before)))
        if visibility.after is not None:
            edges.append(slice(max(keys.start, first + visibility.after + 1), keys.stop))
        return [edge for edge in edges if edge.start < edge.stop]

    def _normalise(self, log: bool) -> Float[Tensor, "b head r c"]:
        if (sinks := self.attention.sink_logits) is not None:
            return softmax_beside_sinks(self.scores, sinks.to(self.scores), log)
        # Each of these is one loop already, which compiling does not speed up.
        return self.scores.log_softmax(-1) if log else self.scores.softmax(-1)

    @cached_property
    def _softmax(self) -> Float[Tensor, "b head r c"]:
        given = self.attention.given_pattern
        pattern = self._normalise(log=False) if given is None else self._cut(given)
        if self._is_plain_band and not self.attention.dropped:
            return pattern
        # A product is several times as fast, but would let NaN through from given padding, or back from a gradient.
        if given is None and pattern.is_cpu and are_untracked(pattern):
            return pattern.mul_(self._undropped)
        return torch.where(self._undropped, pattern, 0)

    @cached_property
    def pattern(self) -> Float[Tensor, "b head r c"]:
        """Attention before dropout. Padding rows and keys are zero."""
        if self.attention.pattern_rewrites and not self._has_own_keys:
            return self._cut_from_whole_rows(lambda tile: tile.pattern, 0)
        pattern = self._softmax
        for rewrite in self.attention.pattern_rewrites:
            kept = still_kept(self._undropped, self._softmax, pattern)
            pattern = self._rewritten(rewrite, "pattern", pattern, kept)
        return pattern

    @cached_property
    def log_pattern(self) -> Float[Tensor, "b head r c"]:
        """Finite everywhere, and right where the pattern underflows. Meaningless outside `kept`."""
        logs = self._log_softmax()
        return edited_logs(logs, self._softmax, self.pattern) if self.attention.pattern_rewrites else logs

    def _log_softmax(self) -> Float[Tensor, "b head r c"]:
        attention = self.attention
        if attention.given_pattern is None:
            return self._normalise(log=True)
        tiny = torch.finfo(attention.given_pattern.dtype).tiny
        direct = self._softmax.log().clamp(min=torch.finfo(attention.dtype).min)
        if attention.given_scores is None and attention.q is None:
            return direct
        # A small entry is an underflow only if the scores make it small too; otherwise a hook set it.
        from_scores = self._normalise(log=True)
        return torch.where((self._softmax < tiny) & (from_scores.exp() < tiny), from_scores, direct)

    @property
    def entropy(self) -> Float[Tensor, "b head r"]:
        attention = self.attention
        is_softmax = attention.given_pattern is None and attention.edges is None
        if is_softmax and not attention.dropped and not attention.pattern_rewrites:
            return softmax_entropy(self.scores, self.pattern)
        return -(self.pattern * self.log_pattern).sum(-1)

    @cached_property
    def head_logs(self) -> Float[Tensor, "b head r c"]:
        """`log_pattern`, with the lowest finite number wherever a head has no edge."""
        return self.log_pattern.masked_fill(~self.kept, torch.finfo(self.attention.dtype).min)

    @cached_property
    def is_edge(self) -> Bool[Tensor, "b r c"]:
        """Whether any head has this edge."""
        if self.attention.is_given:
            return self.head_logs.amax(1) > torch.finfo(self.attention.source.dtype).min / 2
        return self.kept.any(1)

    @cached_property
    def walk(self) -> Float[Tensor, "b r c"]:
        return self.pattern.mean(1)

    @cached_property
    def shares(self) -> Float[Tensor, "b head r c"]:
        """Each head's share of an edge's attention, right even where that underflows."""
        return self.head_logs.softmax(1)


class EdgeTile(Tile):
    """Some of a sparse layer's edges, each laid out as an input with one row and one key."""

    def __init__(
        self, attention: Attention, weights: Weights, inputs: Tensor, receivers: Tensor, senders: Tensor
    ) -> None:
        self.attention = attention
        self.triples = (inputs, receivers, senders)
        self._rows = (inputs, receivers)
        self._keys = (inputs, senders)
        vars(self).update({name: part[..., None, None] for name, part in weights._asdict().items()})

    def of_rows(self, table: Tensor) -> Tensor:
        return table[self._rows][:, None]

    def of_keys(self, table: Tensor) -> Tensor:
        return table[self._keys][:, None]

    def add_to_rows(self, table: Tensor, values: Tensor) -> None:
        table.index_put_(self._rows, values[:, 0], accumulate=True)

    def add_to_keys(self, table: Tensor, values: Tensor) -> None:
        table.index_put_(self._keys, values[:, 0], accumulate=True)

    def raise_rows(self, table: Tensor, values: Tensor) -> None:
        rows = self._rows[0] * table.shape[1] + self._rows[1]
        flat = values.flatten(1)
        table.view(-1, flat.shape[1]).scatter_reduce_(0, rows[:, None].expand_as(flat), flat, "amax")

    def put(self, whole: Tensor, part: Tensor) -> None:
        whole.movedim((-2, -1), (1, 2))[self.triples] = part[..., 0, 0]


def edge_tile(attention: Attention, weights: Weights, *triples: Tensor) -> EdgeTile:
    """The tile of these inputs, receivers and senders, given `pair_weights`. It is zero where there is no edge."""
    assert attention.edges is not None
    places = attention.edges.pairs.find(*triples)[0]
    parts = (pad(part, (0, 0, 0, 1))[places].to(triples[0].device) for part in weights)
    return EdgeTile(attention, Weights(*parts), *triples)


def mix_values(
    pattern: Float[Tensor, "b head r c"], values: Float[Tensor, "b group c d"]
) -> Float[Tensor, "b head r d"]:
    batch, heads, rows, keys = pattern.shape
    grouped = pattern.reshape(batch, values.shape[1], -1, keys)
    return (grouped @ values.to(pattern.dtype)).view(batch, heads, rows, -1)


def top_columns(part: Float[Tensor, "b head r c"]) -> Int[Tensor, "b head r"]:
    # numpy's is five times as fast as torch's.
    return torch.from_numpy(part.detach().numpy().argmax(-1)) if part.is_cpu else part.argmax(-1)


def tile_slices(attention: Attention, cost: int = 1) -> Iterator[tuple[slice, slice]]:
    """Batch and row ranges that cover the call. `cost` is the numbers held for each entry of a tile."""
    batch, heads, queries, keys = attention.shape
    on_cpu = attention.device.type == "cpu"
    budget = CPU_TILE_ELEMENTS if on_cpu else ACCELERATOR_TILE_ELEMENTS
    row_size = heads * keys * cost
    if cost == 1:
        # Thinner tiles than this make poor matrix products, and so do fewer rows than that of a few heads.
        fewest = max(MIN_TILE_ROWS, _MIN_HEAD_ROWS // heads)
        budget = min(max(budget, fewest * row_size), MAX_BUDGETS * budget)
    rows = budget // row_size
    if on_cpu and rows > ROUND_SIZE:
        rows = round(rows / ROUND_SIZE) * ROUND_SIZE
    rows = max(1, min(rows, MAX_CPU_TILE_ROWS if on_cpu else queries, queries))
    # In a stack of layers, a tile holds whole layers.
    each = attention.visibility.layer_inputs or 1
    inputs = max(1, budget // (row_size * rows * each)) * each
    for first in range(0, batch, inputs):
        for start in range(0, queries, rows):
            yield slice(first, min(first + inputs, batch)), slice(start, min(start + rows, queries))


def with_k_converted(attention: Attention) -> Attention:
    """k as the products read it, so that it is converted once rather than in every tile."""
    k = attention.k
    if k is None:
        return attention
    k = k.to(attention.dtype)
    if k.is_cpu and attention.shape[2] > MAX_CPU_TILE_ROWS:
        k = laid_out(k)
    return attention if k is attention.k else replace(attention, k=k)


def head_groups(attention: Attention) -> list[tuple[slice, Attention]]:
    """The heads in parts, for work that keeps them apart, and each part's recipe.

    A long input's tiles are thin, and a CPU spends most of their products on reading k. So it is split by KV group,
    which makes the tiles that much taller.
    """
    q, k = attention.q, attention.k
    _, heads, queries, keys = attention.shape
    is_thin = queries > MAX_CPU_TILE_ROWS and 2 * MIN_TILE_ROWS * heads * keys > CPU_TILE_ELEMENTS
    if q is None or k is None or not (is_thin and q.is_cpu and attention.features <= _ALIKE_FOR_HEADS):
        return [(slice(0, heads), attention)]
    size = heads // k.shape[1]
    parts = [slice(first, first + size) for first in range(0, heads, size)]
    return [
        (part, replace(attention, q=q[:, part], k=own))
        for part, own in zip(parts, k.split(1, 1), strict=True)
    ]


def whole_tile(attention: Attention) -> Tile:
    """For hosts that hold the n x n scores already."""
    batch, _, queries, keys = attention.shape
    return Tile(attention, slice(0, batch), slice(0, queries), slice(0, keys))


def tiles(
    attention: Attention, cost: int = 1, row: int | None = None, last_first: bool = False
) -> Iterator[Tile]:
    """The tiles that hold at least one real row. With `row`, a dense layer gives only that input's."""
    if attention.edges is not None:
        parts = (
            part.split(EDGES_PER_TILE) for part in (*pair_weights(attention), *attention.edges.pairs.triples)
        )
        if len(attention.edges):
            for pieces in zip(*parts, strict=True):
                yield EdgeTile(attention, Weights(*pieces[:4]), *pieces[4:])
        return
    attention = with_k_converted(attention)
    visibility = attention.visibility
    slices = list(tile_slices(attention, cost))
    for batch, rows in reversed(slices) if last_first else slices:
        if row is not None:
            if not batch.start <= row < batch.stop:
                continue
            batch = slice(row, row + 1)
        if not visibility.padded or visibility.query_real[batch, rows].any():
            yield Tile(attention, batch, rows)
