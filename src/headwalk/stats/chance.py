"""A statistic's chance level: the same sums, of attention that is spread evenly under the model's own mask.

Uniform attention is one more recipe, whose scores are all 0. So the function that measures a layer's tiles measures its
chance level too. It has one head unless the mask has more, and the layers that share a mask share the work.
"""

from collections.abc import Callable, Hashable

from jaxtyping import Float
from torch import Tensor

from headwalk.engine.reductions import RowSums, zeros
from headwalk.engine.tiles import Tile
from headwalk.record import Attention
from headwalk.stats.measurement import Measurement


def _uniform(attention: Attention) -> Attention:
    batch, _, queries, keys = attention.shape
    visibility, edges = attention.visibility, attention.edges
    if edges is not None:
        return Attention(visibility, edges=edges, edge_scores=zeros(attention, len(edges), 1))
    heads = 1 if visibility.irregular is None else visibility.irregular.shape[1]
    return Attention(
        visibility, zeros(attention, batch, heads, queries, 1), zeros(attention, batch, 1, keys, 1)
    )


def chance_total(
    at: Measurement, name: Hashable, function: Callable[[Tile], Float[Tensor, "b head part r"]], parts: int
) -> Callable[[], Float[Tensor, "inputs head part"]]:
    """`at.total` of `at.row_sums(function)`, for uniform attention. `function` outlives `at`, so must not hold it."""
    attention = at.call.attention
    name = name, attention.visibility, attention.edges, at.weighting, at.call.key_layout

    def plan() -> RowSums:
        uniform = _uniform(attention)
        reduction = RowSums(uniform, lambda tile: function(tile).movedim(3, 1), uniform.shape[1], parts)
        return at.sweep.beside(uniform).add(reduction)

    rows = at.once(("chance by row", name), plan)

    def read() -> Tensor:
        total = at.once(("chance", name), lambda: at.total(rows.sums.movedim(1, 3)))
        return total.expand(-1, attention.shape[1], -1)

    return read
