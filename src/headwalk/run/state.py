"""How far a `profile` run has got, in a form that can be saved or sent to another process."""

import json
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import safetensors.torch
import torch

from headwalk.errors import FileError
from headwalk.files import require_unchanged, sealed
from headwalk.results.examples import Examples
from headwalk.results.protocol import first_difference
from headwalk.run.accumulator import SIZES, Totals
from headwalk.run.columns import Column
from headwalk.run.old_checkpoints import RELEASED_VERSIONS, upgrade
from headwalk.run.rerun_check import Witness
from headwalk.stats.measurement import Fact
from headwalk.transport.tally import Tally

FORMAT = "headwalk-checkpoint"
FORMAT_VERSION = 5


def _column_in(saved: list[Any]) -> Column:
    return Column._make(tuple(part) if isinstance(part, list) else part for part in saved)


@dataclass(frozen=True, eq=False)
class Progress:
    """The totals so far, and what shows that a later run is the same one. A `Meter` can `restore` it."""

    totals: Totals = field(default_factory=Totals)
    skipped: dict[tuple[int, int], str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # The batches passed so far, other processes' included, and a running checksum of them.
    batches: int = 0
    checksum: int = 0
    # What is being measured. Two parts of one run agree on this.
    run: dict[str, Any] = field(default_factory=dict)
    # What `checksum` misses: shapes, and all but tensors. None where the checkpoint did not record it.
    contents: str | None = ""
    witness: Witness | None = None
    # As `Batcher.sizes`.
    sizes: tuple[tuple[int, int | None], ...] = ()
    # As `Batcher.started`.
    started: datetime | None = None

    def to_bytes(self) -> bytes:
        totals = self.totals
        tensors = {
            f"tally.{n}": torch.stack([t.count, t.mean, t.squared_deviations]).cpu()
            for n, t in totals.tallies.items()
        }
        for layer in {layer for _, values in totals.per_input for layer in values}:
            parts = [(numbers, values[layer]) for numbers, values in totals.per_input if layer in values]
            tensors[f"numbers.{layer}"], tensors[f"values.{layer}"] = (
                torch.cat(part) for part in zip(*parts, strict=True)
            )
        fields = {
            "columns": totals.columns,
            "lengths": totals.lengths,
            "examples": totals.examples and totals.examples.to_json(),
            "started": self.started and self.started.isoformat(),
            "facts": sorted(totals.facts),
            "skipped": [[*place, reason] for place, reason in self.skipped.items()],
            **{
                name: getattr(self, name)
                for name in ("notes", "batches", "checksum", "run", "contents", "sizes")
            },
        }
        if (witness := self.witness) is not None:
            tensors |= {f"witness.{layer}": sums for layer, sums in witness.sums.items()}
            fields["witness"] = witness.batch, witness.length, witness.machine
        return sealed(
            tensors, {"format": FORMAT, "version": str(FORMAT_VERSION), "fields": json.dumps(fields)}
        )

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Progress":
        try:
            tensors = safetensors.torch.load(content)
            metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
            if metadata["format"] != FORMAT:
                raise ValueError(f"its format is {metadata['format']}")
            if (version := int(metadata["version"])) > FORMAT_VERSION:
                raise FileError(f"{name} is a checkpoint from a newer headwalk. Upgrade headwalk.")
            require_unchanged(tensors, metadata, must_be_sealed=version > 1)
            fields = json.loads(metadata["fields"])
            if version in RELEASED_VERSIONS:
                upgrade(fields, tensors, version, name)
            elif version != FORMAT_VERSION:
                raise ValueError(f"no release wrote version {version}")
            columns = {int(n): tuple(map(_column_in, saved)) for n, saved in fields["columns"].items()}
            totals = Totals(
                columns,
                {layer: Tally(*tensors[f"tally.{layer}"]) for layer in columns},
                Counter({int(length): count for length, count in fields["lengths"].items()}),
                frozenset(Fact(*fact) for fact in fields["facts"]),
                tuple(
                    (tensors[f"numbers.{n}"], {n: tensors[f"values.{n}"]})
                    for n in (*columns, SIZES)
                    if f"values.{n}" in tensors
                ),
                Examples.from_json(fields["examples"]) if fields["examples"] else None,
            )
            skipped = {(layer, index): reason for layer, index, reason in fields["skipped"]}
            witness = None
            if "witness" in fields:
                batch, length, machine = fields["witness"]
                sums = {n: tensors[f"witness.{n}"] for n in columns if f"witness.{n}" in tensors}
                witness = Witness(batch, length, machine, sums)
            return cls(
                totals=totals,
                skipped=skipped,
                notes=tuple(fields["notes"]),
                batches=fields["batches"],
                checksum=fields["checksum"],
                run=fields["run"],
                contents=fields["contents"],
                witness=witness,
                sizes=tuple(map(tuple, fields["sizes"])),
                started=fields["started"] and datetime.fromisoformat(fields["started"]),
            )
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FileError(
                f"{name} is damaged or is not a headwalk checkpoint ({error}). Remove it or choose another name."
            ) from error

    def difference(self, run: dict[str, Any]) -> str | None:
        """The first setting in which another run differs. What this one did not record cannot differ."""
        for name, value in json.loads(json.dumps(run)).items():
            if name.endswith("settings"):
                if detail := first_difference(self.run.get(name), value):
                    return f"{name} ({detail})"
            elif self.run.get(name, value) != value:
                return "model's weights or their dtype" if name == "weights" else name
        return None
