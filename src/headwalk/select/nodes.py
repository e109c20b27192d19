"""The selections that only graphs have: a mask over a batch's nodes, and a choice for each node type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record.facts import Fact
from headwalk.record.fingerprints import digest
from headwalk.record.tokens import Tokens
from headwalk.select.selection import Selection, Slots


def is_node_mask(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim == 1 and value.dtype in (torch.bool, bool)


def chooses_nothing(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return 0 in value.shape or (is_node_mask(value) and not value.any())
    return value is None or (isinstance(value, list | tuple | range) and not value)


@dataclass(frozen=True, repr=False)
class NodeMask(Selection):
    """One boolean for each node, numbered through the batch as PyG does."""

    name: str = field(compare=False)
    mask: bytes

    @classmethod
    def of(cls, value: Tensor | np.ndarray, name: str) -> "NodeMask":
        if not value.any():
            raise InputError(f"The {name} mask is all False, so it selects nothing.")
        return cls(name, torch.as_tensor(value, device="cpu").numpy().tobytes())

    def __repr__(self) -> str:
        return f"<mask of {len(self.mask)} nodes {digest(self.mask)[:8]}>"

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        if tokens.graph is None:
            raise InputError(
                f"A {self.name} mask must have shape [batch, pos], not [{len(self.mask)}]. Only graphs take one "
                "with a single dimension. To give each input its own positions, use hw.each."
            )
        types = (tokens.whole or tokens).by_type
        if not types:
            return self.over(tokens)
        counts = {name: int(part.real.sum()) for name, part in types.items()}
        fitting = [name for name in counts if counts[name] == len(self.mask)]
        if len(fitting) != 1:
            raise InputError(
                f"The {self.name} mask has {len(self.mask)} entries, and the batch's node types have {counts}. Name "
                f"the type that it covers, as in {{{(fitting or list(counts))[0]!r}: mask}}."
            )
        return ByType(((fitting[0], self),)).within(tokens, lookups)

    def over(self, tokens: Tokens) -> Slots:
        nodes = tokens.given_nodes
        # Packed graphs are measured a few at a time, and the mask still covers them all. One of hw.each does not.
        packed = None if tokens.graph is None or tokens.given is None else tokens.graph.taken_from
        count = int(nodes.sum()) if packed is None else packed.shape[1]
        if count != len(self.mask):
            raise InputError(
                f"The {self.name} mask has {len(self.mask)} entries for {count} nodes. It covers the batch that is "
                "running. To give each graph its own mask, however they are batched, use hw.each."
            )
        mask = torch.frombuffer(bytearray(self.mask), dtype=torch.bool)
        return nodes.masked_scatter(nodes, mask) if packed is None else nodes & packed.apart(mask[None])


@dataclass(frozen=True, repr=False)
class ByType(Selection):
    """A selection for each node type that is named, and nothing of the others."""

    entries: tuple[tuple[str, Selection], ...]

    @classmethod
    def of(cls, value: Mapping, name: str) -> "ByType":
        if any(own is None for own in value.values()):
            raise InputError(
                f"In {name}, choose all of a type's nodes with slice(None), or leave the type out."
            )
        entries = [
            (kind, Selection.parse(own, name)) for kind, own in value.items() if not chooses_nothing(own)
        ]
        if not entries:
            raise InputError(f"{name} has no node type with an entry that chooses anything.")
        return cls(tuple(entries))

    def __repr__(self) -> str:
        return repr(dict(self.entries))

    def _named(self, tokens: Tokens) -> list[tuple[Selection, Tokens]]:
        types = (tokens.whole or tokens).by_type
        if unknown := [kind for kind, _ in self.entries if kind not in types]:
            raise InputError(
                f"A dict chooses nodes by their type, but there is no type {unknown[0]!r}: "
                + (f"the graphs have {list(types)}." if types else "the inputs are not heterogeneous graphs.")
            )
        return [(own, types[kind]) for kind, own in self.entries]

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        slots = torch.zeros_like((tokens.whole or tokens).real)
        for own, part in self._named(tokens):
            slots[:, part.slots_in_whole] = (
                own.over(part) if isinstance(own, NodeMask) else own.within(part, lookups)
            )
        return slots[:, tokens.slots_in_whole]

    def require_in_range(self, tokens: Tokens) -> None:
        for own, part in self._named(tokens):
            own.require_in_range(part)
