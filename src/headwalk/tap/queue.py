"""Each layer's `Entry` goes into its forward call's `Queue`, which checks it and shows its record to the observers.

That happens at once, unless all the observers only add up rows and the entry is of a short prompt. Such layers wait
for each other, and are then checked and measured together as one stack (`record/stacks.py`). An entry also waits while
the rest of its block is surveyed, on a layer's first call, and decoding steps wait for each other (`steps.py`).
Whatever waits holds copies of the tensors that the model might change, within a budget, and is drained before anyone
reads a result.

An observer may work on a record at once, but it must hand out no number until `complete`. That comes only when all of
its layers have run and the call's verdicts have been read. Otherwise it is told to `abandon` the call.
"""

import threading
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from operator import attrgetter

from headwalk.errors import HeadwalkError
from headwalk.record import AttentionCall
from headwalk.record.autograd import outside_checkpoints
from headwalk.record.axes import sharing_joins
from headwalk.record.reindexing import unpacked
from headwalk.record.stacks import runs_within_budget, share_of_budget
from headwalk.tap.clients import ForwardStopped, Observer
from headwalk.tap.draft import beside
from headwalk.tap.entry import Entry, Needs, copies
from headwalk.tap.forward import Forward
from headwalk.tap.introspection import users_hooks_on
from headwalk.tap.query_key import fixed_qk
from headwalk.tap.random_projections import weight_marks
from headwalk.tap.sublayer import Sublayer
from headwalk.tap.verifying import check, check_edited
from headwalk.transport.ov import is_absent

_CHANGED_WEIGHTS = "a hook changed its weights later in the same forward call"


def _spare_keys(entry: Entry) -> None:
    """For an entry that waits. A hook may compress the cache in place as soon as its layer has run."""
    if entry.forward.cache.exists and users_hooks_on(entry.module):
        call = entry.call
        k, v = copies(call.attention.k, call.v)
        entry.call = replace(call, attention=replace(call.attention, k=k), v=v)


def _record_of(entry: Entry) -> AttentionCall:
    """For an entry that has been checked."""
    has_weights = entry.evidence.weights is not None
    # Under dropout the output is rebuilt from the weights, which must be right.
    if not entry.needs.takes_late_checks or (entry.call.dropout and has_weights):
        entry.call = entry.forward.confirmed(entry.key, entry.call)
    if not has_weights or entry.surroundings is None:
        return entry.call
    frame = entry.surroundings.frame(entry, entry.evidence.output)
    return replace(entry.call, frame=frame, stream=beside(entry.call.v, entry.stream))


