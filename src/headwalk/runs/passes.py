"""One process's pass over the batches of a `profile` run, and the merging of all the processes' passes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

from headwalk.errors import HeadwalkError, InputError
from headwalk.hosts import Host
from headwalk.hosts.base import weights_checksum
from headwalk.hosts.clients import ForwardStopped
from headwalk.inputs.batches import Batch
from headwalk.inputs.running import run_batch
from headwalk.runs.checkpoints import Checkpoint
from headwalk.runs.distributed import Group
from headwalk.runs.meter import Meter
from headwalk.runs.progress import Progress


class Pass:
    """Every process forms the same batches, and runs every nth. So each input counts once."""

    def __init__(self, host: Host, meter: Meter, group: Group, checkpoint: Checkpoint | None) -> None:
        self._host, self._meter, self._group, self._checkpoint = host, meter, group, checkpoint
        self._is_compared = checkpoint is not None or group.size > 1
        self.progress = Progress(run=self._describe() if self._is_compared else {})

    def _describe(self) -> dict[str, Any]:
        host, meter = self._host, self._meter
        return {
            "model": [host.name, host.convention(), weights_checksum(host.module)],
            "layers": [site.layer for site in meter.sites.values()],
            "statistics": [repr(stat) for stat in meter.stats],
            "per-input setting": meter.per_input,
            "edits": host.edits_in_force(),
        }

    def run(self, batches: Iterable[Batch], forward: Callable[[Any, Any], Any] | None) -> None:
        meter, checkpoint = self._meter, self._checkpoint
        if checkpoint is not None and (saved := checkpoint.read(self.progress.run)) is not None:
            meter.restore(saved)
            batches = self._after(saved, iter(batches), checkpoint)
        try:
            for batch in batches:
                if self._group.owns(self.progress.batches):
                    self._measure(batch, forward)
                # One assignment, so that Ctrl-C leaves either all of a batch or none of it.
                self.progress = replace(
                    self.progress,
                    totals=meter.current_totals(),
                    skipped=dict(meter.skipped),
                    notes=tuple(meter.notes),
                    batches=self.progress.batches + 1,
                    checksum=batch.checksum(self.progress.checksum) if self._is_compared else 0,
                )
                if checkpoint is not None:
                    checkpoint.write(self.progress, only_if_due=True)
        finally:
            if checkpoint is not None and self.progress.batches:
                checkpoint.write(self.progress)

    def _after(self, saved: Progress, batches: Any, checkpoint: Checkpoint) -> Iterable[Batch]:
        checksum = 0
        for _, batch in zip(range(saved.batches), batches, strict=False):
            checksum = batch.checksum(checksum)
        if checksum != saved.checksum:
            raise checkpoint.foreign("inputs or their batching")
        self.progress = saved
        return batches

    def _measure(self, batch: Batch, forward: Callable[[Any, Any], Any] | None) -> None:
        meter = self._meter
        if batch.numbers is None and meter.per_input and self._group.size > 1:
            raise InputError(
                "Across processes, per_input needs batches whose size can be read: dicts of tensors."
            )
        meter.next_numbers, unfinished = batch.numbers, meter.unfinished_calls
        with suppress(ForwardStopped):
            run_batch(self._host, batch, forward)
        if meter.unfinished_calls > unfinished:
            raise InputError(f"forward= ended before layers {meter.unfinished_layers} ran. Pass layers=.")

    def merge(self, exchange: Callable[[Any], list[Any]], stop: BaseException | None) -> BaseException | None:
        """Give the meter every process's totals. Returns what ended the run early, here or elsewhere."""
        if self._group.size == 1:
            self._meter.restore(self.progress)
            return stop
        reason = (
            None
            if stop is None
            else ""
            if isinstance(stop, KeyboardInterrupt)
            else f"{type(stop).__name__}: {stop}"
        )
        contents, reasons = zip(*exchange((self.progress.to_bytes(), reason)), strict=True)
        parts = [Progress.from_bytes(content, "A process's result") for content in contents]
        self._meter.restore(Progress())
        if name := next(filter(None, (part.difference(parts[0].run) for part in parts)), None):
            return InputError(f"The processes differ in their {name}. Each must make the same call.")
        if (
            all(reason is None for reason in reasons)
            and len({(part.batches, part.checksum) for part in parts}) > 1
        ):
            return InputError(
                "The processes were given different inputs. Give each of them all the inputs, in the same order, "
                "with no DistributedSampler or shuffling; headwalk splits them."
            )
        skipped = {place: why for part in parts for place, why in part.skipped.items()}
        notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
        self._meter.restore(Progress(reduce(add, (part.totals for part in parts)), skipped, notes))
        failed = [
            HeadwalkError(f"Process {rank} stopped. {reason}")
            for rank, reason in enumerate(reasons)
            if reason
        ]
        return stop or next(iter(failed), KeyboardInterrupt() if "" in reasons else None)
