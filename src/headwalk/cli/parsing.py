"""Turns what was typed into the arguments of the Python API."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import headwalk._exports  # noqa: F401  (it registers every statistic)
from headwalk.api.watch import DEFAULT_STATISTICS, Defaults
from headwalk.cli.options import BUDGETS
from headwalk.errors import InputError
from headwalk.select.per_input import matching
from headwalk.select.selection import Selection
from headwalk.stats import BY_COMMAND_NAME, Statistic
from headwalk.stats.spans import AttentionTo

_MAX_LAYER = 10_000


def parse_layers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    layers: list[int] = []
    for part in text.replace(" ", "").split(","):
        span = re.fullmatch(r"(\d+)-(\d+)", part)
        if span and int(span[1]) <= int(span[2]) <= _MAX_LAYER:
            layers += range(int(span[1]), int(span[2]) + 1)
        elif re.fullmatch(r"-?\d+", part):
            layers.append(int(part))
        else:
            raise InputError(f"--layers takes numbers and ranges such as 0,5-7, not {text!r}.")
    return layers


def position_or_text(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d{1,9}", text) else text


def parse_rows(text: str | None) -> int | Selection | None:
    rows = None if text is None else position_or_text(text)
    return matching(rows) if isinstance(rows, str) else rows


def _attention_to(spans: list[str], queries: str | None) -> AttentionTo:
    texts: dict[str, Selection] = {}
    for span in spans:
        name, is_named, text = span.partition("=")
        if not (name := name.strip()) or name in texts or (is_named and not text):
            raise InputError(f"--span takes NAME=TEXT or TEXT, each with a name of its own, not {span!r}.")
        texts[name] = matching(text if is_named else span)
    return AttentionTo(texts, queries=parse_rows(queries))


def parse_stats(
    text: str | None, spans: list[str] | None, queries: str | None, settings: dict[str, Any]
) -> Sequence[Statistic]:
    """With spans and no --stats, only the spans are measured. Each setting goes to the statistics that take it."""
    names = [] if text is None else list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if not spans and (queries is not None or "attentionto" in names):
        raise InputError(
            f"{'--from' if queries is not None else '--stats attentionto'} needs a --span NAME=TEXT."
        )
    if unknown := [name for name in names if name not in BY_COMMAND_NAME]:
        raise InputError(f"--stats has no {unknown[0]!r}. Choose from {', '.join(BY_COMMAND_NAME)}.")
    if "coverage" in names:
        settings = settings | {"budgets": parse_counts(settings.get("budgets", BUDGETS), "--budgets")}
    are_defaults = not names and not spans
    named = [BY_COMMAND_NAME[name] for name in names if name != "attentionto"]
    stats: list[Statistic] = []
    unused = set(settings)
    for kind in DEFAULT_STATISTICS if are_defaults else named:
        taken = settings.keys() & inspect.signature(kind).parameters.keys()
        stats.append(kind(**{name: settings[name] for name in taken}))
        unused -= taken
    if unused:
        raise InputError(f"--{min(unused)} applies to none of the chosen statistics.")
    if spans:
        stats.append(_attention_to(spans, queries))
    return Defaults(stats) if are_defaults else stats


def parse_counts(text: str, option: str) -> list[int]:
    if not re.fullmatch(r"\d{1,9}(,\d{1,9})*", text.replace(" ", "")):
        raise InputError(f"{option} takes numbers such as 16,64,256, not {text!r}.")
    return [int(part) for part in text.replace(" ", "").split(",")]
