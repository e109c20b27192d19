"""What headwalk raises when it cannot give a right number."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Keep = Callable[[str], None]

# One for each run in progress.
_KEEPERS: ContextVar[tuple[Keep, ...]] = ContextVar("keepers", default=())
# The folders of an absolute path. They often name the user, and results get shared.
_WORD = r"""[^\s/\\'"]+"""
_FOLDERS = re.compile(rf"""(?<![^\s('"])(?:[A-Za-z]:)?[/\\](?:{_WORD}(?: {_WORD})?[/\\])+""")

LIBRARIES = {
    "",
    "headwalk",
    "contextlib",
    "torch",
    "torch_geometric",
    "transformers",
    "transformer_lens",
    "nnsight",
}


class HeadwalkError(Exception):
    """Base of every error that headwalk raises.

    When `profile` or an experiment fails part of the way through, `partial_report` holds the finished batches.
    """

    partial_report: Any = None


class UnsupportedModelError(HeadwalkError):
    """The model, or the way it is being run, is one that headwalk cannot describe rightly."""


class NotApplicableError(UnsupportedModelError):
    """One quantity is not defined for this layer, though others are."""


class InputError(HeadwalkError, ValueError):
    """An argument, an input or an activation is not usable."""


class ArgumentTypeError(InputError, TypeError):
    """An argument has the wrong type."""


class FileError(HeadwalkError):
    """A file cannot be read or written."""


class MissingKeyError(HeadwalkError, KeyError):
    """A result has no such key or layer."""

    def __str__(self) -> str:
        # KeyError would print the message in quotes.
        return str(self.args[0])


class HeadwalkWarning(UserWarning):
    """The result is right, but may not mean what it seems to."""


def warn(message: str) -> None:
    """Every run in progress keeps it as a note. It points at the user's line, above our frames and the host's."""
    for keep in _KEEPERS.get():
        keep(_FOLDERS.sub("", message))
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, HeadwalkWarning, stacklevel=level)


@contextmanager
def noting(keep: Keep) -> Iterator[None]:
    """Give `keep` whatever this thread is warned of inside the block. Blocks may end in any order."""
    _KEEPERS.set((*_KEEPERS.get(), keep))
    try:
        yield
    finally:
        _KEEPERS.set(tuple(other for other in _KEEPERS.get() if other is not keep))


def keeping_notes(function: F) -> F:
    """If it is declared to return a result, whatever it warns of goes into that result's notes, even a partial one."""
    if not hasattr(function.__annotations__.get("return"), "_keep_note"):
        return function

    @wraps(function)
    def with_notes(*arguments: Any, **named: Any) -> Any:
        notes: list[str] = []
        result: Any = None
        try:
            with noting(notes.append):
                result = function(*arguments, **named)
            return result
        except BaseException as error:
            result = getattr(error, "partial_report", None)
            raise
        finally:
            if hasattr(result, "_keep_note"):
                for note in notes:
                    result._keep_note(note)

    return with_notes  # type: ignore[return-value]