class Queue:
    """The `Tap` makes one as a forward call begins. The drafts `add` their entries, and the tap then calls `end`."""

    def __init__(
        self,
        forward: Forward,
        observers: list[Observer],
        edits: tuple[str, ...] = (),
        is_partial: bool = False,
    ) -> None:
        """A call that `is_partial` came in by another method than `forward`, and may run only some of the layers."""
        self.forward = forward
        self.observers = observers
        self.awaits_block_end = False
        self.stops_at_end = False
        self._edits = edits
        self._entries: list[Entry] = []
        # The share of a stack's budget that they take up.
        self._size = 0.0
        # An observer's last layer drains the queue, so that it can end the forward call there.
        self._last_keys = {next(reversed(observer.sublayers)) for observer in observers}
        self._needs: dict[tuple[Observer, ...], Needs] = {}
        self._thread = threading.get_ident()
        self._shown: set[Observer] = set()
        # For each observer that is not complete, the layers that it must still be shown.
        self._waiting: dict[Observer, set[Hashable]] = {}
        for observer in observers:
            keys = self._keys_of(observer) - observer.optional_keys
            self._waiting[observer] = set() if is_partial and observer.takes_all else keys
            observer.queues[self] = None

    def _keys_of(self, observer: Observer) -> set[Hashable]:
        return {key for key, sublayer in observer.sublayers.items() if sublayer.stack is self.forward.stack}

    def needs_at(self, key: Hashable) -> Needs | None:
        """None for a layer that nobody observes."""
        observers = tuple([observer for observer in self._waiting if key in observer.sublayers])
        if observers and observers not in self._needs:
            self._needs[observers] = Needs(
                weights=any(observer.needs_weights for observer in observers),
                gradients=any(observer.keeps_gradients for observer in observers),
                z=any(observer.keeps_z for observer in observers),
                takes_late_checks=all(observer.takes_late_checks for observer in observers),
                streams=all(observer.streams for observer in observers),
            )
        return self._needs.get(observers)

    def add(self, entry: Entry) -> None:
        if not self._can_wait(entry):
            return self.drain(entry)
        # Later layers may write over the states.
        call, evidence = entry.call, entry.evidence
        x = call.x if entry.needs.weights else None
        x, state, residual, entry.stream, evidence.output, evidence.pattern = copies(
            x, call.state, call.residual, entry.stream, evidence.output, evidence.pattern
        )
        entry.call = replace(call, x=x, state=state, residual=residual, query_state=None)
        _spare_keys(entry)
        self._entries.append(entry)

    def _can_wait(self, entry: Entry) -> bool:
        call, evidence = entry.call, entry.evidence
        if not entry.needs.streams or entry.key in self._last_keys or not evidence.weights_persist:
            return False
        # An edit's own method is run again on each tile, and may read what a later layer changes.
        if call.attention.rewrites:
            return False
        share = share_of_budget(call)
        self._size += share
        # It waits only if another like it would still fit.
        return self._size + share <= 1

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
            _spare_keys(entry)
        self._entries.append(entry)
        self.awaits_block_end = True

    def drain(self, *newest: Entry) -> None:
        """Show the entries that wait, and then any that has not waited. After an error, drop the rest."""
        entries, self._entries = self._entries, []
        self._size = 0.0
        self.awaits_block_end = False
        for entry in entries:
            projected = None if entry.evidence.is_checked else entry.evidence.projected
            if projected is not None and projected.marks != weight_marks(entry.module):
                entry.call = entry.call.without_transport(_CHANGED_WEIGHTS)
        entries += newest
        # The checks and the statistics stack the same tensors. Many long layers would hold too many such copies.
        for run in runs_within_budget(entries, attrgetter("call")):
            with sharing_joins():
                self._show(run)

    def _show(self, entries: list[Entry]) -> None:
        shown: dict[Observer, list[tuple[Sublayer, AttentionCall]]] = {o: [] for o in self._waiting}
        with outside_checkpoints():
            check(*entries)
            calls = [_record_of(entry) for entry in entries]
        for entry, call in zip(entries, calls, strict=True):
            observers = [observer for observer in self._waiting if entry.key in observer.sublayers]
            sublayer = observers[0].sublayers[entry.key]
            call = replace(call, read_qk=partial(fixed_qk, sublayer.affine_maps, call))
            for observer in observers:
                own = call if observer.takes_packed_rows else unpacked(call)
                shown[observer].append((observer.sublayers[entry.key], own))
        for observer, layers in shown.items():
            if layers:
                with observer.named_in_errors():
                    observer.observe_layers(self.forward, layers, self._edits)
                self._shown.add(observer)
                self._waiting[observer] -= {sublayer.key for sublayer, _ in layers}
        may_stop = not sublayer.is_tower and any(o.stops_after is sublayer.stack for o in observers)
        self.stops_at_end = may_stop and not any(self._waiting.values())
        # What follows the last layer may be the first again, and only running on shows that.
        if self.stops_at_end and not any(observer.takes_all for observer in self._waiting):
            self.finish()
            raise ForwardStopped

    @property
    def _ready(self) -> list[Observer]:
        """Those that have been shown all their layers."""
        return [observer for observer, keys in self._waiting.items() if not keys and observer in self._shown]

    def finish(self) -> None:
        """Show what waits, read the verdicts, and complete the observers that are ready."""
        try:
            self.drain()
            check_edited(self.forward)
            self.forward.read_verdicts()
            for observer in self._ready:
                with observer.named_in_errors():
                    observer.complete(self.forward)
                del self._waiting[observer]
        except BaseException as error:
            outlived = [o.outlives(error) for o in self._waiting] if isinstance(error, HeadwalkError) else []
            self.abandon(failed=True)
            if not (outlived and all(outlived)):
                raise

    def abandon(self, failed: bool = False) -> list[int]:
        """Returns the layers that did not run. If a check `failed`, none of an observer's layers count."""
        self.withdraw()
        waiting, self._waiting = self._waiting, {}
        missed: set[int] = set()
        for observer, keys in waiting.items():
            if failed or not keys:
                keys = self._keys_of(observer)
            layers = sorted(observer.sublayers[key].layer for key in keys)
            observer.abandon(self.forward, layers)
            missed.update(layers)
        return sorted(missed)

    def withdraw(self) -> None:
        """It holds nothing more for its observers."""
        for observer in self.observers:
            observer.queues.pop(self, None)

    def end(self) -> list[int]:
        """The call has ended, or has been cut short. Returns the layers that observers waited for in vain."""
        self.finish()
        return self.abandon()

    def flush(self) -> None:
        """Complete all that can be completed, because someone is about to read a result."""
        # To another thread, a call that is still running does not count yet.
        if threading.get_ident() == self._thread and self._ready:
            self.finish()
