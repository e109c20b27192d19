"""`AblateHeads` replaces the heads' outputs, z, by zero or by a mean over a reference.

A mean costs a run of the reference. So whatever puts the same edits on a model many times, or many edits at once,
passes them through `fitted` first. That gives copies that hold their means.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwalk._typing import HeadChoice, Positions, checked, one_of
from headwalk.data.batches import Batch, Batcher
from headwalk.edits.applier import plan_for
from headwalk.edits.arguments import Heads, Labelled
from headwalk.edits.base import Edit, folded
from headwalk.edits.means import Mean, run_reference
from headwalk.edits.methods import with_unknown_z
from headwalk.edits.plan import Place, Plan, Rows
from headwalk.edits.values import with_mapped_values
from headwalk.errors import InputError
from headwalk.hosts import Folding, Host
from headwalk.record import AttentionCall, EditTile, Tokens, upload
from headwalk.record.facts import Fact
from headwalk.select import Selection
from headwalk.select.lookups import Outcome
from headwalk.tap.draft import Amend, HeadOutputs

MODES = ("zero", "mean", "position_mean")
# From a reference's inputs and its own tokenizer, if it has one.
MakeBatches = Callable[[Any, Any], Iterable[Batch]]


def _labelled(inputs: Any, tokenizer: Any) -> Labelled:
    """Only running the inputs can describe them, so `_fitted` completes the label."""
    if isinstance(inputs, Iterator):
        inputs = list(inputs)
    elif isinstance(inputs, list | dict | Tensor | np.ndarray):
        inputs = copy.deepcopy(inputs)
    return Labelled("inputs", (inputs, tokenizer), id(inputs))


@checked
@dataclass(frozen=True, repr=False)
class AblateHeads(Edit):
    """Replace the chosen heads' z.

    Args:
        heads: As for `Edit`.
        mode: `"zero"`; `"mean"`, each head's mean z over the rows of `reference` that `queries` chooses; or
            `"position_mean"`, its mean at the row's own position, over the inputs of `reference` that reach it.
        reference: Inputs as for `profile`. `intervene` runs them once, with no edit in force.
        reference_queries: Other rows of `reference` to average over. `slice(None)` is all of its real tokens.
        tokenizer: For a `reference` of strings, unless the model has or names one.
    """

    heads: HeadChoice | None = field()
    _: KW_ONLY
    mode: str = "zero"
    reference: Any = None
    reference_queries: Positions | None = None
    tokenizer: InitVar[Any] = None
    _mean: Mean | None = field(default=None, init=False, compare=False)

    def __post_init__(self, tokenizer: Any) -> None:
        super().__post_init__()
        is_zero = one_of(self.mode, "mode", *MODES) == "zero"
        if is_zero != (self.reference is None):
            raise InputError(
                f"mode={'mean' if is_zero else self.mode!r} needs reference= inputs to average over, and "
                "mode='zero' takes none."
            )
        if self.reference_queries is not None:
            if is_zero:
                raise InputError("reference_queries= chooses rows of reference=, which only a mean takes.")
            self._set(reference_queries=Selection.parse(self.reference_queries, "reference_queries"))
        if not isinstance(self.reference, Labelled | None):
            self._set(reference=_labelled(self.reference, tokenizer))

    def z(self, z: HeadOutputs, tile: EditTile) -> HeadOutputs:
        return self._constant(z, tile.layer, tile.query_positions).expand_as(z)

    def _constant(self, z: HeadOutputs, layer: int, positions: Tensor) -> Tensor:
        return z.new_zeros(()) if self._mean is None else self._mean.at(layer, positions, z)

    def _ablated(self, z: HeadOutputs, layer: int, tokens: Tokens, rows: Rows) -> HeadOutputs:
        """z with these rows replaced, whichever heads the edit names. A mean must have been fitted."""
        if self._mean is not None:
            self._mean.require_reached(layer, tokens, rows.any(1) & tokens.counted)
        constant = self._constant(z, layer, tokens.positions[:, tokens.past :])
        return torch.where(upload(rows.mT[..., None], z.device), constant, z)

    def _mean_facts(self, layer: int, tokens: Tokens, rows: Rows) -> set[Fact]:
        """A mean that replaces every row by itself is an error, which only the whole run can show."""
        chosen = rows.any(1) & tokens.counted
        if self._mean is None or not chosen.any():
            return set()
        # An experiment whose inputs are the reference keeps them itself.
        is_of_inputs = self.reference.value[0] is None
        is_own = self._mean.is_only_of(layer, tokens, chosen, is_of_inputs)
        name = f"The {self.mode!r} for layer {layer}"
        return {Fact(Outcome.OWN_MEAN if is_own else Outcome.OTHER_MEAN, name)}

    def _narrowed(self, heads: HeadChoice) -> "AblateHeads":
        """The same edit of other heads. Unlike `dataclasses.replace`, it keeps the means that have been fitted."""
        narrowed = copy.copy(self)
        narrowed._set(heads=Heads.parse(heads))
        return narrowed

    def _changed_in(self, host: Host) -> Folding:
        return folded(host, Folding.VALUE_BIASES_FOLDED) if self.mode == "zero" else Folding.NOTHING

    @property
    def _averaged(self) -> tuple[Positions | None, bool]:
        """Which rows of the reference, and whether by position."""
        if self.reference_queries is None and self.mode == "mean":
            return self.queries, False
        return self.reference_queries, self.mode == "position_mean"

    def _lacks_mean(self, plan: Plan) -> bool:
        if self.reference is None:
            return False
        return self._mean is None or any(s.layer not in self._mean.layers for s in plan.sublayers)

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        plan.is_prepared = self.reference is not None
        return fitted(host, [self])[0] if self._lacks_mean(plan) else self

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        rows = place.rows(call)
        if place.note(rows):
            z = self._ablated(z, place.layer, call.tokens, rows)
            place.plan.lookups |= self._mean_facts(place.layer, call.tokens, rows)
        return z, partial(self._as_values, place)

    def _as_values(self, place: Place, call: AttentionCall) -> AttentionCall:
        """The record with the same change made to v, so that the transports still describe the layer."""
        if self.mode == "position_mean":
            return with_unknown_z(self, call)
        mean = None if self._mean is None else self._mean.overall(place.layer)
        # A constant z is a constant v only if the head's rows sum to 1, and that is a bias only if nothing scales v.
        is_bias = mean is None or (call.attention.has_full_rows and call.value_scale is None)
        if self.queries is not None or call.routes is not None or not is_bias:
            return with_unknown_z(self, call)
        chosen = upload(place.heads(call), call.v.device)[:, None]
        shift = None if mean is None else upload(mean.to(call.attention.dtype), call.v.device) * chosen
        name = None if call.weights is None else ("without heads", tuple(place.heads(call).tolist()))
        return with_mapped_values(call, name, lambda v: v * ~chosen[..., None], shift)


def _by_reference(edits: dict[int, AblateHeads], batches: MakeBatches) -> list[list[int]]:
    """The edits' numbers, in groups whose references hold the same."""
    same_objects = defaultdict(list)
    for number, edit in edits.items():
        same_objects[tuple(map(id, edit.reference.value))].append(number)
    if len(same_objects) < 2:
        return list(same_objects.values())
    same_content: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for numbers in same_objects.values():
        digests = tuple(batch.digest() for batch in batches(*edits[numbers[0]].reference.value))
        same_content[digests] += numbers
    return list(same_content.values())


