"""What a fine-tune, a pruning, a quantisation or an edit did to each layer."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Indices, checked, one_of
from headwalk.data.batches import Batch
from headwalk.data.running import inference, open_host
from headwalk.edits import Edit
from headwalk.edits.applier import Applier, require_same_meaning
from headwalk.engine.basis import BASES, Basis
from headwalk.engine.scales import Scales
from headwalk.errors import InputError, NotApplicableError, warn
from headwalk.hosts import Folding, Host
from headwalk.hosts.attachment import Attachment
from headwalk.record import AttentionCall
from headwalk.record.facts import Fact, layers_by_value
from headwalk.run.accumulator import Totals
from headwalk.run.identity import run_identity
from headwalk.run.loop import RunOptions
from headwalk.run.protocol import conditions, facts_of
from headwalk.run.sheet import Sheet
from headwalk.studies.comparisons.distances import distances
from headwalk.studies.comparisons.results import Comparison
from headwalk.studies.experiment import Experiment, per_input, require_ran
from headwalk.tap import Forward, Sublayer
from headwalk.transport.forms import head_products, own_products
from headwalk.transport.precision import no_autocast

_NOT_COMPARED = "transports not compared"
# Begins the facts and attributes that are about the second model.
_OTHER = "other_"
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
    if first is not second:
        tokenizers = [own for own in (first.tokenizer(), second.tokenizer()) if own is not None]
        spellings = {tuple(own(_PROBE, add_special_tokens=False)["input_ids"]) for own in tokenizers}
        if len(spellings) > 1:
            raise InputError(
                "The models have different tokenizers, so the same ids would not be the same text."
            )


class _Side(NamedTuple):
    """One model's layer. It keeps no states, since the first model's wait for the second to run."""

    call: AttentionCall
    # A text is the reason why it has no transports to compare.
    basis: Basis | str
    scales: Scales


def _side(call: AttentionCall, basis: str, centres: bool) -> _Side:
    lean = replace(call, x=None, residual=None, stream=None, output=None, query_state=None, read_qk=None)
    try:
        call.fixed_weights()
        with no_autocast(call.v.device):
            scales = Scales.of(Basis(call, basis).gated(call))
        return _Side(lean, Basis(lean, basis, centres), scales)
    except NotApplicableError as reason:
        return _Side(lean, str(reason), Scales())


def _across(first: Basis, second: Basis) -> Tensor:
    """The first layer's memo keeps the latest of these, until either layer's weights change."""
    if first.maps.memo is second.maps.memo:
        return first.maps.derived(own_products)
    # It stands for the second layer's weights, without keeping what is remembered of them.
    mark = second.maps.memo.setdefault("mark", object())
    kept_for, products = first.maps.memo.get("products across", (None, None))
    if kept_for is not mark:
        mine, theirs = first.weights, second.weights
        if (mine.W_V.shape[1], len(mine.b_O)) != (theirs.W_V.shape[1], len(theirs.b_O)):
            raise NotApplicableError("the models' transports have different shapes")
        products = head_products(mine, theirs)
        first.maps.memo["products across"] = mark, products
    return products


def _products(first: Basis | str, second: Basis | str) -> list[Tensor]:
    """Inner products of the heads' OV maps, within each model's layer and across the two."""
    if isinstance(first, str) or isinstance(second, str):
        raise NotApplicableError(first if isinstance(first, str) else second)
    across = _across(first, second)
    return [first.maps.derived(own_products), across, second.maps.derived(own_products)]


def _compared(layer: int, first: _Side, second: _Side, sheet: Sheet) -> Float[Tensor, "2 batch"]:
    own, other = first.call, second.call
    if not (own.tokens.real.equal(other.tokens.real) and own.key_tokens.real.equal(other.key_tokens.real)):
        raise InputError(f"The two models have different tokens at layer {layer}, so it cannot be compared.")
    with no_autocast(other.v.device):
        try:
            products = _products(first.basis, second.basis)
        except NotApplicableError as reason:
            sheet.facts.add(Fact(_NOT_COMPARED, str(reason), layer))
            products = None
        return distances(own.attention, other.attention, products, (first.scales, second.scales))


@checked
def compare(
    a: Any,
    b: Any,
    inputs: Any,
    *,
    basis: str = "residual",
    layers: Indices | None = None,
    **options: Unpack[RunOptions],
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
    edits = [b] if isinstance(b, Edit) else []
    if isinstance(b, list | tuple):
        edits = list(b)
        if not edits or not all(isinstance(edit, Edit) for edit in edits):
            raise InputError("b is a model, an edit, or a list of at least one edit.")
    first = open_host(a)
    second = first if edits else open_host(b)
    _require_comparable(first, second, basis)
    sublayers = first.select(layers)
    chosen = [sublayer.layer for sublayer in sublayers]
    applier = Applier(first, edits) if edits else None
    require_same_meaning(first, edits)
    experiment = Experiment(
        "compare", first, inputs, options, {"basis": basis, "layers": chosen}, also=second
    )
    if experiment.is_compared:
        other = run_identity(second) if applier is None else applier.describe()
        experiment.own_identity["second model or edits"] = other
    # With no pre-norm, as in BERT, the residual basis does not centre W_O, but TransformerLens does.
    centres = Folding.OUTPUTS_CENTRED in first.folding() ^ second.folding()

    def step(batch: Batch, sheet: Sheet) -> None:
        # The first model's layers are held while it runs, and each is compared as the second model reaches it.
        held: dict[int, _Side] = {}
        found: dict[int, Float[Tensor, "2 batch"]] = {}

        def hold(forward: Forward, sublayer: Sublayer, call: AttentionCall) -> None:
            held[sublayer.layer] = _side(call, basis, centres)

        def against(forward: Forward, sublayer: Sublayer, call: AttentionCall) -> None:
            layer = sublayer.layer
            facts = facts_of(call, tuple(second.edits_in_force()))
            sheet.facts |= {Fact(_OTHER + fact.kind, fact.value) for fact in facts}
            found[layer] = _compared(layer, held.pop(layer), _side(call, basis, centres), sheet)

        experiment.listen(batch, sublayers, hold, sheet, needs_weights=True)
        if layers is None:
            experiment.require_every_run()
        editing = nullcontext() if applier is None else Attachment(second, applier)
        with inference(second), editing:
            experiment.listen(batch, second.select(layers), against, needs_weights=True, host=second)
        require_ran(chosen, found)
        if applier is not None:
            sheet.facts |= applier.facts()
        sheet["walk_distance"], sheet["transport_distance"] = torch.stack(
            [found[layer] for layer in chosen], -1
        )

    def build(totals: Totals) -> Comparison:
        if applier is not None and not experiment.interrupted:
            applier.check(totals.facts)
        values = {key: totals[key] for key in ("walk_distance", "transport_distance")}
        data = per_input(totals.numbers, values, layer=chosen)
        data = data.assign_coords(module=("layer", [sublayer.name for sublayer in sublayers]))
        skipped = {}
        if reasons := layers_by_value(_NOT_COMPARED, totals.facts):
            skipped["transport_distance"] = " ".join(
                f"Transports were not compared in layers {own}: {why}." for why, own in reasons.items()
            )
            warn(skipped["transport_distance"])
        others = {
            Fact(fact.kind.removeprefix(_OTHER), fact.value)
            for fact in totals.facts
            if fact.kind.startswith(_OTHER)
        }
        data = data.assign_attrs(
            {_OTHER + name: value for name, value in conditions(others).items()},
            basis=basis,
            other_model=second.name,
            skipped=skipped,
        )
        return Comparison(experiment.with_protocol(data, totals))

    return experiment.result(step, build)
