"""Runs one batch's conditions while doing only what their edits can change.

There are three shortcuts, and each includes the one before. `checking.py` finds which of them a model allows.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.data.running import run_batch
from headwalk.edits.applier import Applier
from headwalk.hosts import Host
from headwalk.hosts.attachment import Attachment
from headwalk.hosts.past import Past
from headwalk.studies.conditions.comparing import float_tensors
from headwalk.studies.conditions.handover import Catcher, Handover
from headwalk.studies.conditions.replay import Replay, first_tensor
from headwalk.studies.conditions.stacking import Stacker, has_a_row_for_each_input
from headwalk.studies.metrics.reading import Reading
from headwalk.studies.metrics.unembedding import columns_of, read_output
from headwalk.tap import ForwardStopped, Sublayer
from headwalk.tap.stand_ins import standing_in

_LEAST_BUDGET = 2**28
_SHARE_OF_THE_WEIGHTS = 1 / 8
_SHARE_OF_A_GPU = 1 / 32
# A stop loses the conditions that were running together.
_MOST_AT_ONCE = 32
# Edits at these points change a layer's q, k and v.
_ON_STATES = {"residual", "x"}
# Edits at these act inside the block, but may act outside its attention module.
_ROUND_THE_LAYER = {"residual", "output"}


class Shortcut(IntEnum):
    NONE = 0
    # Start at the first edited block.
    EARLIER_BLOCKS = 1
    # After the last edited layer, run several conditions in one batch.
    STACKING = 2
    # And there, start at the first changed token.
    EARLIER_TOKENS = 3


def memory_budget(host: Host) -> float:
    """In bytes, for each of three things: the blocks' outputs, the earlier tokens, and the conditions that wait."""
    budget = max(_LEAST_BUDGET, _SHARE_OF_THE_WEIGHTS * sum(own.nbytes for own in host.module.parameters()))
    if host.device.type == "cuda":
        return max(budget, _SHARE_OF_A_GPU * torch.cuda.get_device_properties(host.device).total_memory)
    return budget


def _as_it_is(picked: Any) -> Any:
    return picked


def handover_layer(host: Host, applier: Applier) -> Sublayer | None:
    """The first sublayer whose attention's output and whose block's input hold all that the edits do."""
    order = {sublayer.key: index for index, sublayer in enumerate(host.sublayers)}
    last = max(
        order.get(sublayer.key, len(order)) + bool(plan.points & _ROUND_THE_LAYER)
        for plan in applier.plans
        for sublayer in plan.sublayers
    )
    return host.sublayers[last] if last < len(order) else None


