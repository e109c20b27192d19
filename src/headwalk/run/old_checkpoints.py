"""Reads the checkpoints of earlier releases as if this one had written them. Only `profile` wrote any."""

import math
import re
import zlib
from typing import Any

import torch
from torch import Tensor

from headwalk.data.batches import Batch, tensors_in
from headwalk.errors import FileError
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.record.facts import SAMPLED_ROWS, Fact
from headwalk.record.fingerprints import bytes_of, digest, fingerprint
from headwalk.results.storage import superseded, with_stored_basis
from headwalk.run.rerun_check import STATISTIC_FLOOR
from headwalk.transport.tally import SAMPLING_VARIANCE

# Versions 2, 3 and 5 were never released.
RELEASED_VERSIONS = (1, 4)
# In an old run's identity: the options that make the command line ask for its statistics.
FLAGS = "command-line flags"


def upgraded(fields: dict[str, Any], tensors: dict[str, Tensor], version: int, name: str) -> dict[str, Any]:
    run = fields["run"]
    if version == 1:
        fields["facts"] = [_fact_in(text) for text in fields["facts"]]
        fields |= {"examples": None, "contents": str(fields["checksum"]), "sizes": []}
        run |= {"max_rows": None, "examples": None}
        for columns in fields["columns"].values():
            columns[:] = [[*column, None, False] for column in columns]

    is_sampled = run["max_rows"] is not None and list(SAMPLED_ROWS) in fields["facts"]
    if changed := superseded([*run["statistics"], *run["edits"]], is_sampled):
        raise FileError(
            f"The checkpoint {name} measured {changed[0]} by a definition that has since been corrected. Finish it "
            "with the release that began it, or remove the file to start afresh."
        )
    run["study"] = "profile"
    _, run["convention"], run["weights"] = run.pop("model")
    run["statistics"] = list(map(with_stored_basis, run["statistics"]))
    settings = dict(re.findall(r"\((basis|threshold)='?([a-z]+|[\d.]+)\b", " ".join(run["statistics"])))
    run[FLAGS] = " ".join(f"--{setting} {value}" for setting, value in sorted(settings.items()))

    readings = _readings(fields, tensors)
    _add_chance_columns(fields, tensors)
    kept = [key.removeprefix("values.") for key in tensors if key.startswith("values.")]
    totals = fields | {
        "means": [[int(layer), own, tensors[f"tally.{layer}"]] for layer, own in fields["columns"].items()],
        "rows": [[int(layer), tensors[f"numbers.{layer}"], tensors[f"values.{layer}"]] for layer in kept],
        "sums": [],
        "minima": [],
        "unmeasured": {},
        "lengths": [[int(length), count] for length, count in fields["lengths"].items()],
        "parts": {},
    }
    only_pass = {
        "totals": totals,
        "open_batch": None,
        "batches": fields["batches"],
        "digest": fields["contents"],
        "next_number": 0,
        "sizes": fields["sizes"],
        "readings": readings,
    }
    return {"run": run, "started": None, "passes": [only_pass]}


def old_digest(earlier: str, batch: Batch, version: int) -> str:
    """A release's running digest of the batches, after one more."""
    payload = batch.payload.to_dict() if is_graph(batch.payload) else batch.payload
    if version > 1:
        return digest(f"{earlier} {fingerprint(payload)}")
    checksum = int(earlier or 0)
    for tensor in tensors_in(payload):
        checksum = zlib.crc32(bytes_of(tensor), checksum)
    return str(zlib.crc32(repr(batch.size).encode(), checksum))


def _readings(fields: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any] | None:
    """Version 4 called them a witness, and kept each layer's end to end."""
    if "witness" not in fields:
        return None
    by_name = {}
    for layer, columns in fields["columns"].items():
        if f"witness.{layer}" in tensors:
            parts = tensors[f"witness.{layer}"].split(list(map(_witnessed_size, columns)))
            for (key, *_), part in zip(columns, parts, strict=True):
                by_name[f"{key} in layer {layer}"] = [part, STATISTIC_FLOOR]
    batch, length, machine = fields["witness"]
    return {"batch": batch, "length": length, "machine": machine, "by_name": by_name}


def _add_chance_columns(fields: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Transport has gained a key. It goes after the deviation and that key's variance, and starts with no inputs."""
    notes = set()
    for layer, columns in fields["columns"].items():
        for place, (key, *_) in reversed(list(enumerate(columns))):
            if key.endswith("isometry_deviation" + SAMPLING_VARIANCE):
                chance = key.removesuffix("deviation" + SAMPLING_VARIANCE) + "chance"
                before = columns[: place + 1]
                _insert(tensors, f"tally.{layer}", sum(map(_size, before)), 0)
                _insert(tensors, f"values.{layer}", sum(map(_size, before)), torch.nan)
                added: list[Any] = [
                    [new, [], [], None, False] for new in (chance, chance + SAMPLING_VARIANCE)
                ]
                columns[place + 1 : place + 1] = added
                notes.add(f"An earlier release began this run, so {chance} covers only the later inputs.")
    fields["notes"] += sorted(notes)


def _fact_in(text: str) -> Fact:
    if parts := re.fullmatch(r"(?s)(undefined Laplacian defect) (\d+) (.*)", text):
        return Fact(parts[1], parts[3], int(parts[2]))
    kind, _, value = text.partition(" ")
    return Fact(kind, value) if kind.islower() else Fact("note", text)


def _size(column: list[Any]) -> int:
    return math.prod(column[2])


def _witnessed_size(column: list[Any]) -> int:
    """A witness sums over positions, and has no maxima."""
    _, _, shape, positions, is_maximum = column
    return 0 if is_maximum else math.prod(shape if positions is None else shape[:-1])


def _insert(tensors: dict[str, Tensor], name: str, place: int, value: float) -> None:
    """Put two columns into a table, if the file has that table."""
    if (table := tensors.get(name)) is not None:
        new = table.new_full((*table.shape[:-1], 2), value)
        tensors[name] = torch.cat([table[..., :place], new, table[..., place:]], -1)
