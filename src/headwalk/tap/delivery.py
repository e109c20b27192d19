"""Hands one forward call's records to its observers, and tells them when the checks have passed."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from headwalk.errors import HeadwalkError
from headwalk.record import AttentionCall
from headwalk.record.unpacking import unpacked
from headwalk.tap.builder import CallBuilder, LayerEdit
from headwalk.tap.clients import ForwardStopped, Observer
from headwalk.tap.forward import Forward
from headwalk.tap.query_key import fixed_qk
from headwalk.tap.sublayer import Sublayer


class Delivery:
    """`builder` makes each layer's builder, whose record goes to `observe`. `finish` then reads the call's flags and
    completes the observers that have seen all their layers, and `abandon` gives up on the rest.
    """

    def __init__(
        self,
        forward: Forward,
        observers: list[Observer],
        stack: nn.Module,
        edits: tuple[str, ...] = (),
        is_partial: bool = False,
    ) -> None:
        """A call that `is_partial` came in by another method than `forward`, and may run only some of the layers."""
        self.forward, self._stack, self._edits = forward, stack, edits
        self.waiting = {
            observer: {key for key, sublayer in observer.sublayers.items() if sublayer.stack is stack}
            - (observer.sublayers.keys() if is_partial and observer.takes_all else observer.optional_keys)
            for observer in observers
        }
        self._shown: set[Observer] = set()
        self._last = {next(reversed(observer.sublayers)) for observer in observers}
        self.stops_at_end = False
        self._needs: dict[tuple[Observer, ...], dict[str, Any]] = {}

    def observers_of(self, key: Hashable) -> list[Observer]:
        return [observer for observer in self.waiting if key in observer.sublayers]

    def builder(self, kind: type[CallBuilder], sublayer: Sublayer, edits: list[LayerEdit]) -> CallBuilder:
        key = sublayer.key
        observers = tuple(self.observers_of(key))
        if observers not in self._needs:
            self._needs[observers] = {
                **{
                    name: any(getattr(o, name) for o in observers)
                    for name in ("needs_weights", "keeps_gradients", "keeps_z")
                },
                **{
                    name: all(getattr(o, name) for o in observers)
                    for name in ("takes_late_checks", "streams")
                },
            }
        needs, deliver = self._needs[observers], self._deliver if observers else None
        # An observer's last layer clears the backlog, so that it can end the forward call there.
        postpones = needs["streams"] and key not in self._last
        return kind(
            self.forward, sublayer.module, sublayer.layer, edits, deliver, key, postpones=postpones, **needs
        )

    def _deliver(self, builder: CallBuilder, call: AttentionCall) -> None:
        key, observers = builder.key, self.observers_of(builder.key)
        sublayer, stop = observers[0].sublayers[key], False
        call = replace(call, read_qk=partial(fixed_qk, sublayer.affine_maps, call))
        for observer in observers:
            shown = call if observer.takes_packed_rows else unpacked(call)
            with observer.named_in_errors():
                observer.observe(self.forward, observer.sublayers[key], shown, self._edits)
            self._shown.add(observer)
            self.waiting[observer].discard(key)
            if not self.waiting[observer]:
                observer.unfinished[self] = partial(self._finish_in, threading.get_ident())
                stop |= observer.stops_after is self._stack and not sublayer.is_tower
        self.stops_at_end = stop and not any(self.waiting.values())
        # What follows the last layer may be the first again, and only running on shows that.
        if self.stops_at_end and not any(observer.takes_all for observer in self.waiting):
            self.finish()
            raise ForwardStopped

    def _finish_in(self, thread: int) -> None:
        """To another thread, a call that is still running does not count yet."""
        if threading.get_ident() == thread:
            self.finish()

    def finish(self) -> None:
        try:
            self.forward.backlog.clear()
            ready = [
                observer for observer, keys in self.waiting.items() if not keys and observer in self._shown
            ]
            for observer in ready:
                observer.unfinished.pop(self, None)
            self.forward.flags.read()
            for observer in ready:
                with observer.named_in_errors():
                    observer.complete(self.forward)
                del self.waiting[observer]
        except BaseException as error:
            is_excused = isinstance(error, HeadwalkError) and {o.outlives(error) for o in self.waiting} == {
                True
            }
            self.abandon(failed=True)
            if not is_excused:
                raise

    def abandon(self, failed: bool = False) -> list[int]:
        """Returns the layers that did not run. If a check `failed`, none of an observer's layers count."""
        waiting, self.waiting, missed = self.waiting, {}, set()
        for observer, keys in waiting.items():
            observer.unfinished.pop(self, None)
            sublayers = observer.sublayers
            own = (key for key in sublayers if sublayers[key].stack is self._stack)
            layers = sorted(sublayers[key].layer for key in (own if failed or not keys else keys))
            observer.abandon(self.forward, layers)
            missed.update(layers)
        return sorted(missed)

    @contextmanager
    def finishing(self) -> Iterator["Delivery"]:
        try:
            yield self
            self.finish()
        finally:
            self.abandon(failed=True)
