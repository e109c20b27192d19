"""Ctrl-C and a scheduler's signals end the program, but never in the middle of attaching or tidying up.

Inside `signals_raise()`, each of those signals raises an exception, so that a run can save what it has finished. One
that lands inside a `@shielded` function waits until that function returns. `Guarded` uses both to open and close
another context manager. A signal for which the user has set a handler is left to that handler.

Python may run a handler even before the first line of an `__exit__`, so no flag could be set in time. The handler
therefore looks for a shielded function among the calls under way.
"""

import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from types import FrameType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# Ctrl-C, and what schedulers and closed terminals send. By default those end the process on the spot.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_ENDING_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_waiting: list[int] = []


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _stop(number: int, frame: FrameType | None) -> None:
    while frame is not None and frame.f_code is not _SHIELD:
        frame = frame.f_back
    if frame is not None:
        _waiting.append(number)
        return
    _waiting.clear()
    # A shell gives 128 + n as the status of a process that signal n killed.
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def shielded(function: F) -> F:
    """Inside `signals_raise()` or a `Guarded`, signals wait for this function to return."""

    @wraps(function)
    def shield(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            if _waiting and _in_main_thread():
                _stop(_waiting.pop(), sys._getframe(1))

    return cast(F, shield)


_SHIELD = shielded(_stop).__code__


def _hand_back(number: int, handler: Any) -> None:
    if _in_main_thread() and signal.getsignal(number) is _stop:
        signal.signal(number, handler)


class Guarded:
    """A context manager round another, which these signals leave either wholly open or wholly closed."""

    def __init__(
        self,
        make: Callable[[], AbstractContextManager[Any]] = nullcontext,
        signals: Sequence[int] = (signal.SIGINT,),
    ) -> None:
        self._make = make
        self._signals = signals
        self._opened = ExitStack()

    def _context(self) -> AbstractContextManager[Any]:
        """A subclass overrides this. Passing its own method as `make` would keep it alive in a cycle."""
        return self._make()

    def __enter__(self) -> Any:
        try:
            self._open()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    @shielded
    def _open(self) -> None:
        for number in self._signals:
            handler = signal.getsignal(number)
            if _in_main_thread() and handler in (signal.SIG_DFL, signal.default_int_handler):
                self._opened.callback(_hand_back, number, handler)
                signal.signal(number, _stop)
        self._opened.enter_context(self._context())

    @shielded
    def __exit__(self, *error: Any) -> None:
        self._opened.close()


def signals_raise() -> Guarded:
    """While open, Ctrl-C raises `KeyboardInterrupt`, and the other ending signals raise `SystemExit`."""
    return Guarded(signals=_ENDING_SIGNALS)


def uninterrupted(action: Callable[[], Any]) -> None:
    with Guarded():
        shielded(action)()
