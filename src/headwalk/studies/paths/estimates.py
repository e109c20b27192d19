"""Runs one batch forward and back, on the model as it is loaded, and estimates every path's effect on each input.

A run marks each layer's z, each MLP's input and the final norm's input with a copy that nothing else reads. One
backward pass gives the gradient at every mark, and slopes.py takes it from there.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from headwalk.captures.stream import Flow, Stream, Turn, stream_of
from headwalk.captures.stream.structure import given_instead
from headwalk.data.batches import Batch
from headwalk.edits import Edit
from headwalk.edits.alignment import aligned_flow
from headwalk.edits.flow_trace import FlowTrace
from headwalk.edits.heads import Trace
from headwalk.edits.plan import Place
from headwalk.edits.rewiring import Rewiring
from headwalk.errors import NotApplicableError
from headwalk.hosts.arguments import hidden_state
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.record.reindexing import unpacked
from headwalk.run.protocol import facts_of
from headwalk.run.sheet import Sheet
from headwalk.studies.circuits.tracing import CircuitExperiment, differentiating, flat_inputs, no_gradient
from headwalk.studies.experiment import require_first_visit
from headwalk.studies.metrics.experiment import Baseline
from headwalk.studies.metrics.reading import Reading, Scores
from headwalk.studies.paths.slopes import Slopes
from headwalk.tap import Forward
from headwalk.tap.draft import HeadOutputs, State
from headwalk.transport.precision import at_least_fp32, no_autocast

# Each run keeps a direction for each token and layer until the product is taken, so this bounds the memory.
_RUNS_AT_ONCE = 10


class PathExperiment(CircuitExperiment):
    if_stationary = "method='integrated'."
    if_unequal = ""

    @property
    def stream(self) -> Stream:
        return stream_of(self.host)

    def source_flow(self, pair: Batch) -> tuple[Flow, Callable[[Baseline], Scores]]:
        """With what gives the sources' metric, as from `run_source`."""
        flows: list[Flow] = []
        metric = self.run_source(pair, edits=[FlowTrace(keep=flows.append)])
        return flows[-1], metric

    def counting(self, sheet: Sheet) -> Edit:
        """It enters a run's inputs on the sheet."""

        def count(place: Place, call: AttentionCall, z: HeadOutputs) -> HeadOutputs:
            sheet.count_inputs(unpacked(call).tokens, facts_of(call, self.edits_in_force))
            return z

        return Trace(layers=self.layers[0], visit=count)


