"""Which rows of a forward call a statistic adds up, and with what weights. All of its layers share one answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.record import upload
from headwalk.record.rows import ChosenRows
from headwalk.transport.precision import float64_device

_TABLES: dict[str, Callable[[Tensor], Tensor]] = {
    "mask": lambda weights: weights[:, 0] > 0,
    "single": Tensor.float,
    "double": Tensor.double,
    "count": lambda weights: weights.double().sum(-1).flatten(),
}


@dataclass(frozen=True, eq=False)
class Weighting:
    """On the CPU. There is one set of weights, or for a sample one for the estimate and one for each replicate."""

    weights: Float[Tensor, "batch set row"]
    # Set where only these rows are visited. `weights` then covers them alone.
    only: ChosenRows | None = None
    _tables: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict, repr=False)

    @classmethod
    def of_only(cls, weights: Float[Tensor, "batch set query"]) -> "Weighting":
        only = ChosenRows.where(weights[:, 0] > 0)
        return cls(only.of(weights, 2) * only.real[:, None], only)

    @property
    def sets(self) -> int:
        return self.weights.shape[1]

    @cached_property
    def chosen(self) -> ChosenRows:
        """The rows that count, among those that are visited."""
        return ChosenRows.where(self.weights[:, 0] > 0)

    @cached_property
    def _has_every_row(self) -> bool:
        return bool(self.weights[:, 0].all())

    def _table(self, name: str, device: torch.device) -> Tensor:
        if (name, device) not in self._tables:
            self._tables[name, device] = upload(_TABLES[name](self.weights), device)
        return self._tables[name, device]

    def mask(self, device: torch.device) -> Bool[Tensor, "batch row"]:
        return self._table("mask", device)

    def on(self, device: torch.device) -> Float[Tensor, "batch set row"]:
        return self._table("single", device)

    def count(self, device: torch.device) -> Float[Tensor, "batch_by_set"]:
        return self._table("count", float64_device(device))

    def total(self, per_row: Float[Tensor, "batch *middle row"]) -> Float[Tensor, "batch_by_set *middle"]:
        device, shape = float64_device(per_row.device), per_row.shape
        # Padding may hold NaN, which a zero weight would not cancel.
        if not self._has_every_row:
            per_row = per_row.where(self.mask(per_row.device).view(shape[0], *[1] * (len(shape) - 2), -1), 0)
        if self.sets == 1:
            return per_row.to(device).sum(-1, dtype=torch.float64)
        flat = per_row.to(device).double().reshape(shape[0], -1, shape[-1])
        return (self._table("double", device) @ flat.mT).reshape(-1, *shape[1:-1])
