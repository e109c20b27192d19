"""Expresses score, pattern and value edits as changes to q, k, v and the mask, so that a fused kernel runs them."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from headwalk.geometry.ov import per_head
from headwalk.record import Attention, AttentionCall, EdgeSet

# A larger mask would cost more memory than recomputing z in tiles.
MAX_MASK_ELEMENTS = 2**26
# Scaling q by more could overflow fp16.
_MAX_HALF_SCALE = 16
# Fused kernels take head sizes in steps of this, up to the next.
_SIZE_STEP, _MAX_SIZE = 8, 256
# Fits fp16, and its square outweighs any score in the kernel's fp32 sums.
_LARGE = 6e4


class KernelInputs(NamedTuple):
    """The arguments of the model's own attention function, before or after the edits go into them."""

    module: Any
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any


class _Ungrouped:
    """The attention module as its kernel should see it once every head has its own k and v."""

    num_key_value_groups = 1

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def whole_edges(sets: tuple[EdgeSet, ...], width: int) -> Bool[Tensor, "batch row_head query width"]:
    """The union of some edge sets, padded to a static cache's width."""
    everything = slice(None)
    union = reduce(
        torch.logical_or,
        (edges.tile(everything, everything, everything, edges.rows.device) for edges in sets),
    )
    return union if union.shape[-1] == width else pad(union, (0, width - union.shape[-1]))


def edited_inputs(
    given: KernelInputs, kernel: str, plain: Attention, call: AttentionCall
) -> KernelInputs | None:
    """Inputs for which the kernel gives the edited call's z, or None if there are none."""
    module, q, k, _, mask = given
    attention, width = call.attention, k.shape[2]
    if not attention.features - plain.features <= {"row_scale", "masked", "dropped"}:
        return None
    if (scale := attention.row_scale) is not None:
        overflows = q.dtype == torch.float16 and scale.max() > _MAX_HALF_SCALE
        if attention.softcap is not None or attention.bias is not None or overflows:
            return None
        q = (q * scale[..., None]).to(q.dtype)
    v = _without_dropped_keys(attention, call.v)
    if v is None:
        return None
    if attention.masked and kernel == "sdpa" and mask is None and _has_room_for_masks(attention, v):
        q, k, v = _with_masking_features(attention.masked, q, k, v)
    elif attention.masked and (mask := _narrowed_mask(attention, mask, kernel, width)) is None:
        return None
    if v.shape[1] != k.shape[1]:
        module, k = _Ungrouped(module), per_head(k, v.shape[1], dim=1)
    return KernelInputs(
        module, q, k, v if v.shape[2] == width else pad(v, (0, 0, 0, width - v.shape[2])), mask
    )


def _without_dropped_keys(attention: Attention, v: Float[Tensor, "batch group key d"]) -> Tensor | None:
    """Dropping a key from all of a head's rows is zeroing its value there."""
    for edges in attention.dropped:
        if not edges.takes_whole_heads:
            return None
        in_head = edges.rows.any(-1, keepdim=True)
        if in_head.shape[1] > 1:
            v = per_head(v, in_head.shape[1], dim=1)
        v = v.masked_fill((in_head & edges.keys[:, None])[..., None], 0)
    return v


def _has_room_for_masks(attention: Attention, v: Tensor) -> bool:
    size = attention.source.shape[3]
    return (
        len(attention.masked) <= _SIZE_STEP
        and v.shape[3] == size <= _MAX_SIZE - _SIZE_STEP
        and attention.scale > 1e-3
    )


def _with_masking_features(
    sets: tuple[EdgeSet, ...], q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One more feature for each edge set, whose product buries its scores.

    An explicit mask would be n x n, and would stop the kernel from skipping a causal layer's upper half.
    """
    size = q.shape[3]
    q, k, v = (pad(part, (0, _SIZE_STEP)) for part in (q, k, v))
    for feature, edges in enumerate(sets, size):
        q[..., feature] = edges.rows * _LARGE
        k[:, :, : edges.keys.shape[1], feature] = edges.keys[:, None] * -_LARGE
    return q, k, v


def _narrowed_mask(attention: Attention, mask: Any, kernel: str, width: int) -> Tensor | None:
    batch, _, queries, keys = attention.shape
    heads = max(edges.rows.shape[1] for edges in attention.masked)
    too_large = kernel == "sdpa" and batch * heads * queries * width > MAX_MASK_ELEMENTS
    if kernel not in ("sdpa", "eager") or too_large:
        return None
    removed = whole_edges(attention.masked, width)
    if mask is None:
        mask = attention.visibility.allowed(
            slice(0, batch), slice(0, queries), slice(0, keys), removed.device
        )
        mask = pad(mask, (0, width - keys))
        if kernel == "eager":
            dtype = attention.source.dtype
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)
    mask = mask[..., :width]
    return (
        mask & ~removed
        if mask.dtype == torch.bool
        else torch.where(removed, torch.finfo(mask.dtype).min, mask)
    )
