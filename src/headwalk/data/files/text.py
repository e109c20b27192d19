"""From a file, compressed or not, to its text, in pieces of bounded size.

A small compressed file can stand for gigabytes. So the text is never held whole, and reading stops with an error if
too much of it goes by without an input.
"""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from headwalk.errors import FileError, HeadwalkError, warn

MAX_RECORD_CHARACTERS = 2**24
# Lines or records in a row with no input. A spreadsheet has no more rows than this.
MAX_GAP = 2**20
_SAMPLE_BYTES = 2**18
_PIECE_CHARACTERS = 2**16
# NUL, and what stands for a byte that could not be decoded.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def too_long(path: Path, place: str) -> FileError:
    return FileError(
        f"{path}, {place}: one record, with any blank space before it, is longer than the limit of "
        f"{MAX_RECORD_CHARACTERS:,} characters. Split a long text over several records, which --window joins again, "
        "and save a long table with one record to a line."
    )


def too_sparse(path: Path, place: str) -> FileError:
    return FileError(f"{path}, {place}: no input follows within the limit of {MAX_GAP:,} lines or records.")


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A binary stream. Whatever goes wrong while it is read becomes one line that names the file."""
    from xopen import xopen

    try:
        with ExitStack() as stack:
            # By its descriptor, so that its content decides the compression rather than its name.
            flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
            raw = sys.stdin.buffer
            if str(path) != "-":
                raw = stack.enter_context(open(os.open(path, flags), "rb"))
            yield xopen(raw, "rb", threads=0)
    except (HeadwalkError, MemoryError, Warning):
        raise
    except Exception as error:
        # Each decompressor has an error class of its own.
        reason = (
            getattr(error, "strerror", None) or f"it is damaged or cut short ({str(error).strip()[:200]})"
        )
        raise FileError(f"Cannot read {path}: {' '.join(reason.split())}.") from error


def _is_damaged_utf8(sample: bytes) -> bool:
    """One bad byte makes chardet name a code page, which would garble every other character beyond ASCII."""
    text = sample.decode(errors="replace")
    bad = text.count("\ufffd")
    good = len(text) - len(text.encode("ascii", errors="ignore")) - bad
    return 0 < bad <= good


def _decoded(stream: Any, path: Path, encoding: str | None) -> io.TextIOWrapper:
    import chardet

    stream = io.BufferedReader(stream, _SAMPLE_BYTES)
    if encoding is None:
        # Plain ASCII can pass for either of the two that are excluded.
        found = chardet.detect(stream.peek(), prefer_superset=False, exclude_encodings=["utf-7", "hz"])
        encoding = "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])
        if not encoding.lower().startswith("utf"):
            if _is_damaged_utf8(stream.peek()):
                # So that it is refused at the line of its first bad byte.
                encoding = "utf-8"
            else:
                warn(f"{path} is not UTF-8, so it was read as {encoding}. Pass --encoding if it is not.")
    try:
        return io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except LookupError:
        raise FileError(f"{encoding!r} is not an encoding that Python knows.") from None


class Text:
    """A file's text, with every line ending as a plain newline. Only so much is read between two inputs."""

    def __init__(self, stream: Any, path: Path, encoding: str | None) -> None:
        self._path = path
        self._file = _decoded(stream, path, encoding)
        self._line = 1
        self.found_input()

    def found_input(self) -> None:
        """Begin the count towards the limits again."""
        self._size = self._lines = 0
        self._began: int | None = None

    def pieces(self) -> Iterator[str]:
        while piece := self._file.read(_PIECE_CHARACTERS):
            if self._size > MAX_RECORD_CHARACTERS:
                raise too_long(self._path, f"near line {self._began}")
            if self._lines > MAX_GAP:
                raise too_sparse(self._path, f"near line {self._began}")
            if bad := _NOT_TEXT.search(piece):
                line = self._line + piece.count("\n", 0, bad.start())
                what = "a NUL character" if bad[0] == "\0" else f"not valid {self._file.encoding.upper()}"
                raise FileError(
                    f"{self._path}, line {line}: {what}. Pass --encoding, or save it again as text."
                )
            ends = piece.count("\n")
            self._began = self._began or self._line
            self._size += len(piece)
            self._lines += ends
            self._line += ends
            yield piece

    def lines(self) -> Iterator[str]:
        rest: list[str] = []
        for piece in self.pieces():
            *whole, last = piece.split("\n")
            if whole:
                whole[0] = "".join([*rest, whole[0]])
                rest = []
            rest.append(last)
            # Joined files carry a byte-order mark at each seam.
            yield from (line.lstrip("\ufeff") for line in whole)
        # DOS ends a file with Ctrl-Z.
        if last_line := "".join(rest).lstrip("\ufeff").rstrip("\x1a"):
            yield last_line
