"""The one loop over a data set, behind `profile` and every experiment.

A `Loop` makes the batches and calls a step on each. The step writes what it finds on a `Sheet`, and may leave
conditions there, which the run then does one by one. The sheets add up to the run's `Totals`, and the result is built
from those alone. That is why every run can be stopped, resumed and shared among processes in the same way.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Annotated, Any, TypedDict, TypeVar

from tqdm.auto import tqdm

from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import inference
from headwalk.errors import InputError, noting
from headwalk.files import PathLike
from headwalk.hosts import Host
from headwalk.run.accumulator import Totals
from headwalk.run.checkpoints import Checkpoint, reserved
from headwalk.run.identity import run_identity
from headwalk.run.processes import Exchange, Group, Peers, gathered
from headwalk.run.rerun_check import Readings
from headwalk.run.resuming import Resuming
from headwalk.run.sheet import Sheet
from headwalk.run.state import FORMAT_VERSION, OpenBatch, Pass, RunState
from headwalk.signals import shielded, signals_raise

R = TypeVar("R")
Step = Callable[[Batch, Sheet], None]
NextStep = Callable[[Totals], Step | None]


class RunOptions(TypedDict, total=False):
    """What every run takes, each with its default. `profile` documents them."""

    tokenizer: Annotated[Any, None]
    batch_size: Annotated[int | None, None]
    max_length: Annotated[int | None, None]
    bos: Annotated[bool | None, None]
    forward: Annotated[Callable[[Any, Any], Any] | None, None]
    progress: Annotated[bool, True]
    distributed: Annotated[bool, False]
    checkpoint: Annotated[PathLike | None, None]
    checkpoint_seconds: Annotated[float, 60.0]


def batcher_for(host: Host, inputs: Any, options: RunOptions, also: Host | None = None) -> Batcher:
    return Batcher(
        host,
        inputs,
        options["tokenizer"],
        options["batch_size"],
        options["max_length"],
        options["bos"],
        opaque_allowed=options["forward"] is not None,
        also=also,
    )


class Loop:
    """One call of `profile` or of an experiment. A subclass says what identifies it, and may make its own batches."""

    def __init__(self, name: str, host: Host, batcher: Batcher, options: RunOptions) -> None:
        self.name = name
        self.host = host
        self.batcher = batcher
        self.forward = options["forward"]
        # Whether the result that is being built lacks some of the work.
        self.interrupted = True
        # This process's inputs that the pass has yet to finish, or 0 where their number is not known.
        self.inputs_ahead = 0
        self._peers = Peers.of(batcher.hosts, options["distributed"])
        self._group = Group.launched() if options["distributed"] and self._peers.group is None else Group()
        self._shows_progress = options["progress"] and self._group.rank == 0 and self._peers.is_first
        self._checkpoint: Checkpoint | None = None
        if options["checkpoint"] is not None:
            self._checkpoint = Checkpoint(
                options["checkpoint"], self._group, options["checkpoint_seconds"], self._peers
            )
        # Digests cost time, and only a checkpoint or another process would read them.
        self.is_compared = self._checkpoint is not None or self._group.size > 1
        self._batch_size = options["batch_size"]
        # From which batch on each size holds, in the pass that is running.
        self.sizes = [(0, self._batch_size)]
        self._model_identity = run_identity(host) if self.is_compared else {}
        # Each warning once, in order. One that every batch repeats must not pile up.
        self._notes: dict[str, None] = {}
        # This process's passes so far, and those in its checkpoint that it has yet to reach.
        self._passes: list[Pass] = []
        self._saved: list[Pass] = []
        self._saved_version = FORMAT_VERSION
        # All processes' passes, as of their last exchange. None where there is one process.
        self._gathered: list[Pass] | None = None

    def identity(self) -> dict[str, Any]:
        """What, beside the model and the inputs, makes this run differ from another. It must survive JSON."""
        raise NotImplementedError

    def batches(self) -> Iterable[Batch]:
        self.batcher.sizes = self.sizes
        return self.batcher.batches()

    def resume(self, totals: Totals) -> None:
        """The next batch follows these totals, and not the batches that this process has seen."""

    def totals(self, whole_batches: bool = False) -> Totals:
        passes = self._passes if self._gathered is None else self._gathered
        parts = [each.totals for each in passes]
        if not whole_batches:
            parts += [each.open_batch.totals for each in passes if each.open_batch is not None]
        return reduce(add, parts, Totals()) + Totals(notes=tuple(self._notes))

    def result(self, step: Step, build: Callable[[Totals], R], then: Iterable[NextStep] = ()) -> R:
        """Call `step` on every batch in eval mode, and `build` on the totals.

        Each of `then` is given the totals so far, and may give the step of another pass. Whatever stops the run, be it
        an error, Ctrl-C or a scheduler's signal, is raised with what had finished as its `partial_report`.
        """
        kept: R | None = None

        def built() -> R:
            totals = self.totals()
            result = build(totals)
            if hasattr(result, "_keep_note"):
                for note in totals.notes:
                    result._keep_note(note)
            return result

        @shielded
        def salvage(error: BaseException) -> None:
            nonlocal kept
            if not self.interrupted and isinstance(error, Exception):
                # Building the result is what failed.
                kept = getattr(error, "partial_report", None)
                return
            with suppress(Exception):
                kept = None if self.totals().is_empty else built()

        with signals_raise():
            try:
                self._run_passes(step, then)
                self.interrupted = False
                return built()
            except BaseException as error:
                try:
                    salvage(error)
                except (KeyboardInterrupt, SystemExit) as later:
                    # A launcher passes on a second signal just after the first.
                    _carry(later, kept)
                    raise
                _carry(error, kept)
                raise

    def _run_passes(self, step: Step, then: Iterable[NextStep]) -> None:
        with (
            inference(self.host),
            noting(self._notes.setdefault),
            self._group.connected() as exchange,
            ExitStack() as locks,
        ):
            with self._together(exchange):
                self._open_checkpoint(locks, exchange)
                self._run_pass(step)
            for next_step in then:
                if (later := next_step(self.totals())) is not None:
                    with self._together(exchange):
                        self._run_pass(later)

    @contextmanager
    def _together(self, exchange: Exchange) -> Iterator[None]:
        """After this process's share, take in the others'. If one of them stops, all raise."""
        if self._group.size == 1:
            yield
            return
        stop: BaseException | None = None
        try:
            yield
        except BaseException as error:
            stop = error
        states, stop = gathered(exchange, self._group.rank, self._state(self._passes), stop)
        self._gathered = [each for state in states for each in state.passes]
        if stop is not None:
            raise stop

    def _state(self, passes: list[Pass]) -> RunState:
        # Which study it is comes first, since that is the plainest difference to be told of.
        identity = {"study": self.name} | self._model_identity | self.identity()
        return RunState(identity, self.batcher.started, passes)

    def _open_checkpoint(self, locks: ExitStack, exchange: Exchange) -> None:
        started = self.batcher.started
        try:
            if self._checkpoint is not None:
                self._peers.from_first(partial(locks.enter_context, reserved(self._checkpoint.path)))
                if (saved := self._checkpoint.read(self._state([]).identity)) is not None:
                    self._saved, self._saved_version = saved.passes, saved.version
                    started = saved.started or started
        finally:
            # A chat template may print the time, so every part of a run takes it from when the run began.
            self.batcher.started = self._peers.from_first(lambda: min(exchange(started)))

    def _run_pass(self, step: Step) -> None:
        saved = self._saved[0] if self._saved else Pass()
        # One process may go on at another batch size, as after running out of memory.
        self.sizes = saved.sizes_then(self._batch_size) if self._group.size == 1 else [(0, self._batch_size)]
        every_batch = self.batches()
        size = sum(batch.size for batch in every_batch) if isinstance(every_batch, Sized) else None
        batches = self._peers.in_step(every_batch)
        gone_by = 0
        with tqdm(total=size, desc="headwalk", unit="input", disable=not self._shows_progress) as bar:
            if self._checkpoint is not None and self._saved:
                resuming = Resuming(self._checkpoint, saved, self._saved_version)
                gone_by = resuming.skip_finished(batches)
                bar.update(gone_by)
                batches = resuming.check_begun(batches, self.sizes)
                resuming.check_numbers(partial(self._repeated, step, saved), self.host.device)
                saved = resuming.progress
                self.resume(saved.totals)
            self._passes.append(replace(saved, sizes=tuple(self.sizes)))
            del self._saved[:1]
            try:
                for batch in batches:
                    # A later pass rested on this one's totals, which now change.
                    self._saved.clear()
                    self.inputs_ahead = 0 if size is None else (size - gone_by) // self._group.size
                    self._add(batch, step, bar)
                    gone_by += batch.size
            finally:
                self._save()

    def _add(self, batch: Batch, step: Step, bar: tqdm) -> None:
        before = self._passes[-1]
        own_digest = batch.digest() if self.is_compared else ""
        inputs_before = bar.n
        if not self._group.owns(before.batches):
            self._advance(before.past(own_digest))
            bar.update(batch.size)
            return

        sheet = Sheet(batch.numbers, before.next_number, is_first=before.batches == 0)
        step(batch, sheet)
        self._require_numbers(batch, sheet)
        done = 0
        if before.open_batch is not None:
            sheet.take_over(before.open_batch.totals)
            done = before.open_batch.conditions
        for count, condition in enumerate(sheet.conditions[done:], done + 1):
            condition()
            totals = self._totals_of(sheet)
            self._advance(
                replace(self._with_readings(totals), open_batch=OpenBatch(own_digest, count, totals))
            )
            bar.update(inputs_before + batch.size * count // len(sheet.conditions) - bar.n)

        totals = self._totals_of(sheet)
        after = self._with_readings(totals).past(own_digest)
        next_number = int(totals.numbers[-1]) + 1 if sheet.values else before.next_number
        self._advance(replace(after, totals=before.totals + totals, open_batch=None, next_number=next_number))
        bar.update(inputs_before + batch.size - bar.n)

    def _totals_of(self, sheet: Sheet) -> Totals:
        """With this process's warnings, which a later or another process could not repeat."""
        return replace(sheet.totals(), notes=tuple(self._notes))

    def _require_numbers(self, batch: Batch, sheet: Sheet) -> None:
        if self._group.size == 1 or not (sheet.values or sheet.statistics.rows or sheet.statistics.examples):
            return
        if batch.numbers is None or any(len(values) != batch.size for values in sheet.values.values()):
            raise InputError(
                "Across processes, experiments, per_input and examples need batches whose size can be read: dicts of "
                "tensors."
            )

    def _advance(self, progress: Pass) -> None:
        self._passes[-1] = progress
        if self._checkpoint is not None and self._checkpoint.is_due:
            self._save()

    @shielded
    def _save(self) -> None:
        first = self._passes[0]
        if self._checkpoint is not None and (first.batches or first.open_batch):
            self._checkpoint.write(self._state(self._passes + self._saved))

    def _with_readings(self, totals: Totals) -> Pass:
        progress = self._passes[-1]
        known = progress.readings
        if self._checkpoint is None or (known and max(totals.lengths, default=0) <= known.length):
            return progress
        return replace(progress, readings=Readings.of(totals, progress.batches, self.host.device))

    def _repeated(self, step: Step, saved: Pass, batch: Batch) -> Totals:
        """A finished batch's totals once more, as far as its first condition."""
        self.resume(Totals(skipped=saved.totals.skipped))
        sheet = Sheet(batch.numbers)
        step(batch, sheet)
        if sheet.conditions:
            sheet.conditions[0]()
        return sheet.totals()


def _carry(error: BaseException, kept: object) -> None:
    vars(error)["partial_report"] = kept
    if kept is not None and isinstance(error, KeyboardInterrupt):
        error.add_note("What had finished is this exception's partial_report: sys.last_value.partial_report.")
