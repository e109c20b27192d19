"""The head-averaged walk over tokens, and how it changes with depth."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from headwalk.engine.reductions import WalkProducts
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.keys import NOT_NEGATIVE, UP_TO_ONE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import Sums


class Walk(StreamedStatistic):
    """Keys: `walk_norm`, and `walk_drift`, which is 1 - cosine with the attention layer before.

    The drift is NaN where that layer is absent or not selected. A shared sink makes two walks alike
    whatever else they do.
    """

    _command = "walk"
    _question = "How does the walk change with depth?"
    _keys: ClassVar[Keys] = {
        "walk_norm": Key("layer", "The Frobenius norm of A", "Norm of the walk",
            "Large where the head-averaged attention is concentrated.", "It grows with length.", NOT_NEGATIVE),
        "walk_drift": Key("layer", "1 - cosine between A and the previous attention layer's walk",
            "Drift from the layer before", "One minus the cosine between consecutive layers' walks.",
            "A shared sink makes two walks alike whatever else they do.", UP_TO_ONE),
    }  # fmt: skip
    _needs_weights = False

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        attention = at.call.attention
        if (place := ("walks", at.sweep)) not in at.for_call:
            # Self- and cross-attention walk over different tokens, even where there are equally many.
            source = at.call.source_tokens
            kind = at.weighting.only, source and (attention.shape[3] if source.graph is None else source)
            previous = at.for_forward.pop(("walk", at.previous, kind), None)
            products = at.sweep.add(WalkProducts(attention, previous, keep=at.has_next))
            at.for_call[place] = products, None if previous is None else previous.square
            if at.has_next:
                at.for_forward["walk", at.layer, kind] = products
        products, previous_square = at.for_call[place]

        def collect() -> Sums:
            products.previous = None
            other = products.square * 0 if previous_square is None else previous_square.to(attention.device)
            parts = torch.stack([products.square, other.to(products.square.dtype), products.overlap], 1)
            return {"products": at.total(parts), "rows": at.row_count}

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        square, other, overlap = sums["products"].unbind(1)
        cosine = overlap / (square * other).sqrt()
        return {
            "walk_norm": torch.where(sums["rows"] > 0, square.sqrt(), torch.nan),
            "walk_drift": (1 - cosine).clamp(min=0),
        }
