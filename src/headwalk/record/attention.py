"""A recipe for one call's attention pattern, from which any tile of it can be computed.

The pattern itself is n x n for each head, so it is not kept. `Attention` holds what it is made from: q, k, the mask and
any bias. An edit to the scores or the pattern is one more step in the recipe.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache, cached_property, reduce
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.record.axes import Unsaved
from headwalk.record.edge_lists import EdgeList
from headwalk.record.key_sets import KeySet, ZonedKeys, keys_in_tile
from headwalk.record.tables import upload
from headwalk.record.visibility import Visibility


@dataclass(frozen=True, eq=False)
class EdgeSet:
    """Every edge from a chosen row to a key that is chosen for it."""

    rows: Bool[Tensor, "batch row_head query"]
    keys: KeySet
    # Whether each head has all of its real rows chosen, or none.
    takes_whole_heads: bool = False

    @property
    def shared_keys(self) -> Bool[Tensor, "batch key"]:
        """For code that is never given zones: a sparse layer's, or a fast path that does not list them."""
        assert isinstance(self.keys, Tensor)
        return self.keys

    def tile(self, batch: slice, rows: slice, keys: slice, device: torch.device) -> Bool[Tensor, "b h r c"]:
        chosen = keys_in_tile(self.keys, batch, rows, keys, device)
        return upload(self.rows[batch, :, rows, None], device) & chosen


def edges_in(
    sets: tuple[EdgeSet, ...], batch: slice, rows: slice, keys: slice, device: torch.device
) -> Bool[Tensor, "b h r c"]:
    """A tile of their union. One product counts the sets without zones that hold each edge, however many there are."""
    plain = {edges: edges.keys for edges in sets if not isinstance(edges.keys, ZonedKeys)}
    if len(plain) < 2:
        return reduce(operator.or_, (edges.tile(batch, rows, keys, device) for edges in sets))
    by_row = torch.broadcast_tensors(*(upload(edges.rows[batch, :, rows], device) for edges in plain))
    by_key = torch.stack([upload(chosen[batch, keys], device) for chosen in plain.values()], 1)
    counts = torch.stack(by_row, 1).flatten(2).float().mT @ by_key.float()
    zoned = (edges.tile(batch, rows, keys, device) for edges in sets if edges not in plain)
    return reduce(operator.or_, zoned, counts.bool().unflatten(1, by_row[0].shape[1:]))


@dataclass(frozen=True, eq=False)
class BlockScores:
    """In the chosen heads, a score that depends only on the blocks that its query and key are in."""

    heads: Bool[Tensor, "head"]
    logits: Float[Tensor, "head block block"]
    block_of: Int[Tensor, "batch key"]
    # The queries' blocks. They start as the keys', and differ once some rows have been chosen.
    of_rows: Int[Tensor, "batch query"] | None = None

    def __post_init__(self) -> None:
        if self.of_rows is None:
            object.__setattr__(self, "of_rows", self.block_of)

    def over(
        self, scores: Float[Tensor, "b head r c"], batch: slice, rows: slice, keys: slice
    ) -> Float[Tensor, "b head r c"]:
        assert self.of_rows is not None
        own = self.logits[:, self.of_rows[batch, rows, None], self.block_of[batch, None, keys]]
        return torch.where(self.heads[:, None, None], own.transpose(0, 1).to(scores.dtype), scores)


@dataclass(frozen=True, eq=False)
class EditTile:
    """Where the tensor that an `Edit`'s method is given comes from.

    Attributes:
        layer: The model's own layer number.
        query_positions: `[batch, row]`. Each row's position among its input's real tokens; -1 for padding.
        key_positions: `[batch, key]`. The same for the keys.
        mask: For scores and patterns, `[batch, head, row, key]`: True where there is an edge.
    """

    layer: int
    query_positions: Int[Tensor, "batch row"]
    key_positions: Int[Tensor, "batch key"]
    mask: Bool[Tensor, "batch head row key"] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class NarrowTile(EditTile):
    """One that leaves out keys which its rows cannot see: so many at each end, of all those here."""

    margins: tuple[int, int]
    all_key_positions: Int[Tensor, "batch all_keys"]


