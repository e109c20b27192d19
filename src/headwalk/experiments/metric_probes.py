"""Learns how far a metric can be trusted, by working it out again on slightly moved outputs of the model."""

import math
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vector_norm
from torch.utils._pytree import tree_leaves, tree_map

from headwalk.record import upload

# The metric of each input, given the logits or whatever else the model puts out.
Evaluate = Callable[[Any], Float[Tensor, "batch"]]
_DRAWS = 4
# A model in float32 rounds many times on the way to its logits. In half precision the last rounding is most of it.
_ROUNDINGS = 16
# In logits. It is far above their rounding, and changes the slope of a probability by only a few percent.
_STEP = 0.05
_MOST_GROWTH = 10


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() > 0


def _moved(output: Any, step: Callable[[float, torch.dtype], float], seed: int) -> Any:
    """A detached copy with seeded noise. `step` gives the noise's size from a tensor's largest entry and dtype."""
    generator = torch.Generator().manual_seed(seed)

    def move(leaf: Any) -> Any:
        if not _is_float(leaf):
            return leaf
        values = leaf.detach()
        low, high = map(float, values.aminmax())
        largest = max(-low, high)
        if not math.isfinite(largest):
            largest = float(values.nan_to_num(0, 0, 0).abs_().amax())
        noise = torch.randn(values.shape[-1:], generator=generator, device="cpu") * step(
            largest, values.dtype
        )
        # Within the outputs' own range, so that a probability stays one.
        return (values + upload(noise, values.device).to(values.dtype)).clamp_(low, high)

    return tree_map(move, output)


@torch.no_grad()
def rounding_of(evaluate: Evaluate, output: Any, values: Float[Tensor, "batch"]) -> float:
    """How much rounding alone can change one input's metric."""

    def step(largest: float, dtype: torch.dtype) -> float:
        return largest * torch.finfo(dtype).eps * (1 if dtype.itemsize < 4 else _ROUNDINGS)

    changes = torch.stack([evaluate(_moved(output, step, seed)) - values for seed in range(_DRAWS)])
    return float(changes.nan_to_num(0, 0, 0).abs().max())


def gradient_vanishes(evaluate: Evaluate, output: Any) -> bool:
    """Whether the metric is at a minimum or a maximum, so that its gradient is only rounding error.

    No size marks a gradient as small, since a metric can have any scale. But one that vanishes here is many times
    larger a short step away.
    """

    def slope(step: Callable[[float, torch.dtype], float]) -> float:
        moved = _moved(output, step, seed=0)
        leaves = [leaf.requires_grad_() for leaf in tree_leaves(moved) if _is_float(leaf)]
        total = evaluate(moved).sum()
        if not leaves or not total.requires_grad:
            return 0.0
        gradients = torch.autograd.grad(total, leaves, allow_unused=True)
        return max(
            (float(vector_norm(part, torch.inf)) for part in gradients if part is not None), default=0.0
        )

    nearby = slope(lambda largest, dtype: max(_STEP * min(largest, 1), largest * torch.finfo(dtype).eps / 2))
    return nearby > _MOST_GROWTH * slope(lambda largest, dtype: 0.0)
