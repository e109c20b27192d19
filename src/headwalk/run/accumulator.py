"""`Totals`, the one accumulator: everything that some batches have contributed to a result.

Totals add up in any order, and can be written out and read back. So one batch, a whole run, a checkpoint and another
process's share are all the same kind of thing, and whatever keeps its numbers here can be resumed and distributed.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record.facts import INPUT_DIGEST, LEFT_OUT, Fact, values_of
from headwalk.results.examples import Examples
from headwalk.results.merging import lowest
from headwalk.run.columns import Column, Columns, maxima, union, unlike, widened, widened_tally
from headwalk.transport.tally import Tally

K = TypeVar("K")
V = TypeVar("V")
# Where the inputs' lengths are, among the layers' rows.
SIZES = -1
_LOOSE_PARTS = 64


def _sampled(facts: frozenset[Fact]) -> frozenset[Fact]:
    """With no more of the inputs' digests than a report keeps."""
    kept = lowest(fact.value for fact in facts if fact.kind == INPUT_DIGEST)
    return frozenset(fact for fact in facts if fact.kind != INPUT_DIGEST or fact.value in kept)


class Rows(NamedTuple):
    """Some inputs' own values."""

    numbers: Int[Tensor, "input"]
    values: Shaped[Tensor, "input *shape"]


