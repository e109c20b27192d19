"""Puts a list of edits on a model.

The `Applier` makes a `Plan` for each edit once, and is then the tap's client: at each layer it hands over the edits
that act there, in the order given. Afterwards it refuses an edit that changed nothing, since a misspelt choice would
otherwise look like a result.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Literal

from headwalk.edits.arguments import Heads
from headwalk.edits.base import POINTS, Edit, defines, is_built_in
from headwalk.edits.methods import edit_record, edit_state, edit_z
from headwalk.edits.plan import Place, Plan
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError, warn
from headwalk.hosts import Folding, Host
from headwalk.record.facts import Fact
from headwalk.select import Selection, found_late, require_matched
from headwalk.tap import Editor, Forward, LayerEdit, Sublayer
from headwalk.tap.draft import AFTER_THE_PATTERN

# The option of TransformerLens that leaves each kind of processing out.
_OPTIONS = {
    Folding.NORMS_FOLDED: "fold_ln=False",
    Folding.OUTPUTS_CENTRED: "center_writing_weights=False",
    Folding.VALUE_BIASES_FOLDED: "fold_value_biases=False",
    Folding.PROCESSED: "no_processing=True",
}
_UNAFFECTED_MODES = {"drop": "renormalize", "zero": "mean"}
_MISSED_A_THREAD = Fact("edits missed a thread")

_Event = Literal["reached", "ran", "selected", "emptied", "changed"]


def _fact(edit: int, event: _Event, head: int | None = None, layer: int = -1) -> Fact:
    """About the edit at this place in the list."""
    return Fact(f"edit {edit} {event}", "" if head is None else str(head), layer)


def require_same_meaning(host: Host, edits: Iterable[Edit]) -> None:
    """Refuse an edit that would do something else on the original weights, which processing does not keep."""
    for edit in edits:
        if edit._names_no_head or not (changes := edit._changed_in(host)):
            continue
        mode = getattr(edit, "mode", "")
        what = f"mode {mode!r}" if mode else type(edit).__name__
        other = _UNAFFECTED_MODES.get(mode)
        raise NotApplicableError(
            f"TransformerLens has changed this model's weights ({changes.in_words()}), so {what} would not do "
            f"what it does to the original model. Load it again with {' and '.join(_OPTIONS[c] for c in changes)}, "
            "in enable_compatibility_mode or from_pretrained"
            + (f"; or use the mode {other!r}, which is not affected." if other else ".")
        )


def _require_method_to_override(edit: Edit, users_points: set[str]) -> None:
    """A user's method replaces the closed form at its point. With no method behind it, that edit would be lost."""
    if type(edit)._own_points is Edit._own_points:
        return
    built_in = next(filter(is_built_in, type(edit).__mro__))
    for point in users_points.intersection(edit._own_points()):
        if getattr(built_in, point) is getattr(Edit, point):
            raise InputError(
                f"{type(edit).__name__} overrides {point}, but {built_in.__name__} does not act through that method, "
                f"so its own edit would be lost. Subclass hw.Edit, and pass your edit after a {built_in.__name__}."
            )


def plan_for(edit: Edit, host: Host) -> Plan:
    name = type(edit).__name__
    sublayers = host.select(edit.layers)
    users_points = {p for p in POINTS if defines(edit, p) and not is_built_in(getattr(type(edit), p))}
    _require_method_to_override(edit, users_points)
    points = users_points.union(edit._own_points())
    # A user's class may have set these without parsing them.
    heads = None if edit.heads is None else Heads.parse(edit.heads)
    queries = None if edit.queries is None else Selection.parse(edit.queries, "queries")
    if not points:
        raise InputError(f"{name} edits nothing. Give the class one of the methods {', '.join(POINTS)}.")
    if edit._names_no_head:
        raise InputError("heads is empty, so there is nothing to measure. Pass None for all of them.")
    if heads is not None and points & {"residual", "x"}:
        raise InputError(f"{name} edits a state that all heads share, so heads= cannot narrow it.")
    if queries is not None and defines(edit, "values"):
        raise InputError(
            f"{name} edits values, which all rows share, so queries= cannot narrow it. Edit z instead."
        )
    takes_all_layers = edit.layers is None
    by_layer: dict[int, list[int]] = {}
    if heads is not None:
        if takes_all_layers and heads.pairs:
            sublayers = host.select([layer for layer, _ in heads.pairs])
            takes_all_layers = False
        by_layer = heads.by_layer(host, sublayers)
        if not by_layer:
            raise InputError(f"{edit} selects nothing: none of its (layer, head) pairs is in its layers.")
        sublayers = [sublayer for sublayer in sublayers if sublayer.layer in by_layer]
    return Plan(list(sublayers), by_layer, queries, points, users_points, takes_all_layers)


def _plans_by_layer(plans: Iterable[Plan]) -> dict[int, list[tuple[Plan, set[str]]]]:
    """Each with the points at which it acts there."""
    by_layer = defaultdict(list)
    for plan in plans:
        # Sublayers that share a block share the stream that enters it.
        openers = {sublayer.block: sublayer.module for sublayer in reversed(plan.sublayers)}
        for layer, sublayer in {sublayer.layer: sublayer for sublayer in plan.sublayers}.items():
            opens_block = sublayer.module is openers[sublayer.block]
            by_layer[layer].append((plan, plan.points if opens_block else plan.points - {"residual"}))
    return by_layer


