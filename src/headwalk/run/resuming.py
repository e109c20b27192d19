"""Takes a run to where its checkpoint left off, and makes sure on the way that it is the same run.

The model and the arguments were compared when the checkpoint was read. What is left is to compare the inputs, by their
digest, and the numbers, by running one finished batch again.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice

import torch

from headwalk.data.batches import Batch
from headwalk.record.facts import values_of
from headwalk.run.accumulator import Totals
from headwalk.run.checkpoints import Checkpoint
from headwalk.run.old_checkpoints import old_digest
from headwalk.run.rerun_check import Readings
from headwalk.run.state import FORMAT_VERSION, Pass

_INPUTS = "inputs or their batching"


class Resuming:
    """One saved pass. Once its methods have been called in order, the run goes on from `progress`."""

    def __init__(self, checkpoint: Checkpoint, saved: Pass, version: int) -> None:
        self.progress = saved
        self._checkpoint = checkpoint
        self._version = version
        self._to_repeat: Batch | None = None

    def skip_finished(self, batches: Iterator[Batch]) -> int:
        """Returns how many inputs they held."""
        saved = self.progress
        seen = Pass()
        as_saved = ""
        inputs = 0
        for batch in islice(batches, saved.batches):
            if saved.readings is not None and saved.readings.batch == seen.batches:
                self._to_repeat = batch
            seen = seen.past(batch.digest())
            is_old = self._version != FORMAT_VERSION
            as_saved = old_digest(as_saved, batch, self._version) if is_old else seen.digest
            inputs += batch.size
        if as_saved != saved.digest:
            raise self._checkpoint.foreign(_INPUTS)
        self.progress = replace(saved, digest=seen.digest)
        return inputs

    def check_begun(self, batches: Iterator[Batch], sizes: list[tuple[int, int | None]]) -> Iterator[Batch]:
        """Any half-finished batch must be the next one. Returns the batches, with that one still among them."""
        saved = self.progress
        if saved.open_batch is None:
            return batches
        following = list(islice(batches, 1))
        if following and following[0].digest() == saved.open_batch.digest:
            self._to_repeat = self._to_repeat or following[0]
        elif tuple(sizes) == saved.sizes:
            raise self._checkpoint.foreign(_INPUTS)
        else:
            # At the new size it is another batch, so it begins again.
            readings = None if self._to_repeat is None else saved.readings
            self.progress = replace(saved, open_batch=None, readings=readings)
        return chain(following, batches)

    def check_numbers(self, repeat: Callable[[Batch], Totals], device: torch.device) -> None:
        saved = self.progress
        if self._to_repeat is None or saved.readings is None:
            return
        again = repeat(self._to_repeat)
        now = Readings.of(again, 0, device)
        known = saved.totals.facts
        if saved.open_batch is not None:
            known |= saved.open_batch.totals.facts
        if dtypes := values_of("dtype", again.facts - known):
            changed = {f"result, in dtype {dtype}" for dtype in dtypes}
        elif changed := saved.readings.differences(now, again):
            # A key that differs from one run to the next, as under a random mask, shows nothing.
            changed -= now.differences(Readings.of(repeat(self._to_repeat), 0, device), again)
        if changed:
            raise self._checkpoint.foreign(
                f"numbers. A finished batch now gives another {min(changed)}, as after a change of "
                "autocast, of forward=, of the metric or of what a hook does"
            )
