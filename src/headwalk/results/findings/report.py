"""A report's findings: its sinks, transports and reach, the heads that lead in anything else, and any verdicts.

A report may hold one statistic twice, under different prefixes, so the sentences are made once for each prefix.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from headwalk.results.findings.reach import reach_findings
from headwalk.results.findings.sinks import sink_findings, sink_thresholds
from headwalk.results.findings.transports import TRANSPORT_KEYS, transport_findings
from headwalk.results.findings.wording import estimates, first_few, highest_first, said, unit
from headwalk.results.result import Result
from headwalk.stats.keys import KEYS

# Someone who asks for these wants to know which heads lead.
_RANKED = (
    "attention_to",
    "previous_token_score",
    "duplicate_token_score",
    "induction_score",
    "max_logit",
    "head_write",
)
_MOST_RANKED = 10
_MOST_OTHERS = 3
_VERDICT = "laplacian_verdict"
_FAULTS = {
    "is_reversible": "the walk is not reversible",
    "is_transpose_consistent": "O_ji is not O_ij transposed",
    "is_inverse_consistent": "O_ji is not O_ij inverted",
}


def _peak(report: Result, key: str, name: str, along: str, labels: dict[str, Any]) -> Iterator[str]:
    """A long text has millions of values, so only those at the peak's position get intervals."""
    values = report[key].sel(labels)
    if values.isnull().all():
        return
    position = values.isel(values.argmax(values.dims))[along].item()
    rows = estimates(report._with(report.data.sel({along: position})), key, **labels)
    best = highest_first(rows).iloc[0]
    yield f"On these inputs, {name} peaks at {said(best)}, in {unit(rows)} {best['place']} at {along} {position}."


def _highest(rows: pd.DataFrame, name: str) -> Iterator[str]:
    if len(rows) == 1:
        yield f"{name} is {said(rows.iloc[0])} in {unit(rows)} {rows['place'].iloc[0]}."
    elif rows["mean"].nunique() == 1:
        yield f"{name} is {rows['mean'].iloc[0]:.3g} in every {unit(rows)}."
    elif not rows.empty:
        yield f"On these inputs, {name} is highest in {first_few(highest_first(rows))}."


def _leaders(report: Result, keys: list[str]) -> Iterator[str]:
    """A sentence for each key, or each of its spans, that has values by layer or head."""
    for key in keys:
        dims = list(map(str, report[key].dims))
        spans = [dim for dim in dims if dim.endswith("span")]
        along = [dim for dim in dims if dim.endswith(("query", "position"))][:1]
        if set(dims) - {*spans, *along} not in ({"layer"}, {"layer", "head"}):
            continue
        for labels in [{dim: span} for dim in spans for span in report[key][dim].values.tolist()] or [{}]:
            name = " ".join([key, *map(repr, labels.values())])
            if along:
                yield from _peak(report, key, name, along[0], labels)
            else:
                yield from _highest(estimates(report, key, **labels), name)


def verdict_keys(data: xr.Dataset) -> list[str]:
    prefixes = (str(name).removesuffix("is_laplacian") for name in data if str(name).endswith("is_laplacian"))
    return [prefix + _VERDICT for prefix in prefixes if all(prefix + key in data for key in _FAULTS)]


def verdicts(data: xr.Dataset, key: str) -> xr.DataArray:
    """`Laplacian`'s result for each layer, in words. It is worked out from the shares, so it survives a merge."""
    prefix = key.removesuffix(_VERDICT)

    def verdict(layer: xr.Dataset) -> str:
        if np.isnan(layer[f"{prefix}is_laplacian"]):
            return "not measured"
        if np.isnan(layer[f"{prefix}transpose_defect"]):
            return "not a Laplacian: the walk is not reversible, and has no reverse edges"
        shares = {fault: float(layer[prefix + name]) for name, fault in _FAULTS.items()}
        faults = [
            f"{fault} in {1 - share:.0%} of inputs" if share > 0 else fault
            for fault, share in shares.items()
            if share < 1
        ]
        return f"not a Laplacian: {'; '.join(faults)}" if faults else "a connection Laplacian"

    texts = [verdict(data.sel(layer=layer)) for layer in data["layer"].values]
    return xr.DataArray(texts, data[f"{prefix}is_laplacian"].coords, "layer", key)


def _under(prefix: str, lines: list[str]) -> list[str]:
    return [f"In the keys that begin {prefix!r}: {line}" if prefix else line for line in lines]


def report_findings(report: Result) -> list[str]:
    lines = []
    for prefix, threshold in sink_thresholds(report).items():
        lines += _under(prefix, sink_findings(report, prefix, threshold))
    prefixes = (key.removesuffix(name) for key in report for name in TRANSPORT_KEYS if key.endswith(name))
    for prefix in dict.fromkeys(prefixes):
        lines += transport_findings(report, prefix)
    for prefix, found in reach_findings(report):
        lines += _under(prefix, found)
    ranked = [key for key in report if key.endswith(_RANKED) or not key.endswith(tuple(KEYS))]
    lines += islice(_leaders(report, ranked), _MOST_RANKED)
    for key in verdict_keys(report.data):
        texts = verdicts(report.data, key).to_series()
        lines += [f"Layers {texts.index[texts == text].tolist()}: {text}." for text in texts.unique()]
    return list(dict.fromkeys(lines)) or list(islice(_leaders(report, report.keys()), _MOST_OTHERS))