class Applier(Editor):
    needs_residual = False

    def __init__(self, host: Host, edits: Iterable[Edit]) -> None:
        # Fitting may run the model, so every plan is checked first.
        given = {plan_for(edit, host): edit for edit in edits if not edit._names_no_head}
        self.plans = {plan: edit._fitted(host, plan) for plan, edit in given.items()}
        super().__init__([sublayer for plan in self.plans for sublayer in plan.sublayers])
        named = {s.key for plan in self.plans if not plan.takes_all_layers for s in plan.sublayers}
        self.optional_keys = {key for key, s in self.sublayers.items() if s.is_optional} - named
        self.needs_weights = any(e._needs_weights or "output" in p.points for p, e in self.plans.items())
        self._by_layer = _plans_by_layer(self.plans)

    def offer(self, again: Sublayer) -> None:
        plans = [plan for plan in self.plans if plan.takes_all_layers]
        for plan in plans:
            if plan.is_prepared:
                raise UnsupportedModelError(
                    f"{again.first_run.name} runs again as layer {again.layer}, for which "
                    f"{type(self.plans[plan]).__name__} has not been prepared. Give it layers=, with the numbers that "
                    "a report of this model shows."
                )
            # A new list, since other threads may be reading this one.
            plan.sublayers = [*plan.sublayers, again]
            if again.first_run.layer in plan.heads:
                plan.heads[again.layer] = plan.heads[again.first_run.layer]
        if plans:
            self._by_layer = _plans_by_layer(self.plans)
            self.add_run(again)

    def begin(self, forward: Forward) -> None:
        method = None if forward.generation is None else forward.generation.uncountable
        if method is not None:
            raise UnsupportedModelError(
                f"Under {method} a forward call is not the prompt or its next token, so positions cannot be "
                "followed. Decode greedily, by sampling or with beams."
            )
        forward.edits += self.plans.values()
        for plan in self.plans:
            forward.edits_vectors |= not plan.points.isdisjoint(("k", *AFTER_THE_PATTERN))
            # Measuring runs such a method again, and by then it might answer differently.
            forward.may_wait &= plan.users_points.isdisjoint(("scores", "pattern"))

    def edits(self, forward: Forward, sublayer: Sublayer) -> list[LayerEdit]:
        found = []
        for plan, points in self._by_layer.get(sublayer.layer, ()):
            plan.ran = True
            edit, place = self.plans[plan], Place(plan, forward, sublayer.layer)
            found.append(
                LayerEdit(
                    points,
                    edit._needs_weights,
                    partial(edit_state, edit, place),
                    partial(edit_record, edit, place),
                    partial(edit_z, edit, place),
                )
            )
        return found

    def describe(self) -> tuple[str, ...]:
        return tuple(edit._description() for edit in self.plans.values())

    def facts(self) -> set[Fact]:
        """What the edits have met so far. Those of several appliers of the same edits may be joined by union."""
        facts = {_MISSED_A_THREAD} if self.missed_other_thread else set()
        for number, plan in enumerate(self.plans):
            facts |= plan.lookups
            # A call that stopped short of an edit's layers counts as reaching it.
            if any(sublayer.stack in self.stacks_begun for sublayer in plan.sublayers):
                facts.add(_fact(number, "reached"))
            if plan.ran:
                facts.add(_fact(number, "ran"))
            if plan.selected_something:
                facts.add(_fact(number, "selected"))
            for layer, outcome in list(plan.outcomes.items()):
                for is_changed, head in outcome.nonzero().tolist():
                    facts.add(_fact(number, "changed" if is_changed else "emptied", head, layer))
        return facts

    def check(self, facts: Collection[Fact]) -> None:
        """At the end of a block or of a run, in which every edit should have acted."""
        if _MISSED_A_THREAD in facts:
            raise InputError(
                f"{self.describe()[0]} missed a call of the model in another thread, which ran unedited. A "
                "block acts in the thread that opened it, so open hw.intervene in that thread, or use hw.attach, "
                "which acts in all."
            )
        for edit in unreached(self.plans.values(), facts):
            raise InputError(
                f"{edit} edited nothing: its layers never ran inside the block. Call the model that you passed, "
                "and not a copy or another part of it, before the block ends. A generator runs only as it is "
                "read. hw.attach leaves an edit on."
            )
        require_effect(self.plans.values(), facts)
        for message in found_late(facts):
            warn(message)


def _numbered(edits: Iterable[Edit]) -> Iterable[tuple[int, Edit]]:
    """As an applier of these edits numbers them in its facts."""
    return enumerate(edit for edit in edits if not edit._names_no_head)


def unreached(edits: Iterable[Edit], facts: Collection[Fact]) -> list[Edit]:
    """Those whose layers never ran."""
    return [edit for number, edit in _numbered(edits) if _fact(number, "reached") not in facts]


def require_effect(edits: Iterable[Edit], facts: Collection[Fact]) -> None:
    """Refuse an edit whose layers have run, but that has not changed what it names."""
    require_matched(facts)
    by_kind: defaultdict[str, list[Fact]] = defaultdict(list)
    for fact in facts:
        by_kind[fact.kind].append(fact)
    for number, edit in _numbered(edits):
        if _fact(number, "ran") in facts and _fact(number, "selected") not in facts:
            keys = getattr(edit, "keys", None)
            counts_back = isinstance(keys, Selection) and keys.recent_lengths
            raise InputError(
                f"{edit} selected nothing in any call: its tokens are padding, out of range, cached "
                "before the block or hidden by the mask, or its rows have no other key to renormalise over."
                + (" Or no input is long enough to have a key that far back." if counts_back else "")
            )
        emptied = _fact(number, "emptied").kind
        for layer, head in sorted((f.layer, int(f.value)) for f in by_kind[emptied]):
            if _fact(number, "changed", head, layer) not in facts:
                raise InputError(
                    f"{edit} changed nothing in head {head} of layer {layer}: it set whole rows to -inf, which "
                    "leaves them no other key to renormalise over. To silence a head, use hw.AblateHeads, or "
                    "return zeros from pattern."
                )
