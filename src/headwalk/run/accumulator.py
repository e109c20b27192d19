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

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.record.fingerprints import digest
from headwalk.results.arrays import COUNT, PER_INPUT, RESERVED, SAMPLING_ERROR, STDERR
from headwalk.results.examples import Examples
from headwalk.results.merging import lowest
from headwalk.run.columns import Column, Columns, maxima, union, unlike, widened, widened_tally
from headwalk.stats.measurement import LATEST, Fact, values_of
from headwalk.tap.verdicts import read_together
from headwalk.transport.tally import SAMPLING_VARIANCE, Tally

K = TypeVar("K")
V = TypeVar("V")
# Where the inputs' lengths are, among the layers' rows.
SIZES = -1
# An input's digest. Its kind begins as it does so that decoding drops it: a prompt may have many continuations.
_INPUT = LATEST + "input"
# With fewer different values than this, two inputs could have the same ones by chance.
_TELLING_VALUES = 16


def input_facts(tokens: Tokens) -> set[Fact]:
    """A digest of each input's token ids, in a call that starts those inputs."""
    if tokens.past or tokens.content_hash is None:
        return set()
    return {Fact(_INPUT, f"{number:016x}") for number in tokens.content_hash.tolist()}


def _known_by_values(table: Float[Tensor, "batch column"]) -> set[Fact]:
    """Images, graphs and generated texts are known by their values, rounded so that batching seldom changes them."""
    rows = table.nan_to_num().round(decimals=6).add(0.0).bfloat16().view(torch.int16).numpy()
    return {Fact(_INPUT, digest(row.tobytes())) for row in rows if len(np.unique(row)) >= _TELLING_VALUES}


def _sampled(facts: frozenset[Fact]) -> frozenset[Fact]:
    """With no more of the inputs' digests than a report keeps."""
    kept = lowest(fact.value for fact in facts if fact.kind == _INPUT)
    return frozenset(fact for fact in facts if fact.kind != _INPUT or fact.value in kept)


