"""What changed between the first and the last step of a series, or length of a sweep."""

from typing import Any

import pandas as pd

from headwalk.results.findings.estimates import (
    CHANCE,
    estimates,
    first_few,
    highest_first,
    rows_of,
    said,
    unit,
)
from headwalk.results.findings.sinks import first_token_sinks, sink_thresholds
from headwalk.results.findings.wording import named
from headwalk.results.result import Result
from headwalk.results.summary import format_number

_HEADLINES = ("first_token_score", "entropy", "max_logit", "isometry_deviation", "transport_gain")
_FOLLOW_LENGTH = ("first_token_score", "entropy")
_MOST_KEYS = 5
# Relative differences.
_ROUNDING, _LIKE_LENGTHS = 1e-5, 0.1


def _peak(rows: pd.DataFrame, key: str, dim: str) -> str:
    peaks, best = rows.groupby(dim)["mean"].max(), highest_first(rows).iloc[0]
    return (
        f"The largest {key} is {format_number(peaks.iloc[0])} at {dim} {peaks.index[0]} and "
        f"{format_number(peaks.iloc[-1])} at {dim} {peaks.index[-1]}. Its peak is {format_number(best['mean'])}, in "
        f"{unit(rows)} {best['place']} at {dim} {best[dim]}."
    )


def _clearly_moved(result: Result, key: str, dim: str, start: int, end: int, among: int) -> pd.Series:
    """By head or layer, the change in the mean where it is clear even as one of `among` comparisons."""
    bounds = result.interval(key, confidence=1 - CHANCE / among)
    a, b = (bounds.sel({dim: at}, drop=True) for at in (start, end))
    before, after = (result[key].sel({dim: at}, drop=True) for at in (start, end))
    is_apart = (b.min("bound") > a.max("bound")) | (b.max("bound") < a.min("bound"))
    moves = (after - before).where(is_apart & ~_is_rounding(before, after))
    return rows_of(moves.to_dataset(name="move")).set_index("place")["move"].dropna()


def _is_rounding(before: Any, after: Any) -> Any:
    """Where all inputs agree, an interval can be narrower than the rounding."""
    return abs(after - before) <= _ROUNDING * (abs(before) + abs(after))


def _change(result: Result, rows: pd.DataFrame, key: str, dim: str) -> list[str]:
    start, end = int(rows[dim].min()), int(rows[dim].max())
    before, after = (rows[rows[dim] == at].set_index("place")[["mean", "low", "high"]] for at in (start, end))
    before, after = before.align(after, join="inner")
    if before.empty:
        return []
    # The mean of the heads' intervals holds whatever their correlation.
    a, b = before.mean(skipna=False), after.mean(skipna=False)
    if _is_rounding(a["mean"], b["mean"]):
        change = f"stayed at {said(b)}."
    elif b["low"] > a["high"] or b["high"] < a["low"]:
        change = f"{'rose' if b['mean'] > a['mean'] else 'fell'} from {said(a)} to {said(b)}."
    else:
        ending = "." if pd.isna(a["low"] + b["low"]) else "; the intervals overlap."
        change = f"went from {said(a)} to {said(b)}{ending}"
    line = f"From {dim} {start} to {end}, the mean {key} {change}"
    if dim == "length" and (chance := key.replace("first_token_score", "first_token_chance")) in set(
        result
    ) - {key}:
        first, last = (format_number(result[chance].sel(length=at).mean().item()) for at in (start, end))
        line += f" Under uniform attention it would go from {first} to {last}."
    # Among many heads, chance alone moves one the most.
    moves = _clearly_moved(result, key, dim, start, end, among=len(before))
    if len(before) == 1 or moves.empty:
        return [line]
    place = moves.abs().idxmax()
    values = " to ".join(format_number(side["mean"][place]) for side in (before, after))
    return [
        f"{line} Among {unit(rows)}s with a clear change, it moved most in {unit(rows)} {place}, from {values}."
    ]


def _from_length_alone(result: Result, dim: str) -> list[str]:
    """Entropy and scores follow the length even under uniform attention, so such a change is not the model's."""
    if not any(key.endswith(_FOLLOW_LENGTH) for key in result):
        return []
    effect = "a longer input gives even uniform attention a higher entropy and a lower score for each token."
    if dim == "length":
        return [f"A change with length need not come from the model: {effect}"]
    lengths = list(result.data.attrs.get("mean_lengths", {}).values())
    if not lengths or abs(lengths[-1] - lengths[0]) <= _LIKE_LENGTHS * lengths[0]:
        return []
    return [f"The inputs' mean length also went from {lengths[0]:.0f} to {lengths[-1]:.0f}, and {effect}"]


def _first_sink(result: Result, dim: str) -> list[str]:
    if "" not in sink_thresholds(result.data.attrs) or "first_token_score" not in result:
        return []
    scores, sinks = estimates(result, "first_token_score"), first_token_sinks(result, "")
    if sinks.empty or (at := int(sinks[dim].min())) == (start := int(scores[dim].min())):
        return []
    # A head that sits at the threshold throughout passes it at some point by chance.
    moves = _clearly_moved(result, "first_token_score", dim, start, at, among=len(scores))
    risen = sinks[(sinks[dim] == at) & sinks["place"].isin(moves.index[moves > 0])]
    if risen.empty:
        return []
    heads = first_few(highest_first(risen))
    return [f"The first token is a sink earliest at {dim} {at}, in {heads}."]


def trend_findings(result: Result, dim: str) -> list[str]:
    keys = [key for key in result if set(result[key].dims) - {"head"} == {dim, "layer"}]
    lines, measured = [], set[int]()
    for key in ([key for key in keys if key.endswith(_HEADLINES)] or keys)[:_MOST_KEYS]:
        rows = estimates(result, key)
        measured.update(rows[dim])
        if rows[dim].nunique() > 1:
            is_maximum = key in result.data.attrs.get("maxima", ())
            lines += [_peak(rows, key, dim)] if is_maximum else _change(result, rows, key, dim)
    if len(measured) > 1:
        lines += _from_length_alone(result, dim)
    if len(measured) == 1:
        lines.append(f"Only {dim} {min(measured)} was measured, so there is no change to describe.")
    elif measured and (missing := sorted(set(result.data[dim].values.tolist()) - measured)):
        lines.append(f"There are no values for {named(dim, missing)}.")
    return lines + _first_sink(result, dim)