def _filler(dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return False
    return torch.nan if dtype.is_floating_point else -1


def _joined(parts: Sequence[Rows], numbers: Int[Tensor, "input"]) -> Shaped[Tensor, "input *shape"]:
    """A row for each of these sorted numbers. What an input lacks is NaN, -1 or False."""
    shape = [max(sizes) for sizes in zip(*(part.values.shape[1:] for part in parts), strict=True)]
    dtype = reduce(torch.promote_types, {part.values.dtype for part in parts})
    whole = torch.full((len(numbers), *shape), _filler(dtype), dtype=dtype, device="cpu")
    for own, values in parts:
        place: tuple[Any, ...] = (torch.searchsorted(numbers, own), *map(slice, values.shape[1:]))
        whole[place] = values.to(dtype)
    return whole


def _as_one(parts: Sequence[Rows]) -> Rows:
    numbers = torch.cat([part.numbers for part in parts]).unique()
    return Rows(numbers, _joined(parts, numbers))


def _appended(parts: tuple[Rows, ...], more: tuple[Rows, ...]) -> tuple[Rows, ...]:
    """Parts of like size are joined, so that adding a batch never takes time in proportion to the batches so far."""
    parts += more
    while len(parts) > _LOOSE_PARTS and len(parts[-2].numbers) <= len(parts[-1].numbers):
        parts = (*parts[:-2], _as_one(parts[-2:]))
    return parts


def _merged(mine: dict[K, V], theirs: dict[K, V], combine: Callable[[V, V], V] = operator.add) -> dict[K, V]:
    return mine | {key: combine(mine[key], value) if key in mine else value for key, value in theirs.items()}


def _tuples(saved: Any) -> Any:
    return tuple(map(_tuples, saved)) if isinstance(saved, list) else saved


@dataclass(frozen=True, eq=False)
class Totals:
    """Immutable, so that Ctrl-C leaves it either with a whole batch or without it."""

    # Running means of each layer's statistics, and what their columns hold.
    tallies: dict[int, Tally] = field(default_factory=dict)
    columns: dict[int, Columns] = field(default_factory=dict)
    # Each input's own values: a layer's columns under its number, and a study's values under their names.
    rows: dict[int | str, tuple[Rows, ...]] = field(default_factory=dict)
    # For tables whose memory must not grow with the corpus. A key is a tuple of numbers, strings and None.
    sums: dict[tuple, float] = field(default_factory=dict)
    minima: dict[tuple, float] = field(default_factory=dict)
    # How many inputs had each length.
    lengths: Counter[int] = field(default_factory=Counter)
    facts: frozenset[Fact] = frozenset()
    # Why a default statistic was left out, by layer and its place in stats=.
    skipped: dict[tuple[int, int], str] = field(default_factory=dict)
    # Why some part of the model was not measured, by its name.
    unmeasured: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    examples: Examples | None = None
    # Totals that are kept apart, such as those of each length in a sweep.
    parts: dict[str, "Totals"] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.lengths or self.tallies or self.parts)

    @cached_property
    def numbers(self) -> Int[Tensor, "input"]:
        """Of the inputs that have rows, in order."""
        return torch.cat([part.numbers for parts in self.rows.values() for part in parts]).unique()

    def __getitem__(self, name: int | str) -> Shaped[Tensor, "input *shape"]:
        """Every input's value, in the order of `numbers`."""
        return _joined(self.rows[name], self.numbers)

    def __contains__(self, name: int | str) -> bool:
        return name in self.rows

    def __add__(self, other: "Totals") -> "Totals":
        columns = self.columns | other.columns
        shared = [layer for layer in other.columns if layer in self.columns]
        for layer in (layer for layer in shared if self.columns[layer] != other.columns[layer]):
            may_lack_keys = any(fact.kind == LEFT_OUT for fact in self.facts | other.facts)
            if changed := unlike(self.columns[layer], other.columns[layer], may_lack_keys):
                raise InputError(
                    f"The keys or shapes of {changed} changed between batches at layer {layer}. A statistic "
                    "must return the same shapes for inputs of any length."
                )
            columns[layer] = union(self.columns[layer], other.columns[layer])
        a, b = self._laid_out(columns), other._laid_out(columns)
        tallies = a.tallies | b.tallies
        if shared:
            mine, theirs = (Tally.joined(part.tallies[layer] for layer in shared) for part in (a, b))
            merged = mine.plus(theirs, maxima(*(columns[layer] for layer in shared)))
            tallies.update(
                zip(shared, merged.split([len(tallies[layer].count) for layer in shared]), strict=True)
            )
        examples = a.examples or b.examples
        if a.examples and b.examples:
            examples = a.examples + b.examples
        return Totals(
            tallies=tallies,
            columns=columns,
            rows=_merged(a.rows, b.rows, _appended),
            sums=_merged(a.sums, b.sums),
            minima=_merged(a.minima, b.minima, min),
            lengths=a.lengths + b.lengths,
            facts=_sampled(a.facts | b.facts),
            skipped=a.skipped | b.skipped,
            unmeasured=a.unmeasured | b.unmeasured,
            notes=tuple(dict.fromkeys(a.notes + b.notes)),
            examples=examples,
            parts=_merged(a.parts, b.parts),
        )

    def to_saved(self) -> dict[str, Any]:
        """As what JSON holds, with tensors among it."""
        return {
            "means": [
                [layer, self.columns[layer], torch.stack([tally.count, tally.mean, tally.squared_deviations])]
                for layer, tally in self.tallies.items()
            ],
            "rows": [[name, *_as_one(parts)] for name, parts in self.rows.items()],
            "sums": list(self.sums.items()),
            "minima": list(self.minima.items()),
            "lengths": list(self.lengths.items()),
            "facts": sorted(self.facts),
            "skipped": [[*place, reason] for place, reason in self.skipped.items()],
            "unmeasured": self.unmeasured,
            "notes": self.notes,
            "examples": self.examples and self.examples.to_json(),
            "parts": {name: part.to_saved() for name, part in self.parts.items()},
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Totals":
        return cls(
            tallies={layer: Tally(*table) for layer, _, table in saved["means"]},
            columns={layer: tuple(map(Column._make, _tuples(own))) for layer, own, _ in saved["means"]},
            rows={name: (Rows(numbers, values),) for name, numbers, values in saved["rows"]},
            sums=dict(_tuples(saved["sums"])),
            minima=dict(_tuples(saved["minima"])),
            lengths=Counter(dict(saved["lengths"])),
            facts=frozenset(Fact(*fact) for fact in saved["facts"]),
            skipped={(layer, index): reason for layer, index, reason in saved["skipped"]},
            unmeasured=saved["unmeasured"],
            notes=tuple(saved["notes"]),
            examples=saved["examples"] and Examples.from_json(saved["examples"]),
            parts={name: cls.from_saved(part) for name, part in saved["parts"].items()},
        )

    @property
    def input_digests(self) -> frozenset[str]:
        return frozenset(values_of(INPUT_DIGEST, self.facts))

    def _laid_out(self, columns: dict[int, Columns]) -> "Totals":
        """With room for positions and keys that its own inputs lack."""
        growth = {n: (own, columns[n]) for n, own in self.columns.items() if own != columns[n]}
        if not growth:
            return self
        tallies, rows = dict(self.tallies), dict(self.rows)
        for layer, change in growth.items():
            tallies[layer] = widened_tally(tallies[layer], *change)
            if layer in rows:
                rows[layer] = tuple(Rows(numbers, widened(table, *change)) for numbers, table in rows[layer])
        return replace(self, tallies=tallies, rows=rows)
