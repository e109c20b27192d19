"""From a run's `Totals` to its `Report`.

The totals hold each layer's values as one row of columns, and what was noticed as a set of facts. Here the columns
become labelled arrays, and the facts become the protocol and its notes. Nothing here keeps or changes any state, so
the totals may as well come from a checkpoint or from another process.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float

from headwalk.api.layer_sums import Options
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.finding.layers import NO_SOFTMAX
from headwalk.record.facts import (
    LEFT_OUT,
    SAMPLED_EDGES,
    SAMPLED_ROWS,
    SHARED_PROMPTS,
    Fact,
    layers_by_value,
    values_of,
)
from headwalk.results import Report
from headwalk.results.arrays import COUNT, PER_INPUT, SAMPLING_ERROR, STDERR, without_empty_bins
from headwalk.run.accumulator import SIZES, Totals
from headwalk.run.columns import Columns
from headwalk.run.omissions import omission_notes
from headwalk.run.protocol import run_protocol
from headwalk.select import found_late, nothing_matched
from headwalk.stats import Statistic
from headwalk.stats.earlier_keys import LACKS_STATES
from headwalk.stats.sinks import Sinks
from headwalk.transport.tally import SAMPLING_VARIANCE, Tally

DECODER_HINT = "The decoder needs batches that hold labels or decoder_input_ids."
# The kind of fact that says which types of node a layer joins.
NODE_TYPES = "node types"
# The chosen layers' module names, by their numbers.
Modules = Mapping[int, str]
# An array with the names of its dimensions, as xarray takes it.
Variable = tuple[tuple[str, ...], np.ndarray]


def layers_run(totals: Totals) -> set[int]:
    left = {layer for layers in layers_by_value(LEFT_OUT, totals.facts).values() for layer in layers}
    return totals.tallies.keys() | {layer for layer, _ in totals.skipped} | left


def left_out(facts: Collection[Fact]) -> dict[str, str]:
    """Why some inputs lack a statistic, by its name."""
    return {name: f"{name} is left out for {LACKS_STATES}." for name in values_of(LEFT_OUT, facts)}


def skip_reasons(stats: Sequence[Statistic], skipped: Mapping[tuple[int, int], str]) -> dict[str, str]:
    """In words, by the name of the statistic."""
    by_stat: dict[str, dict[str, list[int]]] = {}
    for (layer, index), reason in sorted(skipped.items()):
        by_stat.setdefault(type(stats[index]).__name__, {}).setdefault(reason, []).append(layer)
    return {
        name: " ".join(
            f"{name} was skipped in layers {layers}: {reason}." for reason, layers in reasons.items()
        )
        for name, reasons in by_stat.items()
    }


def _omissions(totals: Totals, host: Host, modules: Modules) -> tuple[dict[str, str], dict[int, str]]:
    """Why parts of the model were not measured, by name; and the chosen layers that never ran, for no known reason."""
    unmeasured = host.unmeasured | {name: f"it {reason}" for name, reason in totals.unmeasured.items()}
    ran = layers_run(totals)
    idle = {layer: name for layer, name in modules.items() if layer not in ran and name not in unmeasured}
    return unmeasured, idle


def warnings_about(totals: Totals, stats: Sequence[Statistic], host: Host, modules: Modules) -> list[str]:
    """What the user should be told of a finished run."""
    notes = [note for stat in stats for note in stat._notes(totals.lengths, totals.facts)]
    unmeasured, idle = _omissions(totals, host, modules)
    # A hybrid model's other blocks are no surprise, so `report_of` notes them without a warning.
    notes += [note for reason, note in omission_notes(unmeasured).items() if reason != NO_SOFTMAX]
    if idle:
        note = f"Layers {list(idle)} never ran, so they are NaN."
        notes.append(f"{note} {DECODER_HINT}" if host.has_decoder else note)
    return notes + found_late(totals.facts)


def report_of(
    totals: Totals, options: Options, host: Host, modules: Modules, known: dict[str, Any]
) -> Report:
    """`known` holds those of the protocol's entries that only the caller knows."""
    coordinates = {dim: labels for stat in options.stats for dim, labels in stat._coordinates().items()}
    data = without_empty_bins(_dataset(totals, modules, coordinates))
    unmatched = nothing_matched(totals.facts)
    if not unmatched and any(stat.queries is not None for stat in options.stats):
        counts = (array.values for name, array in data.variables.items() if str(name).endswith(COUNT))
        if not any(array.any() for array in counts):
            raise InputError(
                "queries= selected no row of any input: its positions are out of range, or nothing was generated."
            )
    data.attrs = _protocol(totals, options, host, modules) | known
    if unmatched:
        data.attrs["notes"].append(unmatched)
    report = Report(data)
    report._examples = totals.examples
    report._input_digests = totals.input_digests
    if unmatched and not data.attrs["interrupted"]:
        error = InputError(unmatched)
        error.partial_report = report
        raise error
    return report


