"""Runs that give a metric for each input and, layer by layer during one backward pass, its gradient at z."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from headwalk.data.batches import Batch, Batcher
from headwalk.edits import Edit
from headwalk.edits.applier import Applier
from headwalk.edits.plan import Place
from headwalk.errors import InputError, NotApplicableError
from headwalk.hosts import Host
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.record.unpacking import unpacked
from headwalk.run.protocol import facts_of
from headwalk.select.selection import Lookup, require_matched
from headwalk.studies.circuits.metric_probes import gradient_vanishes, rounding_of
from headwalk.studies.metrics import (
    LogitDiff,
    Metric,
    PaddingTrial,
    fitted_metric,
    metric_values,
)
from headwalk.studies.routing.edit import Routing
from headwalk.studies.trials import Runner, Trials, require_first_visit, require_ran
from headwalk.tap import Observer, shared
from headwalk.tap.builder import Amend, HeadOutputs
from headwalk.tap.flags import read_together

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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace(Edit):
    """Changes no value. The point "attended" is before other edits to z, and "z" is after them."""

    point: str = "attended"
    visit: Callable[[Place, AttentionCall, HeadOutputs], HeadOutputs] = field(
        default=lambda place, call, z: z
    )

    def __repr__(self) -> str:
        return f"heads={self.heads} with layers={self.layers}"

    def _own_points(self) -> tuple[str, ...]:
        return (self.point,)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        return self.visit(place, call, z), lambda call: call


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Autograd then keeps nothing for the weights' gradients, nor for the layers before the first chosen one."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with ExitStack() as stack:
        for parameter in learning:
            stack.callback(parameter.requires_grad_, True)
            parameter.requires_grad_(False)
        yield


class Tracer:
    """An experiment's metric and its choice of heads and rows. `trace` runs a batch; `metric_under` runs it edited."""

    def __init__(
        self, host: Host, batcher: Batcher, forward: Runner | None, metric: Metric, **where: Any
    ) -> None:
        self.trials, self._host, self._trace = Trials(host, batcher, forward), host, Trace(**where)
        self.plan = self._trace._plan(host)
        self._metric, self._metric_name = fitted_metric(metric, batcher)
        self._batcher, self._skips_logits = batcher, forward is None and host.keeps_last_logits
        self.layers = [sublayer.layer for sublayer in self.plan.sublayers]
        self.head_count = max(host.sizes(sublayer).heads for sublayer in self.plan.sublayers)
        self._edits_in_force = tuple(host.edits_in_force())
        self.lookups: set[Lookup] = set()
        # Of the latest traced batch: each layer's queries and keys.
        self.tokens: dict[int, tuple[Tokens, Tokens]] = {}
        # Of the same batch: the inputs in which queries= chooses a token.
        self.has_rows = torch.tensor(False, device="cpu")
        # The inputs whose gradient is zero.
        self._flat: list[int] = []
        # Counts of inputs.
        self._with_rows = self._without_rows = 0
        # How much rounding can change the metric, from the first batch.
        self._rounding: float | None = None
        # Whether every batch so far had the metric at a minimum or a maximum. None before any gradient is taken.
        self._is_stationary: bool | None = None
        self._padding = PaddingTrial(self._metric, host)

    def chosen_heads(self) -> Bool[Tensor, "layer head"]:
        chosen = torch.zeros(len(self.layers), self.head_count, dtype=torch.bool, device="cpu")
        for row, sublayer in zip(chosen, self.plan.sublayers, strict=True):
            row[: self._host.sizes(sublayer).heads][self.plan.heads.get(sublayer.layer, slice(None))] = True
        return chosen

    def _output(self, batch: Batch, edits: Iterable[Edit], observer: Observer | None) -> Any:
        """The logits, or else the model's whole output."""
        if self._skips_logits and isinstance(self._metric, LogitDiff) and isinstance(batch.payload, Mapping):
            batch = replace(
                batch, payload={**batch.payload, **self._metric._logits_needed(batch, self._host)}
            )
        output = self.trials.run(batch, edits, observer)
        if self._trace._takes_all_layers:
            self.trials.require_every_run()
        return getattr(output, "logits", output)

    def _metric_of(self, output: Any, batch: Batch, size: int) -> Tensor:
        values = metric_values(self._metric, output, batch, size, self._host)
        self._padding.see(output, batch, values)
        if broken := (~values.detach().isfinite()).nonzero()[:, 0].tolist():
            raise InputError(
                f"The metric is NaN or infinite for input {batch.number_of(broken[0])}. Check the metric, the "
                "labels and the dtype."
            )
        return values

    @property
    def size(self) -> int:
        return next(iter(self.tokens.values()))[0].size

    def metric_under(self, batch: Batch, edits: Iterable[Edit], size: int) -> Float[Tensor, "batch"]:
        return self._metric_of(self._output(batch, edits, None), batch, size)

    def metric_while(
        self, batch: Batch, observer: Observer, size: Callable[[], int]
    ) -> Float[Tensor, "batch"]:
        output = self._output(batch, (), observer)
        return self._metric_of(output, batch, size())

    def _visit(self, place: Place, call: AttentionCall) -> Traced:
        earlier = self.tokens.get(place.layer)
        # Two traces may visit one call, each at its own point.
        require_first_visit(call, earlier is not None and earlier[0] is not call.tokens.apart)
        packing, rows = call.tokens.packing, place.rows(call)
        call = unpacked(replace(call, x=None, residual=None, query_state=None, weights=None))
        rows = rows if packing is None else packing.apart(rows, 2) & call.tokens.real[:, None]
        if not self.tokens:
            self.trials.note_clean_run(call.tokens, facts_of(call, self._edits_in_force))
        self.tokens[place.layer] = call.tokens, call.key_tokens
        self.lookups |= place.plan.lookups
        self.has_rows = rows.flatten(1).any(1) | self.has_rows
        return Traced(place.layer, call, rows, None)

    def _traced_metric(self, batch: Batch, traces: list[Trace], takes_gradient: bool) -> Tensor:
        self.tokens, self.has_rows = {}, torch.tensor(False, device="cpu")
        output = self._output(batch, traces, None)
        require_ran(self.layers, self.tokens)
        values = self._metric_of(output, batch, self.size)
        self._with_rows += int(self.has_rows.sum())
        self._without_rows += int((~self.has_rows).sum())

        def evaluate(moved: Any) -> Tensor:
            return metric_values(self._metric, moved, batch, self.size, self._host)

        if self._rounding is None:
            self._rounding = rounding_of(evaluate, output, values)
        # A difference of logits has the same slope everywhere.
        if takes_gradient and self._is_stationary is not False and not isinstance(self._metric, LogitDiff):
            self._is_stationary = gradient_vanishes(evaluate, output)
        return values

    def trace(self, batch: Batch, readers: Mapping[str, Reader]) -> Float[Tensor, "batch"]:
        """The unedited metric. With `readers`, by point, a backward pass then shows each of them every layer."""
        anchors: list[Tensor] = []
        reached: list[Tensor] = []

        def read(reader: Reader, traced: Traced, apart: Callable[[Tensor], Tensor], gradient: Tensor) -> None:
            gradient = apart(gradient)
            real = upload(traced.call.attention.visibility.query_real, gradient.device)
            reached.append(
                torch.linalg.vector_norm(gradient, torch.inf, (2, 3)).where(real, 0).amax(1).float()
            )
            reader(traced, gradient.where(upload(traced.rows, gradient.device).mT[..., None], 0))

        def visit(point: str, place: Place, call: AttentionCall, z: HeadOutputs) -> HeadOutputs:
            traced, packing = self._visit(place, call), call.tokens.packing
            apart: Callable[[Tensor], Tensor] = (lambda table: table) if packing is None else packing.apart
            if point in readers and torch.is_grad_enabled():
                traced = traced._replace(z=apart(z.detach()) if point == "z" else None)
                anchors.append(z.new_zeros((), requires_grad=True))
                (z := z + anchors[-1]).register_hook(partial(read, readers[point], traced, apart))
            return z

        traces = [replace(self._trace, point=p, visit=partial(visit, p)) for p in readers or ["attended"]]
        if not readers:
            return self._traced_metric(batch, traces, takes_gradient=False)
        self._require_no_routing()
        freezing = shared((id(self._host.module), "frozen"), partial(_frozen, self._host.module))
        with freezing, torch.inference_mode(False), torch.enable_grad():
            values = self._traced_metric(batch, traces, takes_gradient=True)
            if values.requires_grad and anchors:
                torch.autograd.grad(values.sum(), anchors, allow_unused=True)
        self._check_gradients(batch, reached)
        return values.detach()

    def _require_no_routing(self) -> None:
        appliers = (
            client for client in self._host.clients() if isinstance(client, Applier) and client.is_in_scope
        )
        if any(isinstance(edit, Routing) for applier in appliers for edit in applier.plans.values()):
            raise NotApplicableError(
                "Under CrossHeadRouting an edge carries other heads' values too, which a gradient estimate would leave "
                "out. Use patch_heads(method='exact'), or Knockout."
            )

    def _check_gradients(self, batch: Batch, reached: list[Tensor]) -> None:
        if not reached:
            raise InputError(
                f"The metric for input {batch.number_of(0)} has no gradient that reaches the chosen heads. "
                f"{_NO_GRADIENT}"
            )
        sizes = torch.stack(read_together(reached)).amax(0)
        if broken := (~sizes.isfinite()).nonzero()[:, 0].tolist():
            raise InputError(
                f"The metric's gradient is NaN or infinite for input {batch.number_of(broken[0])}. Check the "
                "metric, or use bf16 or fp32 if fp16 overflowed."
            )
        self._flat += [batch.number_of(row) for row in (sizes == 0).nonzero()[:, 0].tolist()]

    def check(self) -> None:
        """What only the whole run can show."""
        if isinstance(self._metric, LogitDiff) and self._batcher.roster.size is not None:
            self._metric._require_count(self._batcher.roster.size)
        require_matched(self.lookups)
        if self.tokens and not self._with_rows:
            raise InputError("queries= chooses no token of any input.")
        if self._is_stationary:
            raise InputError(
                "The metric's gradient vanishes at the unedited run, as that of a divergence from the same run does, "
                "so every estimate would be rounding error. Use a metric with a slope there, such as hw.logit_diff, "
                "or run each edit for real with patch_heads(method='exact') or hw.Knockout."
            )
        if self._flat and len(self._flat) == self._with_rows + self._without_rows:
            raise InputError(
                f"The metric's gradient is zero for input {self._flat[0]}, and for every other. {_NO_GRADIENT}"
            )

    def protocol(self) -> dict[str, Any]:
        notes = []
        if self._flat:
            notes.append(
                f"The metric's gradient is zero for {len(self._flat)} inputs, so their estimates are 0. The first is "
                f"input {self._flat[0]}."
            )
        if self._without_rows:
            notes.append(f"queries= chooses no token in {self._without_rows} inputs, which are left out.")
        queries = None if self.plan.queries is None else repr(self.plan.queries)
        heads = None if self._trace.heads is None else repr(self._trace.heads)
        return {
            "metric": self._metric_name,
            "layers": self.layers,
            "heads": heads,
            "queries": queries,
            "rounding": float(f"{self._rounding or 0:.1g}"),
            "notes": notes,
        }
