"""Whether two runs gave the same, but for rounding."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.utils._pytree import tree_leaves

from headwalk.tap.checks import rounding

# An edit may make a layer use another kernel, which moves every row by a few roundings.
_IN_ONE_LAYER = 8
# A model in float32 rounds many times on the way to its output. In half precision the last few are most of it.
_IN_FLOAT32 = 256
_IN_HALF = 8


def float_tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def differs(
    new: Float[Tensor, "batch slot d"], old: Float[Tensor, "batch slot d"]
) -> Bool[Tensor, "batch slot"]:
    """For states: by more than float32's rounding, whatever the dtype. A NaN differs."""
    eps = torch.finfo(torch.promote_types(old.dtype, torch.float32)).eps
    return ~((new - old).abs_().amax(-1).float() <= _IN_ONE_LAYER * eps * old.abs().amax(-1).float())


def agree(found: Any, wanted: Any) -> bool:
    """For outputs, or for what a metric reads of them."""
    pairs = list(zip(float_tensors(found), float_tensors(wanted), strict=True))
    return bool(pairs) and all(_tensors_agree(*pair) for pair in pairs)


def _tensors_agree(found: Tensor, wanted: Tensor) -> bool:
    eps = rounding(wanted)
    limit = eps * (_IN_FLOAT32 if eps <= torch.finfo(torch.float32).eps else _IN_HALF)
    # Some models rule a token out by giving it the lowest logit that there is.
    is_ruled_out = wanted <= torch.finfo(wanted.dtype).min / 2
    found, wanted = (table.masked_fill(is_ruled_out, 0).float() for table in (found, wanted))
    # A few logits may all lie near zero, and still round as those of size 1 do.
    size = wanted.norm().clamp(min=wanted.numel() ** 0.5)
    return bool((found - wanted).norm() <= limit * size)
