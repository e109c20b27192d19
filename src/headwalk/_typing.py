"""Run-time type checks for the public boundary."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import SupportsIndex

import numpy as np
from torch import Tensor

from headwalk.errors import ArgumentTypeError, InputError
from headwalk.record import Selection


@contextmanager
def _without_nnsights_save() -> Iterator[None]:
    """nnsight mounts an unhashable `save` on `object`, and beartype hashes all of `object` as it loads."""
    mounts, save = sys.modules.get("nnsight._c.py_mount"), vars(object).get("save")
    if mounts is None or save is None or "beartype" in sys.modules:
        yield
        return
    mounts.unmount("save")
    try:
        yield
    finally:
        mounts.mount(save.__func__, "save")


with _without_nnsights_save():
    from beartype import BeartypeConf, beartype

checked = beartype(conf=BeartypeConf(is_pep484_tower=True, is_color=False, violation_type=ArgumentTypeError))

Indices = SupportsIndex | Iterable[SupportsIndex]
Positions = Indices | slice | Tensor | np.ndarray | Iterable[Iterable[bool]] | Selection | str | Mapping
HeadChoice = Indices | Iterable[Iterable[SupportsIndex]]


def one_of(value: str, name: str, *choices: str) -> str:
    if value not in choices:
        raise InputError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")
    return value
