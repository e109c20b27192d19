"""Runs one batch's conditions while doing only what their edits can change.

There are three shortcuts, and each includes the one before. Which of them a model allows is found by trying: a probe
edit is run whole, and the furthest shortcut that gives the same output is used.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from headwalk.data.batches import Batch
from headwalk.data.running import run_batch
from headwalk.edits import Edit
from headwalk.edits.applier import Applier
from headwalk.hosts import Host
from headwalk.hosts.attachment import Attachment
from headwalk.hosts.past import Past
from headwalk.record import EditTile
from headwalk.studies.conditions.handover import Catcher, Handover, differs
from headwalk.studies.conditions.replay import Replay, first_tensor
from headwalk.studies.conditions.stacking import Stacker, has_a_row_for_each_input
from headwalk.studies.metrics.reading import Reading
from headwalk.studies.metrics.unembedding import columns_of, read_output
from headwalk.tap import ForwardStopped, Sublayer
from headwalk.tap.checks import rounding
from headwalk.tap.draft import HeadOutputs
from headwalk.tap.stand_ins import standing_in

_CPU_BUDGET = 2**28
_SHARE_OF_A_GPU = 1 / 16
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


def memory_budget(device: torch.device) -> float:
    """In bytes: for the unedited blocks' outputs, and as much again for the conditions that wait to be stacked."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory * _SHARE_OF_A_GPU
    return _CPU_BUDGET


@dataclass(frozen=True, repr=False)
class _Probe(Edit):
    """Turns z round, in every input or in the first alone."""

    factor: float = -1
    inputs: int | None = None

    def z(self, z: HeadOutputs, tile: EditTile) -> HeadOutputs:
        z = z.clone()
        z[: self.inputs] *= self.factor
        return z


