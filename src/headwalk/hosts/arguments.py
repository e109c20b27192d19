"""The names under which transformers, and the many models that follow it, pass a layer's state and a row's packing."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from headwalk.tap.packed_rows import Boundaries

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens", "cu_seqlens")
# Arguments that say how a row is packed, and nothing else.
PACKING_ARGUMENTS = (*_BOUNDS, "max_length_q", "max_length_k", "max_seqlen", "seq_idx")


def boundaries_among(named: Mapping[str, Any], **known: bool) -> Boundaries:
    bounds = next((named[name] for name in _BOUNDS if named.get(name) is not None), None)
    mask = named.get("attention_mask")
    # Of one mask for each kind of layer, the one that sees furthest.
    mask = mask.get("full_attention") if isinstance(mask, dict) else mask
    return Boundaries(named.get("position_ids"), bounds, mask, named.get("seq_idx"), **known)


def hidden_state(args: tuple, kwargs: dict) -> Tensor | None:
    """The hidden state among a layer's arguments: by convention, the first tensor."""
    if "hidden_states" in kwargs:
        first = kwargs["hidden_states"]
    else:
        first = args[0] if args else next(iter(kwargs.values()), None)
    return first if isinstance(first, Tensor) else None


def with_hidden_state(args: tuple, kwargs: dict, state: Any) -> tuple[tuple, dict]:
    if "hidden_states" in kwargs or not args:
        name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
        return args, {**kwargs, name: state}
    return (state, *args[1:]), kwargs


def with_every_use(args: tuple, kwargs: dict, old: Any, new: Any) -> tuple[tuple, dict]:
    """A layer may be given one state as its query, key and value."""
    return tuple(new if a is old else a for a in args), {n: new if a is old else a for n, a in kwargs.items()}
