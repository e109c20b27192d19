"""Which heads and edges move the metric, and how far their estimates held."""

import pandas as pd

from headwalk.report.findings.estimates import by_size, estimates, first_few, said, which_are_clear
from headwalk.report.findings.wording import counted, named, token_at
from headwalk.report.result import Result
from headwalk.report.table import format_number

_SITES = {
    "z": "a whole head",
    "pattern": "where a head reads",
    "v": "what a head carries",
    "q": "what a head looks for",
    "k": "what the tokens offer a head",
}
_HEADS_NAMED = 3


def _largest_heads(result: Result, key: str, subject: str, **labels: str) -> list[str]:
    rows = estimates(result, key, among=int(result[key].sel(labels).count()), **labels)
    if rows.empty:
        return []
    if not rows["mean"].any():
        return [f"{subject} is zero in every head."]
    return [f"{subject} is largest in {first_few(by_size(rows))}.{which_are_clear(rows)}"]


def _signs(estimate: pd.Series, exact: pd.Series) -> str:
    wrong = int((estimate * exact < 0).sum())
    return f"Of the {len(exact)} that were run for real, {wrong or 'none'} had the opposite sign."


def patching_findings(result: Result) -> list[str]:
    protocol = result.data.attrs
    is_estimate = protocol["method"] == "gradient"
    baseline, source = (said(estimates(result, key).iloc[0]) for key in ("baseline", "source"))
    lines = [f"The metric is {baseline} on the inputs, and {source} on the sources that patches come from."]
    for site in result.data["site"].values.tolist():
        subject = f"The {'estimated ' * is_estimate}change from patching {_SITES[site]} ({site})"
        lines += _largest_heads(result, "effect", subject, site=site)
    if "exact" in result and not (exact := estimates(result, "exact")).empty:
        best, estimate = by_size(exact).iloc[0], estimates(result, "effect")["mean"]
        lines.append(
            f"Estimates can mislead. {_signs(estimate, exact['mean'])} The largest real change is {said(best)}, from "
            f"{best['site']} in head {best['place']}."
        )
    elif is_estimate:
        lines.append("Estimates can mislead, even in sign. To run the largest for real, add verify=5.")
    return lines


def edge_findings(result: Result, edges: pd.DataFrame) -> list[str]:
    if edges.empty:
        return ["No edge has an estimated effect on the metric."]

    def largest(column: str) -> str:
        edge = edges.loc[edges[column].abs().idxmax()]
        return (
            f"{format_number(edge[column])}, in input {edge['input']}, where in head {edge['layer']}.{edge['head']} "
            f"query {token_at(edge['query'], edge['query_token'])} reads key {token_at(edge['key'], edge['key_token'])}"
        )

    sizes = edges["effect"].abs().groupby([edges["layer"], edges["head"]]).sum().nlargest(_HEADS_NAMED)
    lines = [
        f"The largest estimated change in the metric from knocking out one edge is {largest('effect')}.",
        f"Over the {counted(len(edges), 'edge')} kept, the estimates' sizes add up to the most in "
        f"{named('head', [f'{layer}.{head}' for layer, head in sizes.index])}. Each edge is of one input, so it has no "
        "interval.",
    ]
    if (
        result.data.attrs["mode"] == "renormalize"
        and (to_first := (edges["key"] == 0).sum()) > len(edges) / 2
    ):
        lines.append(
            f"{to_first} of them lead to position 0. Renormalizing without a sink rescales a whole row, which can hide "
            "the other edges. To see those, pass mode='drop'."
        )
    for span in result.data["span"].values.tolist() if "span_effect" in result else ():
        lines += _largest_heads(
            result, "span_effect", f"The estimated change from losing the span {span!r}", span=span
        )
    if "exact" not in edges or (verified := edges.dropna(subset="exact")).empty:
        return [
            *lines,
            "Estimates can mislead, even in sign. To knock the largest out for real, add verify=5.",
        ]
    signs = _signs(verified["effect"], verified["exact"])
    return [*lines, f"Estimates can mislead. {signs} The largest real change is {largest('exact')}."]
