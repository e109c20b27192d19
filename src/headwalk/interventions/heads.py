"""Replaces heads' outputs by zero, or by their mean over reference inputs."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from headwalk._typing import HeadChoice, one_of
from headwalk.errors import InputError
from headwalk.geometry.precision import fp64
from headwalk.hooks.builder import Amend, HeadOutputs
from headwalk.hooks.checks import require_finite_z
from headwalk.hooks.threads import isolated
from headwalk.hosts import Folding, Host
from headwalk.inputs.batches import Batcher
from headwalk.inputs.running import inference, run_batch
from headwalk.interventions.applier import Applier
from headwalk.interventions.base import Edit
from headwalk.interventions.fields import Labelled, built_in, not_offered
from headwalk.interventions.plan import Place, Plan
from headwalk.interventions.values import with_mapped_values
from headwalk.record import AttentionCall, EditTile, upload
from headwalk.signals import Guarded


def _labelled(inputs: Any, tokenizer: Any) -> Labelled:
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    try:
        return Labelled.of("inputs", repr(_plain(inputs)).encode(), (copy.deepcopy(inputs), tokenizer))
    except TypeError:
        # Only running these can describe them, as with a DataLoader.
        return Labelled(type(inputs).__name__, (inputs, tokenizer), id(inputs))


def _plain(value: Any) -> Any:
    """Nested lists, whose repr leaves nothing out."""
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return [(name, _plain(item)) for name, item in value.items()]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not isinstance(value, str | Number | range | None):
        raise TypeError(f"the repr of a {type(value).__name__} may leave out its content")
    return value


@built_in
class AblateHeads(Edit):
    """Replace the chosen heads' z.

    Args:
        heads: Head numbers, or (layer, head) pairs.
        mode: `"zero"`, or `"mean"`: each head's mean z over the real tokens of `reference`.
        reference: Inputs as for `profile`. `intervene` runs them once, with no edit in force.
        tokenizer: For a `reference` of strings, unless the model has or names one.
    """

    heads: HeadChoice | None = field()
    _: KW_ONLY
    mode: str = "zero"
    reference: Any = None
    tokenizer: InitVar[Any] = None
    _means: dict[int, Tensor] | None = not_offered()

    def __post_init__(self, tokenizer: Any) -> None:
        super().__post_init__()
        if (one_of(self.mode, "mode", "zero", "mean") == "mean") != (self.reference is not None):
            raise InputError(
                "mode='mean' needs reference= inputs to average over, and mode='zero' takes none."
            )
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
        # The hash of the inputs does not depend on their order or batching.
        totals, content = _Totals(layers=[sublayer.layer for sublayer in plan.sublayers]), 0
        with isolated(), inference(host), Guarded(partial(host.attached, Applier(host, [totals]))):
            for batch in Batcher(host, *reference.value).batches():
                run_batch(host, batch, None)
                content += batch.content_hash()
        if reference.identity is not None:
            reference = replace(reference, label=f"inputs {content % 2**64:016x}")
        if idle := [sublayer.layer for sublayer in plan.sublayers if sublayer.layer not in totals.sums]:
            raise InputError(
                f"reference= did not run layers {idle}, so they have no mean. A decoder needs labels."
            )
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
    """Changes nothing, and sums each layer's z over the real tokens."""

    sums: dict[int, Tensor] = field(default_factory=dict)
    counts: Counter[int] = field(default_factory=Counter)

    def _own_points(self) -> tuple[str, ...]:
        return ("z",)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        require_finite_z(place.forward.flags, z, call.attention.visibility, place.layer)
        real = call.tokens.counted
        self.sums[place.layer] = self.sums.get(place.layer, 0) + fp64(z[real.to(z.device)]).sum(0)
        self.counts[place.layer] += int(real.sum())
        return z, lambda call: call
