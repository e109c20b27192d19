"""The edges of a sparse attention call, and of the graphs that a batch holds.

A graph layer scores only the edges that it is given, so its record has a list of them in place of a mask. Each graph is
one row of a padded batch, and its nodes are that row's slots. An edge is then an input, a receiver and a sender.
Graphs of very different sizes are packed into one row instead, as documents are, and `of_documents` takes them apart.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.record.inputs import GivenLayout, Packing


@dataclass(frozen=True, eq=False)
class Pairs:
    """Distinct (input, receiver, sender) triples, sorted. Parallel edges share one."""

    codes: Int[Tensor, "pair"]
    of_edge: Int[Tensor, "edge"]
    slots: int
    key_slots: int

    @cached_property
    def triples(self) -> tuple[Int[Tensor, "pair"], Int[Tensor, "pair"], Int[Tensor, "pair"]]:
        rows = self.codes // self.key_slots
        return rows // self.slots, rows % self.slots, self.codes % self.key_slots

    @cached_property
    def first_edge(self) -> Int[Tensor, "pair"]:
        numbers = torch.arange(len(self.of_edge), device=self.codes.device)
        return torch.zeros_like(self.codes).scatter_reduce(
            0, self.of_edge, numbers, "amin", include_self=False
        )

    def find(
        self, inputs: Tensor, receivers: Tensor, senders: Tensor
    ) -> tuple[Int[Tensor, "n"], Bool[Tensor, "n"]]:
        """Each triple's place, or one past the last where it is absent; and whether it is present."""
        wanted = ((inputs * self.slots + receivers) * self.key_slots + senders).to(self.codes.device)
        places = torch.searchsorted(self.codes, wanted)
        found = torch.cat([self.codes, self.codes.new_full((1,), -1)])[places] == wanted
        return places.where(found, len(self.codes)), found


@dataclass(frozen=True, eq=False)
class EdgeList:
    """In the layer's own order. Receivers are queries and senders are keys, both as slots of their input."""

    inputs: Int[Tensor, "edge"]
    receivers: Int[Tensor, "edge"]
    senders: Int[Tensor, "edge"]
    slots: int
    # Set where the senders are another set of nodes than the receivers.
    key_slots: int | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def ends(self) -> Int[Tensor, "3 edge"]:
        return torch.stack([self.inputs, self.receivers, self.senders])

    @cached_property
    def pairs(self) -> Pairs:
        key_slots = self.key_slots or self.slots
        codes = (self.inputs * self.slots + self.receivers) * key_slots + self.senders
        distinct, of_edge = torch.unique(codes, return_inverse=True)
        return Pairs(distinct, of_edge, self.slots, key_slots)

    def of_documents(self, documents: Packing) -> tuple["EdgeList", Int[Tensor, "kept"]]:
        """The edges of some packed graphs, with each graph in a row of its own; and their places in this list."""
        starts, stops = (ends.to(self.inputs.device) for ends in (documents.starts, documents.stops))
        inputs = torch.searchsorted(starts, self.receivers, right=True) - 1
        kept = ((inputs >= 0) & (self.receivers < stops[inputs])).nonzero()[:, 0]
        inputs, width = inputs[kept], int(documents.widths.max())
        receivers, senders = (ends[kept] - starts[inputs] for ends in (self.receivers, self.senders))
        return EdgeList(inputs, receivers, senders, width, self.key_slots and width), kept

    def degrees(self, batch: int) -> Int[Tensor, "batch slot"]:
        """On the CPU: how many distinct senders each receiver has."""
        rows = self.pairs.codes.cpu() // self.pairs.key_slots
        return torch.bincount(rows, minlength=batch * self.slots).view(batch, -1)

    def summed(self, per_edge: Float[Tensor, "edge *rest"], batch: int) -> Float[Tensor, "batch slot *rest"]:
        total = per_edge.new_zeros(batch * self.slots, *per_edge.shape[1:])
        total = total.index_add(0, self.inputs * self.slots + self.receivers, per_edge)
        return total.unflatten(0, (batch, -1))


@dataclass(frozen=True, eq=False)
class Graph:
    """The input graphs of a batch, on the CPU. `edges` is None where the model was not given them."""

    edges: EdgeList | None
    # Everything that the model could tell nodes or edges apart by.
    node_labels: Float[Tensor, "batch slot label"]
    edge_labels: Float[Tensor, "edge edge_label"] | None = None
    edge_types: Int[Tensor, "edge"] | None = None
    # A heterogeneous batch lays its node types side by side, each with its own padding. These are their slots.
    node_types: dict[str, slice] = field(default_factory=dict)
    # By (sender type, name, receiver type): the id of the adjacency that the model was given.
    relations: dict[tuple[str, str, str], int] = field(default_factory=dict)
    # How many nodes the model puts before and after each graph's own. None where it adds some at an unknown end.
    added: tuple[int, int] | None = (0, 0)
    # Set where the graphs lie end to end in one row; and where they have been taken out of such a row.
    packing: Packing | None = None
    taken_from: Packing | None = None

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """Results that the layers of one forward call share."""
        return {}

    @property
    def as_padded(self) -> GivenLayout | None:
        """Where packed nodes are in the padded batch, which is what a user's mask covers."""
        if (packing := self.packing) is None:
            return None
        widths = packing.widths
        width = int(widths.max())
        shifts = torch.arange(len(packing), device="cpu") * width - packing.starts
        slots = torch.arange(packing.shape[1], device="cpu") + shifts.repeat_interleave(widths)
        return GivenLayout(slots[None], (len(packing), width))

    def of_documents(self, documents: Packing) -> "Graph":
        """Some of the packed graphs, with one in each row."""
        labels = documents.apart(self.node_labels).where(documents.inside[..., None], 0)
        apart = replace(self, node_labels=labels, packing=None, taken_from=documents)
        if self.edges is None:
            return apart
        edges, kept = self.edges.of_documents(documents)
        edge_labels, types = (None if t is None else t[kept] for t in (self.edge_labels, self.edge_types))
        return replace(apart, edges=edges, edge_labels=edge_labels, edge_types=types)
