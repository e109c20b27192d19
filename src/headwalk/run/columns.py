"""The layout of one layer's values, side by side, and how it grows when a batch has new positions."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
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

    def with_labels(self, labels: tuple[int, ...]) -> "Column":
        return (
            self
            if self.labels is None
            else self._replace(shape=(*self.shape[:-1], len(labels)), labels=labels)
        )


Columns = tuple[Column, ...]


def unlike(a: Columns, b: Columns) -> list[str]:
    """The keys in which two layouts differ by more than their positions."""
    mine, theirs = ([column.with_labels(()) for column in columns] for columns in (a, b))
    return [] if mine == theirs else sorted({column.key for column in set(mine) ^ set(theirs) or mine})


def union(a: Columns, b: Columns) -> Columns:
    return tuple(
        mine
        if mine.labels == theirs.labels
        else mine.with_labels(tuple(sorted({*mine.labels, *theirs.labels})))  # type: ignore[misc]
        for mine, theirs in zip(a, b, strict=True)
    )


def _places(narrow: Columns, wide: Columns) -> Int[Tensor, "narrow"]:
    parts, start = [], 0
    for old, new in zip(narrow, wide, strict=True):
        places = torch.arange(start, start := start + new.size, device="cpu").view(new.shape)
        if old.labels != new.labels:
            labels = (torch.tensor(column.labels, dtype=torch.long, device="cpu") for column in (new, old))
            places = places[..., torch.searchsorted(*labels)]
        parts.append(places.flatten())
    return torch.cat(parts)


def widened(
    table: Float[Tensor, "n narrow"], narrow: Columns, wide: Columns, fill: float = torch.nan
) -> Float[Tensor, "n wide"]:
    empty = table.new_full((len(table), sum(column.size for column in wide)), fill)
    return empty.index_copy_(1, _places(narrow, wide), table)


def widened_tally(tally: Tally, narrow: Columns, wide: Columns) -> Tally:
    return Tally(*widened(torch.stack([tally.count, tally.mean, tally.squared_deviations]), narrow, wide, 0))


def maxima(*layouts: Columns) -> Bool[Tensor, "entry"] | None:
    """Which entries of these layouts, end to end, hold a maximum. None if none does."""
    columns = [column for layout in layouts for column in layout]
    if not any(column.is_maximum for column in columns):
        return None
    flags, sizes = torch.tensor([(column.is_maximum, column.size) for column in columns], device="cpu").T
    return flags.bool().repeat_interleave(sizes)
