"""What an attention function really does with what it is given, where that differs from what its arguments say."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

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
