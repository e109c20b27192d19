"""The far end of the queue. A `Delivery` checks one forward call's entries, and shows their records to its observers.

An observer may work on a record at once, but it must hand out no number until `complete`. That comes only when all of
its layers have run and the call's verdicts have been read. Otherwise it is told to `abandon` the call.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial

from torch import nn

from headwalk.errors import HeadwalkError
from headwalk.record import AttentionCall
from headwalk.record.autograd import outside_checkpoints
from headwalk.record.reindexing import unpacked
from headwalk.tap.clients import ForwardStopped, Observer
from headwalk.tap.draft import beside
from headwalk.tap.entry import Entry, Needs, checked
from headwalk.tap.forward import Forward
from headwalk.tap.query_key import fixed_qk


def check(entry: Entry) -> None:
    """Its verdicts are left with its forward call, to be read with the others."""
    if not entry.evidence.is_checked:
        entry.call, verdicts = checked(entry)
        entry.forward.verdicts += verdicts
        entry.evidence.is_checked = True


def _record_of(entry: Entry) -> AttentionCall:
    with outside_checkpoints():
        check(entry)
        has_weights = entry.evidence.weights is not None
        # Under dropout the output is rebuilt from the weights, which must be right.
        if not entry.needs.takes_late_checks or (entry.call.dropout and has_weights):
            entry.call = entry.forward.confirmed(entry.key, entry.call)
        if not has_weights or entry.surroundings is None:
            return entry.call
        frame = entry.surroundings.frame(entry, entry.evidence.output)
        return replace(entry.call, frame=frame, stream=beside(entry.call.v, entry.stream))


class Delivery:
    """The queue calls `show` with each entry and then `finish`. `abandon` gives up on the observers that are left."""

    def __init__(
        self,
        forward: Forward,
        observers: list[Observer],
        stack: nn.Module,
        edits: tuple[str, ...] = (),
        is_partial: bool = False,
    ) -> None:
        """A call that `is_partial` came in by another method than `forward`, and may run only some of the layers."""
        self.forward = forward
        self._stack = stack
        self._edits = edits
        # For each observer that is not complete, the layers that it must still be shown.
        self.waiting: dict[Observer, set[Hashable]] = {}
        for observer in observers:
            keys = {key for key, sublayer in observer.sublayers.items() if sublayer.stack is stack}
            self.waiting[observer] = (
                set() if is_partial and observer.takes_all else keys - observer.optional_keys
            )
        self.last_keys = {next(reversed(observer.sublayers)) for observer in observers}
        self.stops_at_end = False
        self._shown: set[Observer] = set()
        self._needs: dict[tuple[Observer, ...], Needs] = {}

    def _observers_of(self, key: Hashable) -> list[Observer]:
        return [observer for observer in self.waiting if key in observer.sublayers]

    def needs_at(self, key: Hashable) -> Needs | None:
        """None for a layer that nobody observes."""
        if not (observers := tuple(self._observers_of(key))):
            return None
        if observers not in self._needs:
            self._needs[observers] = Needs(
                weights=any(observer.needs_weights for observer in observers),
                gradients=any(observer.keeps_gradients for observer in observers),
                z=any(observer.keeps_z for observer in observers),
                takes_late_checks=all(observer.takes_late_checks for observer in observers),
                streams=all(observer.streams for observer in observers),
            )
        return self._needs[observers]

    @property
    def ready(self) -> list[Observer]:
        """Those that have been shown all their layers."""
        return [observer for observer, keys in self.waiting.items() if not keys and observer in self._shown]

    def show(self, entry: Entry) -> None:
        call = _record_of(entry)
        key = entry.key
        observers = self._observers_of(entry.key)
        sublayer = observers[0].sublayers[key]
        call = replace(call, read_qk=partial(fixed_qk, sublayer.affine_maps, call))
        may_stop = False
        for observer in observers:
            shown = call if observer.takes_packed_rows else unpacked(call)
            with observer.named_in_errors():
                observer.observe(self.forward, observer.sublayers[key], shown, self._edits)
            self._shown.add(observer)
            self.waiting[observer].discard(key)
            may_stop |= observer.stops_after is self._stack and not sublayer.is_tower
        self.stops_at_end = may_stop and not any(self.waiting.values())
        # What follows the last layer may be the first again, and only running on shows that.
        if self.stops_at_end and not any(observer.takes_all for observer in self.waiting):
            self.finish()
            raise ForwardStopped

    def finish(self, entries: Iterable[Entry] = ()) -> None:
        """Show these last entries, read the verdicts, and complete the observers that are ready."""
        try:
            for entry in entries:
                self.show(entry)
            self.forward.read_verdicts()
            for observer in self.ready:
                with observer.named_in_errors():
                    observer.complete(self.forward)
                del self.waiting[observer]
        except BaseException as error:
            outlived = [o.outlives(error) for o in self.waiting] if isinstance(error, HeadwalkError) else []
            self.abandon(failed=True)
            if not (outlived and all(outlived)):
                raise

    def abandon(self, failed: bool = False) -> list[int]:
        """Returns the layers that did not run. If a check `failed`, none of an observer's layers count."""
        waiting, self.waiting = self.waiting, {}
        missed: set[int] = set()
        for observer, keys in waiting.items():
            if failed or not keys:
                keys = {key for key, sublayer in observer.sublayers.items() if sublayer.stack is self._stack}
            layers = sorted(observer.sublayers[key].layer for key in keys)
            observer.abandon(self.forward, layers)
            missed.update(layers)
        return sorted(missed)
