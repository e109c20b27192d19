"""The head-averaged walk over tokens, and how it changes with depth.

This is the one statistic that looks at two layers. Each leaves its walk, or the recipe for it, for the next to take.
In a stack of layers, only the first takes a walk and only the last leaves one.
"""

from collections.abc import Callable, Hashable
from typing import ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.engine.reductions import WalkProducts
from headwalk.record import AttentionCall
from headwalk.record.axes import take
from headwalk.stats.base import Statistic
from headwalk.stats.earlier_keys import places_among
from headwalk.stats.keys import NOT_NEGATIVE, UP_TO_ONE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import FinalSums, Sums


def _add_products(
    at: Measurement, previous: WalkProducts | None, places: Int[Tensor, "key"] | None
) -> tuple[WalkProducts, Callable[[], Float[Tensor, "batch query"]]]:
    """The reduction, and how to read each row's overlap with the layer before once the sweep has run."""
    attention = at.call.attention
    if not at.stack:
        products = at.sweep.add(WalkProducts(attention, previous, at.has_next, places))
        return products, lambda: products.overlap
    products = at.sweep.add(WalkProducts(attention, None, keep=True))
    inputs = len(at.stack[0].counted)
    first = products
    if previous is not None:
        own = take(attention, {"batch": slice(inputs)})
        first = at.sweep.beside(own).add(WalkProducts(own, previous, keep=False, places=places))

    def overlap() -> Tensor:
        walks = products.kept
        assert isinstance(walks, Tensor)
        return torch.cat([first.overlap[:inputs], (walks[inputs:] * walks[:-inputs]).sum(-1)])

    return products, overlap


class Walk(Statistic):
    """Keys: `walk_norm`, and `walk_drift`, which is 1 - cosine with the attention layer before.

    The drift is NaN where that layer is absent or not selected. A shared sink makes two walks alike
    whatever else they do.
    """

    _question = "How does the walk change with depth?"
    _keys: ClassVar[Keys] = {
        "walk_norm": Key("layer", "The Frobenius norm of A", "Norm of the walk",
            "Large where the head-averaged attention is concentrated.", "It grows with length.", NOT_NEGATIVE),
        "walk_drift": Key("layer", "1 - cosine between A and the previous attention layer's walk",
            "Drift from the layer before", "One minus the cosine between consecutive layers' walks.",
            "A shared sink makes two walks alike whatever else they do.", UP_TO_ONE),
    }  # fmt: skip

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        source = at.call.source_tokens
        # Self- and cross-attention walk over different tokens, even where there are equally many.
        keys: Hashable = source
        if source is not None and source.graph is None:
            keys = at.call.attention.shape[3]
        kind = id(self), at.weighting.only is None, keys
        walks, inputs = at.forward.walks, len(at.each_layer[0].counted)
        slots = at.key_slots
        previous, earlier_slots = walks.pop((at.previous, kind), (None, slots))
        places = places_among(earlier_slots, slots)
        products, overlap = at.in_layer(("walk", at.sweep), lambda: _add_products(at, previous, places))

        def collect() -> Sums:
            products.previous = None
            square = products.square
            other = square[:inputs] * 0 if previous is None else previous.square.to(square)
            last = products
            if at.stack:
                other = torch.cat([other, square[:-inputs]])
                last = products.with_outputs(lambda table: table[-inputs:])
            if at.has_next:
                walks[at.each_layer[-1].layer, kind] = last, slots
            return {"products": at.total(torch.stack([square, other, overlap()], 1))}

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        square, other, overlap = sums["products"].unbind(1)
        cosine = overlap / (square * other).sqrt()
        return {
            "walk_norm": torch.where(sums.rows > 0, square.sqrt(), torch.nan),
            "walk_drift": (1 - cosine).clamp(min=0),
        }