def _as_it_is(picked: Any) -> Any:
    return picked


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _agree(found: Any, whole: Any) -> bool:
    pairs = list(zip(_tensors(found), _tensors(whole), strict=True))
    for own, wanted in pairs:
        # A model in float32 rounds many times on the way. In half precision the last few roundings are most of it.
        eps = rounding(wanted)
        limit = eps * (8 if eps > 1e-5 else 256)
        is_huge = wanted.abs() >= torch.finfo(wanted.dtype).max / 2
        own, wanted = (table.masked_fill(is_huge, 0).float() for table in (own, wanted))
        if not (own - wanted).norm() <= limit * wanted.norm():
            return False
    return bool(pairs)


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
        furthest: The furthest that this batch, its metric and the model's structure allow.
    """

    def __init__(self, host: Host, batch: Batch, reading: Reading) -> None:
        self._host = host
        self._batch = batch
        self._reading = reading
        self._projections: dict[Any, Tensor] = {}
        self._unedited: Handover | None = None
        self._past = Past() if host.takes_a_past and self._is_plain_text else None
        try:
            self.clean = self._record()
        except Exception:
            if self._past is None:
                raise
            # Its cache is of another kind, as in a hybrid model.
            self._past = None
            self.clean = self._record()
        self.furthest = self._furthest()

    @property
    def _is_plain_text(self) -> bool:
        payload = self._batch.payload
        is_text = has_a_row_for_each_input(self._batch) and "input_ids" in payload
        return is_text and payload.keys() <= {"input_ids", "attention_mask"}

    def _record(self) -> Any:
        host = self._host
        batch = self._batch
        if self._past is not None:
            batch = replace(batch, payload=host.going_on_from(self._past, batch.on(host.device)))
        self._replay = Replay((s.block for s in host.sublayers), memory_budget(host.device))
        with standing_in(self._replay.recording()):
            return read_output(host, self._reading, partial(run_batch, host, batch, None))

    def _furthest(self) -> Shortcut:
        if not self._replay.is_usable:
            return Shortcut.NONE
        slots = self._reading.slots
        sublayers = self._host.sublayers
        is_one_line = len(sublayers) == len(self._replay.outputs) and len({s.stack for s in sublayers}) == 1
        is_by_row = isinstance(self.clean, Tensor) and (
            slots is not None or len(self.clean) == self._batch.size
        )
        if not (is_one_line and is_by_row and has_a_row_for_each_input(self._batch)):
            return Shortcut.EARLIER_BLOCKS
        if self._past is None or len(self._past.by_layer) != len(sublayers):
            return Shortcut.STACKING
        read_along = self.clean.shape[:-1] if slots is None else slots.shape
        is_by_token = read_along == self._batch.payload["input_ids"].shape
        return Shortcut.EARLIER_TOKENS if is_by_token else Shortcut.STACKING

    @property
    def bytes_for_a_condition(self) -> int:
        """A handover, and what the metric reads."""
        largest = max((first_tensor(output).nbytes for output in self._replay.outputs.values()), default=0)
        return 2 * largest + sum(table.nbytes for table in _tensors(self.clean))

    def skipping_to(
        self, sublayers: Sequence[Sublayer]
    ) -> tuple[AbstractContextManager[Any], list[Sublayer]]:
        """What makes a call start at the first of these, and the sublayers that then run."""
        stand_ins = self._replay.skipping_to(sublayer.block for sublayer in sublayers)
        return standing_in(stand_ins), [s for s in self._host.sublayers if s.block not in stand_ins]

    def run(self, appliers: Sequence[Applier], shortcut: Shortcut) -> list[Callable[[], Any]]:
        """For each, a function that gives what the metric reads. They must have the same `handover_layer`."""
        last = handover_layer(self._host, appliers[0]) if shortcut >= Shortcut.STACKING else None
        if last is not None and (self._unedited is None or self._unedited.sublayer is not last):
            self._projections = {}
            self._unedited = self._run_until(last, None)
        found = [self._run_until(last, applier) for applier in appliers]
        handovers = [each for each in found if isinstance(each, Handover)]
        finished = iter(self._finish(handovers, shortcut) if handovers else ())
        return [next(finished) if isinstance(each, Handover) else partial(_as_it_is, each) for each in found]

    def _run_until(self, last: Sublayer | None, applier: Applier | None) -> Any:
        """The handover at `last`. Where there is none, the run goes to its end and gives what the metric reads.

        With no edits, it starts as late as it can.
        """
        host = self._host
        edited = [last or host.sublayers[-1]] if applier is None else list(applier.sublayers.values())
        skipping, running = self.skipping_to(edited)
        plans = () if applier is None else applier.plans
        has_own_input = running[0] is not last or any(plan.points & _ON_STATES for plan in plans)
        catcher = None if last is None else Catcher(last, {} if has_own_input else self._projections)
        editing = nullcontext() if applier is None else Attachment(host, applier)
        with editing, skipping, standing_in(catcher.stand_ins() if catcher else {}), suppress(ForwardStopped):
            return read_output(host, self._reading, partial(run_batch, host, self._batch, None))
        return catcher and catcher.handover

    def _finish(self, handovers: list[Handover], shortcut: Shortcut) -> list[Callable[[], Tensor]]:
        assert self._unedited is not None
        stacker = Stacker(self._host, self._batch, self._reading, self._replay, self.clean)
        if shortcut == Shortcut.EARLIER_TOKENS:
            stacker = replace(stacker, past=self._past, columns=columns_of(self._host, self._reading))
        if stacker.past is not None and self._reading.slots is None:
            # A user's metric may read any logit.
            every_slot = torch.ones(self.clean.shape[:2], dtype=torch.bool, device="cpu")
            reading = replace(self._reading, slots=every_slot)
            stacker = replace(stacker, reading=reading, clean=self.clean.flatten(0, 1))
        return [partial(self._in_shape, picked) for picked in stacker.finish(handovers, self._unedited)]

    def _in_shape(self, picked: Callable[[], Tensor]) -> Tensor:
        return picked().view_as(self.clean)

    def furthest_that_agrees(self, first_edited: int, at_most: Shortcut) -> Shortcut:
        """With one whole run. The probe is on the later tokens of the first edited layer, so it meets all the rest."""
        host = self._host
        sublayer = host.sublayers[first_edited]
        # No block may need more of the earlier ones than their outputs.
        if not _agree(self._run_until(None, None), self.clean):
            return Shortcut.NONE
        shortcut = min(self.furthest, at_most)
        first_token = 0
        if shortcut == Shortcut.EARLIER_TOKENS:
            ids = self._batch.payload["input_ids"]
            first_token = (
                int(self._batch.payload.get("attention_mask", torch.ones_like(ids)).sum(1).min()) // 2
            )
        place: dict[str, Any] = {"layers": sublayer.layer, "queries": slice(first_token, None)}
        # The second shares its calls, and shows a model whose inputs affect each other.
        probes = _Probe(**place), _Probe(-3, 1, **place)
        final = Replay([host.sublayers[-1].block], torch.inf)
        with Attachment(host, Applier(host, probes[:1])), standing_in(final.recording()):
            whole = read_output(host, self._reading, partial(run_batch, host, self._batch, None))
        if shortcut == Shortcut.EARLIER_TOKENS and not self._is_unchanged(final, first_token):
            shortcut = Shortcut.STACKING
        for trying in map(Shortcut, range(shortcut, Shortcut.NONE, -1)):
            with suppress(Exception):
                if _agree(self.run([Applier(host, [probe]) for probe in probes], trying)[0](), whole):
                    return trying
        return Shortcut.NONE

    def _is_unchanged(self, final: Replay, first_token: int) -> bool:
        """Whether the tokens before the probe have learnt nothing of it, as in a causal model."""
        ((block, output),) = final.outputs.items()
        new, old = (first_tensor(own)[:, :first_token] for own in (output, self._replay.outputs[block]))
        return first_token > 0 and not differs(new, old).any()