class LayerValues(NamedTuple):
    """One batch's per-input values at one layer, side by side so that a single tally takes them."""

    columns: Columns
    values: Float[Tensor, "batch column"]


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
        whole[(torch.searchsorted(numbers, own), *map(slice, values.shape[1:]))] = values.to(dtype)
    return whole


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

    def plus(
        self,
        layers: dict[int, LayerValues],
        lengths: list[int],
        facts: set[Fact],
        input_numbers: Int[Tensor, "batch"] | None,
    ) -> "Totals":
        # All the layers at once, side by side, on the CPU.
        columns = {layer: new.columns for layer, new in layers.items()}
        sizes = [new.values.shape[1] for new in layers.values()]
        table = torch.empty(0, 0, device="cpu")
        if layers:
            values = [new.values.T for new in layers.values()]
            table = torch.cat(read_together(values)).view(sum(sizes), len(values[0].T)).T
        tallies = dict(zip(layers, Tally.of(table, maxima(*columns.values())).split(sizes), strict=True))
        rows: dict[int | str, tuple[Rows, ...]] = {}
        if input_numbers is not None:
            for layer, own in zip(layers, table.split(sizes, 1), strict=True):
                rows[layer] = (Rows(input_numbers, own),)
            if lengths:
                rows[SIZES] = (Rows(input_numbers, torch.tensor(lengths, device="cpu")[:, None]),)
        if lengths and not values_of(_INPUT, facts):
            facts = facts | _known_by_values(table)
        return self + Totals(tallies, columns, rows, lengths=Counter(lengths), facts=frozenset(facts))

    def __add__(self, other: "Totals") -> "Totals":
        columns = self.columns | other.columns
        shared = [layer for layer in other.columns if layer in self.columns]
        for layer in (layer for layer in shared if self.columns[layer] != other.columns[layer]):
            if changed := unlike(self.columns[layer], other.columns[layer]):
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
            rows=_merged(a.rows, b.rows),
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
        rows = []
        for name, parts in self.rows.items():
            numbers = torch.cat([part.numbers for part in parts]).unique()
            rows.append([name, numbers, _joined(parts, numbers)])
        return {
            "means": [
                [layer, self.columns[layer], torch.stack([tally.count, tally.mean, tally.squared_deviations])]
                for layer, tally in self.tallies.items()
            ],
            "rows": rows,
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
        return frozenset(values_of(_INPUT, self.facts))

    def _laid_out(self, columns: dict[int, Columns]) -> "Totals":
        """With room for positions that its own inputs lack."""
        growth = {n: (own, columns[n]) for n, own in self.columns.items() if own != columns[n]}
        if not growth:
            return self
        tallies, rows = dict(self.tallies), dict(self.rows)
        for layer, change in growth.items():
            tallies[layer] = widened_tally(tallies[layer], *change)
            if layer in rows:
                rows[layer] = tuple(Rows(numbers, widened(table, *change)) for numbers, table in rows[layer])
        return replace(self, tallies=tallies, rows=rows)

    @property
    def _positions(self) -> dict[str, list[int]]:
        """The labels of each dimension that runs over positions."""
        every = {column for columns in set(self.columns.values()) for column in columns}
        labels: dict[str, set[int]] = {
            column.dims[-1]: set() for column in every if column.labels is not None
        }
        for column in every:
            for dim, size in zip(column.dims, column.shape, strict=True):
                if dim in labels:
                    labels[dim].update(column.labels or range(size))
        return {dim: sorted(own) for dim, own in labels.items()}

    def dataset(self, modules: dict[int, str], coordinates: dict[str, list[Any]]) -> xr.Dataset:
        layers, coordinates = list(modules), coordinates | self._positions
        summaries: dict[int, np.ndarray] = {}
        if self.tallies:
            sizes = [len(tally.count) for tally in self.tallies.values()]
            parts = torch.stack(Tally.joined(self.tallies.values()).summary()).split(sizes, 1)
            summaries = {layer: part.numpy() for layer, part in zip(self.tallies, parts, strict=True)}
        variables: dict[str, Any] = {}
        arrays = self._by_key(summaries, layers, 3)
        for key, (dims, (count, mean, stderr)) in arrays.items():
            if key.endswith(SAMPLING_VARIANCE):
                error = np.sqrt(mean / np.where(count > 0, count, np.nan))
                variables[key.removesuffix(SAMPLING_VARIANCE) + SAMPLING_ERROR] = dims, error
            else:
                variables[key], variables[key + STDERR] = (dims, mean), (dims, stderr)
                variables[key + COUNT] = dims, np.nan_to_num(count).astype(np.int64)
        coords: dict[str, Any] = {"layer": layers, "module": ("layer", list(modules.values()))}
        if self.rows:
            numbers = self.numbers.numpy()
            rows = {layer: self[layer].numpy() for layer in self.tallies}
            lengths = self[SIZES][:, 0].clamp(min=0).numpy() if SIZES in self else np.zeros_like(numbers)
            coords["input_size"] = "input", lengths
            for key, (dims, array) in self._by_key(rows, layers, len(numbers)).items():
                if not key.endswith(SAMPLING_VARIANCE):
                    variables[key + PER_INPUT] = ("input", *dims), array
            coords["input"] = numbers
        for dims, array in variables.values():
            for dim, size in zip(dims, array.shape, strict=True):
                if dim not in coords:
                    coords[dim] = coordinates.get(dim) or np.arange(size)
        return xr.Dataset(variables, coords)

    def _by_key(self, rows: dict[int, np.ndarray], layers: list[int], count: int) -> dict[str, Any]:
        """Split `[count, column]` blocks into `[count, layer, ...]` arrays; what a layer lacks is NaN."""
        alike: dict[Columns, list[int]] = {}
        for layer in sorted(rows):
            alike.setdefault(self.columns[layer], []).append(layer)
        sizes: dict[str, int] = {}
        for _, dims, shape, *_ in (column for columns in set(self.columns.values()) for column in columns):
            sizes.update({dim: max(size, sizes.get(dim, 0)) for dim, size in zip(dims, shape, strict=True)})
        positions, arrays = self._positions, dict[str, Any]()
        sizes |= {dim: len(labels) for dim, labels in positions.items()}
        for columns, group in alike.items():
            start, places = 0, [layers.index(layer) for layer in group]
            table = np.stack([rows[layer] for layer in group], 1)
            for column in columns:
                key, dims, shape, labels, _ = column
                if key not in arrays:
                    whole = np.full((count, len(layers), *(sizes[dim] for dim in dims)), np.nan)
                    arrays[key] = ("layer", *dims), whole
                stop = start + column.size
                block = table[..., start:stop].reshape(count, len(group), *shape)
                indices = [np.arange(size) for size in block.shape]
                indices[1] = np.array(places)
                if labels is not None:
                    indices[-1] = np.searchsorted(positions[dims[-1]], labels)
                arrays[key][1][np.ix_(*indices)] = block
                start = stop
        return arrays


def check_keys(keys: list[str]) -> None:
    repeated = sorted(key for key, count in Counter(keys).items() if count > 1)
    if repeated:
        raise InputError(f"Two statistics both give {repeated[0]!r}. Give one of them a prefix=.")
    for key in keys:
        taken = key in ("layer", "head", "input", "module")
        if taken or any(key.endswith(suffix) and key.removesuffix(suffix) in keys for suffix in RESERVED):
            raise InputError(f"The key {key!r} is one that the report itself uses. Choose another name.")
