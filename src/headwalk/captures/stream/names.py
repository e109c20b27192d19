"""The names of a model's senders and receivers, in the order in which they run, and which pairs are paths."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk.captures.stream.readers import SITES
from headwalk.errors import InputError

EMBED = "embed"
LOGITS = "logits"


class LayerShape(NamedTuple):
    layer: int
    heads: int
    has_mlp: bool
    # Whether the MLP reads the stream before its own layer's heads have written to it.
    is_parallel: bool


class PathNames:
    """A **place** is a layer's index among the model's attention layers.

    Attributes:
        heads, mlps: By place, the senders' indices. A layer with no MLP has None.
        site_receivers, mlp_receivers: The same for receivers; the first is by place and site.
        is_path: `[sender, receiver]`, on the CPU.
    """

    def __init__(self, shapes: Sequence[LayerShape]) -> None:
        self.senders = [EMBED]
        self.receivers: list[str] = []
        self.heads: list[slice] = []
        self.mlps: list[int | None] = []
        self.site_receivers: dict[tuple[int, str], slice] = {}
        self.mlp_receivers: list[int | None] = []
        is_parallel = any(shape.is_parallel for shape in shapes)
        self._if_parallel = " Here each MLP runs beside its own layer's heads." if is_parallel else ""
        # How many senders have written before each receiver reads.
        before: list[int] = []
        for place, (layer, heads, has_mlp, is_parallel) in enumerate(shapes):
            earlier = len(self.senders)
            names = [f"{layer}.{head}" for head in range(heads)]
            for site in SITES:
                self.site_receivers[place, site] = slice(len(before), len(before) + heads)
                self.receivers += [f"{name} {site}" for name in names]
                before += [earlier] * heads
            self.heads.append(slice(earlier, earlier + heads))
            self.senders += names
            self.mlps.append(len(self.senders) if has_mlp else None)
            self.mlp_receivers.append(len(before) if has_mlp else None)
            if has_mlp:
                before.append(earlier if is_parallel else len(self.senders))
                self.receivers.append(f"mlp {layer}")
                self.senders.append(f"mlp {layer}")
        self.receivers.append(LOGITS)
        before.append(len(self.senders))
        self.is_path = torch.arange(len(self.senders), device="cpu")[:, None] < torch.tensor(
            before, device="cpu"
        )
        self._sender_index = {name: index for index, name in enumerate(self.senders)}
        self._receiver_index = {name: index for index, name in enumerate(self.receivers)}

    def mask(self, paths: Iterable[tuple[str, str]]) -> Bool[Tensor, "sender receiver"]:
        mask = torch.zeros_like(self.is_path)
        indices = [self._indices(sender, receiver) for sender, receiver in paths]
        if indices:
            mask[tuple(torch.tensor(indices, device="cpu").T)] = True
        for sender, receiver in (mask & ~self.is_path).nonzero().tolist():
            raise InputError(
                f"The path from {self.senders[sender]!r} to {self.receivers[receiver]!r} runs backwards: that "
                f"receiver has read the stream before that sender writes to it.{self._if_parallel}"
            )
        return mask

    def _indices(self, sender: str, receiver: str) -> tuple[int, int]:
        if sender not in self._sender_index:
            raise InputError(
                f"This model has no sender {sender!r}. Its senders are {EMBED!r}, heads such as "
                f"{self.senders[self.heads[-1].stop - 1]!r}{self._an_mlp}."
            )
        if receiver not in self._receiver_index:
            raise InputError(
                f"This model has no receiver {receiver!r}. Its receivers are {LOGITS!r}, a head's q, k or v such as "
                f"{self.receivers[self.site_receivers[len(self.heads) - 1, 'q'].stop - 1]!r}{self._an_mlp}."
            )
        return self._sender_index[sender], self._receiver_index[receiver]

    @property
    def _an_mlp(self) -> str:
        return "" if self.mlps[-1] is None else f", and MLPs such as {self.senders[-1]!r}"
