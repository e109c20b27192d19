"""`Reading`: what one batch's metric reads of the model's output, and what it makes of that.

A metric that says which logits it reads spares the model the rest. They are then never computed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record import upload

# A number for each input; or for a metric of the whole set, the outputs that it will score.
Scores = Float[Tensor, "batch *output"]


def logits_in(output: Any) -> Any:
    """A model that is written by hand may return `(logits, loss)`."""
    is_pair = isinstance(output, tuple) and len(output) == 2 and getattr(output[1], "ndim", 0) == 0
    return getattr(output, "logits", output[0] if is_pair else output)


@dataclass(frozen=True, eq=False)
class Reading:
    """`score` gets what `picked` gives, and its result is float64 on the CPU, with any gradient.

    With no `slots` that is the logits, or the whole output of a model that has none. With `slots` it is
    `[read, column]`: the logits at those slots, row by row, and of all tokens unless there are `columns`.
    """

    score: Callable[[Any], Scores]
    # On the CPU. They line up with the end of the logits, since a model may add tokens at the start.
    slots: Bool[Tensor, "batch slot"] | None = None
    # Token ids, on the CPU.
    columns: Int[Tensor, "column"] | None = None

    def at_slots(self, table: Float[Tensor, "batch pos d"]) -> Float[Tensor, "read d"]:
        assert self.slots is not None
        rows, slots = self.slots.nonzero().T
        slots = slots + table.shape[1] - self.slots.shape[1]
        if len(slots) and slots.min() < 0:
            raise InputError("The model left out the logits that the metric reads. Drop logits_to_keep.")
        return table[upload(rows, table.device), upload(slots, table.device)]

    def in_columns(self, logits: Float[Tensor, "read token"]) -> Float[Tensor, "read column"]:
        if self.columns is None:
            return logits
        return torch.index_select(logits, 1, upload(self.columns, logits.device))

    def picked(self, output: Any) -> Any:
        if self.slots is None:
            return getattr(output, "logits", output)
        return self.in_columns(self.at_slots(logits_in(output)))
