"""The head-averaged walk over tokens, and how it changes with depth."""

from collections.abc import Callable

import torch
from torch import Tensor

from headwalk.engine.reductions import WalkProducts
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.step import Step, Sums


class Walk(StreamedStatistic):
    """Keys: `walk_norm`, and `walk_drift`, which is 1 - cosine with the attention layer before.

    The drift is NaN where that layer is absent or not selected. A shared sink makes two walks alike
    whatever else they do.
    """

    _needs_weights = False

    def _plan(self, step: Step) -> Callable[[], Sums]:
        attention = step.call.attention
        if "walks" not in step.for_call:
            # Self- and cross-attention walk over different tokens, even where there are equally many.
            kind = None if step.call.source_tokens is None else attention.shape[3]
            previous = step.for_forward.pop(("walk", step.previous, kind), None)
            products = step.sweep.add(WalkProducts(attention, previous, keep=step.has_next))
            step.for_call["walks"] = products, None if previous is None else previous.square
            if step.has_next:
                step.for_forward["walk", step.layer, kind] = products
        products, previous_square = step.for_call["walks"]

        def collect() -> Sums:
            products.previous = None
            square = step.total(products.square)
            other = (
                torch.zeros_like(square)
                if previous_square is None
                else step.total(previous_square.to(attention.device))
            )
            return {
                "square": square,
                "other": other,
                "overlap": step.total(products.overlap),
                "rows": step.row_count,
            }

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        cosine = sums["overlap"] / (sums["square"] * sums["other"]).sqrt()
        return {
            "walk_norm": torch.where(sums["rows"] > 0, sums["square"].sqrt(), torch.nan),
            "walk_drift": (1 - cosine).clamp(min=0),
        }
