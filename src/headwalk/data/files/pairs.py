"""A file of prompt pairs with their answers, for `headwalk patch`.

Each record holds two prompts and two answers, under any of the names that people use for them.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from headwalk.data.files import read_records
from headwalk.data.files.columns import normal
from headwalk.errors import FileError

# The source's parts are patched into the input, so the source is the prompt that the answers are right for.
NAMES = {
    "source": ("source", "clean"),
    "input": ("input", "corrupted", "corrupt"),
    "right": ("right", "correct", "answer"),
    "wrong": ("wrong", "incorrect"),
}


class Pair(NamedTuple):
    source: str | list[int]
    input: str | list[int]
    right: str | int
    wrong: str | int


def _field(record: Any, role: str, place: str, adds_space: bool) -> Any:
    if not isinstance(record, list):
        raise FileError(f"{place}: expected a record with the fields {', '.join(NAMES)}.")
    found = [(name, value) for name, value in record if normal(name) in NAMES[role]]
    if len(found) != 1:
        wanted = " or ".join(map(repr, NAMES[role]))
        raise FileError(
            f"{place}: {found[0][0]!r} and {found[1][0]!r} both name the {role}. Rename one."
            if found
            else f"{place}: no {wanted} among {[name[:30] for name, _ in record]}."
        )
    name, value = found[0]
    is_prompt = role in ("source", "input")
    if value is None or (isinstance(value, str) and not value.strip(None if is_prompt else " ")):
        raise FileError(f"{place}: {name!r} is empty.")
    if isinstance(value, str) and is_prompt:
        return value.rstrip()
    if isinstance(value, str):
        # Spreadsheets and editors add and drop spaces unseen.
        word = value.strip(" ")
        return f" {word}" if adds_space and (word[0].isalnum() or value[0] == " ") else word
    ids = value if is_prompt else [value]
    if isinstance(ids, list) and all(type(token) is int for token in ids):
        return value
    raise FileError(
        f"{place}: {name!r} must be text or token {'ids' if is_prompt else 'id'}, not {str(value)[:40]!r}."
    )


def read_pairs(path: Path, adds_space: bool, **options: Any) -> Iterator[Pair]:
    pair = None
    for place, record in read_records(path, NAMES["source"], **options):
        pair = Pair(**{role: _field(record, role, f"{path}, {place}", adds_space) for role in NAMES})
        yield pair
    if pair is None:
        raise FileError(f"{path} holds no pairs.")
