"""A key's means beside their intervals, as a table with a row for each layer or head."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from headwalk.results.findings.wording import counted, named
from headwalk.results.result import Result
from headwalk.results.summary import format_number, with_interval

_HEADS_NAMED = 3
CHANCE = 0.05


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
    columns = xr.Dataset(
        {
            "mean": result[key],
            "low": bounds.sel(bound="low", drop=True),
            "high": bounds.sel(bound="high", drop=True),
            "is_clear": xr.concat([end.prod("bound", skipna=False) > 0 for end in strict], "test").all(
                "test"
            ),
        }
    )
    return rows_of(columns.sel(labels, drop=True)).dropna(subset="mean")


def rows_of(data: xr.Dataset) -> pd.DataFrame:
    """With a column `place`, which is a head as in "5.1", or else a layer."""
    rows = data.reset_coords(drop=True).expand_dims("_row").to_dataframe().reset_index()
    parts = [rows[dim].astype(str) for dim in ("layer", "head") if dim in rows]
    return rows.assign(place=[".".join(labels) for labels in zip(*parts, strict=True)] or "")


def unit(rows: pd.DataFrame) -> str:
    return "head" if "head" in rows else "layer"


def said(row: Any) -> str:
    return with_interval(row["mean"], row["low"], row["high"])


def by_size(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("mean", key=np.abs, ascending=False, kind="stable")


def highest_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("mean", ascending=False, kind="stable")


def first_few(rows: pd.DataFrame) -> str:
    """As in "heads 5.1 (0.930 [0.910, 0.950]), 7.2 (0.900) and 6.9 (0.880)"."""
    first, *others = rows.head(_HEADS_NAMED).to_dict("records")
    parts = [f"{row['place']} ({format_number(row['mean'])})" for row in others]
    return named(unit(rows), [f"{first['place']} ({said(first)})", *parts])


def which_are_clear(rows: pd.DataFrame) -> str:
    """Of rows that were made with `among`. It is empty where there are no intervals."""
    if rows["low"].isna().all():
        return ""
    clear = by_size(rows[rows["is_clear"]])["place"].tolist()
    allowing = f"Allowing for {counted(len(rows), 'comparison')}"
    if not clear:
        return f" {allowing}, none is clear of zero."
    return f" {allowing}, it is clear of zero in {named(unit(rows), clear)}."


def interval_cells(result: Result, key: str) -> pd.Series:
    """The text "mean [low, high]" for each combination of a key's labels."""
    bounds = result.interval(key)
    low, high = (bounds.sel(bound=side, drop=True) for side in ("low", "high"))
    return xr.apply_ufunc(
        with_interval, result[key], low, high, vectorize=True, output_dtypes=[object]
    ).to_series()
