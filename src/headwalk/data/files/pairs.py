"""A file of prompts with their answers, for `headwalk patch`.

Each record holds a prompt or a pair of them, and the answers that the metric needs, under any of the names that people
use for them.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from headwalk.data.conversations import TEXT_FIELDS, rival_of
from headwalk.data.files import read_records
from headwalk.data.files.columns import is_id_list, normal
from headwalk.errors import FileError, warn

# The source's parts are patched into the input, so the source is the prompt that the answers are right for.
NAMES = {
    "source": ("source", "clean"),
    "input": ("input", "corrupted", "corrupt"),
    "right": ("right", "correct", "answer"),
    "wrong": ("wrong", "incorrect"),
}
# Where only one prompt is needed, it is the first of these. Beside a text, `source` is usually where that came from.
_LONE_NAMES = ("clean", *(name for name in TEXT_FIELDS if name != "input"), "source", "input", "input_ids")
# The answers that each metric takes.
ANSWERS = {
    "logit_diff": ("right", "wrong"),
    "prob_diff": ("right", "wrong"),
    "log_prob": ("right",),
    "loss": (),
    "kl": (),
}
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# As JSON, Python and NumPy print a collection of strings. NumPy puts no commas between them.
_PRINTED = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})[\s,]*)+[\])}}]")
_BETWEEN_TOKENS = re.compile(r"(?<=.) *\| *(?=.)|(?<=\w) *[,;](?= *\w)")

Record = list[tuple[str, Any]]


class Pair(NamedTuple):
    """What the metric or an ablation does not need is None."""

    source: Any = None
    input: Any = None
    right: Any = None
    wrong: Any = None


def _field(record: Record, role: str, names: tuple[str, ...]) -> tuple[str, Any]:
    found = [(name, value) for name, value in record if normal(name) in names]
    if len(found) > 1:
        raise FileError(f"{found[0][0]!r} and {found[1][0]!r} both name the {role}. Rename one.")
    if not found:
        advice = {
            "source": " With no sources, use --ablate.",
            "right": " With no answers, use --metric loss or kl.",
            "wrong": " With no wrong answers, use --metric log_prob.",
        }.get(role, "")
        wanted = " or ".join(map(repr, names))
        raise FileError(f"no {wanted} among {[name[:30] for name, _ in record]}.{advice}")
    name, value = found[0]
    spaces = " " if role in ("right", "wrong") else None
    if value is None or value == [] or (isinstance(value, str) and not value.strip(spaces)):
        raise FileError(f"{name!r} is empty.")
    return name, value


def _lone_name(record: Record, path: Path) -> str:
    present = [normal(name) for name, _ in record]
    names = [name for name in _LONE_NAMES if name in present]
    if not names:
        raise FileError(f"no 'input' or 'text' among {[name[:30] for name, _ in record]}. Pass --column.")
    # Beside `input`, `source` may be the other prompt of a pair, or where the input came from.
    rival = "input" if names[:2] == ["source", "input"] else rival_of(names[0], dict(record))
    if rival:
        raise FileError(f"either {names[0]!r} or {rival!r} might be the prompt. Pass --column to choose.")
    if others := [name for name in present if name in (*names[1:], *NAMES["input"]) and name != names[0]]:
        warn(f"The prompts are those under {names[0]!r} in {path.name}, not {others[0]!r}. --column chooses.")
    return names[0]


def _prompt(name: str, value: Any) -> str | list[int]:
    if isinstance(value, str):
        return value.rstrip()
    if not is_id_list(value):
        raise FileError(f"{name!r} must be text or token ids, not {str(value)[:40]!r}.")
    return value


def _token(name: str, value: Any, adds_space: bool) -> str | int:
    if type(value) is int:
        return value
    if not isinstance(value, str) or not (word := value.strip(" ")):
        raise FileError(f"{name!r} must be text or token id, not {str(value)[:40]!r}.")
    # Spreadsheets and editors add and drop spaces unseen.
    return f" {word}" if adds_space and (word[0].isalnum() or value[0] == " ") else word


def _members(name: str, value: Any) -> list[Any]:
    """Of a set of tokens: a list, a list as it prints, or words with bars, commas or semicolons between them."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    cell = value.strip(" ")
    if _PRINTED.fullmatch(cell):
        try:
            return [ast.literal_eval(part) for part in re.findall(_QUOTED, cell)]
        except (SyntaxError, ValueError):
            pass
    elif not re.fullmatch(r"(?s)[\[({].*\w.*[\])}]", cell):
        return _BETWEEN_TOKENS.split(value)
    raise FileError(
        f"{name!r} holds {cell[:40]!r}, which is not a list of quoted texts. Write texts as in 52|53, or save token "
        "ids as JSON Lines or Parquet."
    )


def _answer(name: str, value: Any, metric: str, adds_space: bool) -> Any:
    if metric == "prob_diff":
        return [_token(name, member, adds_space) for member in _members(name, value)]
    if metric == "log_prob" and not isinstance(value, str):
        return _prompt(name, [value] if type(value) is int else value)
    return _token(name, value, adds_space)


def read_pairs(
    path: Path,
    adds_space: bool,
    metric: str = "logit_diff",
    has_sources: bool = True,
    column: str | None = None,
    **options: Any,
) -> Iterator[Pair]:
    """Without sources, a record's `input` is the prompt that its answers are right for, or else its `column`."""
    known = NAMES["source"] if has_sources else _LONE_NAMES if column is None else (normal(column),)
    fields = None
    for place, record in read_records(path, known, **options):
        try:
            if record is None:
                raise FileError(f"expected a record with named fields, such as {', '.join(NAMES)}.")
            if has_sources:
                fields = {role: _prompt(*_field(record, role, NAMES[role])) for role in ("source", "input")}
            else:
                column = column or _lone_name(record, path)
                fields = {"input": _prompt(*_field(record, "input", (normal(column),)))}
            for role in ANSWERS[metric]:
                fields[role] = _answer(*_field(record, role, NAMES[role]), metric, adds_space)
        except FileError as error:
            raise FileError(f"{path}, {place}: {error}") from None
        yield Pair(**fields)
    if fields is None:
        raise FileError(f"{path} holds no {'pairs' if has_sources else 'prompts'}.")
