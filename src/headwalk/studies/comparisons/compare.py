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
from headwalk.record.facts import Fact, values_of
from headwalk.run.accumulator import Totals
from headwalk.run.identity import run_identity
from headwalk.run.loop import RunOptions
from headwalk.run.protocol import conditions, facts_of
from headwalk.run.sheet import Sheet
from headwalk.studies.comparisons.distances import distances
from headwalk.studies.comparisons.results import Comparison
from headwalk.studies.experiment import Experiment, per_input, require_ran
from headwalk.transport.forms import head_products, own_products
from headwalk.transport.precision import no_autocast

_KEYS = ("walk_distance", "transport_distance")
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


class _Comparison(Experiment):
    """The first model's layers are held while it runs, and each is compared as the second model reaches it."""

    def __init__(
        self,
        first: Host,
        second: Host,
        edits: list[Edit],
        inputs: Any,
        options: RunOptions,
        basis: str,
        layers: Indices | None,
    ) -> None:
        self._second = second
        self._basis = basis
        self._layers = layers
        self._sublayers = first.select(layers)
        self._applier = Applier(first, edits) if edits else None
        require_same_meaning(first, edits)
        arguments = {"basis": basis, "layers": [sublayer.layer for sublayer in self._sublayers]}
        super().__init__("compare", first, inputs, options, arguments, also=second)
        self._other_identity: Any = None
        if self.is_compared:
            self._other_identity = run_identity(second) if self._applier is None else self._applier.describe()
        # With no pre-norm, as in BERT, the residual basis does not centre W_O, but TransformerLens does.
        self._centres = Folding.OUTPUTS_CENTRED in first.folding() ^ second.folding()
        self._products = _Products()

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"second model or edits": self._other_identity}

    def step(self, batch: Batch, sheet: Sheet) -> None:
        held: dict[int, _Side] = {}
        found: dict[int, Float[Tensor, "2 batch"]] = {}

        def hold(layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
            held[layer] = _Side.of(call, self._basis, self._centres)

        def against(layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
            sheet.facts |= {Fact(_OTHER + fact.kind, fact.value) for fact in facts_of(call, edits)}
            found[layer] = self._distances(layer, held.pop(layer), call, sheet)

        self.listen(batch, self._sublayers, hold, counting_on=sheet, needs_weights=True)
        if self._layers is None:
            self.require_every_run()
        second = self._second
        editing = nullcontext() if self._applier is None else Attachment(second, self._applier)
        with inference(second), editing:
            self.listen(batch, second.select(self._layers), against, needs_weights=True, host=second)
        require_ran((sublayer.layer for sublayer in self._sublayers), found)
        if self._applier is not None:
            sheet.facts |= self._applier.facts()
        by_key = torch.stack([found[sublayer.layer] for sublayer in self._sublayers], -1)
        sheet.values.update(zip(_KEYS, by_key, strict=True))

    def _distances(
        self, layer: int, first: _Side, call: AttentionCall, sheet: Sheet
    ) -> Float[Tensor, "2 batch"]:
        second = _Side.of(call, self._basis, self._centres)
        ends = ((first.call.tokens, call.tokens), (first.call.key_tokens, call.key_tokens))
        if not all(torch.equal(mine.real, theirs.real) for mine, theirs in ends):
            raise InputError(
                f"The two models have different tokens at layer {layer}, so it cannot be compared."
            )
        with no_autocast(call.v.device):
            try:
                own, own_scales = first.required()
                other, other_scales = second.required()
                forms = self._products.of(layer, own, other)
            except NotApplicableError as reason:
                sheet.facts.add(Fact(_NOT_COMPARED, str(reason), layer))
                return distances(first.call.attention, call.attention, None, (Scales(), Scales()))
            return distances(first.call.attention, call.attention, forms, (own_scales, other_scales))

    def build(self, totals: Totals) -> Comparison:
        if self._applier is not None and not self.interrupted:
            self._applier.check(totals.facts)
        layers = [sublayer.layer for sublayer in self._sublayers]
        data = per_input(totals.numbers, {key: totals[key] for key in _KEYS}, layer=layers)
        data = data.assign_coords(module=("layer", [sublayer.name for sublayer in self._sublayers]))
        reasons = []
        for why in values_of(_NOT_COMPARED, totals.facts):
            own = [layer for layer in layers if Fact(_NOT_COMPARED, why, layer) in totals.facts]
            reasons.append(f"Transports were not compared in layers {own}: {why}.")
        skipped = {}
        if reasons:
            skipped["transport_distance"] = " ".join(reasons)
            warn(skipped["transport_distance"])
        others = {
            fact._replace(kind=fact.kind.removeprefix(_OTHER))
            for fact in totals.facts
            if fact.kind.startswith(_OTHER)
        }
        data = data.assign_attrs(
            {_OTHER + name: value for name, value in conditions(others).items()},
            basis=self._basis,
            other_model=self._second.name,
            skipped=skipped,
        )
        return Comparison(self.with_protocol(data, totals))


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
    experiment = _Comparison(first, second, edits, inputs, options, basis, layers)
    return experiment.result(experiment.step, experiment.build)
