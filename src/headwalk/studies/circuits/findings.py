"""Which heads and edges move the metric, and how far their estimates held."""

import numpy as np
import pandas as pd
import xarray as xr

from headwalk.results.arrays import COUNT
from headwalk.results.findings.estimates import by_size, estimates, said, which_are_clear
from headwalk.results.findings.wording import counted, named, token_at
from headwalk.results.result import Result
from headwalk.results.summary import format_number

_SITES = {
    "z": "a whole head",
    "pattern": "where a head reads",
    "v": "what a head carries",
    "q": "what a head looks for",
    "k": "what the tokens offer a head",
}
_HEADS_NAMED = 3
_HEADS_SHOWN = 6
# Rounding that is under this share of the largest change is not worth a sentence.
_NEGLIGIBLE = 0.01


def rounding_of_mean(data: xr.Dataset) -> float:
    """The inputs' rounding errors are independent, so they partly cancel in a mean."""
    return data.attrs["rounding"] / max(int(data["baseline" + COUNT]), 1) ** 0.5


def _largest_heads(rows: pd.DataFrame, subject: str, rounding: float) -> list[str]:
    """`rows` are from `estimates`, with a column `is_estimate` for those that the subject does not call so."""
    if rows.empty:
        return []
    is_real = rows["mean"].abs() > rounding
    if not is_real.any():
        return [f"{subject} is zero in every head, to within rounding."]
    parts: list[str] = []
    for row in by_size(rows[is_real]).head(_HEADS_NAMED).to_dict("records"):
        value = format_number(row["mean"]) if parts else said(row)
        parts.append(
            f"{row['place']} (estimated at {value})" if row["is_estimate"] else f"{row['place']} ({value})"
        )
    is_clear = rows["is_clear"] & is_real
    if (is_clear & rows["is_estimate"]).any():
        # An estimate may be small or wrong in sign, however steady it is over the inputs.
        clear = which_are_clear(rows.assign(is_clear=is_clear & ~rows["is_estimate"]))
        clear += " That is said only of the heads that were run for real."
    else:
        clear = which_are_clear(rows.assign(is_clear=is_clear))
    return [f"{subject} is largest in {named('head', parts)}.{clear}"]


def _means(result: Result, key: str, **labels: str) -> pd.DataFrame:
    rows = estimates(result, key, among=int(result[key].sel(labels).count()), **labels)
    return rows.assign(is_estimate=False)


def _how_estimates_held(estimate: pd.Series, exact: pd.Series, rounding: float) -> list[str]:
    is_real = exact.abs() > rounding
    if not is_real.any():
        return []
    wrong = int(((estimate * exact < 0) & is_real).sum())
    return [
        f"Of the {counted(len(exact), 'estimate')} checked for real, {wrong or 'none'} had the wrong sign."
    ]


def _rounding_limit(largest: float, rounding: float) -> list[str]:
    if rounding <= _NEGLIGIBLE * largest or not largest:
        return []
    return [f"At this model's precision, rounding alone can change the metric by about {rounding:.1g}."]


def patching_findings(result: Result, estimated: xr.DataArray) -> list[str]:
    """`result` has the exact value as its `effect` wherever there is one, and `estimated` is what it had before."""
    rounding = rounding_of_mean(result.data)
    is_unchecked = result.data.attrs["method"] == "gradient" and "exact" not in result
    baseline, source = (said(estimates(result, key).iloc[0]) for key in ("baseline", "source"))
    lines = [f"The metric is {baseline} on the inputs, and {source} on the sources that patches come from."]
    for site in result.data["site"].values.tolist():
        rows = _means(result, "effect", site=site)
        if "exact" in result:
            # An interrupted run may have verified a patch on only some inputs.
            is_partial = (result.count("exact") < result.count("effect")).sel(site=site).to_series()
            rows["is_estimate"] = [
                is_partial[place] for place in zip(rows["layer"], rows["head"], strict=True)
            ]
        change = "estimated change" if is_unchecked else "change"
        lines += _largest_heads(rows, f"The {change} from patching {_SITES[site]} ({site})", rounding)
    if "exact" in result:
        exact = result["exact"].to_series().dropna()
        lines += _how_estimates_held(estimated.to_series()[exact.index], exact, rounding)
    elif is_unchecked:
        lines.append(
            "No estimate was checked, and they can be wrong in sign. To check the largest, pass verify=10."
        )
    return lines + _rounding_limit(float(abs(result["effect"]).max()), rounding)


def _largest_edges(edges: pd.DataFrame, is_exact: pd.Series) -> list[str]:
    edge = edges.loc[edges["change"].abs().idxmax()]
    change = "change" if is_exact[edge.name] else "estimated change"
    sizes = edges["change"].abs().groupby([edges["layer"], edges["head"]]).sum().nlargest(_HEADS_NAMED)
    return [
        f"Among the {counted(len(edges), 'edge')} kept, the largest {change} in the metric from knocking out one is "
        f"{format_number(edge['change'])}, in input {edge['input']}, where in head {edge['layer']}.{edge['head']} "
        f"query {token_at(edge['query'], edge['query_token'])} reads key {token_at(edge['key'], edge['key_token'])}.",
        f"Their changes' sizes add up to the most in {named('head', [f'{n}.{head}' for n, head in sizes.index])}. "
        "Each edge is of one input, so it has no interval.",
    ]


def edge_findings(result: Result, edges: pd.DataFrame) -> list[str]:
    """`edges` has a column `change`, which is the exact effect wherever there is one."""
    if edges.empty:
        return ["No edge has an estimated effect on the metric."]
    rounding, largest = result.data.attrs["rounding"], edges["change"].abs().max()
    is_exact = edges.reindex(columns=["exact"])["exact"].notna()
    if largest <= rounding:
        lines = ["No edge that was kept changes the metric by more than rounding does."]
    else:
        lines = _largest_edges(edges, is_exact)
    to_first = (edges["key"] == 0).sum()
    if result.data.attrs["mode"] == "renormalize" and to_first > len(edges) / 2:
        lines.append(
            f"{to_first} of them lead to position 0. Renormalizing without a sink rescales a whole row, which can hide "
            "the other edges. To see those, pass mode='drop'."
        )
    for span in result.data["span"].values.tolist() if "span_effect" in result else ():
        subject = f"The estimated change from losing the span {span!r}"
        lines += _largest_heads(
            _means(result, "span_effect", span=span), subject, rounding_of_mean(result.data)
        )
    checked = edges[is_exact]
    lines += _how_estimates_held(checked["effect"], checked["change"], rounding)
    if not is_exact.all():
        lines.append(
            f"{counted(int((~is_exact).sum()), 'estimate')} went unchecked, and can be wrong in sign. To check every "
            "edge, pass verify=None."
        )
    return lines + _rounding_limit(largest, rounding)


def largest(values: xr.DataArray, by: str, also: xr.DataArray | None = None) -> pd.Index:
    """For each label along `by`, the heads with the largest values, and any that `also` has."""
    sizes = abs(values).to_series().dropna().sort_values(ascending=False, kind="stable")
    is_shown = sizes.groupby(level=by).cumcount() < _HEADS_SHOWN
    if also is not None:
        is_shown |= also.to_series().notna()[sizes.index]
    order = {label: place for place, label in enumerate(values[by].values.tolist())}
    shown = sizes[is_shown].index
    return shown[np.argsort(shown.get_level_values(by).map(order), kind="stable")]


def head_names(index: pd.Index, by: str) -> list[str]:
    return [f"{row[by]} {row['layer']}.{row['head']}" for row in index.to_frame().to_dict("records")]
