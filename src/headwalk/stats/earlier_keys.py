"""What a statistic keeps of a layer's keys for later, by their slots, since a cache may lose some meanwhile."""

from typing import NamedTuple

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from headwalk.errors import NotApplicableError
from headwalk.record import upload

LACKS_STATES = (
    "inputs that continue a cache whose tokens' states this block does not have, since a cache keeps only k and v. "
    "To have it, run the whole text inside the block: in one call, or on one cache with use_cache=True"
)


class EarlierStatesError(NotApplicableError):
    """A statistic does not apply to these inputs, though it may to the run's others."""

    def __init__(self) -> None:
        super().__init__(f"it cannot be had for {LACKS_STATES}")


def places_among(others: Int[Tensor, "other"], slots: Int[Tensor, "key"]) -> Int[Tensor, "key"] | None:
    """Each slot's place among the others, or -1. None if the shorter list is the end of the longer."""
    shared = min(len(others), len(slots))
    if others is slots or torch.equal(others[-shared:], slots[-shared:]):
        return None
    return torch.searchsorted(others, slots).where(torch.isin(slots, others), -1)


class KeyTable(NamedTuple):
    """A value for each key of a layer's last call, and those keys' slots on the CPU."""

    values: Shaped[Tensor, "batch key *rest"]
    slots: Int[Tensor, "key"]

    def of_rows(self, rows: Int[Tensor, "chosen"]) -> "KeyTable":
        return self._replace(values=self.values[upload(rows, self.values.device)])

    def at(self, slots: Int[Tensor, "chosen"]) -> Shaped[Tensor, "batch chosen *rest"] | None:
        """None if it lacks one of them."""
        if len(slots) > len(self.slots):
            return None
        if (places := places_among(self.slots, slots)) is None:
            return self.values[:, -len(slots) :]
        return None if (places < 0).any() else self.values[:, upload(places, self.values.device)]
