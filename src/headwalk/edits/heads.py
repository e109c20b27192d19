"""Edits at the heads' outputs, z. `AblateHeads` replaces them by zero or by a mean, and a `Trace` only reads them."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import HeadChoice, Positions, checked, one_of
from headwalk.data.batches import Batcher
from headwalk.data.running import inference, run_batch
from headwalk.edits.applier import Applier
from headwalk.edits.arguments import Labelled
from headwalk.edits.base import Edit, folded
from headwalk.edits.methods import with_unknown_z
from headwalk.edits.plan import Place, Plan
from headwalk.edits.values import with_mapped_values
from headwalk.errors import InputError
from headwalk.hosts import Folding, Host
from headwalk.hosts.attachment import Attachment
from headwalk.record import AttentionCall, EditTile, upload
from headwalk.record.fingerprints import digest, fingerprint
from headwalk.select import Selection
from headwalk.tap.checks import finite_z_verdict
from headwalk.tap.draft import Amend, HeadOutputs
from headwalk.tap.threads import isolated
from headwalk.transport.precision import fp64

_OTHER_ROWS = (
    "The mean is over the rows of reference= that queries= chooses. To average over others, pass "
    "reference_queries=, such as slice(None) for all."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace(Edit):
    """Shows z to `visit`, which must give the same values back.

    The point "attended" is before other edits to z, and "z" is after those that were given earlier.
    """

    point: str = "attended"
    visit: Callable[[Place, AttentionCall, HeadOutputs], HeadOutputs] = lambda place, call, z: z

    def __repr__(self) -> str:
        return f"heads={self.heads} with layers={self.layers}"

    def _description(self) -> str:
        return "Trace()"

    def _own_points(self) -> tuple[str, ...]:
        return (self.point,)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        return self.visit(place, call, z), lambda call: call


def _mean_z(
    host: Host, reference: Labelled, layers: list[int], rows: Positions | None
) -> tuple[dict[int, Float[Tensor, "head d_head"]], int]:
    """Each layer's mean z over these rows, and a hash of the inputs that does not depend on their order or batching."""
    sums: dict[int, Tensor] = {}
    counts: Counter[int] = Counter()

    def add(place: Place, call: AttentionCall, z: HeadOutputs) -> HeadOutputs:
        place.forward.verdicts.append(finite_z_verdict(z, call.attention.visibility, place.layer))
        try:
            real = call.tokens.counted & place.queries(call.tokens)
        except InputError as error:
            raise InputError(f"{rows} does not fit reference=. {error} {_OTHER_ROWS}") from None
        sums[place.layer] = sums.get(place.layer, 0) + fp64(z[real.to(z.device)]).sum(0)
        counts[place.layer] += int(real.sum())
        return z

    applier = Applier(host, [Trace(layers=layers, queries=rows, point="z", visit=add)])
    content = 0
    with isolated(), inference(host), Attachment(host, applier):
        for batch in Batcher(host, *reference.value).batches():
            run_batch(host, batch, None)
            content += sum(int(digest(fingerprint(part)), 16) for part in batch.inputs())
    if idle := [layer for layer in layers if layer not in sums]:
        raise InputError(
            f"reference= did not run layers {idle}, so they have no mean. A decoder needs labels."
        )
    if empty := [layer for layer in layers if not counts[layer]]:
        raise InputError(f"{rows} chooses no token of reference= in layers {empty}. {_OTHER_ROWS}")
    return {layer: total.cpu() / counts[layer] for layer, total in sums.items()}, content % 2**64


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
    _means: dict[int, Tensor] | None = field(default=None, init=False, compare=False)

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
        return self._constant(z, tile.layer).expand_as(z)

    def _constant(self, z: HeadOutputs, layer: int) -> Tensor:
        return z.new_zeros(()) if self._means is None else upload(self._means[layer].to(z.dtype), z.device)

    def _changed_in(self, host: Host) -> Folding:
        return folded(host, Folding.VALUE_BIASES_FOLDED) if self.mode == "zero" else Folding.NOTHING

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        if self.reference is None:
            return self
        plan.is_prepared = True
        layers = [sublayer.layer for sublayer in plan.sublayers]
        rows = self.queries if self.reference_queries is None else self.reference_queries
        means, content = _mean_z(host, self.reference, layers, rows)
        reference = replace(self.reference, label=f"inputs {content:016x}")
        return copy.copy(self)._set(reference=reference, _means=means)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        chosen = place.rows(call).mT[..., None]
        if place.note(chosen):
            z = torch.where(upload(chosen, z.device), self._constant(z, place.layer), z)
        return z, partial(self._as_values, place)

    def _as_values(self, place: Place, call: AttentionCall) -> AttentionCall:
        """The record with the same change made to v, so that the transports still describe the layer."""
        mean = None if self._means is None else self._means[place.layer]
        # A constant z is a constant v only if the head's rows sum to 1, and that is a bias only if nothing scales v.
        is_bias = mean is None or (call.attention.has_full_rows and call.value_scale is None)
        if self.queries is not None or call.routes is not None or not is_bias:
            return with_unknown_z(self, call)
        chosen = upload(place.heads(call), call.v.device)[:, None]
        shift = None if mean is None else upload(mean.to(call.attention.dtype), call.v.device) * chosen
        name = None if call.weights is None else ("without heads", tuple(place.heads(call).tolist()))
        return with_mapped_values(call, name, lambda v: v * ~chosen[..., None], shift)
