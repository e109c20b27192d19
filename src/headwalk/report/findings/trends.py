"""What changed between the first and the last step of a series, or length of a sweep."""

import pandas as pd

from headwalk.report.findings.estimates import estimates, first_few, highest_first, said, unit
from headwalk.report.findings.sinks import passing, sink_thresholds
from headwalk.report.findings.wording import named
from headwalk.report.result import Result
from headwalk.report.table import format_number

_HEADLINES = ("first_token_score", "entropy", "max_logit", "isometry_deviation", "connection_energy")
_MOST_KEYS = 5


def _peak(rows: pd.DataFrame, key: str, dim: str) -> str:
    peaks, best = rows.groupby(dim)["mean"].max(), highest_first(rows).iloc[0]
    return (
        f"The largest {key} is {format_number(peaks.iloc[0])} at {dim} {peaks.index[0]} and "
        f"{format_number(peaks.iloc[-1])} at {dim} {peaks.index[-1]}. Its peak is {format_number(best['mean'])}, in "
        f"{unit(rows)} {best['place']} at {dim} {best[dim]}."
    )


def _change(rows: pd.DataFrame, key: str, dim: str) -> list[str]:
    start, end = rows[dim].min(), rows[dim].max()
    before, after = (rows[rows[dim] == at].set_index("place")[["mean", "low", "high"]] for at in (start, end))
    before, after = before.align(after, join="inner")
    if before.empty:
        return []
    # The mean of the heads' intervals holds whatever their correlation.
    a, b = before.mean(skipna=False), after.mean(skipna=False)
    verb = "rose" if b["low"] > a["high"] else "fell" if b["high"] < a["low"] else "went"
    line = f"From {dim} {start} to {end}, the mean {key} {verb} from {said(a)} to {said(b)}"
    line += "; the intervals overlap." if verb == "went" and pd.notna(a["low"] + b["low"]) else "."
    moves = after["mean"] - before["mean"]
    if len(moves) == 1 or not moves.any():
        return [line]
    place = moves.abs().idxmax()
    values = " to ".join(format_number(side["mean"][place]) for side in (before, after))
    return [f"{line} It moved most in {unit(rows)} {place}, from {values}."]


def _first_sink(result: Result, dim: str) -> list[str]:
    threshold = sink_thresholds(result.data.attrs).get("")
    if threshold is None or "first_token_score" not in result:
        return []
    scores = estimates(result, "first_token_score")
    sinks = passing(scores, threshold)
    if sinks.empty or (at := sinks[dim].min()) == scores[dim].min():
        return []
    heads = first_few(highest_first(sinks[sinks[dim] == at]))
    return [f"The first token passes the sink threshold of {threshold:g} earliest at {dim} {at}, in {heads}."]


def trend_findings(result: Result, dim: str) -> list[str]:
    keys = [key for key in result if set(result[key].dims) - {"head"} == {dim, "layer"}]
    lines, measured = [], set[int]()
    for key in ([key for key in keys if key.endswith(_HEADLINES)] or keys)[:_MOST_KEYS]:
        rows = estimates(result, key)
        measured.update(rows[dim])
        if rows[dim].nunique() > 1:
            is_maximum = key in result.data.attrs.get("maxima", ())
            lines += [_peak(rows, key, dim)] if is_maximum else _change(rows, key, dim)
    if len(measured) == 1:
        lines.append(f"Only {dim} {min(measured)} was measured, so there is no change to describe.")
    elif measured and (missing := sorted(set(result.data[dim].values.tolist()) - measured)):
        lines.append(f"There are no values for {named(dim, missing)}.")
    return lines + _first_sink(result, dim)
