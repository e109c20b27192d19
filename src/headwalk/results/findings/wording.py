"""The phrases that findings are made of."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, SupportsIndex

import pandas as pd

from headwalk.results.summary import INTERRUPTED, format_number, terminal_width

_LISTED = 6
_INTERVAL = re.compile(r"\d \[\S+, \S+\]")


def listed(parts: Iterable[Any], most: int = _LISTED) -> str:
    words = list(map(str, parts))
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def scope_of(protocol: dict[str, Any], key: str) -> dict[str, str]:
    return protocol.get("scopes", {}).get(key, {})


def within_scope(protocol: dict[str, Any], key: str, lines: Iterable[str]) -> list[str]:
    """A sentence gets quoted alone, so each says which edges its key covers, unless that is all of them."""
    if not (scope := scope_of(protocol, key)):
        return list(lines)
    options = ", ".join(f"{name}={value}" for name, value in scope.items())
    return [f"With {options}: {line}" for line in lines]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def named(noun: str, parts: Sequence[Any]) -> str:
    """As in "head 5.1", or "heads 5.1 and 7.2"."""
    return f"{noun}{'s' * (len(parts) > 1)} {listed(parts)}"


def layers_named(layers: Iterable[int]) -> str:
    """As in "layers 0 and 2 to 5"."""
    numbers, parts = sorted(set(layers)), []
    for _, places in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in places]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else list(map(str, run))
    return f"layer{'s' * (len(numbers) > 1)} {listed(parts)}"


def span(values: pd.Series) -> str:
    """As in "0.1 to 0.3", or one number if both ends read the same."""
    return " to ".join(dict.fromkeys(format_number(end) for end in (values.min(), values.max())))


def token_at(position: SupportsIndex, token: str) -> str:
    return f"{position} {token!r}" if token else str(position)


def bulleted(lines: list[str]) -> str:
    style: dict[str, Any] = {"initial_indent": "- ", "subsequent_indent": "  ", "break_on_hyphens": False}
    return "\n".join(textwrap.fill(line, terminal_width(), **style) for line in lines)


def scope(protocol: dict[str, Any], findings: list[str]) -> list[str]:
    """What a reader of the findings alone must know of how they were measured."""
    limited = [text.partition("(")[0] for text in protocol.get("statistics", ()) if "queries=" in text]
    lines = {
        "There is only one input, so there are no intervals, and these numbers describe it alone.": (
            protocol.get("inputs") == 1
        ),
        "Brackets hold 95% intervals over the inputs.": any(map(_INTERVAL.search, findings)),
        **{f"{name} covers only the rows that its queries= chose.": True for name in limited},
        f"This was measured under edits: {'; '.join(protocol.get('edits', ()))}.": protocol.get("edits"),
        INTERRUPTED: protocol.get("interrupted"),
    }
    return [line for line, applies in lines.items() if applies]
