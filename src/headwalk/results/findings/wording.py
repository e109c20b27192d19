"""What findings are made of: a table of estimates, and the phrases that speak of its rows.

A finding starts from `estimates(result, key)`, which sets each mean beside its interval and says whether it is clear of
zero. It picks rows from that table with pandas, and puts them in a sentence with the phrases here.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from headwalk.results.arrays import from_to
from headwalk.results.result import Result
from headwalk.results.summary import format_number, with_interval

HEADS_NAMED = 3
CHANCE = 0.05
_LISTED = 6


def estimates(result: Result, key: str, *, among: int = 1, **labels: Any) -> pd.DataFrame:
    """Columns `mean`, `low`, `high`, `place` and the labels. A row with no mean is left out.

    `is_clear` is whether the mean is away from zero, even as one of `among` comparisons. Among 144 heads, about seven
    with no effect would have a 95% interval that misses zero, so that chance is divided among them (Bonferroni).
    """
    confidence = 1 - CHANCE / max(among, 1)
    strict = [result.interval(key, confidence=confidence)]
    if among > 1:
        # A bootstrap has too few resamples to show so thin a tail, so Student's interval must agree.
        strict.append(Result.interval(result, key, confidence=confidence))
    bounds = result.interval(key)
    misses_zero = xr.concat([ends.prod("bound", skipna=False) > 0 for ends in strict], "test")
    columns = bounds.to_dataset("bound").assign(mean=result[key], is_clear=misses_zero.all("test"))
    return rows_of(columns.sel(labels, drop=True)).dropna(subset="mean")


def estimate(result: Result, key: str, **labels: Any) -> pd.Series:
    """The one row of a key that has no other labels. It is NaN if there is no mean."""
    return estimates(result, key, **labels).reindex([0]).iloc[0]


def rows_of(data: xr.Dataset) -> pd.DataFrame:
    """With a column `place`, which is a head as in "5.1", a layer, or a condition's name."""
    rows = data.reset_coords(drop=True).expand_dims("_row").to_dataframe().reset_index()
    parts = [rows[dim].astype(str) for dim in ("layer", "head") if dim in rows]
    if "condition" in rows:
        return rows.assign(place=list(map(repr, rows["condition"].tolist())))
    return rows.assign(place=[".".join(labels) for labels in zip(*parts, strict=True)] or "")


def unit(rows: pd.DataFrame) -> str:
    return next((dim for dim in ("condition", "head") if dim in rows), "layer")


def said(row: Any) -> str:
    return with_interval(row["mean"], row["low"], row["high"])


def by_size(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("mean", key=np.abs, ascending=False, kind="stable")


def highest_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("mean", ascending=False, kind="stable")


def first_few(rows: pd.DataFrame) -> str:
    """As in "heads 5.1 (0.930 [0.910, 0.950]), 7.2 (0.900) and 6.9 (0.880)"."""
    first, *others = rows.head(HEADS_NAMED).to_dict("records")
    parts = [f"{row['place']} ({format_number(row['mean'])})" for row in others]
    return named(unit(rows), [f"{first['place']} ({said(first)})", *parts])


def which_are_clear(rows: pd.DataFrame) -> str:
    """Of rows that were made with `among`. It is empty where there are no intervals."""
    if rows["low"].isna().all():
        return ""
    clear = by_size(rows[rows["is_clear"]])["place"].tolist()
    if len(rows) == 1:
        return f" It is {'clear' if clear else 'not clear'} of zero."
    verdict = f"it is clear of zero in {named(unit(rows), clear)}" if clear else "none is clear of zero"
    return f" {allowing_for(len(rows), verdict)}"


def allowing_for(comparisons: int, clause: str) -> str:
    """The clause as a sentence. One comparison needs no allowance."""
    if comparisons == 1:
        return f"{clause[0].upper()}{clause[1:]}."
    return f"Allowing for {counted(comparisons, 'comparison')}, {clause}."


def if_intervals(protocol: Mapping[str, Any], words: str = ", with paired 95% intervals") -> str:
    """One input has none."""
    return "" if protocol["inputs"] == 1 else words


def metric_named(protocol: Mapping[str, Any]) -> str:
    """Without the digests by which the protocol tells long lists of answers apart."""
    return re.sub(r"<(.*?) [0-9a-f]{8}>", r"\1", protocol["metric"])


def unfinished_conditions(result: Result, *keys: str) -> list[str]:
    """An interrupted experiment keeps the conditions that had finished, which may be only some of a batch's."""
    protocol = result._protocol
    if not protocol["interrupted"] or all((result.count(key) >= protocol["inputs"]).all() for key in keys):
        return []
    return [
        "Not every condition has a value for every input. Each mean is over the inputs that have one, and nothing "
        "here speaks for a condition that did not run."
    ]


def within_scope(result: Result, key: str, lines: Iterable[str]) -> list[str]:
    """A sentence gets quoted alone, so each says which edges its key covers, unless that is all of them."""
    scope = result._protocol["scopes"].get(key)
    if not scope:
        return list(lines)
    options = ", ".join(f"{name}={value}" for name, value in scope.items())
    return [f"With {options}: {line}" for line in lines]


def listed(parts: Iterable[Any]) -> str:
    words = list(map(str, parts))
    if len(words) > _LISTED + 1:
        words = [*words[:_LISTED], f"{len(words) - _LISTED} more"]
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    return f"{count} {_plural(noun, count)}"


def named(noun: str, parts: Sequence[Any]) -> str:
    """As in "head 5.1", or "heads 5.1 and 7.2"."""
    return f"{_plural(noun, len(parts))} {listed(parts)}"


def layers_named(layers: Iterable[int]) -> str:
    """As in "layers 0 and 2 to 5"."""
    numbers = sorted(set(layers))
    parts = []
    for _, places in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in places]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else list(map(str, run))
    return f"{_plural('layer', len(numbers))} {listed(parts)}"


def span(values: pd.Series) -> str:
    """As in "0.1 to 0.3", or one number if both ends read the same."""
    return from_to(format_number(values.min()), format_number(values.max()))
