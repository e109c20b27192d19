"""One finished batch's numbers. Running it again shows any change to the model that no description would."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.run.accumulator import Totals
from headwalk.run.columns import Column
from headwalk.stats.measurement import values_of
from headwalk.transport.tally import SAMPLING_VARIANCE

# Relative to a key's mean size: on the same machine, and on another, whose half precision rounds differently.
_SAME_MACHINE, _OTHER_MACHINE, _OTHER_MACHINE_HALF = 1e-5, 2e-4, 2e-2


def machine(device: torch.device) -> str:
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )
    return f"{device.type}, {name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _size(column: Column) -> int:
    return 0 if column.is_maximum else column.with_labels((0,)).size


def _sums(totals: Totals) -> dict[int, Float[Tensor, "column"]]:
    """Summed over positions, which differ between batches; and without the maxima, which do not add up."""
    sums = {}
    for layer, tally in totals.tallies.items():
        columns = totals.columns[layer]
        parts = (tally.count * tally.mean).cpu().split([column.size for column in columns])
        sums[layer] = torch.cat(
            [
                (part if column.labels is None else part.view(column.shape).sum(-1).flatten())[
                    : _size(column)
                ]
                for column, part in zip(columns, parts, strict=True)
            ]
        )
    return sums


@dataclass(frozen=True, eq=False)
class Witness:
    batch: int
    # Of its longest input. The longest batch so far is kept, since a window or a rotary scale may show only there.
    length: int
    machine: str
    sums: dict[int, Float[Tensor, "column"]]

    @classmethod
    def between(cls, before: Totals, after: Totals, batch: int, device: torch.device) -> "Witness":
        earlier = _sums(before)
        sums = {layer: total - earlier.get(layer, 0) for layer, total in _sums(after).items()}
        return cls(batch, max(after.lengths, default=0), machine(device), sums)

    def differences(self, other: "Witness", totals: Totals) -> set[str]:
        """The keys, with their layers, in which two runs of the batch differ by more than rounding."""
        is_half = not {"float16", "bfloat16"}.isdisjoint(values_of("dtype", totals.facts))
        elsewhere = _OTHER_MACHINE_HALF if is_half else _OTHER_MACHINE
        slack = _SAME_MACHINE if self.machine == other.machine else elsewhere
        found = set()
        for layer, mine in self.sums.items():
            keys, theirs = totals.columns[layer], other.sums.get(layer, torch.zeros_like(mine))
            if theirs.shape != mine.shape:
                found.add(f"set of keys in layer {layer}")
                continue
            sizes = list(map(_size, keys))
            for (key, *_), a, b in zip(keys, mine.split(sizes), theirs.split(sizes), strict=True):
                # A variance depends on how often the input had been seen before.
                if not key.endswith(SAMPLING_VARIANCE) and (a - b).abs().mean() > slack * (
                    a.abs().mean() + 0.1
                ):
                    found.add(f"{key} in layer {layer}")
        return found
