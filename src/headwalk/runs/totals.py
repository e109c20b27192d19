"""Everything that finished batches have contributed, and the report that it makes."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.errors import InputError
from headwalk.geometry.tally import SAMPLING_VARIANCE, Tally
from headwalk.hooks.flags import read_together
from headwalk.report.names import COUNT, PER_INPUT, RESERVED, SAMPLING_ERROR, STDERR
from headwalk.stats.measurement import Fact

# A key, and the names and sizes of its dimensions after the batch.
Column = tuple[str, tuple[str, ...], tuple[int, ...]]
SIZES = -1


@dataclass(frozen=True, eq=False)
class LayerValues:
    """One batch's per-input values at one layer, side by side so that a single tally takes them."""

    columns: tuple[Column, ...]
    values: Float[Tensor, "batch column"]


@dataclass(frozen=True, eq=False)
class Totals:
    """Immutable, so that Ctrl-C leaves it either with a whole batch or without it."""

    columns: dict[int, tuple[Column, ...]] = field(default_factory=dict)
    tallies: dict[int, Tally] = field(default_factory=dict)
    lengths: Counter[int] = field(default_factory=Counter)
    facts: frozenset[Fact] = frozenset()
    # Input numbers, with their values by layer and their lengths under SIZES.
    per_input: tuple[tuple[Tensor, dict[int, Tensor]], ...] = ()

    def plus(
        self,
        layers: dict[int, LayerValues],
        lengths: list[int],
        facts: set[Fact],
        input_numbers: Int[Tensor, "batch"] | None,
    ) -> "Totals":
        columns, tallies = dict(self.columns), dict(self.tallies)
        for layer, new in layers.items():
            if columns.setdefault(layer, new.columns) != new.columns:
                changed = sorted({column[0] for column in set(columns[layer]) ^ set(new.columns)})
                raise InputError(
                    f"The keys or shapes of {changed} changed between batches at layer {layer}. A statistic "
                    "must return the same shapes for inputs of any length."
                )
        # All the layers at once, side by side, on the CPU.
        sizes, values = (
            [new.values.shape[1] for new in layers.values()],
            [new.values.T for new in layers.values()],
        )
        table = (
            torch.cat(read_together(values)).view(sum(sizes), -1).T
            if layers
            else torch.empty(0, 0, device="cpu")
        )
        tally = Tally.of(table)
        if tallies.keys() & layers.keys():
            tally = (
                Tally.joined(
                    tallies.get(n) or Tally.of(table[:0, :size])
                    for n, size in zip(layers, sizes, strict=True)
                )
                + tally
            )
        tallies.update(zip(layers, tally.split(sizes), strict=True))
        per_input = self.per_input
        if input_numbers is not None:
            own = {SIZES: torch.tensor(lengths, device="cpu")[:, None]} if lengths else {}
            per_input += ((input_numbers, dict(zip(layers, table.split(sizes, 1), strict=True)) | own),)
        return Totals(columns, tallies, self.lengths + Counter(lengths), self.facts | facts, per_input)

    def __add__(self, other: "Totals") -> "Totals":
        if any(self.columns.get(layer, columns) != columns for layer, columns in other.columns.items()):
            raise InputError(
                "The processes measured different keys or shapes, so their results cannot be merged."
            )
        tallies = {
            n: self.tallies[n] + tally if n in self.tallies else tally for n, tally in other.tallies.items()
        }
        return Totals(
            {**self.columns, **other.columns},
            {**self.tallies, **tallies},
            self.lengths + other.lengths,
            self.facts | other.facts,
            self.per_input + other.per_input,
        )

    def dataset(self, modules: dict[int, str], coordinates: dict[str, list[Any]]) -> xr.Dataset:
        layers = list(modules)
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
                    coords[dim] = coordinates.get(dim, np.arange(size))
        return xr.Dataset(variables, coords)

    def _by_key(self, rows: dict[int, np.ndarray], layers: list[int], count: int) -> dict[str, Any]:
        """Split `[count, column]` blocks into `[count, layer, ...]` arrays; what a layer lacks is NaN."""
        alike: dict[tuple[Column, ...], list[int]] = {}
        for layer in sorted(rows):
            alike.setdefault(self.columns[layer], []).append(layer)
        sizes: dict[str, int] = {}
        for _, dims, shape in (column for columns in set(self.columns.values()) for column in columns):
            sizes.update({dim: max(size, sizes.get(dim, 0)) for dim, size in zip(dims, shape, strict=True)})
        arrays: dict[str, Any] = {}
        for columns, group in alike.items():
            start, places = 0, [layers.index(layer) for layer in group]
            table = np.stack([rows[layer] for layer in group], 1)
            for key, dims, shape in columns:
                if key not in arrays:
                    whole = np.full((count, len(layers), *(sizes[dim] for dim in dims)), np.nan)
                    arrays[key] = ("layer", *dims), whole
                stop = start + math.prod(shape)
                block = table[..., start:stop].reshape(count, len(group), *shape)
                arrays[key][1][(slice(None), places, *map(slice, shape))] = block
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
