"""Runs that give a metric for each input and, layer by layer during one backward pass, its gradient at z.

A `Trace` is an edit that changes no value, and puts a hook on each chosen layer's z. In the backward pass that hook
shows a reader the gradient beside the layer's record. The reader reduces both at once, so neither is kept.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from headwalk.data.batches import Batch
from headwalk.edits import Edit
from headwalk.edits.applier import Applier, plan_for
from headwalk.edits.heads import Trace
from headwalk.edits.plan import Place
from headwalk.errors import InputError, NotApplicableError
from headwalk.hosts import Host
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.record.facts import Fact
from headwalk.record.reindexing import unpacked
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions
from headwalk.run.protocol import facts_of
from headwalk.run.sheet import Sheet
from headwalk.select import require_matched
from headwalk.studies.experiment import require_first_visit, require_ran
from headwalk.studies.metrics import Metric
from headwalk.studies.metrics.experiment import Baseline, MetricExperiment, Run
from headwalk.studies.metrics.reading import Reading
from headwalk.studies.routing.cross_head import CrossHeadRouting
from headwalk.tap import Observer, shared
from headwalk.tap.draft import HeadOutputs
from headwalk.tap.verdicts import read_together

# Whether a batch had the metric at a minimum or a maximum.
_STATIONARY = Fact("stationary metric")
_SLOPED = Fact("sloped metric")
VANISHES = (
    "The metric's gradient vanishes at the unedited run, as that of a divergence from the same run does, so every "
    "estimate would be rounding error. Use a metric with a slope there, such as hw.logit_diff, or "
)
_NO_GRADIENT = (
    "Compute it from the logits with torch operations, with no argmax, comparison, rounding, .item() or .detach(), "
    "and keep no_grad out of forward=."
)


class Traced(NamedTuple):
    """One layer of a traced run, with one input in each row."""

    layer: int
    call: AttentionCall
    # The chosen rows of the chosen heads, on the CPU.
    rows: Bool[Tensor, "batch row_head query"]
    # Only at the point "z".
    z: HeadOutputs | None


# Gets a layer and the metric's gradient at its z, which is zero outside the chosen rows.
Reader = Callable[[Traced, HeadOutputs], None]


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Autograd then keeps nothing for the weights' gradients, nor for the layers before the first chosen one."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with ExitStack() as stack:
        for parameter in learning:
            stack.callback(parameter.requires_grad_, True)
            parameter.requires_grad_(False)
        yield


@contextmanager
def differentiating(host: Host) -> Iterator[None]:
    """For a run and its backward pass, which want no gradient of the weights."""
    _require_no_routing(host)
    # FSDP takes its gradients' dtypes, once and for all, from the weights that train in its first call.
    freeze = nullcontext if host.is_under_fsdp else partial(_frozen, host.module)
    with shared((id(host.module), "frozen"), freeze), torch.inference_mode(False), torch.enable_grad():
        yield


def no_gradient(batch: Batch) -> InputError:
    return InputError(
        f"The metric for input {batch.number_of(0)} has no gradient that reaches the chosen heads. {_NO_GRADIENT}"
    )


def flat_inputs(batch: Batch, reached: list[Float[Tensor, "batch"]]) -> Bool[Tensor, "batch"]:
    """Those whose gradient is zero. `reached` has each input's largest, for each place that a gradient came to."""
    if not reached:
        raise no_gradient(batch)
    sizes = torch.stack(read_together(reached)).amax(0)
    if broken := (~sizes.isfinite()).nonzero()[:, 0].tolist():
        raise InputError(
            f"The metric's gradient is NaN or infinite for input {batch.number_of(broken[0])}. Check the "
            "metric, or use bf16 or fp32 if fp16 overflowed."
        )
    return sizes == 0


