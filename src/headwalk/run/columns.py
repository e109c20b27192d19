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


def unlike(a: Columns, b: Columns, may_lack_keys: bool = False) -> list[str]:
    """The keys in which two layouts differ by more than their positions."""
    mine, theirs = ([column.with_labels(()) for column in columns] for columns in (a, b))
    if may_lack_keys:
        shared = {column.key for column in a} & {column.key for column in b}
        return sorted({column.key for column in set(mine) ^ set(theirs)} & shared)
    return [] if mine == theirs else sorted({column.key for column in set(mine) ^ set(theirs) or mine})


def union(a: Columns, b: Columns) -> Columns:
    merged = {column.key: column for column in a}
    for column in b:
        mine = merged.get(column.key, column)
        merged[column.key] = mine.with_labels({*(mine.labels or ()), *(column.labels or ())})
    return tuple(merged.values())


def widened(
    table: Float[Tensor, "n narrow"], narrow: Columns, wide: Columns, fill: float = torch.nan
) -> Float[Tensor, "n wide"]:
    split = table.split([column.size for column in narrow], 1)
    given = {old.key: (old, part) for old, part in zip(narrow, split, strict=True)}
    parts = []
    for new in wide:
        if new.key not in given:
            parts.append(table.new_full((len(table), new.size), fill))
            continue
        old, part = given[new.key]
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
