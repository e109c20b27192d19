"""Ctrl-C and a scheduler's signals: they stop a run, but never in the middle of attaching or tidying up.

Python runs a signal's handler between any two steps of the main thread, even before the first line of an
`__exit__`. So while anything is attached, each handler is wrapped, and a signal that lands inside a
`shielded` function waits until that function returns.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from types import FrameType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def _named(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


# What schedulers and closed terminals send. By default each ends the process on the spot.
_FATAL = _named("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_WRAPPED = [*_named("SIGINT", "SIGALRM"), *_FATAL]
_held: list[tuple[Callable[..., Any], int]] = []
_guards: set["Guarded"] = set()


class Stopped(KeyboardInterrupt):
    """A signal other than Ctrl-C has asked the process to end."""


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def shielded(function: F) -> F:
    """While a `Guarded` is open, signals wait for this function to return."""

    @wraps(function)
    def shield(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            while _held and _in_main_thread():
                # An outer shield holds it again.
                if _is_shielded(sys._getframe(1)):
                    break
                handler, number = _held.pop(0)
                handler(number, None)

    return cast(F, shield)


_SHIELD = shielded(_named).__code__


def _is_shielded(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not _SHIELD:
        frame = frame.f_back
    return frame is not None


class _Patient:
    """A signal handler that waits for shielded code."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _is_shielded(frame):
            self.handler(number, frame)
        elif (self.handler, number) not in _held:
            _held.append((self.handler, number))


def _handler(number: int) -> Any:
    handler = signal.getsignal(number)
    return handler.handler if isinstance(handler, _Patient) else handler


def _install(number: int, handler: Any) -> None:
    signal.signal(number, _Patient(handler) if _guards and callable(handler) else handler)


def _refresh_handlers() -> None:
    for number in _WRAPPED:
        if callable(handler := signal.getsignal(number)) and isinstance(handler, _Patient) != bool(_guards):
            _install(number, _handler(number))


class Guarded:
    """A context manager round another, which a signal leaves either wholly open or wholly closed."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make, self._opened = make, ExitStack()

    def __enter__(self) -> Any:
        try:
            if _in_main_thread():
                _guards.add(self)
                _refresh_handlers()
            self._open()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    @shielded
    def _open(self) -> None:
        self._opened.enter_context(self._make())

    @shielded
    def __exit__(self, *error: Any) -> None:
        try:
            self._opened.close()
        finally:
            _guards.discard(self)
            if _in_main_thread():
                _refresh_handlers()


def uninterrupted(action: Callable[[], Any]) -> None:
    with Guarded(nullcontext):
        shielded(action)()


@contextmanager
def stopping_like_ctrl_c(notice: Callable[[int], None] = lambda number: None) -> Iterator[None]:
    """Turn the signals that would end the process into `Stopped`. One that has a handler keeps it."""
    process = os.getpid()

    def stop(number: int, frame: FrameType | None) -> None:
        if os.getpid() == process:
            notice(number)
            raise Stopped(signal.Signals(number).name)
        # A forked worker inherits this handler, and its parent expects it to die.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    taken = [n for n in _FATAL if _in_main_thread() and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in taken:
            _install(number, stop)
        yield
    finally:
        for number in taken:
            if _handler(number) is stop:
                signal.signal(number, signal.SIG_DFL)
