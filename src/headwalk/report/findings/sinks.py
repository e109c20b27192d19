"""Where a report's sinks are."""

from typing import Any

import numpy as np
import pandas as pd

from headwalk.report.findings.estimates import estimates, first_few, highest_first, said
from headwalk.report.findings.wording import counted, layers_named
from headwalk.report.result import Result
from headwalk.report.table import format_number


def sink_thresholds(protocol: dict[str, Any]) -> dict[str, float]:
    """By the prefix of each `Sinks`. Of several thresholds, the middle one."""
    return {
        key.removesuffix("sink_rate"): float(np.ravel(given)[np.size(given) // 2])
        for key, given in protocol.get("thresholds", {}).items()
    }


def passing(scores: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """The heads whose whole interval is above the threshold; or for one input, whose score is."""
    return scores[scores["low"].fillna(scores["mean"]) > threshold]


def _no_sink(top: pd.DataFrame, threshold: float) -> str:
    best = highest_first(top).iloc[0]
    verdict = (
        "No head clearly has a sink" if (top["high"] > threshold).any() else "No head has a sink on average"
    )
    return (
        f"{verdict}. The most attention that a head gives one key is {said(best)}, in head {best['place']}, "
        f"and a sink gets over {threshold:g}."
    )


def _contribution(report: Result, first: pd.DataFrame, sinks: pd.DataFrame, key: str) -> list[str]:
    if key not in report:
        return []
    shares = estimates(report, key).set_index("layer")
    attention = first.groupby("layer")["mean"].mean()
    attention = attention[attention.index.isin(shares.index) & attention.index.isin(sinks["layer"])]
    return [
        f"In layer {layer} it gets {format_number(mean)} of the attention, and supplies {said(shares.loc[layer])} of "
        "what the edges write."
        for layer, mean in attention.nlargest(1).items()
    ]


def _other_sinks(others: pd.DataFrame, first: pd.DataFrame, threshold: float, is_sampled: bool) -> str:
    """`others` are the heads whose top token passes the threshold, but whose first token does not clearly."""
    where = counted(len(others), "head" if passing(first, threshold).empty else "other head")
    line = (
        f"In {where}, in {layers_named(others['layer'])}, the most-attended {'node' if first.empty else 'token'} gets "
        f"over {threshold:g}, and the most in {first_few(highest_first(others))}."
    )
    not_first = first[first["high"].fillna(first["mean"]) <= threshold]["place"].isin(others["place"]).sum()
    if is_sampled:
        line += " Sampling rows inflates that score, so these need not be sinks."
    elif not_first:
        line += f" In {not_first} of them the first token is clearly no sink."
    return f"{line} To see which it is: hw.sink_tokens(model, inputs)"


def sink_findings(report: Result, prefix: str, threshold: float) -> list[str]:
    if f"{prefix}sink_score" not in report or (top := estimates(report, f"{prefix}sink_score")).empty:
        return []
    protocol, key = report.data.attrs, f"{prefix}first_token_score"
    # Only graphs have no first token.
    first = estimates(report, key) if key in report else top[:0]
    sinks, lines = passing(first, threshold), []
    others = passing(top[~top["place"].isin(sinks["place"])], threshold)
    if not sinks.empty:
        lines += [
            f"The first token is a sink in {len(sinks)} of {counted(len(first), 'head')}, in "
            f"{layers_named(sinks['layer'])}: it gets over {threshold:g} of their attention. It gets the most in "
            f"{first_few(highest_first(sinks))}.",
            *_contribution(report, first, sinks, f"{prefix}first_token_contribution"),
        ]
    if not others.empty:
        lines.append(_other_sinks(others, first, threshold, protocol.get("rows") == "sampled"))
    if not lines:
        return [_no_sink(top, threshold)]
    if any("uniform attention" in note for note in protocol["notes"]):
        lines.append(
            "Some inputs are so short that uniform attention passes that threshold too, so try longer ones."
        )
    if first.empty:
        return [
            *lines,
            "To test whether the sink matters: hw.sink_ablation(model, inputs, metric=your_metric)",
        ]
    call = f"hw.sink_ablation(model, inputs, target={'first' if len(sinks) >= len(others) else 'sink'!r})"
    return [*lines, f"To test whether the sink matters (an encoder such as BERT needs a metric= too): {call}"]
