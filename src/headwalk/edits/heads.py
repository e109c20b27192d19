"""Replaces heads' outputs by zero, or by their mean over reference inputs."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from headwalk._typing import HeadChoice, Positions, one_of
from headwalk.data.batches import Batcher
from headwalk.data.running import inference, run_batch
from headwalk.edits.applier import Applier
from headwalk.edits.base import Edit
from headwalk.edits.fields import Labelled, built_in, not_offered
from headwalk.edits.plan import Place, Plan
from headwalk.edits.values import with_mapped_values
from headwalk.errors import InputError
from headwalk.hosts import Folding, Host
from headwalk.record import AttentionCall, EditTile, upload
from headwalk.select.selection import Selection
from headwalk.signals import Guarded
from headwalk.tap.builder import Amend, HeadOutputs
from headwalk.tap.checks import require_finite_z
from headwalk.tap.threads import isolated
from headwalk.transport.precision import fp64

_OTHER_ROWS = (
    "The mean is over the rows of reference= that queries= chooses. To average over others, pass "
    "reference_queries=, such as slice(None) for all."
)


def _labelled(inputs: Any, tokenizer: Any) -> Labelled:
    """Only running the inputs can describe them, so `_fitted` completes the label."""
    if isinstance(inputs, Iterator):
        inputs = list(inputs)
    elif isinstance(inputs, list | dict | Tensor | np.ndarray):
        inputs = copy.deepcopy(inputs)
    return Labelled("inputs", (inputs, tokenizer), id(inputs))


@built_in
class AblateHeads(Edit):
    """Replace the chosen heads' z.

    Args:
        heads: As for `Edit`.
        mode: `"zero"`, or `"mean"`: each head's mean z over the rows of `reference` that `queries` chooses.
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
    _means: dict[int, Tensor] | None = not_offered()

    def __post_init__(self, tokenizer: Any) -> None:
        super().__post_init__()
        if (one_of(self.mode, "mode", "zero", "mean") == "mean") != (self.reference is not None):
            raise InputError(
                "mode='mean' needs reference= inputs to average over, and mode='zero' takes none."
            )
        if self.reference_queries is not None:
            if self.reference is None:
                raise InputError(
                    "reference_queries= chooses rows of reference=, which only mode='mean' takes."
                )
            self._set(reference_queries=Selection.parse(self.reference_queries, "reference_queries"))
        if not isinstance(self.reference, Labelled | None):
            self._set(reference=_labelled(self.reference, tokenizer))

    def z(self, z: HeadOutputs, tile: EditTile) -> HeadOutputs:
        return (
            z.new_zeros(()) if self._means is None else upload(self._means[tile.layer].to(z.dtype), z.device)
        ).expand_as(z)

    def _own_points(self) -> tuple[str, ...]:
        return ("z",)

    def _changed_by(self) -> Folding:
        return Folding.VALUE_BIASES_FOLDED if self.mode == "zero" else Folding.NOTHING

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        if (reference := self.reference) is None:
            return self
        layers = [sublayer.layer for sublayer in plan.sublayers]
        rows = self.queries if self.reference_queries is None else self.reference_queries
        totals, content = _Totals(layers=layers, queries=rows), 0
        with isolated(), inference(host), Guarded(partial(host.attached, Applier(host, [totals]))):
            for batch in Batcher(host, *reference.value).batches():
                run_batch(host, batch, None)
                # This does not depend on the inputs' order or batching.
                content += batch.content_hash()
        if idle := [layer for layer in layers if layer not in totals.sums]:
            raise InputError(
                f"reference= did not run layers {idle}, so they have no mean. A decoder needs labels."
            )
        if empty := [layer for layer in layers if not totals.counts[layer]]:
            raise InputError(f"{rows} chooses no token of reference= in layers {empty}. {_OTHER_ROWS}")
        reference = replace(reference, label=f"inputs {content % 2**64:016x}")
        means = {layer: total.cpu() / totals.counts[layer] for layer, total in totals.sums.items()}
        return copy.copy(self)._set(reference=reference, _means=means)

    def _described(self, place: Place, call: AttentionCall) -> AttentionCall:
        mean = None if self._means is None else self._means[place.layer]
        # A constant z is a constant v only if the head's rows sum to 1, and that is a bias only if nothing scales v.
        if (
            self.queries is not None
            or call.routes is not None
            or not (mean is None or (call.attention.has_full_rows and call.value_scale is None))
        ):
            return super()._described(place, call)
        chosen = upload(place.heads(call), call.v.device)[:, None]
        shift = None if mean is None else upload(mean.to(call.attention.dtype), call.v.device) * chosen
        name = None if call.weights is None else ("without heads", tuple(place.heads(call).tolist()))
        return with_mapped_values(call, name, lambda v: v * ~chosen[..., None], shift)


@dataclass(frozen=True, eq=False)
class _Totals(Edit):
    """Changes nothing, and sums each layer's z over the chosen rows."""

    sums: dict[int, Tensor] = field(default_factory=dict)
    counts: Counter[int] = field(default_factory=Counter)

    def _own_points(self) -> tuple[str, ...]:
        return ("z",)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        require_finite_z(place.forward.flags, z, call.attention.visibility, place.layer)
        try:
            real = call.tokens.counted & place.queries(call.tokens)
        except InputError as error:
            raise InputError(f"{self.queries} does not fit reference=. {error} {_OTHER_ROWS}") from None
        self.sums[place.layer] = self.sums.get(place.layer, 0) + fp64(z[real.to(z.device)]).sum(0)
        self.counts[place.layer] += int(real.sum())
        return z, lambda call: call
