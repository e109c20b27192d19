"""Which slots of a batch hold real tokens. Kept on the CPU, so the engine never has to ask the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped, UInt64
from torch import Tensor
from torch.nn.functional import pad

from headwalk.record.edges import Graph
from headwalk.record.hashing import mix
from headwalk.record.packing import Packing


def all_real(batch: int, slots: int) -> Bool[Tensor, "batch slot"]:
    return torch.ones(batch, slots, dtype=torch.bool, device="cpu")


class GivenLayout(NamedTuple):
    """Where each slot was in the batch as the user gave it, before its padding was moved or it was cut."""

    # Counted through all the rows.
    slots: Int[Tensor, "batch slot"]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, like: Tensor) -> "GivenLayout":
        return cls(torch.arange(like.numel(), device="cpu").view(like.shape), tuple(like.shape))


@dataclass(frozen=True, eq=False)
class Tokens:
    """Every slot of a batch so far. A call's queries are the last `new`; cached decoding adds slots."""

    real: Bool[Tensor, "batch slot"]
    new: int
    prompt: int
    ids: Int[Tensor, "batch slot"] | None = None
    # Queries that come after their input's EOS. The model goes on running them, but they no longer count.
    ended: Bool[Tensor, "batch query"] | None = None
    # Whether the caller has said that more tokens may follow.
    open_ended: bool = False
    graph: Graph | None = None
    given: GivenLayout | None = None
    # Set where a row holds several inputs. Such a batch is never continued from a cache.
    packing: Packing | None = None
    # Whether the new tokens are decoding steps that ran one at a time.
    by_step: bool = False

    @property
    def slots(self) -> int:
        return self.real.shape[1]

    @property
    def past(self) -> int:
        return self.slots - self.new

    @property
    def is_one_step(self) -> bool:
        return self.new == 1 < self.slots

    @cached_property
    def positions(self) -> Int[Tensor, "batch slot"]:
        """Each slot's position among the real tokens of its input; -1 for padding."""
        running = pad(self.real.cumsum(-1), (1, 0))
        earlier = 0 if self.packing is None else running.gather(1, self.packing.spans[0])
        return torch.where(self.real, running[:, :-1] - earlier, -1)

    @cached_property
    def prompt_lengths(self) -> Int[Tensor, "input"]:
        if self.packing is None:
            return self.real[:, : self.prompt].sum(-1)
        return self.positions[self.packing.rows, self.packing.stops - 1] + 1

    @cached_property
    def lengths_by_slot(self) -> Int[Tensor, "batch #slot"]:
        """The prompt length of the input that each slot belongs to."""
        if self.packing is None:
            return self.prompt_lengths[:, None]
        return self.positions.gather(1, self.packing.spans[1] - 1) + 1

    @cached_property
    def apart(self) -> "Tokens":
        """The same inputs, with one in each row."""
        return self if self.packing is None else self.of_documents(self.packing)

    def of_documents(self, documents: Packing) -> "Tokens":
        real, given = (
            documents.apart(self.real) & documents.inside,
            self.given or GivenLayout.whole(self.real),
        )
        ids, width = None if self.ids is None else documents.apart(self.ids), real.shape[1]
        return Tokens(real, width, width, ids, given=given._replace(slots=documents.apart(given.slots)))

    def by_input(self, choose: Callable[..., Tensor], *per_slot: Tensor) -> Shaped[Tensor, "batch slot"]:
        """`choose(tokens, *per_slot)`, for a function that takes each row for one input."""
        if self.packing is None:
            return choose(self, *per_slot)
        return self.packing.joined(choose(self.apart, *map(self.packing.apart, per_slot)))

    @cached_property
    def counted(self) -> Bool[Tensor, "batch query"]:
        """The queries that statistics average over."""
        real = self.real[:, self.past :]
        return real if self.ended is None else real & ~self.ended

    @cached_property
    def content_hash(self) -> UInt64[np.ndarray, "batch"] | None:
        """A hash of each prompt's real token ids, which seeds that input's random choices."""
        if self.ids is None:
            return None
        prompt = slice(0, self.prompt)
        words = mix(self.positions[:, prompt].numpy(), self.ids[:, prompt].numpy())
        return (words * self.real[:, prompt].numpy()).sum(-1, dtype=np.uint64)
