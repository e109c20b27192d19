"""Where an edit acts.

An edit names layers, heads and tokens in the user's terms. Its `Plan` has those as one model's own layers and heads,
and keeps what has come of the edit so far. A `Place` is one layer of one forward call under that plan, and turns the
choices into masks. The masks are on the CPU, so an edit can see that it has nothing to do without asking the device.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk.edits.arguments import require_heads
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall, Tokens
from headwalk.record.facts import Fact
from headwalk.record.key_sets import KeySet
from headwalk.select import Running, Selection, Slots, keys_for_rows, misjudged_rows
from headwalk.tap import Forward, Sublayer

Rows = Bool[Tensor, "batch row_head query"]
Keys = KeySet


def takes_whole_heads(rows: Rows, call: AttentionCall) -> bool:
    """Whether each head has all of its real rows chosen, or none."""
    return bool(((rows == rows.any(-1, keepdim=True)) | ~call.attention.visibility.query_real[:, None]).all())


@dataclass(eq=False)
class Plan:
    """An edit's choices, fitted to one model, and what has come of them so far."""

    sublayers: list[Sublayer]
    # By layer; a layer that is absent has all of its heads chosen.
    heads: dict[int, list[int]]
    queries: Selection | None
    # Where the edit acts, and at which of those points it does so through a method that a user wrote.
    points: set[str]
    users_points: set[str]
    # Whether it names no layers, and so also acts when a module runs again as a further layer.
    takes_all_layers: bool
    # Whether it has worked something out for each of its layers, which a further layer would lack.
    is_prepared: bool = False
    ran: bool = False
    selected_something: bool = False
    lookups: set[Fact] = field(default_factory=set)
    # By layer, what a target chose on each prompt that may yet be continued.
    targets: dict[int, WeakKeyDictionary[object, Slots]] = field(default_factory=dict)
    # The layers and points at which the edit has been seen not to depend on the tiling.
    checked: set[tuple[int, str]] = field(default_factory=set)
    # By layer, `[2, head]`: whether a user's `scores` has taken all of a row's keys, and whether it has changed a row.
    outcomes: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Place:
    """One layer of one forward call, under one plan."""

    plan: Plan
    forward: Forward
    layer: int

    def heads(self, call: AttentionCall) -> Bool[Tensor, "row_head"]:
        numbers, count = self.plan.heads.get(self.layer), call.attention.shape[1]
        if numbers is None:
            return torch.ones(1, dtype=torch.bool, device="cpu")
        require_heads(numbers, count, self.layer)
        return torch.tensor([h in numbers or h - count in numbers for h in range(count)], device="cpu")

    def queries(self, tokens: Tokens) -> Bool[Tensor, "batch query"]:
        chosen = self._chosen(self.plan.queries, tokens)
        if self.plan.queries is not None:
            self.plan.lookups |= misjudged_rows(self.plan.queries.choose(tokens).lookups)
        return chosen[:, tokens.past :]

    def rows(self, call: AttentionCall) -> Rows:
        """The chosen queries of the chosen heads."""
        return self.queries(call.tokens)[:, None] & self.heads(call)[:, None]

    def keys(self, selection: object, call: AttentionCall) -> Keys:
        """Those of a parsed selection, or for `None` all."""
        if not isinstance(selection, Selection):
            return call.attention.visibility.key_real
        try:
            return keys_for_rows(
                selection, call, lambda part: self._noting_evicted(self._chosen(part, call.key_tokens), call)
            )
        except NotApplicableError as reason:
            raise NotApplicableError(f"Cannot choose layer {self.layer}'s keys: {reason}.") from None

    def target(self, target: object, tokens: Tokens, seed: int, call: AttentionCall | None = None) -> Slots:
        """A parsed `target=`, whose listed positions must be in the prompt. With `call`, the tokens are its keys."""
        assert isinstance(target, Selection)
        target.require_in_range(tokens.as_finished)
        kept = self.plan.targets.setdefault(self.layer, WeakKeyDictionary())
        chosen = target.within(tokens, self.plan.lookups, Running(self.forward, call, seed, kept))
        return chosen if call is None else self._noting_evicted(chosen, call)

    def _noting_evicted(self, chosen: Slots, call: AttentionCall) -> Slots:
        """To name a token that the cache has lost edits nothing, but it is no mistake."""
        has_lost_some = call.held_slots is not None or call.key_range.start > 0
        if has_lost_some and not self.plan.selected_something and chosen[:, : call.tokens.past].any():
            self.note(self.queries(call.tokens))
        return chosen

    def _chosen(self, selection: Selection | None, tokens: Tokens) -> Slots:
        if selection is None:
            return tokens.real
        selection.require_in_range(tokens)
        return selection.within(tokens, self.plan.lookups)

    def note(self, selected: bool | Tensor) -> bool:
        """Whether there is anything to do here. An edit that never has is an error."""
        selected = bool(selected.any() if isinstance(selected, Tensor) else selected)
        self.plan.selected_something |= selected
        return selected