class _Marks:
    """What one run leaves for its backward pass. A mark is named by its kind and its place."""

    def __init__(self) -> None:
        self.flow: Flow
        self.calls: dict[int, AttentionCall] = {}
        self.gradients: dict[tuple[str, int], Tensor] = {}
        self._edges: list[tuple[tuple[str, int], GradientEdge]] = []

    def marked(self, name: tuple[str, int], state: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return state
        own = (state if state.requires_grad else state.detach().requires_grad_()).clone()
        self._edges.append((name, get_gradient_edge(own)))
        return own

    def marking(self, name: tuple[str, int], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a module on a marked copy of its input."""
        state = hidden_state(args, kwargs)
        assert state is not None
        return given_instead(self.marked(name, state), call, *args, **kwargs)

    def go_back_from(self, values: Scores) -> None:
        """Fills `gradients`, unless the metric has none. An MLP's is the sum over its entries."""
        if not (values.requires_grad and self._edges):
            return
        names, edges = zip(*self._edges, strict=True)
        self._edges.clear()
        for name, gradient in zip(
            names, torch.autograd.grad(values.sum(), edges, allow_unused=True), strict=True
        ):
            if gradient is not None:
                self.gradients[name] = self.gradients[name] + gradient if name in self.gradients else gradient


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Marking(Rewiring):
    """It patches no path, but refuses what any patch would: a change that belongs to no path."""

    marks: _Marks = field(default_factory=_Marks)
    # To put in the place of the stream that enters the first block.
    embedding: State | None = None

    def _own_points(self) -> tuple[str, ...]:
        return "residual", "z"

    def _edit_state(self, place: Place, point: str, state: State, tokens: Tokens) -> State:
        if self.embedding is not None and place.layer == self._stream.layers[0].layer:
            state = self.embedding.to(state, copy=True)
        return super()._edit_state(place, point, state, tokens)

    def _enter_mlp(
        self, forward: Forward, place: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        marking = partial(self.marks.marking, ("mlp", place), call)
        return super()._enter_mlp(forward, place, marking, *args, **kwargs)

    def _run_final_norm(
        self, forward: Forward, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return self.marks.marking(("logits", 0), call, *args, **kwargs)


class Estimates(NamedTuple):
    clean: Baseline
    # The metric on the sources.
    source: Scores
    effects: Float[Tensor, "batch sender receiver"]
    is_flat: Bool[Tensor, "batch"]


class Estimator:
    """For one batch. Its sources run as it is made."""

    def __init__(self, experiment: PathExperiment, batch: Batch, sheet: Sheet) -> None:
        self._experiment = experiment
        self._batch = batch
        self._sheet = sheet
        self._stream = experiment.stream
        self._source, self._source_metric = experiment.source_flow(batch)
        # By place. A rotation is the same in every run of a batch, so only the first is fitted and checked.
        self._turns: dict[int, Turn | None] = {}
        # For each run, the size of each input's gradient.
        self._reached: list[Tensor] = []

    def by_gradient(self) -> Estimates:
        experiment, marks = self._experiment, _Marks()
        edits = [*self._marking(marks), experiment.counting(self._sheet)]
        with differentiating(experiment.host):
            clean = experiment.sloped_baseline(
                self._batch, self._sheet, partial(experiment.output, self._batch, edits=edits)
            )
            marks.go_back_from(clean.values)
        slopes = Slopes(self._stream, marks.flow, aligned_flow(self._source, marks.flow.tokens))
        self._add(slopes, marks)
        return self._finished(clean, self._effects(slopes))

    def integrated(self, steps: int) -> Estimates:
        experiment = self._experiment
        flows: list[Flow] = []
        edits = [FlowTrace(keep=flows.append), experiment.counting(self._sheet)]
        clean = experiment.baseline(
            self._batch, self._sheet, partial(experiment.output, self._batch, edits=edits)
        )
        own, source = flows[-1], aligned_flow(self._source, flows[-1].tokens)
        ends = [at_least_fp32(flow.streams[0]) for flow in (source, own)]
        total = None
        for first in range(0, steps, _RUNS_AT_ONCE):
            slopes = Slopes(self._stream, own, source)
            for step in range(first, min(first + _RUNS_AT_ONCE, steps)):
                self._add(slopes, self._run_from(torch.lerp(ends[0], ends[1], step / steps), clean.reading))
            effects = self._effects(slopes)
            total = effects if total is None else total.add_(effects)
        assert total is not None
        return self._finished(clean, total.div_(steps))

    def _run_from(self, embedding: State, reading: Reading) -> _Marks:
        marks = _Marks()
        with differentiating(self._experiment.host):
            picked = self._experiment.output(self._batch, reading, self._marking(marks, embedding))
            marks.go_back_from(reading.score(picked))
        return marks

    def _marking(self, marks: _Marks, embedding: State | None = None) -> list[Edit]:
        marking = _Marking(
            patched=torch.zeros_like(self._stream.names.is_path),
            flow=self._source,
            keep=partial(setattr, marks, "flow"),
            marks=marks,
            embedding=embedding,
        )

        def mark_z(place: Place, call: AttentionCall, z: HeadOutputs) -> HeadOutputs:
            at_place = self._stream.place_of(place.layer)
            require_first_visit(call, at_place in marks.calls)
            if at_place not in self._turns:
                readers, stream = self._stream.layers[at_place].readers, marks.flow.streams[at_place]
                with no_autocast(z.device):
                    self._turns[at_place], differs = readers.fitted(stream.to(z.device), call)
                marking._refuse_if(place.forward, differs, f"layer {place.layer}'s q, k or v")
            marks.calls[at_place] = call
            return marks.marked(("z", at_place), z)

        return [marking, Trace(layers=self._experiment.layers, visit=mark_z)]

    def _add(self, slopes: Slopes, marks: _Marks) -> None:
        """Each layer's record and gradients are let go as soon as they have been read."""
        at_logits = marks.gradients.pop(("logits", 0), None)
        if at_logits is None:
            raise no_gradient(self._batch)
        slopes.add_logits(at_logits.flatten(0, -2))
        self._note_reach(marks.flow, at_logits.flatten(0, -2))
        for place, layer in enumerate(self._stream.layers):
            call, at_z = marks.calls.pop(place), marks.gradients.pop(("z", place))
            at_mlp = None if layer.mlp is None else marks.gradients.pop(("mlp", place)).flatten(0, -2)
            stream = marks.flow.streams[place].flatten(0, 1)
            try:
                with no_autocast(at_z.device):
                    slopes.add_layer(place, stream, call, self._turns[place], at_z, at_mlp)
            except NotApplicableError as reason:
                raise NotApplicableError(
                    f"Paths cannot be followed into layer {layer.layer}: {reason}."
                ) from None

    def _note_reach(self, flow: Flow, gradient: Float[Tensor, "slot d"]) -> None:
        real = flow.tokens.real.flatten().nonzero()[:, 0]
        sizes = gradient.abs().amax(1).float()[upload(real, gradient.device)]
        inputs = upload(flow.tokens.input_places.flatten()[real], gradient.device)
        self._reached.append(sizes.new_zeros(flow.tokens.apart.size).index_add_(0, inputs, sizes))

    def _effects(self, slopes: Slopes) -> Float[Tensor, "batch sender receiver"]:
        with no_autocast(self._experiment.host.device):
            return slopes.effects()

    def _finished(self, clean: Baseline, effects: Float[Tensor, "batch sender receiver"]) -> Estimates:
        # A gradient that overflowed further down shows only in the effects.
        is_flat = flat_inputs(self._batch, [*self._reached, effects.sum((1, 2)).abs().float()])
        return Estimates(clean, self._source_metric(clean).detach(), effects, is_flat & clean.has_value)
