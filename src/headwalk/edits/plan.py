"""Where an edit acts: in one model, and at one layer of one forward call."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record import AttentionCall, Tokens
from headwalk.select.selection import Lookup, Selection, misjudged_rows
from headwalk.tap import Forward, Sublayer


def head_mask(numbers: list[int], count: int, layer: int) -> Bool[Tensor, "head"]:
    if outside := [head for head in numbers if not -count <= head < count]:
        raise InputError(f"Head {outside[0]} is out of range: layer {layer} has heads 0 to {count - 1}.")
    return torch.tensor([head in numbers or head - count in numbers for head in range(count)], device="cpu")


def takes_whole_heads(rows: Bool[Tensor, "batch row_head query"], call: AttentionCall) -> bool:
    """Whether each head has all of its real rows chosen, or none."""
    return bool(((rows == rows.any(-1, keepdim=True)) | ~call.attention.visibility.query_real[:, None]).all())


@dataclass(eq=False)
class Plan:
    """An edit's choices, fitted to one model, and what has come of them so far."""

    sublayers: list[Sublayer]
    # By layer; a layer that is absent has all of its heads chosen.
    heads: dict[int, list[int]]
    queries: Selection | None
    ran: bool = False
    selected_something: bool = False
    lookups: set[Lookup] = field(default_factory=set)
    # The layers and points at which the edit has been seen not to depend on the tiling.
    checked: set[tuple[int, str]] = field(default_factory=set)
    # By layer, `[2, head]`: whether a user's `scores` has taken all of a row's keys, and whether it has changed a row.
    outcomes: dict[int, Tensor] = field(default_factory=dict)

    def note_scores(self, layer: int, emptied: Bool[Tensor, "head"], changed: Bool[Tensor, "head"]) -> None:
        now = torch.stack([emptied, changed])
        self.outcomes[layer] = now | self.outcomes.get(layer, now).to(now.device)

    def emptied_heads(self) -> list[tuple[int, int]]:
        """Those that ran unedited, since the only rows that the edit touched would have had no key left."""
        return [
            (layer, head)
            for layer, (emptied, changed) in sorted(self.outcomes.items())
            for head in (emptied & ~changed).nonzero()[:, 0].tolist()
        ]


@dataclass(frozen=True, eq=False)
class Place:
    """One layer of one forward call, under one plan. An edit's private methods ask it what to change."""

    plan: Plan
    forward: Forward
    layer: int

    def heads(self, call: AttentionCall) -> Bool[Tensor, "row_head"]:
        if (numbers := self.plan.heads.get(self.layer)) is None:
            return torch.ones(1, dtype=torch.bool, device="cpu")
        return head_mask(numbers, call.attention.shape[1], self.layer)

    def queries(self, tokens: Tokens) -> Bool[Tensor, "batch query"]:
        chosen = self.choose(self.plan.queries, tokens)
        if self.plan.queries is not None:
            self.plan.lookups |= misjudged_rows(self.plan.queries.choose(tokens).lookups)
        return chosen[:, tokens.past :]

    def choose(self, selection: Selection | None, tokens: Tokens) -> Bool[Tensor, "batch slot"]:
        if selection is None:
            return tokens.real
        selection.require_in_range(tokens)
        return selection.within(tokens, self.plan.lookups)

    def rows(self, call: AttentionCall) -> Bool[Tensor, "batch row_head query"]:
        """On the CPU: the chosen queries of the chosen heads."""
        return self.queries(call.tokens)[:, None] & self.heads(call)[:, None]

    def note(self, selected: bool | Tensor) -> bool:
        """Whether there is anything to do here. An edit that never has is an error."""
        selected = bool(selected.any() if isinstance(selected, Tensor) else selected)
        self.plan.selected_something |= selected
        return selected
