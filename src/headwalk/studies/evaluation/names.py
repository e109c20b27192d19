"""From the names that a user gives conditions to their labels in a result.

A result's labels are all whole numbers, all floats or all text, since that is what its file and its plots can hold. So
names that are all numbers stay numbers, and otherwise each becomes its text: the name `(0, 3)` is the label `"(0, 3)"`.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from headwalk.errors import InputError, MissingKeyError
from headwalk.results.findings.wording import listed

Label = int | float | str
# Beyond this, a float no longer holds every whole number.
_LARGEST_NUMBER = 2**53


def _plain(name: Any) -> Any:
    """With numpy's and torch's numbers as Python's."""
    if isinstance(name, tuple):
        return tuple(map(_plain, name))
    return name.item() if getattr(name, "ndim", None) == 0 else name


def _is_number(name: Any) -> bool:
    return type(name) in (int, float) and math.isfinite(name) and abs(name) <= _LARGEST_NUMBER


def labels_of(names: Iterable[Any]) -> list[Label]:
    labels = list(map(_plain, names))
    if not all(map(_is_number, labels)):
        labels = list(map(str, labels))
    elif any(isinstance(label, float) for label in labels):
        labels = list(map(float, labels))
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise InputError(f"Two conditions would both be called {repeated[0]!r}. Give them different names.")
    return labels


def label_among(labels: list[Label], name: Any) -> Label:
    """For a name as it was given, or as it is labelled."""
    for candidate in (_plain(name), str(_plain(name))):
        if candidate in labels:
            return labels[labels.index(candidate)]
    raise MissingKeyError(f"There is no condition {name!r}. There are {listed(map(repr, labels))}.")
