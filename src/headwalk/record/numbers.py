"""Users' lists of layers, heads and positions, checked and made immutable."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from headwalk.errors import InputError


def _runs_through_zero(numbers: list[int], is_range: bool) -> bool:
    """Whether these look like a window that slid off the start. `[0, -1]` is the first and the last."""
    if not min(numbers) < 0 <= max(numbers):
        return False
    is_evenly_spaced = len(set(np.diff(numbers))) == 1
    return is_range or numbers == [-1, 0] or (len(numbers) > 2 and is_evenly_spaced)


def whole_numbers(value: Any, name: str) -> tuple[int, ...]:
    """One integer or several, as a tuple that is never empty and has no repeats."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    items = list(value) if is_several else [value]
    if not items:
        raise InputError(f"{name} is empty, so it selects nothing. Pass None to select all.")
    try:
        numbers = [operator.index(item) for item in items]
    except TypeError:
        numbers = []
    if not numbers or any(isinstance(item, bool | np.bool_) for item in items):
        raise InputError(f"{name} takes whole numbers, not {value!r}.")
    if _runs_through_zero(numbers, isinstance(value, range)):
        raise InputError(
            f"{name} runs from {numbers[0]} to {numbers[-1]}, but negative numbers count from the end, so it would "
            "take in both ends. Start a window at max(0, start). To mean both ends, list the negative numbers last, "
            "as in [0, 1, -2, -1]."
        )
    return tuple(dict.fromkeys(numbers))