def _protocol(totals: Totals, options: Options, host: Host, modules: Modules) -> dict[str, Any]:
    stats, facts = options.stats, totals.facts
    unmeasured, idle = _omissions(totals, host, modules)
    notes = list(totals.notes)
    if NO_SOFTMAX in unmeasured.values():
        notes.append(omission_notes(unmeasured)[NO_SOFTMAX])
    if SHARED_PROMPTS in facts:
        notes.append("A prompt's sequences are averaged first, so counts and intervals are over prompts.")
    for ends, layers in layers_by_value(NODE_TYPES, facts).items():
        notes.append(f"Layers {layers} send from {ends} nodes.")
    protocol = run_protocol(host, totals.lengths, facts) | {
        "backend": ", ".join(values_of("backend", facts)) or "torch",
        "bos": "as given",
        "chat_template": None,
        "max_length": None,
        "statistics": [repr(stat) for stat in stats],
        "statistic_options": [stat._as_data() for stat in stats],
        "thresholds": {
            f"{stat.prefix}sink_rate": stat.threshold for stat in stats if isinstance(stat, Sinks)
        },
        "edges": "sampled" if SAMPLED_EDGES in facts else "exact",
        "rows": "sampled" if SAMPLED_ROWS in facts else "exact",
        "max_rows": options.max_rows,
        "skipped": left_out(facts) | skip_reasons(stats, totals.skipped) | _absent_keys(totals, stats),
        "unmeasured": unmeasured | dict.fromkeys(idle.values(), "it never ran"),
        "notes": notes,
        "interrupted": False,
    }
    for stat in stats:
        protocol |= stat._protocol_entries(facts)
    if scopes := {key: stat._scope() for stat in stats if stat._scope() for key in stat._known_keys}:
        protocol["scopes"] = scopes
    if maxima := [name for stat in stats for name, key in stat._known_keys.items() if key.is_maximum]:
        protocol["maxima"] = maxima
    return protocol


def _absent_keys(totals: Totals, stats: Sequence[Statistic]) -> dict[str, str]:
    """The keys that some layer lacks although their statistic ran there, with the reason."""
    reasons = {}
    layouts = [{column.key for column in own} for own in set(totals.columns.values())]
    for stat in stats:
        keys = stat._known_keys
        for name, key in keys.items():
            if key.if_absent and any(name not in given and given & keys.keys() for given in layouts):
                reasons[name.removeprefix(stat.prefix)] = key.if_absent
    return reasons


def _dataset(totals: Totals, modules: Modules, coordinates: dict[str, list[Any]]) -> xr.Dataset:
    layers = list(modules)
    positions = _positions(totals.columns)
    summaries: dict[int, np.ndarray] = {}
    if totals.tallies:
        sizes = [len(tally.count) for tally in totals.tallies.values()]
        parts = torch.stack(Tally.joined(totals.tallies.values()).summary()).split(sizes, 1)
        summaries = {layer: part.numpy() for layer, part in zip(totals.tallies, parts, strict=True)}

    variables: dict[str, Variable] = {}
    for key, (dims, (count, mean, stderr)) in _by_key(summaries, totals.columns, layers, positions).items():
        if key.endswith(SAMPLING_VARIANCE):
            error = np.sqrt(mean / np.where(count > 0, count, np.nan))
            variables[key.removesuffix(SAMPLING_VARIANCE) + SAMPLING_ERROR] = dims, error
        else:
            variables[key] = dims, mean
            variables[key + STDERR] = dims, stderr
            variables[key + COUNT] = dims, np.nan_to_num(count).astype(np.int64)

    coords: dict[str, Any] = {"layer": layers, "module": ("layer", list(modules.values()))}
    if totals.rows:
        numbers = totals.numbers.numpy()
        lengths = totals[SIZES][:, 0].clamp(min=0).numpy() if SIZES in totals else np.zeros_like(numbers)
        coords |= {"input_size": ("input", lengths), "input": numbers}
        tables = {layer: totals[layer].numpy() for layer in totals.tallies}
        for key, (dims, array) in _by_key(tables, totals.columns, layers, positions).items():
            if not key.endswith(SAMPLING_VARIANCE):
                variables[key + PER_INPUT] = ("input", *dims), array
    labels = coordinates | positions
    for dims, array in variables.values():
        for dim, size in zip(dims, array.shape, strict=True):
            if dim not in coords:
                coords[dim] = labels.get(dim) or np.arange(size)
    return xr.Dataset(variables, coords)


def _positions(columns: dict[int, Columns]) -> dict[str, list[int]]:
    """The labels of each dimension that runs over positions."""
    every = {column for own in set(columns.values()) for column in own}
    labels: dict[str, set[int]] = {column.dims[-1]: set() for column in every if column.labels is not None}
    for column in every:
        for dim, size in zip(column.dims, column.shape, strict=True):
            if dim in labels:
                labels[dim].update(column.labels or range(size))
    return {dim: sorted(own) for dim, own in labels.items()}


def _by_key(
    tables: dict[int, Float[np.ndarray, "row _column"]],
    columns: dict[int, Columns],
    layers: list[int],
    positions: dict[str, list[int]],
) -> dict[str, Variable]:
    """Split each layer's table into `[row, layer, ...]` arrays, named from `layer` on. What a layer lacks is NaN."""
    alike: dict[Columns, list[int]] = {}
    for layer in sorted(tables):
        alike.setdefault(columns[layer], []).append(layer)
    sizes: dict[str, int] = {}
    for column in (column for own in alike for column in own):
        for dim, size in zip(column.dims, column.shape, strict=True):
            sizes[dim] = len(positions[dim]) if dim in positions else max(size, sizes.get(dim, 0))

    arrays: dict[str, Variable] = {}
    for own, group in alike.items():
        table = np.stack([tables[layer] for layer in group], 1)
        places = np.array([layers.index(layer) for layer in group])
        start = 0
        for column in own:
            key, dims, shape, labels, _ = column
            if key not in arrays:
                whole = np.full((len(table), len(layers), *(sizes[dim] for dim in dims)), np.nan)
                arrays[key] = ("layer", *dims), whole
            stop = start + column.size
            values = table[..., start:stop].reshape(len(table), len(group), *shape)
            indices = [np.arange(size) for size in values.shape]
            indices[1] = places
            if labels is not None:
                indices[-1] = np.searchsorted(positions[dims[-1]], labels)
            arrays[key][1][np.ix_(*indices)] = values
            start = stop
    return arrays