class CircuitExperiment(MetricExperiment):
    """An experiment with a metric, and a choice of heads and rows: those that `trace` names."""

    # How to end the error for a metric whose gradient vanishes.
    if_stationary = "run each edit for real with patch_heads(method='exact') or hw.Knockout."

    def __init__(
        self,
        name: str,
        host: Host,
        inputs: Any,
        options: RunOptions,
        metric: Metric | str,
        trace: Trace,
        arguments: dict[str, Any],
        sources: Any = None,
    ) -> None:
        self.trace = trace
        self.plan = plan_for(trace, host)
        self.layers = [sublayer.layer for sublayer in self.plan.sublayers]
        head_counts = [host.sizes(sublayer).heads for sublayer in self.plan.sublayers]
        # Whether each head is chosen, with a row for each of the layers.
        self.chosen = torch.zeros(len(self.layers), max(head_counts), dtype=torch.bool, device="cpu")
        for row, layer, count in zip(self.chosen, self.layers, head_counts, strict=True):
            row[:count][self.plan.heads.get(layer, slice(None))] = True
        self.labels = {"layer": self.layers, "head": range(max(head_counts))}
        self.edits_in_force = tuple(host.edits_in_force())
        places = {"layers": self.layers, "heads": self.plan.heads, "queries": self.plan.queries}
        arguments = {"metric or its answers": metric, **places, **arguments}
        super().__init__(name, host, inputs, options, arguments, metric, sources)
        # One batch with a slope is enough, so the later ones are not tried.
        self.has_slope = False

    def output(
        self,
        batch: Batch,
        reading: Reading | None,
        edits: Iterable[Edit] = (),
        observer: Observer | None = None,
    ) -> Any:
        output = super().output(batch, reading, edits, observer)
        if self.plan.takes_all_layers:
            self.require_every_run()
        return output

    def sloped_baseline(self, batch: Batch, sheet: Sheet, run: Run) -> Baseline:
        """For a run whose own gradient will be taken. A metric that has none there is refused."""
        scored = self.baseline(batch, sheet, run, needs_slope=not self.has_slope)
        if scored.has_slope is False:
            raise InputError(VANISHES + self.if_stationary)
        self.has_slope = self.has_slope or bool(scored.has_slope)
        sheet.facts.add(_SLOPED if self.has_slope else _STATIONARY)
        return scored

    def check(self, totals: Totals) -> None:
        """What only the whole run can show."""
        self.metric_notes(totals)
        require_matched(totals.facts)
        if not totals["has_rows"].any():
            raise InputError("queries= chooses no token of any input.")
        if _STATIONARY in totals.facts and _SLOPED not in totals.facts:
            raise InputError(VANISHES + self.if_stationary)
        if totals["is_flat"].all():
            raise InputError(
                f"The metric's gradient is zero for input {int(totals.numbers[0])}, and for every other. {_NO_GRADIENT}"
            )

    def attributes(self, totals: Totals) -> dict[str, Any]:
        of_metric = self.metric_attributes(totals)
        notes = of_metric["notes"]
        if flat := totals.numbers[totals["is_flat"]].tolist():
            notes.append(
                f"The metric's gradient is zero for {len(flat)} inputs, so their estimates are 0. The first is "
                f"input {flat[0]}."
            )
        if without_rows := int((~totals["has_rows"]).sum()):
            notes.append(f"queries= chooses no token in {without_rows} inputs, which are left out.")
        return {
            **of_metric,
            "layers": self.layers,
            "heads": None if self.trace.heads is None else repr(self.trace.heads),
            "queries": None if self.plan.queries is None else repr(self.plan.queries),
        }


