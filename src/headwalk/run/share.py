"""One process's share of a `profile` run, its checkpoints, and the merging of all the shares."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import reduce
from itertools import islice
from operator import add
from typing import Any

from headwalk.api.watch import Probe
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import run_batch
from headwalk.errors import FileError, HeadwalkError, InputError
from headwalk.hosts.base import weights_checksum
from headwalk.record.fingerprints import digest
from headwalk.results import Report
from headwalk.run.accumulator import Totals
from headwalk.run.checkpoints import Checkpoint
from headwalk.run.identity import model_settings, users_hooks
from headwalk.run.locks import reserved
from headwalk.run.processes import Group
from headwalk.run.rerun_check import Witness
from headwalk.run.state import Progress
from headwalk.signals import shielded
from headwalk.stats.measurement import values_of
from headwalk.tap import ForwardStopped

_STATISTICS_SETTINGS = "statistics' settings"


def _passed(progress: Progress, batch: Batch) -> Progress:
    contents = digest(f"{progress.contents} {batch.description()}")
    return replace(
        progress, batches=progress.batches + 1, checksum=batch.checksum(progress.checksum), contents=contents
    )


class Shard:
    """One process's share of a `profile` run. Every process forms the same batches, and runs every nth.

    `run` goes round the batch loop: it resumes from any checkpoint, lets the loop call `add` on each batch, saves,
    and merges the processes' totals. `report` then gives the result.
    """

    def __init__(
        self,
        probe: Probe,
        forward: Callable[[Any, Any], Any] | None,
        group: Group | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.probe, self._host, self._meter, self._forward = probe, probe._host, probe._meter, forward
        self._group, self._checkpoint = group or Group(), checkpoint
        self._is_compared = checkpoint is not None or self._group.size > 1
        self.progress = Progress(run=self._describe() if self._is_compared else {})
        if forward is None:
            self._meter.stops_after = list(self._meter.sublayers.values())[-1].stack

    def _describe(self) -> dict[str, Any]:
        host, meter = self._host, self._meter
        return {
            "convention": host.convention(),
            "weights": weights_checksum(host.module),
            "model settings": model_settings(host),
            "hooks": users_hooks(host.module),
            "layers": [sublayer.layer for sublayer in meter.sublayers.values()],
            "statistics": [repr(stat) for stat in meter.stats],
            _STATISTICS_SETTINGS: self.probe._settings.current(),
            "per-input setting": meter.per_input,
            "max_rows": meter.max_rows,
            "examples": meter.examples,
            "edits": host.edits_in_force(),
        }

    def run(self, batches: Iterator[Batch], batcher: Batcher, loop: Callable[[], None]) -> None:
        stop: BaseException | None = None
        with self._group.connected() as exchange, ExitStack() as locks:
            try:
                saved = None
                try:
                    if self._checkpoint is not None:
                        locks.enter_context(reserved(self._checkpoint.path))
                        saved = self._checkpoint.read(self.progress.run)
                finally:
                    # A chat template may print the time, so every part of a run takes it from when the run began.
                    batcher.started = min(exchange((saved and saved.started) or batcher.started))
                with self.probe:
                    self._start(saved, batches, batcher)
                    try:
                        loop()
                    finally:
                        self._save()
            except BaseException as error:
                # The other processes are waiting to hear from this one.
                stop = error
            stop = self._merge(exchange, stop)
        if stop is not None:
            raise stop

    def _start(self, saved: Progress | None, batches: Iterator[Batch], batcher: Batcher) -> None:
        """A resumed run may go on at another batch size."""
        if self._checkpoint is not None and saved is not None:
            if saved.sizes and self._group.size == 1:
                batcher.sizes = [*saved.sizes, (saved.batches, batcher.sizes[0][1])]
            self._resume(saved, batches, self._checkpoint)
        self.progress = replace(self.progress, sizes=tuple(batcher.sizes), started=batcher.started)

    def add(self, batch: Batch) -> None:
        if self._group.owns(self.progress.batches):
            self._measure(batch)
        # One assignment, so that Ctrl-C leaves either all of a batch or none of it.
        self.progress = self._after(batch)
        if self._checkpoint is not None and self._checkpoint.is_due:
            self._save()

    def _after(self, batch: Batch) -> Progress:
        meter, before, totals = self._meter, self.progress, self._meter.current_totals()
        witness = before.witness
        is_longest = witness is None or max(totals.lengths, default=0) > witness.length
        if self._checkpoint is not None and self._group.owns(before.batches) and is_longest:
            witness = Witness.between(before.totals, totals, before.batches, self._host.device)
        passed = _passed(before, batch) if self._is_compared else replace(before, batches=before.batches + 1)
        return replace(
            passed, totals=totals, skipped=dict(meter.skipped), notes=tuple(meter.notes), witness=witness
        )

    @shielded
    def _save(self) -> None:
        if self._checkpoint is None or not self.progress.batches:
            return
        run = {**self.progress.run, _STATISTICS_SETTINGS: self.probe._settings.current()}
        try:
            self._checkpoint.write(replace(self.progress, run=run))
        except FileError as error:
            # The note is saved with the result, so it names no folder.
            reason = getattr(error.__cause__, "strerror", None) or "Not a writable file"
            self._meter.note(
                f"The checkpoint {self._checkpoint.path.name} could not be written ({reason}). The run goes on, "
                "and tries again at each interval."
            )
            self.progress = replace(self.progress, notes=tuple(self._meter.notes))

    def _resume(self, saved: Progress, batches: Iterator[Batch], checkpoint: Checkpoint) -> None:
        # A run that skipped a default statistic goes on doing so, though its statistics may now have to be named.
        self._meter.optional |= bool(saved.skipped)
        seen, witnessed = Progress(), None
        for batch in islice(batches, saved.batches):
            witnessed = (
                batch if saved.witness is not None and seen.batches == saved.witness.batch else witnessed
            )
            seen = _passed(seen, batch)
        if seen.checksum != saved.checksum or saved.contents not in (None, seen.contents):
            raise checkpoint.foreign("inputs or their batching")
        if witnessed is not None and (changed := self._changes(saved, witnessed)):
            raise checkpoint.foreign(
                f"numbers. A finished batch now gives another {min(changed)}, as after a change of "
                "autocast, of forward= or of what a hook does"
            )
        self._meter.restore(saved)
        self.progress = replace(saved, run=self.progress.run, contents=seen.contents)

    def _changes(self, saved: Progress, batch: Batch) -> set[str]:
        def again() -> Witness:
            self._meter.restore(Progress())
            self._measure(batch)
            return Witness.between(Totals(), self._meter.current_totals(), 0, self._host.device)

        assert saved.witness is not None
        now = again()
        facts = self._meter.current_totals().facts - saved.totals.facts
        if dtypes := values_of("dtype", facts):
            return {f"result, in dtype {dtype}" for dtype in dtypes}
        changed = saved.witness.differences(now, saved.totals)
        # A key that differs from one run to the next, as under a random mask, shows nothing.
        return changed and changed - now.differences(again(), self._meter.current_totals())

    def report(
        self, known: dict[str, Any], notes: Iterable[str] = (), progress: Progress | None = None
    ) -> Report:
        self._meter.restore(progress or self.progress)
        for note in notes:
            self._meter.note(note)
        return self.probe._report(known)

    def _measure(self, batch: Batch) -> None:
        meter = self._meter
        if batch.numbers is None and (meter.per_input or meter.examples) and self._group.size > 1:
            raise InputError(
                "Across processes, per_input and examples need batches whose size can be read: dicts of tensors."
            )
        meter.next_numbers, unfinished = batch.numbers, meter.unfinished_calls
        with suppress(ForwardStopped):
            run_batch(self._host, batch, self._forward)
        if meter.unfinished_calls > unfinished:
            raise InputError(f"forward= ended before layers {meter.unfinished_layers} ran. Pass layers=.")

    def _merge(
        self, exchange: Callable[[Any], list[Any]], stop: BaseException | None
    ) -> BaseException | None:
        """Take in every process's totals. Returns what ended the run early, here or elsewhere."""
        if self._group.size == 1:
            return stop
        # What the others are to raise. An error goes as text, since it may not survive pickling.
        reason: BaseException | None = None
        if isinstance(stop, KeyboardInterrupt):
            reason = KeyboardInterrupt()
        elif isinstance(stop, SystemExit):
            reason = SystemExit(stop.code)
        elif stop is not None:
            reason = HeadwalkError(f"Process {self._group.rank} stopped. {type(stop).__name__}: {stop}")
        try:
            contents, reasons = zip(*exchange((self.progress.to_bytes(), reason)), strict=True)
        except HeadwalkError as lost:
            return stop or lost
        stop = stop or next(filter(None, reasons), None)
        parts = [Progress.from_bytes(content, "A process's result") for content in contents]
        self.progress = Progress()
        if name := next(filter(None, (part.difference(parts[0].run) for part in parts)), None):
            return stop or InputError(f"The processes differ in their {name}. Each must make the same call.")
        inputs = {(part.batches, part.checksum, part.contents) for part in parts}
        if len(inputs) > 1 and stop is None:
            return InputError(
                "The processes were given different inputs. Give each of them all the inputs, in the same order, "
                "with no DistributedSampler or shuffling; headwalk splits them."
            )
        skipped = {place: why for part in parts for place, why in part.skipped.items()}
        notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
        self.progress = Progress(reduce(add, (part.totals for part in parts)), skipped, notes)
        return stop
