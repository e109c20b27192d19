"""`TrainingMonitor`: attention statistics in the logs of transformers' `Trainer`.

On a measured step the callback opens a probe before the step and closes it after. A failure of headwalk's must not end
a training run, so that probe's meter keeps its first error instead of raising it.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, SupportsIndex

import torch
import torch.distributed as dist

from headwalk._typing import Indices, checked
from headwalk.api.meter import Meter
from headwalk.api.watch import Probe, row_limit
from headwalk.errors import HeadwalkError, InputError, UnsupportedModelError, warn
from headwalk.hosts import find_host
from headwalk.record import whole_numbers
from headwalk.results import Report
from headwalk.results.series import Series, series
from headwalk.run.processes import Group
from headwalk.stats.logits import MaxLogit
from headwalk.stats.sinks import Sinks
from headwalk.tap import Forward

# Each logged key, and how its layers and heads become one number.
_LOGGED = {"first_token_sink_rate": "mean", "sink_rate": "max", "entropy": "mean", "max_logit": "max"}


class _StepMeter(Meter):
    """Measures only training calls, and keeps an error of its own from ending them."""

    failure: HeadwalkError | None = None

    @property
    def is_in_scope(self) -> bool:
        # A step may also generate, or run a reference model.
        return super().is_in_scope and self.failure is None and torch.is_grad_enabled()

    def outlives(self, error: HeadwalkError) -> bool:
        self.failure = self.failure or error
        return True

    def _unless_failed(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            if self.failure is None:
                work(*arguments)
        except HeadwalkError as error:
            self.outlives(error)

    def begin(self, forward: Forward) -> None:
        self._unless_failed(super().begin, forward)

    def observe_layers(self, *arguments: Any) -> None:
        self._unless_failed(super().observe_layers, *arguments)

    def complete(self, forward: Forward) -> None:
        self._unless_failed(super().complete, forward)


def _outcome(probe: Probe) -> Report | str:
    """The report, or why there is none."""
    assert isinstance(probe._meter, _StepMeter)
    try:
        return probe.report() if probe._meter.failure is None else str(probe._meter.failure)
    except HeadwalkError as error:
        return str(error)


def _calling_trainer() -> Any:
    """A callback is not given its Trainer, and only that can log to the callbacks that report."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if hasattr(caller, "callback_handler") and hasattr(caller, "log"):
            return caller
        frame = frame.f_back
    raise InputError("TrainingMonitor is a callback for transformers' Trainer. Pass it in callbacks=[...].")


class TrainingMonitor:
    """A callback for transformers' `Trainer`. Every `every` steps it measures that step's own batches.

    It logs `attention/first_token_sink_rate` and `attention/entropy` (means over heads), and `attention/sink_rate` and
    `attention/max_logit` (maxima), to whatever the Trainer reports to. On other steps nothing is attached. A step
    that cannot be measured, as when an activation is not finite, is logged as NaN with a warning.

    Args:
        every: In optimiser steps. With `logging_first_step`, step 1 is measured too.
        layers: The model's own layer numbers. `None` is all.
        threshold: As for `Sinks`.
        max_rows: As for `watch`. The maximum logit stays exact.

    Attributes:
        reports: Each measured step's `Report`, of all processes' batches, or `None` if it was NaN.
    """

    @checked
    def __init__(
        self,
        every: SupportsIndex = 100,
        *,
        layers: Indices | None = None,
        threshold: float | None = None,
        max_rows: SupportsIndex | None = None,
    ) -> None:
        if every.__index__() < 1:
            raise InputError(f"every is a number of steps, at least 1, not {every}.")
        self._every = every.__index__()
        self._max_rows = row_limit(max_rows)
        self._layers = None if layers is None else whole_numbers(layers, "layers")
        self._stats = [Sinks(threshold=threshold), MaxLogit()]
        self._probe: Probe | None = None
        self._attached = ExitStack()
        self._failures: set[str] = set()
        self.reports: dict[int, Report | None] = {}

    def series(self) -> Series:
        """The reports so far, by step, layer and head."""
        return series(self.reports)

    def __getattr__(self, event: str) -> Callable[..., None]:
        # Subclassing TrainerCallback for its empty methods would import transformers along with headwalk.
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *arguments, **named: None

    def _new_probe(self, model: Any) -> Probe:
        return Probe(find_host(model), self._stats, self._layers, max_rows=self._max_rows, meter=_StepMeter)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._attached.close()
        self._probe = None
        if args.torch_compile:
            raise UnsupportedModelError(
                "torch.compile can skip hooks, so TrainingMonitor needs torch_compile=False."
            )
        if args.n_gpu > 1:
            raise UnsupportedModelError(
                "With several GPUs in one process, Trainer runs copies of the model that TrainingMonitor cannot see. "
                "Start one process for each GPU, with torchrun."
            )
        # What cannot work should fail now, and not hours into the run.
        _calling_trainer()
        self._new_probe(model)
        self.reports = {step: report for step, report in self.reports.items() if step <= state.global_step}

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        step = state.global_step + 1
        if self._probe is None and (step % self._every == 0 or (step == 1 and args.logging_first_step)):
            self._probe = self._new_probe(model)
            self._attached.enter_context(self._probe)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        probe = self._probe
        if probe is None:
            return
        self._probe = None
        self._attached.close()
        # The processes of a tensor-parallel model have all measured the same batches.
        sharding = probe._host.sharding
        is_repeat = sharding is not None and sharding.is_tensor_parallel and sharding.group.rank() > 0
        own = None if is_repeat else _outcome(probe)
        report = self.reports[state.global_step] = self._of_all_processes(own, state.global_step)
        logs = {
            f"attention/{key}": math.nan if report is None else float(getattr(report[key], over_heads)())
            for key, over_heads in _LOGGED.items()
        }
        # Logging clears the flag that asks for this step's loss to be logged.
        should_log = control.should_log
        _calling_trainer().log(logs)
        control.should_log = should_log

    def on_train_end(self, *arguments: Any, **named: Any) -> None:
        self._attached.close()
        self._probe = None

    def _of_all_processes(self, own: Report | str | None, step: int) -> Report | None:
        outcomes: list[Any] = [own]
        if dist.is_available() and dist.is_initialized():
            outcomes = [None] * Group.launched().size
            dist.all_gather_object(outcomes, own)
            outcomes = [outcome for outcome in outcomes if outcome is not None]
        failure = next((outcome for outcome in outcomes if isinstance(outcome, str)), None)
        if failure is None:
            try:
                # A sampler repeats inputs to fill the last batches, and a process may have hooks of its own.
                return Report.merge(*outcomes, allow_different_models=True, allow_shared_inputs=True)
            except HeadwalkError as error:
                failure = str(error)
        if failure not in self._failures:
            self._failures.add(failure)
            warn(f"Attention statistics are NaN at step {step}, and training goes on. {failure}")
        return None