class Shortcuts:
    """Making it runs the batch once, unedited, and keeps what the conditions start from.

    Attributes:
        clean: What the metric reads in that run.
        replay: Its blocks' outputs.
        furthest: The furthest that this batch, its metric and the model's structure allow.
    """

    def __init__(self, host: Host, batch: Batch, reading: Reading) -> None:
        self.host = host
        self.batch = batch
        self.reading = reading
        self._projections: dict[Any, Tensor] = {}
        self._unedited: Handover | None = None
        self._budget = memory_budget(host)
        self._past = Past() if self._may_keep_a_past() else None
        try:
            self.clean = self._record()
        except Exception:
            if self._past is None:
                raise
            # Its cache is of another kind, as in a hybrid model.
            self._past = None
            self.clean = self._record()
        self.furthest = self._furthest()

    def _may_keep_a_past(self) -> bool:
        host = self.host
        payload = self.batch.payload
        is_text = has_a_row_for_each_input(self.batch) and "input_ids" in payload
        if not (is_text and payload.keys() <= {"input_ids", "attention_mask"} and host.takes_a_past):
            return False
        # Keys and values may be views of one tensor that holds the queries too.
        features = 3 * sum(host.sizes(sublayer).width for sublayer in host.sublayers)
        return (
            payload["input_ids"].numel() * features * next(host.module.parameters()).itemsize <= self._budget
        )

    def _record(self) -> Any:
        host = self.host
        batch = self.batch
        if self._past is not None:
            batch = replace(batch, payload=host.going_on_from(self._past, batch.on(host.device)))
        self.replay = Replay((s.block for s in host.sublayers), self._budget)
        with standing_in(self.replay.recording()):
            return read_output(host, self.reading, partial(run_batch, host, batch, None))

    def _furthest(self) -> Shortcut:
        if not self.replay.is_usable:
            return Shortcut.NONE
        slots = self.reading.slots
        sublayers = self.host.sublayers
        is_one_line = len(sublayers) == len(self.replay.outputs) and len({s.stack for s in sublayers}) == 1
        is_by_row = isinstance(self.clean, Tensor) and (
            slots is not None or len(self.clean) == self.batch.size
        )
        if not (is_one_line and is_by_row and has_a_row_for_each_input(self.batch)):
            return Shortcut.EARLIER_BLOCKS
        if self._past is None or len(self._past.by_layer) != len(sublayers):
            return Shortcut.STACKING
        read_along = self.clean.shape[:-1] if slots is None else slots.shape
        is_by_token = read_along == self.batch.payload["input_ids"].shape
        return Shortcut.EARLIER_TOKENS if is_by_token else Shortcut.STACKING

    @property
    def conditions_at_once(self) -> int:
        """Each waits with a handover, and then with what the metric reads."""
        largest = max(first_tensor(output).nbytes for output in self.replay.outputs.values())
        each = 2 * largest + sum(table.nbytes for table in float_tensors(self.clean))
        return int(max(1, min(self._budget // each, _MOST_AT_ONCE)))

    def skipping_to(
        self, sublayers: Sequence[Sublayer]
    ) -> tuple[AbstractContextManager[Any], list[Sublayer]]:
        """What makes a call start at the first of these, and the sublayers that then run."""
        stand_ins = self.replay.skipping_to(sublayer.block for sublayer in sublayers)
        return standing_in(stand_ins), [s for s in self.host.sublayers if s.block not in stand_ins]

    def run(self, appliers: Sequence[Applier], shortcut: Shortcut) -> list[Callable[[], Any]]:
        """For each, a function that gives what the metric reads. They must have the same `handover_layer`."""
        last = handover_layer(self.host, appliers[0]) if shortcut >= Shortcut.STACKING else None
        is_new = last is not None and (self._unedited is None or self._unedited.sublayer is not last)
        if is_new:
            self._projections = {}
            caught = self._run_until(last, None)
            self._unedited = caught if isinstance(caught, Handover) else None
        found = [self._run_until(self._unedited and last, applier) for applier in appliers]
        handovers = [each for each in found if isinstance(each, Handover)]
        finished = iter(self._finish(handovers, shortcut, is_new) if handovers else ())
        return [next(finished) if isinstance(each, Handover) else partial(_as_it_is, each) for each in found]

    def unedited_from_last_block(self) -> Any:
        return self._run_until(None, None)

    def _run_until(self, last: Sublayer | None, applier: Applier | None) -> Any:
        """The handover at `last`. Where there is none, the run goes to its end and gives what the metric reads.

        With no edits, it starts as late as it can.
        """
        host = self.host
        edited = [last or host.sublayers[-1]] if applier is None else list(applier.sublayers.values())
        skipping, running = self.skipping_to(edited)
        plans = () if applier is None else applier.plans
        has_own_input = running[0] is not last or any(plan.points & _ON_STATES for plan in plans)
        catcher = None if last is None else Catcher(last, {} if has_own_input else self._projections)
        editing = nullcontext() if applier is None else Attachment(host, applier)
        with editing, skipping, standing_in(catcher.stand_ins() if catcher else {}), suppress(ForwardStopped):
            return read_output(host, self.reading, partial(run_batch, host, self.batch, None))
        return catcher and catcher.handover

    def _finish(
        self, handovers: list[Handover], shortcut: Shortcut, checks: bool
    ) -> list[Callable[[], Tensor]]:
        assert self._unedited is not None
        stacker = Stacker(self.host, self.batch, self.reading, self.replay, self.clean)
        if shortcut == Shortcut.EARLIER_TOKENS:
            stacker = replace(stacker, past=self._past, columns=columns_of(self.host, self.reading))
        if stacker.past is not None and self.reading.slots is None:
            # A user's metric may read any logit.
            every_slot = torch.ones(self.clean.shape[:2], dtype=torch.bool, device="cpu")
            reading = replace(self.reading, slots=every_slot)
            stacker = replace(stacker, reading=reading, clean=self.clean.flatten(0, 1))
        return [
            partial(self._in_shape, picked) for picked in stacker.finish(handovers, self._unedited, checks)
        ]

    def _in_shape(self, picked: Callable[[], Tensor]) -> Tensor:
        return picked().view_as(self.clean)
