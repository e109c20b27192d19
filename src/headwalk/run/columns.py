"""The layout of one layer's values, side by side, and how it grows when a batch has new positions."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.transport.tally import Tally


class Column(NamedTuple):
    """A key, and the names and sizes of its dimensions after the batch."""

    key: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    # Set where the last dimension runs over positions, which differ from batch to batch.
    labels: tuple[int, ...] | None = None
    is_maximum: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_labels(self, labels: Iterable[int]) -> "Column":
        if self.labels is None:
            return self
        ordered = tuple(sorted(labels))
        return self._replace(shape=(*self.shape[:-1], len(ordered)), labels=ordered)


Columns = tuple[Column, ...]


def unlike(a: Columns, b: Columns) -> list[str]:
    """The keys in which two layouts differ by more than their positions."""
    mine, theirs = ([column.with_labels(()) for column in columns] for columns in (a, b))
    return [] if mine == theirs else sorted({column.key for column in set(mine) ^ set(theirs) or mine})


def union(a: Columns, b: Columns) -> Columns:
    return tuple(
        mine.with_labels({*(mine.labels or ()), *(theirs.labels or ())})
        for mine, theirs in zip(a, b, strict=True)
    )


def widened(
    table: Float[Tensor, "n narrow"], narrow: Columns, wide: Columns, fill: float = torch.nan
) -> Float[Tensor, "n wide"]:
    parts = []
    for part, old, new in zip(table.split([column.size for column in narrow], 1), narrow, wide, strict=True):
        if old.labels != new.labels:
            labels = (torch.tensor(column.labels, dtype=torch.long, device="cpu") for column in (new, old))
            whole = table.new_full((len(table), *new.shape), fill)
            whole[..., torch.searchsorted(*labels)] = part.reshape(len(table), *old.shape)
            part = whole.flatten(1)
        parts.append(part)
    return torch.cat(parts, 1)


def widened_tally(tally: Tally, narrow: Columns, wide: Columns) -> Tally:
    return Tally(*widened(torch.stack([tally.count, tally.mean, tally.squared_deviations]), narrow, wide, 0))


def maxima(*layouts: Columns) -> Bool[Tensor, "entry"] | None:
    """Which entries of these layouts, end to end, hold a maximum. None if none does."""
    columns = [column for layout in layouts for column in layout]
    if not any(column.is_maximum for column in columns):
        return None
    flags, sizes = torch.tensor([(column.is_maximum, column.size) for column in columns], device="cpu").T
    return flags.bool().repeat_interleave(sizes)
