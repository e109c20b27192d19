"""The names under which transformers, and the many models that follow it, pass a layer's state and a row's packing."""

from typing import Any

from torch import Tensor

from headwalk.tap.attaching import hidden_state
from headwalk.tap.packed_rows import PACKING_ARGUMENTS, Boundaries

boundaries_among = Boundaries.among

__all__ = ["PACKING_ARGUMENTS", "boundaries_among", "hidden_state"]


def with_hidden_state(args: tuple, kwargs: dict, state: Tensor) -> tuple[tuple, dict]:
    if "hidden_states" in kwargs or not args:
        name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
        return args, {**kwargs, name: state}
    return (state, *args[1:]), kwargs


def with_every_use(args: tuple, kwargs: dict, old: Any, new: Any) -> tuple[tuple, dict]:
    """A layer may be given one state as its query, key and value."""
    return tuple(new if a is old else a for a in args), {n: new if a is old else a for n, a in kwargs.items()}