def fitted(
    host: Host,
    edits: Iterable[Edit],
    batches: MakeBatches | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
) -> list[Edit]:
    """The same edits, with each mean worked out for the model as it is now. Equal references run once.

    An experiment gives `batches` and `forward`, so that a reference is prepared and run as its inputs are.
    """
    batches = batches or (lambda inputs, tokenizer: Batcher(host, inputs, tokenizer).batches())
    edits = list(edits)
    # Every plan is checked before the model runs.
    plans = {n: plan_for(edit, host) for n, edit in enumerate(edits) if not edit._names_no_head}
    lacking = {
        n: edit for n in plans if isinstance(edit := edits[n], AblateHeads) and edit._lacks_mean(plans[n])
    }
    for numbers in _by_reference(lacking, batches):
        means = {lacking[n]._averaged: Mean(*lacking[n]._averaged) for n in numbers}
        for n in numbers:
            means[lacking[n]._averaged].layers.update(sublayer.layer for sublayer in plans[n].sublayers)
        label = run_reference(host, batches(*lacking[numbers[0]].reference.value), forward, means.values())
        for n in numbers:
            edit = lacking[n]
            reference = replace(edit.reference, label=label)
            edits[n] = copy.copy(edit)._set(reference=reference, _mean=means[edit._averaged])
    return edits
