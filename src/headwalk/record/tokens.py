"""Which slots of a batch hold real tokens. Kept on the CPU, so the engine never has to ask the device."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int, UInt64
from torch import Tensor

from headwalk.record.edges import Graph
from headwalk.record.hashing import mix


class GivenLayout(NamedTuple):
    """Where each slot was in the batch as the user gave it, before its padding was moved or it was cut."""

    slots: Int[Tensor, "batch slot"]
    width: int


@dataclass(frozen=True, eq=False)
class Tokens:
    """Every slot of a batch so far. A call's queries are the last `new`; cached decoding adds slots."""

    real: Bool[Tensor, "batch slot"]
    new: int
    prompt: int
    ids: Int[Tensor, "batch slot"] | None = None
    # Inputs that have reached their EOS. The model goes on running them, but they no longer count.
    ended: Bool[Tensor, "batch"] | None = None
    # Whether the caller has said that more tokens may follow.
    open_ended: bool = False
    graph: Graph | None = None
    given: GivenLayout | None = None

    @property
    def slots(self) -> int:
        return self.real.shape[1]

    @property
    def past(self) -> int:
        return self.slots - self.new

    @cached_property
    def positions(self) -> Int[Tensor, "batch slot"]:
        """Each slot's position among the real tokens of its input; -1 for padding."""
        return torch.where(self.real, self.real.cumsum(-1) - 1, -1)

    @cached_property
    def prompt_lengths(self) -> Int[Tensor, "batch"]:
        return self.real[:, : self.prompt].sum(-1)

    @cached_property
    def counted(self) -> Bool[Tensor, "batch query"]:
        """The queries that statistics average over."""
        real = self.real[:, self.past :]
        return real if self.ended is None else real & ~self.ended[:, None]

    @cached_property
    def content_hash(self) -> UInt64[np.ndarray, "batch"] | None:
        """A hash of each prompt's real token ids, which seeds that input's random choices."""
        if self.ids is None:
            return None
        prompt = slice(0, self.prompt)
        words = mix(self.positions[:, prompt].numpy(), self.ids[:, prompt].numpy())
        return (words * self.real[:, prompt].numpy()).sum(-1, dtype=np.uint64)
