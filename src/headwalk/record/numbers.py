"""Users' lists of layers, heads and positions, checked and made immutable."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from headwalk.errors import InputError


def whole_numbers(value: Any, name: str) -> tuple[int, ...]:
    """One integer or several, as a tuple that is never empty."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise InputError(f"{name} is empty, so it selects nothing. Pass None to select all.")
    try:
        if not any(isinstance(item, bool | np.bool_) for item in items):
            return tuple(dict.fromkeys(operator.index(item) for item in items))
    except TypeError:
        pass
    raise InputError(f"{name} takes whole numbers, not {value!r}.")
