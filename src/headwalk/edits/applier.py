"""The client that applies a list of edits to a model."""

from collections.abc import Iterable

from headwalk.edits.base import Edit
from headwalk.errors import InputError, UnsupportedModelError, warn
from headwalk.hosts import Host
from headwalk.select.selection import Lookup, found_late, require_matched
from headwalk.tap import Editor, Forward, LayerEdit, Sublayer


class Applier(Editor):
    """Fits each edit to the model when it is made, and hands the `Tap` their `LayerEdit`s in the order given."""

    def __init__(self, host: Host, edits: Iterable[Edit]) -> None:
        given = {edit._plan(host): edit for edit in edits if not edit._names_no_head}
        self.plans = {plan: edit._fitted(host, plan) for plan, edit in given.items()}
        # These hold something for each of their layers.
        self._prepared = [
            p for p, edit in given.items() if self.plans[p] is not edit or type(edit)._plan is not Edit._plan
        ]
        super().__init__([sublayer for plan in self.plans for sublayer in plan.sublayers])
        self._open = [plan for plan, edit in self.plans.items() if edit._takes_all_layers]
        named = {sublayer.key for plan in self.plans if plan not in self._open for sublayer in plan.sublayers}
        self.optional_keys = {key for key, s in self.sublayers.items() if s.is_optional} - named

    def offer(self, again: Sublayer) -> None:
        for plan in self._open:
            edit = self.plans[plan]
            if plan in self._prepared:
                raise UnsupportedModelError(
                    f"{again.first_run.name} runs again as layer {again.layer}, for which {type(edit).__name__} has "
                    "not been prepared. Give it layers=, with the numbers that a report of this model shows."
                )
            plan.sublayers = [*plan.sublayers, again]
            if (heads := plan.heads.get(again.first_run.layer)) is not None:
                plan.heads[again.layer] = heads
        if self._open:
            self.take(again)

    def begin(self, forward: Forward) -> None:
        method = None if forward.generation is None else forward.generation.uncountable
        if method not in (None, "beam search"):
            raise UnsupportedModelError(
                f"Under {method} a forward call is not the prompt or its next token, so positions cannot be "
                "followed. Decode greedily, by sampling or with beams."
            )
        forward.edits += self.plans.values()

    def edits(self, forward: Forward, sublayer: Sublayer) -> list[LayerEdit]:
        plans = [plan for plan in self.plans if any(mine.layer == sublayer.layer for mine in plan.sublayers)]
        for plan in plans:
            plan.ran = True
        return [self.plans[plan]._at(plan, forward, sublayer) for plan in plans]

    def describe(self) -> tuple[str, ...]:
        return tuple(edit._description() for edit in self.plans.values())

    @property
    def lookups(self) -> set[Lookup]:
        return {lookup for plan in self.plans for lookup in plan.lookups}

    def warn_of_late_matches(self) -> None:
        for message in found_late(self.lookups):
            warn(message)

    def require_reached(self) -> None:
        """Refuse an edit whose part of the model was never called. A call that stopped short of its layers counts."""
        for plan, edit in self.plans.items():
            if self.stacks_begun.isdisjoint(sublayer.stack for sublayer in plan.sublayers):
                raise InputError(
                    f"{edit} edited nothing: its layers never ran inside the block. Call the model that you passed, "
                    "and not a copy or another part of it, before the block ends. A generator runs only as it is "
                    "read. hw.attach leaves an edit on."
                )

    def require_effect(self) -> None:
        """Refuse an edit whose layers have run, but that has not changed what it names."""
        require_matched(self.lookups)
        for plan, edit in self.plans.items():
            if plan.ran and not plan.selected_something:
                raise InputError(
                    f"{edit} selected nothing in any call: its tokens are padding, out of range, cached "
                    "before the block or hidden by the mask, or its rows have no other key to renormalise over."
                )
            if heads := plan.emptied_heads():
                raise InputError(
                    f"{edit} changed nothing in head {heads[0][1]} of layer {heads[0][0]}: it set whole rows to -inf, "
                    "which leaves them no other key to renormalise over. To silence a head, use hw.AblateHeads, or "
                    "return zeros from pattern."
                )