@dataclass(frozen=True, eq=False)
class Rewrite:
    """An edit to the scores or the pattern, kept so that it can be run on any tile. Its tables are on the CPU."""

    name: str
    layer: int
    # Takes a tile's values and its chosen edges, and returns the edited values.
    function: Callable[[Tensor, Tensor, EditTile], Tensor] | None
    edges: EdgeSet
    query_positions: Int[Tensor, "batch query"]
    key_positions: Int[Tensor, "batch key"]
    # In place of a function: another recipe with the same visibility, whose rows the chosen ones become.
    lender: "Attention | None" = None

    def of_tile(
        self, old: Float[Tensor, "b h r c"], mask: Tensor, batch: slice, rows: slice, keys: slice
    ) -> Float[Tensor, "b h r c"]:
        assert self.function is not None
        device = old.device
        positions = upload(self.key_positions[batch], device)
        tile = NarrowTile(
            self.layer,
            upload(self.query_positions[batch, rows], device),
            positions[:, keys],
            mask.expand_as(old),
            margins=(keys.start, positions.shape[1] - keys.stop),
            all_key_positions=positions,
        )
        return self.function(old, self.edges.tile(batch, rows, keys, device), tile)


@cache
def _options(kind: Any) -> list[str]:
    return [f.name for f in fields(kind) if f.init and f.name not in ("visibility", "query_real", "key_real")]


@dataclass(frozen=True, eq=False)
class Attention:
    """The recipe for a call's pattern. A host writes it, edits add to it, and `Tile` follows it.

    scores = (softcap(q.k * scale) + bias) * row_scale, less `masked`, through `score_rewrites`.
    pattern = softmax(scores), less `dropped`, through `pattern_rewrites`.

    Where a host has built the scores or the pattern and they cannot be had from q and k,
    `given_scores` stands in for the bracket and `given_pattern` for the whole recipe. A sparse layer has
    `edges` with their `edge_scores` instead, and `visibility` then gives only its padding and degrees.
    """

    visibility: Visibility
    q: Float[Tensor, "batch head query d_key"] | None = None
    k: Float[Tensor, "batch group key d_key"] | None = None
    scale: float = 1.0
    softcap: float | None = None
    bias: Float[Tensor, "batch head query key"] | None = None
    # Logits of learned sinks: an extra softmax column that carries no value.
    sink_logits: Float[Tensor, "head"] | None = None
    given_scores: Float[Tensor, "batch head query key"] | None = None
    given_pattern: Float[Tensor, "batch head query key"] | None = None
    row_scale: Float[Tensor, "batch head query"] | None = None
    masked: tuple[EdgeSet, ...] = ()
    dropped: tuple[EdgeSet, ...] = ()
    block_scores: Unsaved[BlockScores | None] = None
    score_rewrites: Unsaved[tuple[Rewrite, ...]] = ()
    pattern_rewrites: Unsaved[tuple[Rewrite, ...]] = ()
    edges: EdgeList | None = None
    edge_scores: Float[Tensor, "edge head"] | None = None
    edge_pattern: Float[Tensor, "edge head"] | None = None

    @cached_property
    def features(self) -> frozenset[str]:
        """The fields in use, here and in `visibility`, and "zones" if a masked or dropped set has them.

        A fast path lists those that it knows, and takes no others.
        """
        parts: Any = self, self.visibility
        values = [(name, getattr(part, name)) for part in parts for name in _options(part.__class__)]
        names = frozenset(name for name, v in values if not (v is None or (isinstance(v, tuple) and not v)))
        has_zones = any(isinstance(edges.keys, ZonedKeys) for edges in self.masked + self.dropped)
        return names | {"zones"} if has_zones else names

    @property
    def rewrites(self) -> tuple[Rewrite, ...]:
        return *self.score_rewrites, *self.pattern_rewrites

    @property
    def is_given(self) -> bool:
        return self.given_scores is not None or self.given_pattern is not None

    @cached_property
    def source(self) -> Tensor:
        """The tensor that the pattern comes from. Its second dimension is the heads."""
        return next(
            t for t in (self.given_pattern, self.given_scores, self.q, self.edge_scores) if t is not None
        )

    @cached_property
    def shape(self) -> tuple[int, int, int, int]:
        """The pattern's shape: batch, head, query, key."""
        batch, queries = self.visibility.query_real.shape
        return batch, self.source.shape[1], queries, self.visibility.key_real.shape[1]

    @cached_property
    def device(self) -> torch.device:
        return self.source.device

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of headwalk's own products: never below fp32."""
        return torch.promote_types(self.source.dtype, torch.float32)

    @property
    def has_full_rows(self) -> bool:
        """Whether every real row is known to sum to 1."""
        leaks = {"sink_logits", "given_pattern", "dropped", "pattern_rewrites", "irregular_counts"}
        return not self.features & leaks