class CleanRun:
    """One batch, unedited. It is entered on the sheet, with each input's `has_rows` and `is_flat`.

    With `readers`, by point, a backward pass then shows each of them every layer.

    Attributes:
        scored: The batch's `Baseline`.
        baseline: Each input's metric.
        reading: How to take the same metric from an edited run. It refuses one that is not finite.
        tokens: Each layer's queries and keys.
        rows: Each layer's chosen rows.
        has_rows: The inputs in which queries= chooses a token, and which have a value.
    """

    def __init__(
        self, experiment: CircuitExperiment, batch: Batch, sheet: Sheet, readers: Mapping[str, Reader]
    ) -> None:
        self._experiment = experiment
        self._batch = batch
        self._sheet = sheet
        self._readers = readers
        self.tokens: dict[int, tuple[Tokens, Tokens]] = {}
        self.rows: dict[int, Bool[Tensor, "batch row_head query"]] = {}
        self.has_rows = torch.tensor(False, device="cpu")
        # A zero that is added to each z, so that autograd has something to differentiate by.
        self._anchors: list[Tensor] = []
        # By layer, each input's largest gradient.
        self._reached: list[Tensor] = []
        self.scored: Baseline
        self.reading: Reading
        self.baseline = self._forward_and_back() if readers else self._forward()
        has_value = self.scored.has_value
        is_flat = flat_inputs(batch, self._reached) if readers else torch.zeros_like(has_value)
        sheet["is_flat"] = is_flat & has_value
        sheet["has_rows"] = self.has_rows
        self.has_rows = self.has_rows & has_value

    def _forward(self) -> Float[Tensor, "batch"]:
        experiment = self._experiment
        batch = self._batch
        points = list(self._readers) or ["attended"]
        traces = [
            replace(experiment.trace, point=point, visit=partial(self._visit, point)) for point in points
        ]

        def run(reading: Reading | None) -> Any:
            output = experiment.output(batch, reading, traces)
            require_ran(experiment.layers, self.tokens)
            return output

        baseline = experiment.sloped_baseline if self._readers else experiment.baseline
        self.scored = baseline(batch, self._sheet, run)
        self.reading = self.scored.reading
        return self.scored.values

    def _forward_and_back(self) -> Float[Tensor, "batch"]:
        with differentiating(self._experiment.host):
            values = self._forward()
            if values.requires_grad and self._anchors:
                torch.autograd.grad(values.sum(), self._anchors, allow_unused=True)
        return values.detach()

    def _visit(self, point: str, place: Place, call: AttentionCall, z: HeadOutputs) -> HeadOutputs:
        earlier = self.tokens.get(place.layer)
        # Two traces may visit one call, each at its own point.
        require_first_visit(call, earlier is not None and earlier[0] is not call.tokens.apart)
        packing = call.tokens.packing
        rows = place.rows(call)
        call = unpacked(replace(call, x=None, residual=None, query_state=None, weights=None))
        if packing is not None:
            rows = packing.apart(rows, 2) & call.tokens.real[:, None]
        if not self.tokens:
            self._sheet.count_inputs(call.tokens, facts_of(call, self._experiment.edits_in_force))
        self.tokens[place.layer] = call.tokens, call.key_tokens
        self.rows[place.layer] = rows
        self._sheet.facts |= place.plan.lookups
        self.has_rows = rows.flatten(1).any(1) | self.has_rows
        if point not in self._readers or not torch.is_grad_enabled():
            return z

        def apart(table: Tensor) -> Tensor:
            return table if packing is None else packing.apart(table)

        traced = Traced(place.layer, call, rows, apart(z.detach()) if point == "z" else None)
        self._anchors.append(z.new_zeros((), requires_grad=True))
        z = z + self._anchors[-1]
        z.register_hook(lambda gradient: self._read(point, traced, apart(gradient)))
        return z

    def _read(self, point: str, traced: Traced, gradient: HeadOutputs) -> None:
        real = upload(traced.call.attention.visibility.query_real, gradient.device)
        self._reached.append(
            torch.linalg.vector_norm(gradient, torch.inf, (2, 3)).where(real, 0).amax(1).float()
        )
        self._readers[point](traced, gradient.where(upload(traced.rows, gradient.device).mT[..., None], 0))


def _require_no_routing(host: Host) -> None:
    appliers = [client for client in host.clients() if isinstance(client, Applier) and client.is_in_scope]
    if any(isinstance(edit, CrossHeadRouting) for applier in appliers for edit in applier.plans.values()):
        raise NotApplicableError(
            "Under CrossHeadRouting an edge carries other heads' values too, which a gradient estimate would leave "
            "out. Use patch_heads(method='exact'), or Knockout."
        )
