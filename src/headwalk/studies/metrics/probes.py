"""Learns how far a metric can be trusted, by working it out again on slightly moved outputs of the model."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from headwalk.record import upload

# The metric of each input, given the logits or whatever else the model puts out.
Evaluate = Callable[[Any], Float[Tensor, "batch"]]
# The size of a move, given a tensor's largest entry and its dtype.
Step = Callable[[float, torch.dtype], float]
_DRAWS = 4
# A model in float32 rounds many times on the way to its logits. In half precision the last rounding is most of it.
_ROUNDINGS = 16
# In logits. It is far above their rounding, and changes the slope of a probability by only a few percent.
_SHORT_STEP = 0.05
_MOST_GROWTH = 10


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() > 0


def _moved(output: Any, step: Step, seed: int = 0) -> Any:
    """A detached copy with seeded noise, which stays within the range that each tensor had."""
    generator = torch.Generator().manual_seed(seed)

    def move(leaf: Any) -> Any:
        if not _is_float(leaf):
            return leaf
        values = leaf.detach()
        low, high = map(float, values.aminmax())
        largest = max(-low, high)
        if not math.isfinite(largest):
            largest = float(values.nan_to_num(0, 0, 0).abs_().amax())
        noise = torch.randn(values.shape[-1:], generator=generator, device="cpu")
        noise = upload(noise, values.device).to(values.dtype)
        if low >= 0 and high <= 1:
            # These may be probabilities, so they move as their logits would move them.
            return (values + step(1, values.dtype) * noise * values * (1 - values)).clamp_(0, 1)
        return (values + step(largest, values.dtype) * noise).clamp_(low, high)

    return tree_map(move, output)


def _rounding_step(largest: float, dtype: torch.dtype) -> float:
    return largest * torch.finfo(dtype).eps * (1 if dtype.itemsize < 4 else _ROUNDINGS)


def _short_step(direction: int, largest: float, dtype: torch.dtype) -> float:
    # In half precision, a step that is too short would be rounded away.
    return direction * max(_SHORT_STEP * min(largest, 1), largest * torch.finfo(dtype).eps / 2)


@torch.no_grad()
def rounding_of(evaluate: Evaluate, output: Any, values: Float[Tensor, "batch"]) -> float:
    """How much rounding alone can change one input's metric."""
    changes = torch.stack([evaluate(_moved(output, _rounding_step, seed)) - values for seed in range(_DRAWS)])
    return float(changes.nan_to_num(0, 0, 0).abs().max())


def gradient_vanishes(evaluate: Evaluate, output: Any) -> bool:
    """Whether the metric is at a minimum or a maximum, so that its gradient is only rounding error.

    No size marks a gradient as small, since a metric can have any scale. But one that vanishes here is many times
    larger a short step to either side.
    """

    def slope(direction: int) -> float:
        moved = _moved(output, partial(_short_step, direction))
        leaves = [leaf.requires_grad_() for leaf in tree_leaves(moved) if _is_float(leaf)]
        total = evaluate(moved).sum()
        if not leaves or not total.requires_grad:
            return 0.0
        gradients = torch.autograd.grad(total, leaves, allow_unused=True)
        ends = [end for gradient in gradients if gradient is not None for end in gradient.aminmax()]
        return max((abs(float(end)) for end in ends), default=0.0)

    here = slope(0)
    return all(slope(direction) > _MOST_GROWTH * here for direction in (1, -1))
