"""What headwalk raises when it cannot give a right number."""

import inspect
import warnings
from typing import Any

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
    """Point at the user's own line, above headwalk's frames and the host's."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, HeadwalkWarning, stacklevel=level)
