"""Everything that finished batches have contributed, and the report that it makes."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.record.fingerprints import digest
from headwalk.results.examples import Examples
from headwalk.results.names import COUNT, PER_INPUT, RESERVED, SAMPLING_ERROR, STDERR
from headwalk.results.overlap import lowest
from headwalk.run.columns import Columns, maxima, union, unlike, widened, widened_tally
from headwalk.stats.measurement import LATEST, Fact, values_of
from headwalk.tap.flags import read_together
from headwalk.transport.tally import SAMPLING_VARIANCE, Tally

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


@dataclass(frozen=True, eq=False)
class Totals:
    """Immutable, so that Ctrl-C leaves it either with a whole batch or without it."""

    columns: dict[int, Columns] = field(default_factory=dict)
    tallies: dict[int, Tally] = field(default_factory=dict)
    lengths: Counter[int] = field(default_factory=Counter)
    facts: frozenset[Fact] = frozenset()
    # Input numbers, with their values by layer and their lengths under SIZES.
    per_input: tuple[tuple[Tensor, dict[int, Tensor]], ...] = ()
    examples: Examples | None = None

    def plus(
        self,
        layers: dict[int, LayerValues],
        lengths: list[int],
        facts: set[Fact],
        input_numbers: Int[Tensor, "batch"] | None,
    ) -> "Totals":
        # All the layers at once, side by side, on the CPU.
        columns = {layer: new.columns for layer, new in layers.items()}
        sizes, values = (
            [new.values.shape[1] for new in layers.values()],
            [new.values.T for new in layers.values()],
        )
        table = (
            torch.cat(read_together(values)).view(sum(sizes), len(values[0].T)).T
            if layers
            else torch.empty(0, 0, device="cpu")
        )
        tallies = dict(zip(layers, Tally.of(table, maxima(*columns.values())).split(sizes), strict=True))
        own = dict(zip(layers, table.split(sizes, 1), strict=True))
        own |= {SIZES: torch.tensor(lengths, device="cpu")[:, None]} if lengths else {}
        per_input = () if input_numbers is None else ((input_numbers, own),)
        if lengths and not values_of(_INPUT, facts):
            facts = facts | _known_by_values(table)
        return self + Totals(columns, tallies, Counter(lengths), frozenset(facts), per_input)

    def __add__(self, other: "Totals") -> "Totals":
        columns, shared = (
            self.columns | other.columns,
            [layer for layer in other.columns if layer in self.columns],
        )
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
        examples = a.examples + b.examples if a.examples and b.examples else a.examples or b.examples
        return Totals(
            columns,
            tallies,
            a.lengths + b.lengths,
            _sampled(a.facts | b.facts),
            a.per_input + b.per_input,
            examples,
        )

    @property
    def input_digests(self) -> frozenset[str]:
        return frozenset(values_of(_INPUT, self.facts))

    def _laid_out(self, columns: dict[int, Columns]) -> "Totals":
        """With room for positions that its own inputs lack."""
        growth = {n: (own, columns[n]) for n, own in self.columns.items() if own != columns[n]}
        if not growth:
            return self
        return replace(
            self,
            tallies=self.tallies
            | {n: widened_tally(self.tallies[n], *change) for n, change in growth.items()},
            per_input=tuple(
                (
                    numbers,
                    {n: widened(table, *growth[n]) if n in growth else table for n, table in tables.items()},
                )
                for numbers, tables in self.per_input
            ),
        )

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
        if self.per_input:
            numbers = np.unique(torch.cat([batch for batch, _ in self.per_input]).numpy())
            rows = {
                layer: np.full((len(numbers), len(tally.count)), np.nan)
                for layer, tally in self.tallies.items()
            }
            rows[SIZES] = np.zeros((len(numbers), 1), dtype=np.int64)
            for batch, values in self.per_input:
                for layer, block in values.items():
                    rows[layer][np.searchsorted(numbers, batch.numpy())] = block.numpy()
            coords["input_size"] = "input", rows.pop(SIZES)[:, 0]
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
