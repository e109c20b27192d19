"""A resumed run does one finished batch again, since that shows any change that no description of a run would."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.record.facts import values_of
from headwalk.run.accumulator import Totals
from headwalk.transport.tally import SAMPLING_VARIANCE

# Relative to a key's mean size: on the same machine, and on another, whose half precision rounds differently.
_SAME_MACHINE = 1e-5
_OTHER_MACHINE = 2e-4
_OTHER_MACHINE_HALF = 2e-2
# Added to that size. A study's value may be a small difference between large logits, and rounds as they do.
STATISTIC_FLOOR = 0.1
_STUDY_FLOOR = 1.0


class Reading(NamedTuple):
    values: Float[Tensor, "..."]
    floor: float

    def differs(self, other: "Reading", slack: float) -> bool:
        """A NaN is a condition that did not run, and is not compared."""
        if self.values.shape != other.values.shape:
            return True
        gap = (self.values - other.values).abs().nanmean()
        return bool(gap > slack * (self.values.abs().nanmean() + self.floor))


def _machine(device: torch.device) -> str:
    is_cuda = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if is_cuda else torch.backends.cpu.get_cpu_capability()
    return f"{device.type}, {name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _readings(totals: Totals) -> Iterator[tuple[str, Reading]]:
    for layer, tally in totals.tallies.items():
        columns = totals.columns[layer]
        sums = (tally.count * tally.mean).split([column.size for column in columns])
        for column, part in zip(columns, sums, strict=True):
            # A variance depends on how often the input had been seen before.
            if column.is_maximum or column.key.endswith(SAMPLING_VARIANCE):
                continue
            if column.labels is not None:
                part = part.view(column.shape).sum(-1).flatten()
            yield f"{column.key} in layer {layer}", Reading(part, STATISTIC_FLOOR)
    for name in totals.rows:
        if isinstance(name, str) and totals[name].is_floating_point():
            yield name, Reading(totals[name].double(), _STUDY_FLOOR)
    if totals.sums:
        size = sum(map(abs, totals.sums.values()))
        yield "table", Reading(torch.tensor([size], dtype=torch.float64, device="cpu"), _STUDY_FLOOR)
    for label, own in totals.parts.items():
        for key, reading in _readings(own):
            yield f"{key} ({label})", reading


@dataclass(frozen=True, eq=False)
class Readings:
    """What one batch gave, in a form that can be compared to within rounding."""

    # The batch's place in the run, and the length of its longest input.
    batch: int
    length: int
    machine: str
    by_name: dict[str, Reading]

    @classmethod
    def of(cls, totals: Totals, batch: int, device: torch.device) -> "Readings":
        return cls(batch, max(totals.lengths, default=0), _machine(device), dict(_readings(totals)))

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Readings":
        by_name = {name: Reading(*reading) for name, reading in saved["by_name"].items()}
        return cls(saved["batch"], saved["length"], saved["machine"], by_name)

    def differences(self, other: "Readings", totals: Totals) -> set[str]:
        """The names under which two runs of the batch differ by more than rounding."""
        slack = _SAME_MACHINE
        if self.machine != other.machine:
            is_half = not {"float16", "bfloat16"}.isdisjoint(values_of("dtype", totals.facts))
            slack = _OTHER_MACHINE_HALF if is_half else _OTHER_MACHINE
        shared = self.by_name.keys() & other.by_name.keys()
        return {name for name in shared if self.by_name[name].differs(other.by_name[name], slack)}
