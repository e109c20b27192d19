"""How far a `profile` run has got, in a form that can be saved or sent to another process."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch

from headwalk.errors import FileError
from headwalk.runs.totals import SIZES, Totals
from headwalk.stats.tally import Tally

FORMAT = "headwalk-checkpoint"
FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Progress:
    totals: Totals = field(default_factory=Totals)
    skipped: dict[tuple[int, int], str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # The batches passed so far, other processes' included, and a running checksum of them.
    batches: int = 0
    checksum: int = 0
    # What is being measured. Two parts of one run agree on this.
    run: dict[str, Any] = field(default_factory=dict)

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
            "facts": sorted(totals.facts),
            "skipped": [[*place, reason] for place, reason in self.skipped.items()],
            **{name: getattr(self, name) for name in ("notes", "batches", "checksum", "run")},
        }
        return safetensors.torch.save(
            tensors, {"format": FORMAT, "version": str(FORMAT_VERSION), "fields": json.dumps(fields)}
        )

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Progress":
        try:
            tensors = safetensors.torch.load(content)
            metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
            if metadata["format"] != FORMAT:
                raise ValueError(f"its format is {metadata['format']}")
            if int(metadata["version"]) > FORMAT_VERSION:
                raise FileError(f"{name} is a checkpoint from a newer headwalk. Upgrade headwalk.")
            fields = json.loads(metadata["fields"])
            columns = {
                int(n): tuple((key, tuple(dims), tuple(shape)) for key, dims, shape in c)
                for n, c in fields["columns"].items()
            }
            totals = Totals(
                columns,
                {layer: Tally(*tensors[f"tally.{layer}"]) for layer in columns},
                Counter({int(length): count for length, count in fields["lengths"].items()}),
                frozenset(fields["facts"]),
                tuple(
                    (tensors[f"numbers.{n}"], {n: tensors[f"values.{n}"]})
                    for n in (*columns, SIZES)
                    if f"values.{n}" in tensors
                ),
            )
            skipped = {(layer, index): reason for layer, index, reason in fields["skipped"]}
            return cls(
                totals, skipped, tuple(fields["notes"]), fields["batches"], fields["checksum"], fields["run"]
            )
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise FileError(
                f"{name} is damaged or is not a headwalk checkpoint ({error}). Remove it or choose another name."
            ) from error

    def difference(self, run: dict[str, Any]) -> str | None:
        """The first setting in which another run differs."""
        return next(
            (
                name
                for name, value in json.loads(json.dumps(run)).items()
                if self.run.get(name, value) != value
            ),
            None,
        )
