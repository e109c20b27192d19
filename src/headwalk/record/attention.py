"""A recipe for one call's attention pattern, from which any tile of it can be computed."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.record.edges import EdgeList
from headwalk.record.visibility import Visibility


@dataclass(frozen=True, eq=False)
class EdgeSet:
    """Every edge from a chosen row to a chosen key."""

    rows: Bool[Tensor, "batch row_head query"]
    keys: Bool[Tensor, "batch key"]

    def tile(self, batch: slice, rows: slice, keys: slice) -> Bool[Tensor, "b h r c"]:
        return self.rows[batch, :, rows, None] & self.keys[batch, None, None, keys]


@dataclass(frozen=True, eq=False)
class BlockScores:
    """In the chosen heads, a score that depends only on the blocks that its query and key are in."""

    heads: Bool[Tensor, "head"]
    logits: Float[Tensor, "head block block"]
    block_of: Int[Tensor, "batch token"]

    def over(
        self, scores: Float[Tensor, "b head r c"], batch: slice, rows: slice, keys: slice
    ) -> Float[Tensor, "b head r c"]:
        own = self.logits[:, self.block_of[batch, rows, None], self.block_of[batch, None, keys]]
        return torch.where(self.heads[:, None, None], own.transpose(0, 1).to(scores.dtype), scores)


@dataclass(frozen=True, eq=False)
class Attention:
    """scores = (softcap(q.k * scale) + bias) * row_scale, less `masked`; then softmax, less `dropped`.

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
    block_scores: BlockScores | None = None
    edges: EdgeList | None = None
    edge_scores: Float[Tensor, "edge head"] | None = None

    @property
    def is_given(self) -> bool:
        return self.given_scores is not None or self.given_pattern is not None

    @property
    def source(self) -> Tensor:
        """The tensor that the pattern comes from. Its second dimension is the heads."""
        return next(
            t for t in (self.given_pattern, self.given_scores, self.q, self.edge_scores) if t is not None
        )

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The pattern's shape: batch, head, query, key."""
        batch, queries = self.visibility.query_real.shape
        return batch, self.source.shape[1], queries, self.visibility.key_real.shape[1]

    @property
    def device(self) -> torch.device:
        return self.source.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of headwalk's own products: never below fp32."""
        return torch.promote_types(self.source.dtype, torch.float32)

    @property
    def has_full_rows(self) -> bool:
        """Whether every real row is known to sum to 1."""
        may_leak = self.sink_logits is not None or self.given_pattern is not None or self.dropped
        return not may_leak and self.visibility.irregular_counts is None
