"""The head-averaged walk over tokens, and how it changes with depth.

This is the one statistic that looks at two layers. Each leaves its walk, or the recipe for it, for the next to take.
"""

from collections.abc import Callable, Hashable
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.reductions import WalkProducts
from headwalk.stats.base import Statistic
from headwalk.stats.keys import NOT_NEGATIVE, UP_TO_ONE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import FinalSums, Sums


def _add_products(at: Measurement) -> tuple[WalkProducts, Float[Tensor, "batch query"] | None]:
    """This layer's reduction, and the squared norms of the rows of the layer before, if that was measured."""
    attention, source = at.call.attention, at.call.source_tokens
    # Self- and cross-attention walk over different tokens, even where there are equally many.
    keys: Hashable = source
    if source is not None and source.graph is None:
        keys = attention.shape[3]
    walks, rows = at.forward.walks, at.weighting.only
    previous = walks.pop((at.previous, rows, keys), None)
    products = at.sweep.add(WalkProducts(attention, previous, keep=at.has_next))
    if at.has_next:
        walks[at.layer, rows, keys] = products
    return products, None if previous is None else previous.square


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

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        device = at.call.attention.device
        products, previous_square = at.in_layer(("walk", at.sweep), lambda: _add_products(at))

        def collect() -> Sums:
            products.previous = None
            other = products.square * 0 if previous_square is None else previous_square.to(device)
            parts = torch.stack([products.square, other.to(products.square.dtype), products.overlap], 1)
            return {"products": at.total(parts)}

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        square, other, overlap = sums["products"].unbind(1)
        cosine = overlap / (square * other).sqrt()
        return {
            "walk_norm": torch.where(sums.rows > 0, square.sqrt(), torch.nan),
            "walk_drift": (1 - cosine).clamp(min=0),
        }
