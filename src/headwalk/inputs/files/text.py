"""From a file, compressed or not, to its text, in pieces of bounded size."""

import codecs
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from headwalk.errors import FileError, HeadwalkError, warn

MAX_RECORD_CHARACTERS = 2**24
_PIECE_BYTES = 2**18
_MID_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)
_UNMARKED_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


def too_long(path: Path, number: int, unit: str = "line") -> FileError:
    return FileError(
        f"{path}, {unit} {number}: one record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Split it over several records; --window joins them again."
    )


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A binary stream. Whatever goes wrong while it is read becomes one line that names the file."""
    from xopen import xopen

    try:
        with ExitStack() as stack:
            # By its descriptor, so that its content decides the compression rather than its name.
            flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
            raw = (
                sys.stdin.buffer
                if str(path) == "-"
                else stack.enter_context(open(os.open(path, flags), "rb"))
            )
            yield xopen(raw, "rb", threads=0)
    except (HeadwalkError, MemoryError, Warning):
        raise
    except Exception as error:
        # Each decompressor has an error class of its own.
        reason = (
            getattr(error, "strerror", None) or f"it is damaged or cut short ({str(error).strip()[:200]})"
        )
        raise FileError(f"Cannot read {path}: {' '.join(reason.split())}.") from error


def _encoding_of(start: bytes, path: Path) -> str:
    from charset_normalizer import from_bytes

    if len(start) == _PIECE_BYTES:
        # The sample must not end inside a character: before a UTF-8 continuation or a UTF-16 low surrogate.
        ends = range(len(start) - 4, 0, -4)
        start = start[: next((n for n in ends if not _MID_CHARACTER.match(start, n)), None)]
    # Almost any bytes pass for UTF-16, but real text in it has a byte-order mark or NUL bytes.
    encodings = ["utf_8", "utf_16", "utf_32", *(_UNMARKED_WIDE if b"\0" in start else ["cp1252"])]
    if (
        best := from_bytes(start, cp_isolation=encodings, threshold=1.0, preemptive_behaviour=False).best()
    ) is None:
        raise FileError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Pass --encoding.")
    # UTF-8, even damaged, passes for Windows-1252 too. Reading it as UTF-8 gives the right text or the bad line.
    if best.encoding == "cp1252" and (start.isascii() or not start.decode(errors="ignore").isascii()):
        return "utf_8"
    if best.encoding != "utf_8" and not best.bom:
        warn(f"{path} is not UTF-8, so it was read as {_name(best.encoding)}. Pass --encoding if it is not.")
    return best.encoding


def _name(encoding: str) -> str:
    return "Windows-1252" if encoding == "cp1252" else encoding.upper().replace("_", "-")


def decoded(stream: Any, path: Path, encoding: str | None) -> Iterator[str]:
    """With every line ending as a plain newline."""
    raw, line, held = stream.read(_PIECE_BYTES), 1, ""
    encoding = encoding or _encoding_of(raw, path)
    try:
        b"a".decode(encoding, "ignore")
    except LookupError:
        raise FileError(f"{encoding!r} is not an encoding that Python knows.") from None
    decoder = codecs.getincrementaldecoder(encoding)()
    while raw:
        following = stream.read(_PIECE_BYTES)
        try:
            text = held + decoder.decode(raw, final=not following)
        except UnicodeError as error:
            line += raw[: getattr(error, "start", 0)].decode(encoding, "ignore").count("\n")
            raise FileError(
                f"{path}, line {line}: not valid {_name(encoding)}. Pass --encoding, or save it again."
            ) from None
        if "\0" in text:
            raise FileError(f"{path} is not a text file: it has NUL characters.")
        # A line ending may run on into the next piece, and DOS ends a file with Ctrl-Z.
        whole = text.removesuffix("\r").removesuffix("\r") if following else text.rstrip("\x1a")
        held, raw = text[len(whole) :], following
        whole = whole.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        line += whole.count("\n")
        yield whole


def lines(pieces: Iterable[str], path: Path) -> Iterator[str]:
    number, rest = 1, ""
    for piece in pieces:
        first, *others = piece.split("\n")
        if len(rest) + len(first) > MAX_RECORD_CHARACTERS:
            raise too_long(path, number)
        *whole, rest = rest + first, *others
        number += len(whole)
        # Joined files carry a byte-order mark at each seam.
        yield from (line.lstrip("\ufeff") for line in whole)
    if rest:
        yield rest.lstrip("\ufeff")
