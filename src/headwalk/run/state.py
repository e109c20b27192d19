"""How far one process's run has got, and that as bytes: a checkpoint's content, or a message to the other processes."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from headwalk.errors import FileError
from headwalk.files import require_unchanged, sealed
from headwalk.record.fingerprints import digest
from headwalk.results.merging import first_difference
from headwalk.run.accumulator import Totals
from headwalk.run.old_checkpoints import RELEASED_VERSIONS, upgraded
from headwalk.run.rerun_check import Readings

FORMAT = "headwalk-checkpoint"
FORMAT_VERSION = 6
_TENSOR = "$tensor"


class OpenBatch(NamedTuple):
    """A batch whose first conditions have finished."""

    digest: str
    conditions: int
    totals: Totals


@dataclass(frozen=True, eq=False)
class Pass:
    """One pass over the inputs. Each step forward replaces it whole, so a stop never finds it half changed."""

    # Of this process's finished batches.
    totals: Totals = field(default_factory=Totals)
    open_batch: OpenBatch | None = None
    # The batches gone by, other processes' included, and a running digest of them.
    batches: int = 0
    digest: str = ""
    # The least number that no input of a finished batch has.
    next_number: int = 0
    # As `Batcher.sizes`.
    sizes: tuple[tuple[int, int | None], ...] = ()
    # Of the batch with the longest input so far, since a window or a rotary scale may show only there.
    readings: Readings | None = None

    def sizes_then(self, size: int | None) -> list[tuple[int, int | None]]:
        """With this batch size for the batches that are left."""
        if self.sizes and self.sizes[-1][1] == size:
            return list(self.sizes)
        return [*self.sizes, (self.batches if self.sizes else 0, size)]

    def past(self, batch_digest: str) -> "Pass":
        return replace(self, batches=self.batches + 1, digest=digest(f"{self.digest} {batch_digest}"))

    def to_saved(self) -> dict[str, Any]:
        begun = self.open_batch
        return vars(self) | {
            "totals": self.totals.to_saved(),
            "open_batch": begun and [begun.digest, begun.conditions, begun.totals.to_saved()],
            "readings": self.readings and vars(self.readings),
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Pass":
        begun = saved["open_batch"]
        return cls(
            totals=Totals.from_saved(saved["totals"]),
            open_batch=begun and OpenBatch(begun[0], begun[1], Totals.from_saved(begun[2])),
            batches=saved["batches"],
            digest=saved["digest"],
            next_number=saved["next_number"],
            sizes=tuple(map(tuple, saved["sizes"])),
            readings=saved["readings"] and Readings.from_saved(saved["readings"]),
        )


@dataclass(frozen=True, eq=False)
class RunState:
    # What is being measured, as `run_identity` gives it. All the parts of one run agree on this.
    identity: dict[str, Any]
    # As `Batcher.started`.
    started: datetime | None
    passes: list[Pass]
    # Of the file that it was read from. A released version has its own digest of the batches.
    version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        tensors: dict[str, Tensor] = {}

        def reference_to(tensor: Tensor) -> dict[str, str]:
            name = str(len(tensors))
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
            return {_TENSOR: name}

        fields = {
            "run": self.identity,
            "started": self.started and self.started.isoformat(),
            "passes": [each.to_saved() for each in self.passes],
        }
        text = json.dumps(fields, default=reference_to)
        return sealed(tensors, {"format": FORMAT, "version": str(FORMAT_VERSION), "fields": text})

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "RunState":
        try:
            tensors = safetensors.torch.load(content)
            metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
            if metadata["format"] != FORMAT:
                raise ValueError(f"its format is {metadata['format']}")
            version = int(metadata["version"])
            if version > FORMAT_VERSION:
                raise FileError(f"{name} is a checkpoint from a newer headwalk. Upgrade headwalk.")
            require_unchanged(tensors, metadata, must_be_sealed=version > 1)
            fields = json.loads(
                metadata["fields"],
                object_hook=lambda part: tensors[part[_TENSOR]] if _TENSOR in part else part,
            )
            if version in RELEASED_VERSIONS:
                fields = upgraded(fields, tensors, version, name)
            elif version != FORMAT_VERSION:
                raise ValueError(f"no release wrote version {version}")
            started = fields["started"] and datetime.fromisoformat(fields["started"])
            return cls(fields["run"], started, list(map(Pass.from_saved, fields["passes"])), version)
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FileError(
                f"{name} is damaged or is not a headwalk checkpoint ({error}). Remove it or choose another name."
            ) from error

    def difference(self, identity: dict[str, Any]) -> str | None:
        """The first thing in which another run differs. What this one did not record cannot differ."""
        for name, value in json.loads(json.dumps(identity)).items():
            if name.endswith("settings"):
                if detail := first_difference(self.identity.get(name), value):
                    return f"{name} ({detail})"
            elif self.identity.get(name, value) != value:
                return "model's weights or their dtype" if name == "weights" else name
        return None
