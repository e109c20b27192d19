"""What a fine-tune, a pruning, a quantisation or an edit did to each layer."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from headwalk._typing import Indices, checked, one_of
from headwalk.api.intervene import Intervention, require_same_meaning
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import inference, open_host
from headwalk.edits import Edit
from headwalk.engine.basis import BASES, Basis
from headwalk.engine.distances import distances
from headwalk.engine.scales import Scales
from headwalk.errors import InputError, NotApplicableError, warn
from headwalk.hosts import Folding, Host
from headwalk.record import AttentionCall
from headwalk.results.kinds import Comparison
from headwalk.results.result import summarised
from headwalk.run.protocol import conditions, facts_of
from headwalk.studies.trials import Runner, Trials, Values, require_ran
from headwalk.transport.precision import no_autocast
from headwalk.transport.reversal_forms import head_products, own_products

_KEYS = ("walk_distance", "transport_distance")
_PROBE = "The 12 quick foxes didn't jump."


def _require_comparable(first: Host, second: Host, basis: str) -> None:
    layers = [[sublayer.layer for sublayer in host.sublayers] for host in (first, second)]
    if layers[0] != layers[1]:
        raise InputError(
            f"The models' attention layers differ ({layers[0]} and {layers[1]}), so they cannot be paired."
        )
    if basis == "stored" and first.convention() != second.convention():
        raise InputError(
            f"The models' weight conventions differ ({first.convention()!r} and {second.convention()!r}), which "
            "alone would change their stored transports. Leave basis= out, or load both in the same way."
        )
    tokenizers = [] if first is second else [host.tokenizer() for host in (first, second)]
    if (
        len({tuple(t(_PROBE, add_special_tokens=False)["input_ids"]) for t in tokenizers if t is not None})
        > 1
    ):
        raise InputError("The models have different tokenizers, so the same ids would not be the same text.")


class _Products:
    """Inner products of two layers' OV maps, kept for as long as their weights stay the same."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Any, Any, Tensor]] = {}

    def of(self, layer: int, first: Basis, second: Basis) -> list[Tensor]:
        kept = self._kept.get(layer)
        if kept is None or kept[0] is not first.memo or kept[1] is not second.memo:
            mine, theirs = first.weights, second.weights
            if (mine.W_V.shape[1], len(mine.b_O)) != (theirs.W_V.shape[1], len(theirs.b_O)):
                raise NotApplicableError("the models' transports have different shapes")
            kept = self._kept[layer] = first.memo, second.memo, head_products(mine, theirs)
        return [first.derived(own_products), kept[2], second.derived(own_products)]


class _Side(NamedTuple):
    """One model's layer. It keeps no states, since the first model's wait for the second to run."""

    call: AttentionCall
    # A text is the reason why it has no transports to compare.
    transports: tuple[Basis, Scales] | str

    @classmethod
    def of(cls, call: AttentionCall, basis: str, centres: bool) -> "_Side":
        lean = replace(call, x=None, residual=None, stream=None, output=None, query_state=None, read_qk=None)
        try:
            call.fixed_weights()
            with no_autocast(call.v.device):
                scales = Scales.of(Basis(call, basis).gated(call))
            return cls(lean, (Basis(lean, basis, centres), scales))
        except NotApplicableError as reason:
            return cls(lean, str(reason))

    def required(self) -> tuple[Basis, Scales]:
        if isinstance(self.transports, str):
            raise NotApplicableError(self.transports)
        return self.transports


@checked
def compare(
    a: Any,
    b: Any,
    inputs: Any,
    *,
    basis: str = "residual",
    layers: Indices | None = None,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
) -> Comparison:
    """Per layer, the distance between two models' walks and, separately, between their transports.

    Transports are compared in the residual stream's coordinates, so that distance means something only for models
    that share an ancestor.

    Args:
        a: A model, a Hugging Face name or a folder. Its tokenizer reads the inputs for both.
        b: Another model; or an edit, or a list of edits, to apply to `a`.
        basis: As for `Transport`. The rest are as for `profile`.
    """
    one_of(basis, "basis", *BASES)
    edits = [b] if isinstance(b, Edit) else list(b) if isinstance(b, list | tuple) else []
    if isinstance(b, list | tuple) and not (edits and all(isinstance(edit, Edit) for edit in edits)):
        raise InputError("b is a model, an edit, or a list of at least one edit.")
    first = open_host(a)
    second = first if edits else open_host(b)
    _require_comparable(first, second, basis)
    sublayers, editing = first.select(layers), Intervention(first, edits, quiet=True) if edits else None
    require_same_meaning(first, edits)
    batcher = Batcher(
        first, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None, also=second
    )
    trials, other_trials = (Trials(host, batcher, forward) for host in (first, second))
    # With no pre-norm, as in BERT, the residual basis does not centre W_O, but TransformerLens does.
    centres = Folding.OUTPUTS_CENTRED in first.folding() ^ second.folding()
    products, skipped, facts = _Products(), dict[str, list[int]](), dict[str, Any]()

    def measure(batch: Batch) -> Values:
        held: dict[int, _Side] = {}
        found: dict[int, Tensor] = {}

        def hold(layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
            if not held:
                trials.note_clean_run(call.tokens, facts_of(call, edits))
            held[layer] = _Side.of(call, basis, centres)

        def against(layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
            sides = held.pop(layer), _Side.of(call, basis, centres)
            mine, forms, scales = sides[0].call, None, (Scales(), Scales())
            if not all(
                torch.equal(x.real, y.real)
                for x, y in ((mine.tokens, call.tokens), (mine.key_tokens, call.key_tokens))
            ):
                raise InputError(
                    f"The two models have different tokens at layer {layer}, so it cannot be compared."
                )
            facts.update({f"other_{n}": value for n, value in conditions(facts_of(call, edits)).items()})
            with no_autocast(call.v.device):
                try:
                    (own, own_scales), (other, other_scales) = (side.required() for side in sides)
                    forms, scales = products.of(layer, own, other), (own_scales, other_scales)
                except NotApplicableError as reason:
                    skipped.setdefault(str(reason), []).append(layer)
                found[layer] = distances(mine.attention, call.attention, forms, scales)

        trials.listen(batch, sublayers, hold, needs_weights=True)
        if layers is None:
            trials.require_every_run()
        with inference(second), editing or nullcontext():
            other_trials.listen(batch, second.select(layers), against, needs_weights=True)
        require_ran((sublayer.layer for sublayer in sublayers), found)
        return dict(
            zip(_KEYS, torch.stack([found[sublayer.layer] for sublayer in sublayers], -1), strict=True)
        )

    def build(values: Values, numbers: np.ndarray) -> xr.Dataset:
        labels: dict[str, Any] = {"input": numbers, "layer": [sublayer.layer for sublayer in sublayers]}
        data = summarised(
            {key: xr.DataArray(part.numpy(), labels, list(labels)) for key, part in values.items()}
        )
        reasons = " ".join(
            f"Transports were not compared in layers {sorted(set(n))}: {why}." for why, n in skipped.items()
        )
        if reasons:
            warn(reasons)
        data = data.assign_coords(module=("layer", [sublayer.name for sublayer in sublayers]))
        return data.assign_attrs(
            basis=basis,
            other_model=second.name,
            **facts,
            skipped={"transport_distance": reasons} if reasons else {},
        )

    return trials.result(
        measure, build, Comparison, progress, None if editing is None else editing._require_some_effect
    )
