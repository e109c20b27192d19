"""Sums over each head's rows, and their chance level: the same sums of uniform attention under the model's own mask.

Uniform attention is one more recipe, whose scores are all 0. So a function that measures a layer's tiles measures its
chance level too. That recipe has one head unless the mask has more, and the layers that share a mask share the work.
"""

from collections.abc import Callable, Hashable

from jaxtyping import Float
from torch import Tensor

from headwalk.engine.reductions import RowSums, zeros
from headwalk.engine.tiles import Tile
from headwalk.record import Attention
from headwalk.stats.measurement import Measurement

Terms = Callable[[Tile], Float[Tensor, "b head r part"]]


class HeadSums(RowSums):
    """For terms that treat each head by itself. A long input's tiles may then hold fewer heads and more rows."""

    outputs = ("sums",)
    head_dim = 2

    def __init__(self, attention: Attention, terms: Terms, parts: int) -> None:
        super().__init__(attention, lambda tile: terms(tile).transpose(1, 2), attention.shape[1], parts)

    @property
    def by_row(self) -> Float[Tensor, "batch head part query"]:
        return self.sums.movedim(1, 3)


def _uniform(attention: Attention) -> Attention:
    batch, _, queries, keys = attention.shape
    visibility, edges = attention.visibility, attention.edges
    if edges is not None:
        return Attention(visibility, edges=edges, edge_scores=zeros(attention, len(edges), 1))
    heads = 1 if visibility.irregular is None else visibility.irregular.shape[1]
    q, k = zeros(attention, batch, heads, queries, 1), zeros(attention, batch, 1, keys, 1)
    return Attention(visibility, q, k)


def chance_total(
    at: Measurement, name: Hashable, terms: Terms, parts: int
) -> Callable[[], Float[Tensor, "inputs head part"]]:
    """`at.total` of the terms' `HeadSums` under uniform attention. `terms` outlives `at`, so must not hold it."""
    attention = at.call.attention
    name = name, attention.visibility, attention.edges, at.weighting, at.call.key_layout

    def plan() -> HeadSums:
        uniform = _uniform(attention)
        return at.sweep.beside(uniform).add(HeadSums(uniform, terms, parts))

    sums = at.once(("chance by row", name), plan)

    def read() -> Tensor:
        return at.once(("chance", name), lambda: at.total(sums.by_row)).expand(-1, attention.shape[1], -1)

    return read
