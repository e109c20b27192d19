"""The records of a JSON file: one to a line, in an array, or as a whole table.

The standard library decodes each record, and this module only finds where the next one begins. Streaming parsers such
as ijson do not serve here. They refuse what real corpora hold, such as a NaN, a raw tab in a string or a comma after
the last record, and they cannot name a record's line.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from headwalk.data.conversations import is_conversation, with_messages_gathered
from headwalk.data.files.columns import choose, is_id_list
from headwalk.data.files.text import MAX_RECORD_CHARACTERS
from headwalk.errors import FileError

_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_ARRAY_OF_RECORDS = re.compile(r"\[\s*+[^\d\]-]")
_LOOKAHEAD = 256
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_JSON_STARTS = (
    rf"[\s\[]*+\{{\s*{_STRING}\s*:",  # an object's first name
    rf'\s*\[\s*{_STRING}\s*(,\s*"|\]$)',  # a list of strings
    r"\s*\[[\s\[]*+\d+,[\d,\s]++\][,\]]?($| ?\[)",  # a list of token ids
)


def looks_like_json(lines: list[str]) -> bool:
    return any(re.match(start, "\n".join(lines), re.MULTILINE) for start in _JSON_STARTS)


class _JsonValues:
    """Values in a row: one to a line, spread over several, or all in one array."""

    def __init__(self, pieces: Iterator[str], path: Path, gathers_messages: bool) -> None:
        self._pieces = pieces
        self._path = path
        self._gathered = with_messages_gathered if gathers_messages else iter
        self._decoder = json.JSONDecoder(strict=False)
        # The text in hand, the place in it up to which it has been read, and that place's line in the file.
        self._text = ""
        self._at = 0
        self._line = 1
        # Where the latest value began.
        self.line = 1

    def _read_up_to(self, size: int) -> bool:
        """Whether that brought any more text."""
        parts = []
        held = len(self._text) - self._at
        while held < size and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            held += len(piece)
        if parts:
            self._text = "".join([self._text[self._at :], *parts])
            self._at = 0
        return bool(parts)

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def _next_character(self) -> str:
        while True:
            self._move_to(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if not self._read_up_to(_LOOKAHEAD):
                return self._text[self._at : self._at + 1]

    def _invalid(self, line: int, reason: str) -> FileError:
        return FileError(f"{self._path}, line {line}: not valid JSON ({reason}).")

    def _value(self) -> Any:
        self.line = self._line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                held = len(self._text) - self._at
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LOOKAHEAD
                # Reading on past the limit for one record is refused.
                wanted = max(held + 1, min(2 * held, MAX_RECORD_CHARACTERS))
                if not (may_go_on and self._read_up_to(wanted)):
                    raise self._invalid(
                        self.line + self._text.count("\n", self._at, error.pos), error.msg
                    ) from None
            except RecursionError:
                raise self._invalid(self.line, "it is nested too deeply") from None
            except ValueError:
                raise self._invalid(self.line, "a number has too many digits") from None
            else:
                self._move_to(end)
                return value

    def _elements(self) -> Iterator[Any]:
        self._move_to(self._at + 1)
        while (character := self._next_character()) != "]":
            if not character:
                raise self._invalid(self._line, "an array is never closed")
            yield self._value()
        self._move_to(self._at + 1)

    def _outermost(self) -> Iterator[Any]:
        while self._next_character():
            if _ARRAY_OF_RECORDS.match(self._text, self._at):
                yield from self._gathered(self._elements())
            else:
                yield self._value()

    def __iter__(self) -> Iterator[Any]:
        return self._gathered(self._outermost())


def _is_column(cells: Any) -> bool:
    """Rather than one record's value."""
    if not isinstance(cells, dict | list) or is_id_list(cells) or is_conversation(cells):
        return False
    # An object is a column by its rows' numbers.
    has_numbers = isinstance(cells, list) or all(key.isdecimal() for key in cells)
    return has_numbers and not any(isinstance(cell, dict) for cell in cells)


def _rows_of(table: Any, column: str | None, known: tuple[str, ...]) -> list[Any] | None:
    """Of a whole table in one object, in any layout that pandas writes. None for anything else."""
    if not isinstance(table, dict) or not table:
        return None
    names = list(table)
    if (index := choose(names, column, known)) is not None:
        if not _is_column(cells := table[names[index]]):
            return None
        alike = {n: v for n, v in table.items() if isinstance(v, type(cells)) and len(v) == len(cells)}
        keys = sorted(cells, key=int) if isinstance(cells, dict) else range(len(cells))
        return [{n: v.get(key) if isinstance(v, dict) else v[key] for n, v in alike.items()} for key in keys]
    rows, header = table.get("data"), table.get("columns")
    if isinstance(rows, list) and isinstance(header, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, header), row, strict=False)) for row in rows]
    if isinstance(rows, list):
        return rows
    is_by_index = all(name.isdecimal() and isinstance(row, dict) for name, row in table.items())
    return [table[name] for name in sorted(table, key=int)] if is_by_index else None


def json_records(
    pieces: Iterator[str], path: Path, column: str | None, known: tuple[str, ...]
) -> Iterator[tuple[str, Any]]:
    """Each record's place and value. Without a `column`, messages that follow one another are one conversation."""
    values = _JsonValues(pieces, path, gathers_messages=column is None)
    records = ((f"line {values.line}", value) for value in values)
    start = list(islice(records, 1))
    if start and (rows := _rows_of(start[0][1], column, known)) is not None:
        # Among other records, a list of texts might as well be one input's sentences.
        start += islice(records, 1)
        if len(start) == 1:
            rows = rows if column else list(with_messages_gathered(rows))
            start = [(f"row {number}", row) for number, row in enumerate(rows, 1)]
    yield from chain(start, records)
