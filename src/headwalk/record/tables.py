"""What headwalk does to a single tensor of a record: send it to a device, and pick tokens out of it.

Tables about tokens, such as which are real, are kept on the CPU, so that reading one never waits for the device.
Masks and biases are often broadcast over inputs or heads, and writing such a tensor out could fill the memory. So
nothing here waits, and a broadcast stays a broadcast.
"""

from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

R = TypeVar("R")
T = TypeVar("T")


def once_for_each(work: Callable[[R], T]) -> Callable[[R], T]:
    """Keeps what is worked out from a record for as long as that record lives."""
    known: WeakKeyDictionary[R, T] = WeakKeyDictionary()

    @wraps(work)
    def once(record: R) -> T:
        if record not in known:
            known[record] = work(record)
        return known[record]

    return once


def upload(table: Shaped[Tensor, "*shape"], device: torch.device) -> Shaped[Tensor, "*shape"]:
    """`table.to(device)`, without waiting for the device."""
    if not table.is_cpu or device.type == "cpu":
        return table.to(device)
    # CUDA waits for its queue to empty unless the memory is pinned. Apple's GPUs may read it after it is freed.
    source = table.contiguous().pin_memory() if device.type == "cuda" else table
    return source.to(device, non_blocking=device.type != "mps")


def compact(table: Tensor, but: Collection[int] = ()) -> Tensor:
    """Without the repeats of a broadcast, except along the dimensions in `but`."""
    strides = table.stride()
    if 0 not in strides:
        return table
    is_repeated = [stride == 0 and dim not in but for dim, stride in enumerate(strides)]
    return table[tuple(slice(0, 1) if repeated else slice(None) for repeated in is_repeated)]


def selected(table: Tensor, dim: int, index: Int[Tensor, "chosen"] | slice) -> Tensor:
    """The same entries along `dim` for every input."""
    if isinstance(index, slice):
        return table[(slice(None),) * dim + (index,)]
    part = compact(table)
    picked = part if part.shape[dim] == 1 else part.index_select(dim, upload(index, table.device))
    return picked.expand(*table.shape[:dim], len(index), *table.shape[dim + 1 :])


class TokenIndex:
    """For each token of a new `[batch, token]` layout, the row and the slot that it had in the old one.

    Choosing some of each input's queries, giving each packed document a row, and lining one batch up with another
    are all such indices. One is sent to each device once, however many tensors it cuts there.
    """

    def __init__(self, rows: Int[Tensor, "batch #token"], slots: Int[Tensor, "batch token"]) -> None:
        self._on_cpu = torch.stack([rows.expand_as(slots), slots])
        self._copies: dict[torch.device, tuple[Tensor, ...]] = {}

    def on(self, device: torch.device) -> tuple[Int[Tensor, "batch token"], ...]:
        """The rows and the slots."""
        if device not in self._copies:
            self._copies[device] = upload(self._on_cpu, device).unbind()
        return self._copies[device]

    def of(self, table: Tensor, dim: int = 1) -> Tensor:
        """These tokens of a table whose own run along `dim`."""
        return gathered(table, {dim: self})


def gathered(table: Tensor, indices: Mapping[int, TokenIndex]) -> Tensor:
    """A table with an index applied to one of its dimensions, or to both its queries and its keys."""
    dims = tuple(indices)
    rows, slots = indices[dims[0]].on(table.device)
    places: tuple[Tensor, ...] = rows, slots
    if len(dims) == 2:
        _, keys = indices[dims[1]].on(table.device)
        places = rows[:, :, None], slots[:, :, None], keys[:, None]
    part, front = compact(table, but=dims), (1, 2)[: len(dims)]
    tokens_first = part.movedim(dims, front)
    is_shared_by_rows = part.shape[0] == 1
    picked = tokens_first[0][places[1:]] if is_shared_by_rows else tokens_first[places]
    picked = picked.movedim(front, dims)
    if part is table:
        return picked
    return picked.expand([-1 if dim in (0, *dims) else size for dim, size in enumerate(table.shape)])
