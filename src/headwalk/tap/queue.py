"""The one place where work is put off. Each layer's `Entry` goes into a `Queue`, which decides when to drain.

An entry is checked and shown at once, unless all its observers only add up rows and one of these holds:

- It is of a short prompt on a CPU. Each layer's weights push headwalk's code out of the processor's caches, so it is
  faster to deal with several layers in a row.
- It is of a step of `generate`. One row costs nearly as much to measure as many do, so the steps are kept, and then
  joined into one entry for each layer, as if they had been a prompt.

An entry also waits while the rest of its block is surveyed, on a layer's first call. Whatever waits holds copies of
the tensors that the model might change, within a budget, and is drained before anyone reads a result.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from headwalk.errors import NotApplicableError
from headwalk.record import Tokens, Visibility
from headwalk.record.autograd import outside_checkpoints
from headwalk.record.reindexing import joined_tokens, joined_visibility
from headwalk.tap.clients import Observer
from headwalk.tap.delivery import Delivery, check
from headwalk.tap.entry import Entry
from headwalk.tap.forward import Forward
from headwalk.tap.random_projections import Unprojected, project_weights, weight_marks
from headwalk.tap.steps import LayerSteps, StepRow, copies
from headwalk.transport.ov import is_absent

# Elements of q, or of the host's own scores: in one layer of a prompt, and in all those that wait. More would lose
# the gain to page faults.
SMALL_CALL = 2**17
PROMPT_BUDGET = 2**19
MAX_STEPS = 64
MAX_STEP_BYTES = 2**28
_CHANGED_WEIGHTS = "a hook changed its weights later in the same forward call"


class Step(NamedTuple):
    """A decoding step that has ended."""

    forward: Forward
    tokens: Tokens
    # By each layer's key.
    rows: dict[Hashable, StepRow]


class Queue:
    """The entries of one forward call that are not yet shown; or, if it `holds_steps`, of many decoding steps.

    The `Tap` calls `begin` and `end` round each call, and the drafts `add` their entries in between.
    """

    def __init__(
        self, first: Forward, observers: list[Observer], stack: nn.Module, holds_steps: bool
    ) -> None:
        self.observers = observers
        self.generation = first.generation
        self.holds_steps = holds_steps
        # If it holds steps, it has no entries until they are joined.
        self.entries: list[Entry] = []
        self.steps: list[Step] = []
        self.awaits_block_end = False
        self._stack = stack
        self._history = first.history
        self._delivery: Delivery | None = None
        self._thread = threading.get_ident()
        self._layers: dict[Hashable, LayerSteps] = {}
        # Of the step under way.
        self._rows: dict[Hashable, StepRow] = {}
        self._size = 0
        self._step_bytes = 0
        if holds_steps and self.generation is not None:
            self.generation.on_end.append(self.flush)

    def begin(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._history.queue = self
        for observer in self.observers:
            observer.queues[self] = None

    def add(self, entry: Entry) -> None:
        if self.holds_steps:
            if entry.key not in self._layers:
                self._layers[entry.key] = LayerSteps(entry)
            self._rows[entry.key] = self._layers[entry.key].add(entry)
        elif self._has_room_for(entry):
            self._keep(entry)
        else:
            self.drain(entry)

    def _keep(self, entry: Entry) -> None:
        """With its own copies of the states, which later layers may write over."""
        call, evidence = entry.call, entry.evidence
        x = call.x if entry.needs.weights else None
        x, state, residual, entry.stream, evidence.output, evidence.pattern = copies(
            x, call.state, call.residual, entry.stream, evidence.output, evidence.pattern
        )
        entry.call = replace(call, x=x, state=state, residual=residual, query_state=None)
        self.entries.append(entry)

    def _has_room_for(self, entry: Entry) -> bool:
        assert self._delivery is not None
        call, evidence = entry.call, entry.evidence
        # An observer's last layer drains the queue, so that it can end the forward call there.
        if not entry.needs.streams or entry.key in self._delivery.last_keys:
            return False
        if evidence.is_edited or call.dropout or call.attention.edges is not None:
            return False
        if not evidence.weights_persist:
            return False
        source = call.attention.source
        self._size += source.numel()
        return source.is_cpu and source.numel() <= SMALL_CALL and self._size <= PROMPT_BUDGET

    def add_until_block_end(self, entry: Entry) -> None:
        """Its frame is known only once the rest of the block has shown what becomes of the output. By then the model
        may have changed its states in place, or let go of weights that it had fetched.
        """
        self.drain()
        with outside_checkpoints():
            check(entry)
        call, weights = entry.call, entry.call.weights
        if not entry.needs.gradients and weights is not None:
            names = [name for name in ("W_V", "b_V", "W_O", "b_O") if not is_absent(getattr(weights, name))]
            weights = replace(weights, **{name: getattr(weights, name).detach().clone() for name in names})
            x, state, residual, output, entry.evidence.output = copies(
                call.x, call.state, call.residual, call.output, entry.evidence.output
            )
            entry.call = replace(call, weights=weights, x=x, state=state, residual=residual, output=output)
        self.entries.append(entry)
        self.awaits_block_end = True

    def drain(self, *newest: Entry) -> None:
        """Show the entries of the call under way, and then any that has not waited. After an error, drop the rest."""
        assert self._delivery is not None
        for entry in (*self._take(), *newest):
            self._delivery.show(entry)

    def _take(self) -> list[Entry]:
        entries, self.entries = self.entries, []
        self._size = 0
        self.awaits_block_end = False
        for entry in entries:
            projected = None if entry.evidence.is_checked else entry.evidence.projected
            if projected is not None and projected.marks != weight_marks(entry.module):
                entry.call = entry.call.without_transport(_CHANGED_WEIGHTS)
        return entries

    def end(self) -> list[int]:
        """The call has ended, or has been cut short. Returns the layers that observers waited for in vain."""
        delivery = self._delivery
        assert delivery is not None
        rows, self._rows = self._rows, {}
        try:
            if rows and all(keys <= rows.keys() for keys in delivery.waiting.values()):
                self._add_step(delivery.forward, rows)
                return []
            # An observer that misses no layer of a step has not been shown it either, and so may not count it.
            delivery.waiting = {o: keys - rows.keys() or keys for o, keys in delivery.waiting.items()}
            delivery.finish(self._take())
            return delivery.abandon()
        finally:
            with self._history.lock:
                self._delivery = None
                self._retire_if_empty()

    def _add_step(self, forward: Forward, rows: dict[Hashable, StepRow]) -> None:
        with self._history.lock:
            assert self._history.tokens is not None
            if not self.steps:
                self._step_bytes = sum(
                    t.nbytes for row in rows.values() for t in row.tensors if t is not None
                )
            self.steps.append(Step(forward, self._history.tokens, rows))
            if len(self.steps) >= MAX_STEPS or len(self.steps) * self._step_bytes >= MAX_STEP_BYTES:
                self._drain_steps()

    def flush(self) -> None:
        """Complete all that can be completed, because someone is about to read a result."""
        with self._history.lock:
            try:
                self._drain_steps()
            finally:
                self._retire_if_empty()
        # To another thread, a call that is still running does not count yet.
        if threading.get_ident() == self._thread and self._delivery is not None and self._delivery.ready:
            self._delivery.finish(self._take())

    def _retire_if_empty(self) -> None:
        if self.steps or self._delivery is not None:
            return
        self._layers.clear()
        if self._history.queue is self:
            self._history.queue = None
        for observer in self.observers:
            observer.queues.pop(self, None)

    @torch.no_grad()
    def _drain_steps(self) -> None:
        steps, self.steps = self.steps, []
        if not steps:
            return
        cuts = [index for index in range(1, len(steps)) if not self._can_join(steps[index - 1], steps[index])]
        for start, stop in pairwise([0, *cuts, len(steps)]):
            self._show_joined(steps[start:stop])

    def _can_join(self, step: Step, following: Step) -> bool:
        if [row.kind for row in step.rows.values()] != [row.kind for row in following.rows.values()]:
            return False
        return all(observer.can_join(step.tokens, following.tokens) for observer in self.observers)

    def _show_joined(self, steps: list[Step]) -> None:
        tokens = joined_tokens([step.tokens for step in steps])
        forward = Forward.of_steps([step.forward for step in steps], tokens)
        forward.projected = forward.projected | project_weights(self._unprojected(steps[-1]))
        delivery = Delivery(forward, self.observers, self._stack)
        # Layers share a few masks.
        visibilities: dict[tuple[Visibility, ...], Visibility] = {}
        try:
            for key in steps[0].rows:
                layer = self._layers[key]
                rows = [step.rows[key] for step in steps]
                own = tuple([row.visibility for row in rows])
                if own not in visibilities:
                    visibilities[own] = joined_visibility(own, [row.key_slots for row in rows])
                with layer.autocast():
                    delivery.show(layer.joined(forward, rows, visibilities[own]))
            delivery.finish()
        finally:
            delivery.abandon(failed=True)

    def _unprojected(self, step: Step) -> Iterator[Unprojected]:
        """The weights that must be projected afresh. The prompt's projection of plain parameters still stands."""
        for key, row in step.rows.items():
            entry = self._layers[key].latest[row.kind]
            known = step.forward.projected.get(entry.module)
            if entry.evidence.read_weights is not None and (known is None or not known.marks):
                with suppress(NotApplicableError):
                    weights = entry.evidence.read_weights()
                    yield Unprojected(entry.module, weights.W_V, weights.W_O, marks=None)
