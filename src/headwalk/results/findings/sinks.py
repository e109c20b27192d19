"""Where a report's sinks are.

The findings count the heads in which a token's mean score is above the bar, since that count does not grow with the
number of inputs. They call it a sink outright only where the whole interval is above the bar too. They ask that of the
first token, and then of each input's most-attended token in the heads that remain.
"""

import numpy as np
import pandas as pd
import xarray as xr

from headwalk.engine.sinks import rule_in_words, sink_bar
from headwalk.results.findings.wording import (
    counted,
    estimates,
    first_few,
    highest_first,
    layers_named,
    said,
    span,
    within_scope,
)
from headwalk.results.intervals import NO_SPREAD
from headwalk.results.result import Result
from headwalk.results.summary import format_number

_CHANCE_OF = {"first_token_score": "first_token_chance", "sink_score": "sink_chance"}


def sink_thresholds(result: Result) -> dict[str, float | None]:
    """By the prefix of each `Sinks`. Of several thresholds, the middle one. `None` is the default rule."""
    return {
        key.removesuffix("sink_rate"): given[len(given) // 2] if isinstance(given, list) else given
        for key, given in result._protocol["thresholds"].items()
    }


def judged(result: Result, prefix: str, key: str) -> pd.DataFrame:
    """A score's `estimates`, with the `bar` that a sink must pass and, under the default rule, its `chance`.

    `passes` is whether the mean is above the bar, and `is_sink` whether its whole interval is, if it has one.
    """
    rows = estimates(result, prefix + key)
    threshold = sink_thresholds(result)[prefix]
    rows["chance"] = np.nan
    if threshold is None:
        chance = result[prefix + _CHANCE_OF[key]]
        labels = {dim: ("row", rows[dim].to_numpy()) for dim in chance.dims}
        rows["chance"] = chance.sel(xr.Dataset(labels).data_vars).values
    rows["bar"] = sink_bar(threshold, rows["chance"].to_numpy())
    return rows.assign(
        passes=rows["mean"] > rows["bar"], is_sink=rows["low"].fillna(rows["mean"]) > rows["bar"]
    )


def first_token_sinks(result: Result, prefix: str) -> pd.DataFrame:
    """The heads in which the first token is a sink, as rows of `judged`."""
    return judged(result, prefix, "first_token_score").query("is_sink")


def _no_sink(report: Result, prefix: str, top: pd.DataFrame, threshold: float | None, noun: str) -> str:
    best = highest_first(top).iloc[0]
    is_close = (top["high"] > top["bar"]).any()
    verdict = "No head clearly has a sink" if is_close else "No head has a sink on average"
    line = (
        f"{verdict}. The most attention that a head gives one {noun} is {said(best)}, in head {best['place']}"
    )
    if threshold is None:
        line += f", where uniform attention would give that {noun} {format_number(best['chance'])}"
    line += f". A sink's score is {rule_in_words(threshold)}."
    rates = _rates(report, prefix, "sink_rate")
    if rates is not None and (rates > 0).any():
        line += f" Single inputs have sinks in {layers_named(rates['layer'][rates > 0].values.tolist())}."
    return line


def _rates(report: Result, prefix: str, key: str) -> xr.DataArray | None:
    """At the threshold that the findings use."""
    if prefix + key not in report:
        return None
    rates = report[prefix + key]
    swept = f"{prefix}threshold"
    return rates.sel({swept: sink_thresholds(report)[prefix]}) if swept in rates.dims else rates


def _how_clear(report: Result, key: str, passing: pd.DataFrame) -> str:
    """Of heads whose mean passes, in how many the interval does. It is empty if that is all of them."""
    if passing["is_sink"].all():
        return ""
    inputs = counted(int(report.count(key).max()), "input")
    line = f" From {inputs}, that is clear in {passing['is_sink'].sum() or 'none'} of those heads."
    if report.stderr(key).max() <= NO_SPREAD:
        line += " All the inputs gave the same scores, so the intervals reflect only how few they are."
    return line


def _first_token(first: pd.DataFrame, threshold: float | None, how_clear: str) -> str:
    sinks = first.query("passes")
    claim = "On these inputs, the first token scores as a sink" if how_clear else "The first token is a sink"
    line = (
        f"{claim} in {len(sinks)} of {counted(len(first), 'head')}, in {layers_named(sinks['layer'])}: it gets over "
        f"{sinks['bar'].min():.3g} of their attention.{how_clear} "
        f"It gets the most in {first_few(highest_first(sinks))}."
    )
    if threshold is None:
        line += f" Uniform attention would give it {span(sinks['chance'])}."
    return line


def _contribution(report: Result, first: pd.DataFrame, key: str) -> list[str]:
    if key not in report:
        return []
    shares = estimates(report, key).set_index("layer")
    attention = first.groupby("layer")["mean"].mean()
    has_sink = attention.index.isin(first.query("passes")["layer"])
    return [
        f"In layer {layer} it gets {format_number(mean)} of the attention, and supplies {said(shares.loc[layer])} of "
        "what the edges write."
        for layer, mean in attention[has_sink & attention.index.isin(shares.index)].nlargest(1).items()
    ]


def _other_sinks(
    others: pd.DataFrame, first: pd.DataFrame, noun: str, has_all_rows: bool, how_clear: str
) -> str:
    """`others` are the heads whose top token passes, but whose first token does not."""
    where = counted(len(others), "other head" if first["passes"].any() else "head")
    if not has_all_rows:
        return (
            f"In {where}, in {layers_named(others['layer'])}, one {noun} gets as much of these rows' attention as a "
            f"sink would, most of all in {first_few(highest_first(others))}. Over few rows that may be just a query's "
            f"own {noun} or its neighbour, so it shows no sink."
        )
    claim = "scores as a sink on these inputs" if how_clear else "is a sink on average"
    line = (
        f"In {where}, in {layers_named(others['layer'])}, each input's most-attended {noun} {claim}.{how_clear} "
        f"It gets the most in {first_few(highest_first(others))}."
    )
    is_below = first["high"].fillna(first["mean"]) <= first["bar"]
    if not_first := first[is_below]["place"].isin(others["place"]).sum():
        line += f" In {not_first} of these heads the first token is clearly no sink."
    return f"{line} To see which it is: hw.sink_tokens(model, inputs)"


def _how_counted(report: Result, prefix: str, top: pd.DataFrame, threshold: float | None, noun: str) -> str:
    line = f"A {noun}'s score in a head is the mean attention that it gets, and a sink's is {rule_in_words(threshold)}."
    if top["low"].isna().all():
        return line
    line += " A head is counted if that score passes, and is clear if its whole interval does."
    rates = _rates(report, prefix, "first_token_sink_rate")
    if rates is not None and rates.mean() > 0:
        line += f" Judged input by input, the first token passes in {float(rates.mean()):.1%} of the heads on average."
    return line


def _given_threshold(report: Result, threshold: float | None) -> list[str]:
    if threshold is None or "lengths" not in report._protocol:
        return []
    shortest = report._protocol["lengths"]["min"]
    if not shortest or np.mean(1 / np.arange(1, shortest + 1)) <= threshold:
        return []
    return [
        f"The shortest input has a length of {shortest}, where uniform attention can pass {threshold:g} too. The "
        "default, threshold=None, allows for that."
    ]


def sink_findings(report: Result, prefix: str, threshold: float | None) -> list[str]:
    key = f"{prefix}sink_score"
    if key not in report:
        return []
    top = judged(report, prefix, "sink_score")
    if top.empty:
        return []
    # Only graphs have no first token.
    has_first = f"{prefix}first_token_score" in report
    first = judged(report, prefix, "first_token_score") if has_first else top[:0]
    noun = "token" if has_first else "node"
    sinks = first.query("passes")
    others = top[top["passes"] & ~top["place"].isin(sinks["place"])]
    if sinks.empty and others.empty:
        return within_scope(report, key, [_no_sink(report, prefix, top, threshold, noun)])
    lines = []
    if not sinks.empty:
        lines.append(_first_token(first, threshold, _how_clear(report, f"{prefix}first_token_score", sinks)))
        lines += _contribution(report, first, f"{prefix}first_token_contribution")
    if not others.empty:
        has_all_rows = key not in report._protocol["scopes"]
        lines.append(_other_sinks(others, first, noun, has_all_rows, _how_clear(report, key, others)))
    target = ", target='first'" if len(sinks) >= len(others) else ""
    next_steps = [f"To test whether the sink matters: hw.sink_ablation(model, inputs{target})"]
    if not (first["is_sink"].any() or top["is_sink"].any()):
        lines.append("No head clearly has a sink, for want of inputs. To settle it, measure more.")
        next_steps = []
    return [
        *within_scope(report, key, lines),
        _how_counted(report, prefix, top, threshold, noun),
        *_given_threshold(report, threshold),
        *next_steps,
    ]
