"""transformers' attention functions: what each really does with its arguments, and how to make one run an edit.

A fused kernel never shows its scores. But most edits to the scores, the pattern or the values can be expressed as a
change to q, k, v or the mask. The model's own kernel then runs them at its usual speed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from headwalk.record import Attention, AttentionCall, EdgeSet
from headwalk.record.attention import edges_in
from headwalk.transport.ov import per_head

# A larger mask would cost more memory than recomputing z in tiles.
MAX_MASK_ELEMENTS = 2**26
# A mask that depends on distance is written out for no more queries than this, so it stays linear in the keys.
_MAX_ZONED_QUERIES = 256
# Scaling q by more could overflow fp16.
_MAX_HALF_SCALE = 16
# Fused kernels take head sizes in steps of this, up to the next.
_SIZE_STEP = 8
_MAX_SIZE = 256
# Fits fp16, and its square outweighs any score in the kernel's fp32 sums.
_LARGE = 6e4
_READS: WeakKeyDictionary[Callable[..., Any], dict[str, bool]] = WeakKeyDictionary()
# Settings under which each keyword would change any result.
_DRASTIC: dict[str, Callable[[Any], Any]] = {
    "softcap": lambda cap: 1e-3,
    "s_aux": lambda logits: torch.full_like(logits, 50),
}


def kernel_name(function: Any) -> str:
    """Such as "eager", "sdpa", "flash" or "flex"."""
    return getattr(function, "__name__", "").partition("_")[0]


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    """As a fused kernel gets them under autocast. Rotary embeddings leave q and k in fp32, and it rounds them."""
    kind = tensors[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    return tuple(t if t.dtype == torch.float64 else t.to(torch.get_autocast_dtype(kind)) for t in tensors)


def ignored_keywords(function: Any, args: tuple, kwargs: dict) -> set[str]:
    """In some releases sdpa takes a soft cap or learned sinks, and drops them. Each is tried once, on two tokens."""
    given = [name for name in _DRASTIC if kwargs.get(name) is not None]
    if not given or kernel_name(function) in ("eager", "flash", "flex"):
        return set()
    reads = _READS.setdefault(function, {})
    for name in given:
        if name not in reads:
            reads[name] = _changes_the_result(function, args, name, _DRASTIC[name](kwargs[name]))
    return {name for name in given if not reads[name]}


@torch.no_grad()
def _changes_the_result(function: Any, args: tuple, name: str, value: Any) -> bool:
    module, *parts = args
    ramp = torch.tensor([[0.0], [1.0]], device="cpu")
    q, k, v = (ramp.to(part).expand(1, part.shape[1], 2, part.shape[3]).contiguous() for part in parts)
    try:
        without, with_it = (
            function(module, q, k, v, None, scaling=1.0, **more)[0] for more in ({}, {name: value})
        )
    except Exception:
        # The real call will raise this again if it matters, and its result is checked in any case.
        return True
    return not torch.equal(without, with_it)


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
    union = edges_in(sets, everything, everything, everything, sets[0].rows.device)
    return union if union.shape[-1] == width else pad(union, (0, width - union.shape[-1]))


def kernel_passes(call: AttentionCall) -> list[tuple[Tensor | None, AttentionCall]]:
    """The call without the rows that other recipes lend it, and then those rows, each with the call that gives them."""
    attention = call.attention
    if not attention.rewrites or any(rewrite.lender is None for rewrite in attention.rewrites):
        return [(None, call)]
    passes: list[tuple[Tensor | None, Attention]] = [
        (None, replace(attention, score_rewrites=(), pattern_rewrites=()))
    ]
    for rewrite in attention.rewrites:
        assert rewrite.lender is not None
        # Edges are dropped after the scores, and before the pattern is rewritten.
        dropped = attention.dropped if rewrite in attention.score_rewrites else rewrite.lender.dropped
        passes.append((rewrite.edges.rows, replace(rewrite.lender, dropped=dropped)))
    return [(rows, replace(call, attention=own)) for rows, own in passes]


def _has_same_kernel(attention: Attention, plain: Attention) -> bool:
    """Whether it differs only in what can go into q, k, v and the mask."""
    is_alike = all(getattr(attention, name) is getattr(plain, name) for name in ("bias", "sink_logits"))
    return (
        is_alike
        and (attention.scale, attention.softcap) == (plain.scale, plain.softcap)
        and attention.features - plain.features <= {"row_scale", "masked", "dropped", "zones"}
    )


def edited_inputs(
    given: KernelInputs, kernel: str, plain: Attention, call: AttentionCall
) -> KernelInputs | None:
    """Inputs for which the kernel gives the edited call's z, or None if there are none."""
    module, q, k, _, mask = given
    attention = call.attention
    width = k.shape[2]
    if not _has_same_kernel(attention, plain):
        return None
    assert attention.q is not None and attention.k is not None
    q = q if attention.q is plain.q else attention.q.to(q.dtype)
    k = k if attention.k is plain.k else _to_width(attention.k.to(k.dtype), width)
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
        k, v = (per_head(part, q.shape[1], dim=1) for part in (k, v))
    module = module if k.shape[1] == given.k.shape[1] else _Ungrouped(module)
    return KernelInputs(module, q, k, _to_width(v, width), mask)


def _to_width(part: Float[Tensor, "batch group key d"], width: int) -> Float[Tensor, "batch group width d"]:
    return part if part.shape[2] == width else pad(part, (0, 0, 0, width - part.shape[2]))


def _without_dropped_keys(attention: Attention, v: Float[Tensor, "batch group key d"]) -> Tensor | None:
    """Dropping a key from all of a head's rows is zeroing its value there."""
    for edges in attention.dropped:
        if not (edges.takes_whole_heads and isinstance(edges.keys, Tensor)):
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
        and "zones" not in attention.features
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
        k[:, :, : edges.shared_keys.shape[1], feature] = edges.shared_keys[:, None] * -_LARGE
    return q, k, v


def _narrowed_mask(attention: Attention, mask: Any, kernel: str, width: int) -> Tensor | None:
    batch, _, queries, keys = attention.shape
    heads = max(edges.rows.shape[1] for edges in attention.masked)
    too_large = batch * heads * queries * width > MAX_MASK_ELEMENTS
    too_tall = "zones" in attention.features and queries > _MAX_ZONED_QUERIES
    if kernel not in ("sdpa", "eager") or (kernel == "sdpa" and (too_large or too_tall)):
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
    if mask.dtype == torch.bool:
        return mask & ~removed
    return torch.where(removed, torch.finfo(mask.dtype).min, mask)
