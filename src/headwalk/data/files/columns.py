"""Which column or field of a file holds its inputs, and what a record's input is.

The user may name the column. Otherwise it is the first with a well-known name, such as "text", and the file is refused
if another might be meant just as well.
"""

from pathlib import Path
from typing import Any

from headwalk.data.conversations import (
    CONVERSATION_FIELDS,
    TEXT_FIELDS,
    Conversation,
    conversation,
    conversation_in,
    is_conversation,
    parsed,
    rival_of,
)
from headwalk.data.inputs import ROW_FIELDS
from headwalk.errors import FileError, InputError

KNOWN_FIELDS = (*TEXT_FIELDS, "input_ids", *CONVERSATION_FIELDS)


def normal(name: str) -> str:
    return name.strip().strip("'").casefold()


def choose(names: list[str], column: str | None, known: tuple[str, ...]) -> int | None:
    """The place of `column`, or else of the first of the `known` names, in any case."""
    if column in names:
        return names.index(column)
    plain = [normal(name) for name in names]
    return next(
        (plain.index(name) for name in (known if column is None else [normal(column)]) if name in plain), None
    )


def is_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


class Field:
    """Takes each record's input from the field that the first record had it in."""

    def __init__(self, path: Path, column: str | None) -> None:
        self._path = path
        self._column = column
        self._is_chosen = column is not None

    def among(self, names: list[str], place: str) -> str:
        if (index := choose(names, self._column, KNOWN_FIELDS)) is None:
            shown = [name[:30] for name in names[:20]]
            raise FileError(
                f"{self._path}, {place}: no {self._column or 'text'!r} field among {shown}. Pass --column."
            )
        self._column = names[index]
        return self._column

    def value(self, record: Any, place: str) -> Any:
        """A text, token ids, a row with its ids, or a conversation; None for an empty record."""
        fields = record if isinstance(record, dict) else {}
        try:
            value = self._cell(record, place) if isinstance(record, dict) else record
            value = conversation(value, fields) if is_conversation(value) else value
        except InputError as error:
            raise FileError(f"{self._path}, {place}: {error}") from None
        if value is None or isinstance(value, str | Conversation):
            return value
        if not is_id_list(value):
            raise FileError(
                f"{self._path}, {place}: expected text, token ids or messages with a role and content, "
                f"found {str(value)[:40]!r}."
            )
        row = {}
        for name in ROW_FIELDS[1:]:
            part = parsed(fields.get(name))
            is_whole = isinstance(part, list) and all(isinstance(n, int | float) and n % 1 == 0 for n in part)
            if is_whole and (name == "seq_lengths" or len(part) == len(value)):
                row[name] = list(map(int, part))
            elif part not in (None, "") and name != "labels" and self._column == "input_ids":
                raise FileError(f"{self._path}, {place}: {name!r} must hold a whole number for each token.")
        return {**row, "input_ids": value} if row and value else value

    def _cell(self, record: dict[str, Any], place: str) -> Any:
        name = self.among(list(record), place)
        if not self._is_chosen and (rival := rival_of(name, record)):
            raise InputError(f"either {name!r} or {rival!r} might be the input. Pass --column to choose.")
        value = conversation_in(record, name) or record[name]
        if normal(name) not in ("input_ids", *CONVERSATION_FIELDS):
            # Tools that guess types save the text 1984 as a number.
            return str(value) if type(value) is int else value
        if not isinstance(value, str) or not value.startswith("["):
            return value
        value = parsed(value)
        if isinstance(value, str):
            raise InputError(
                f"{name!r} holds a list that is not JSON. Save the table as JSON Lines or Parquet."
            )
        return value
