"""Hands one forward call's records to its observers, and tells them when the checks have passed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from headwalk.errors import HeadwalkError
from headwalk.hooks.builder import CallBuilder, LayerEdit
from headwalk.hooks.clients import ForwardStopped, Observer
from headwalk.hooks.forward import Forward
from headwalk.hooks.query_key import fixed_qk
from headwalk.record import AttentionCall
from headwalk.record.unpacking import unpacked


class Delivery:
    """`builder` makes each layer's builder, whose record goes to `observe`. `finish` then reads the call's flags and
    completes the observers that have seen all their layers, and `abandon` gives up on the rest.
    """

    def __init__(
        self, forward: Forward, observers: list[Observer], stack: nn.Module, edits: tuple[str, ...] = ()
    ) -> None:
        self.forward, self._stack, self._edits = forward, stack, edits
        self.waiting = {
            observer: {module for module, sublayer in observer.sublayers.items() if sublayer.stack is stack}
            for observer in observers
        }
        self._last = {next(reversed(observer.sublayers)) for observer in observers}
        self.stops_at_end = False
        self._needs: dict[tuple[Observer, ...], dict[str, Any]] = {}

    def observers_of(self, module: nn.Module) -> list[Observer]:
        return [observer for observer in self.waiting if module in observer.sublayers]

    def builder(
        self, kind: type[CallBuilder], module: nn.Module, layer: int, edits: list[LayerEdit]
    ) -> CallBuilder:
        observers = tuple(self.observers_of(module))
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
        postpones = needs["streams"] and module not in self._last
        return kind(self.forward, module, layer, edits, deliver, postpones=postpones, **needs)

    def _deliver(self, builder: CallBuilder, call: AttentionCall) -> None:
        module, observers = builder.module, self.observers_of(builder.module)
        sublayer, stop = observers[0].sublayers[module], False
        call = replace(call, read_qk=partial(fixed_qk, sublayer.affine_maps, call))
        for observer in observers:
            shown = call if observer.takes_packed_rows else unpacked(call)
            with observer.named_in_errors():
                observer.observe(self.forward, observer.sublayers[module], shown, self._edits)
            self.waiting[observer].remove(module)
            if not self.waiting[observer]:
                observer.unfinished[self] = partial(self._finish_in, threading.get_ident())
                stop |= observer.stops_after is self._stack
        self.stops_at_end = stop and not any(self.waiting.values())
        # What follows the last layer may be the first again, as in ALBERT, and only running on shows that.
        if self.stops_at_end and not sublayer.may_loop_back:
            self.finish()
            raise ForwardStopped

    def _finish_in(self, thread: int) -> None:
        """To another thread, a call that is still running does not count yet."""
        if threading.get_ident() == thread:
            self.finish()

    def finish(self) -> None:
        try:
            self.forward.backlog.clear()
            ready = [observer for observer, modules in self.waiting.items() if not modules]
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
        for observer, modules in waiting.items():
            observer.unfinished.pop(self, None)
            sublayers = observer.sublayers
            lost = (module for module in sublayers if sublayers[module].stack is self._stack)
            layers = sorted(sublayers[module].layer for module in (lost if failed else modules))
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
