"""What the results of `patch_heads` and `edge_effects` say in the same way.

Both hold changes in a metric, some estimated from its gradient and some found by really running the model. A real value
always takes the place of its estimate, an estimate is always called one, and a change below rounding counts as none.
"""

import numpy as np
import pandas as pd
import xarray as xr

from headwalk.results.arrays import COUNT
from headwalk.results.findings.wording import (
    HEADS_NAMED,
    by_size,
    counted,
    estimates,
    named,
    said,
    which_are_clear,
)
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Table, format_number

GLOSSARY = {
    "baseline": Entry("Metric with no edit", "The metric on the inputs.", "It says nothing of any head."),
    "source": Entry(
        "Metric on the sources",
        "The metric on the inputs that patches are taken from.",
        "Its interval is not paired with the baseline's.",
    ),
    "effect": Entry(
        "Change in the metric",
        "The paired change from one patch or one knockout.",
        "Other heads may make up for a head, and a gradient estimate is only first order.",
    ),
    "exact": Entry(
        "Real change in the metric",
        "The same from really running it, for the largest estimates.",
        "It cannot show an effect that the estimate missed.",
    ),
    "restored": Entry(
        "Share restored",
        "The mean effect, exact where it was verified, over the mean gap between the sources and the inputs.",
        "Heads' shares need not add up to 1.",
    ),
    "span_effect": Entry(
        "Change from losing the span",
        "The estimated change when a head loses a whole span.",
        "It is first order, and heads' effects need not add up.",
    ),
}
_HEADS_SHOWN = 6
# Rounding that is under this share of the largest change is not worth a sentence.
_NEGLIGIBLE = 0.01


def rounding_of_mean(data: xr.Dataset) -> float:
    """The inputs' rounding errors are independent, so they partly cancel in a mean."""
    return data.attrs["rounding"] / max(int(data["baseline" + COUNT]), 1) ** 0.5


def largest_heads(
    result: Result, key: str, labels: dict[str, str], subject: str, is_estimate: xr.DataArray | None = None
) -> list[str]:
    """`is_estimate` marks, by layer and head, the estimates that `subject` does not already call so."""
    rows = estimates(result, key, among=int(result[key].sel(labels).count()), **labels)
    if rows.empty:
        return []
    rows["is_estimate"] = False
    if is_estimate is not None:
        rows["is_estimate"] = is_estimate.to_series()[
            pd.MultiIndex.from_frame(rows[["layer", "head"]])
        ].values
    is_real = rows["mean"].abs() > rounding_of_mean(result.data)
    if not is_real.any():
        heads = "head that had run" if result._protocol["interrupted"] else "head"
        return [f"{subject} is zero in every {heads}, to within rounding."]
    parts: list[str] = []
    for row in by_size(rows[is_real]).head(HEADS_NAMED).to_dict("records"):
        value = format_number(row["mean"]) if parts else said(row)
        parts.append(
            f"{row['place']} (estimated at {value})" if row["is_estimate"] else f"{row['place']} ({value})"
        )
    is_clear = rows["is_clear"] & is_real
    # An estimate may be small or wrong in sign, however steady it is over the inputs.
    clear = which_are_clear(rows.assign(is_clear=is_clear & ~rows["is_estimate"]))
    if (is_clear & rows["is_estimate"]).any():
        clear += " That is said only of the heads that were run for real."
    return [f"{subject} is largest in {named('head', parts)}.{clear}"]


def how_estimates_held(estimate: pd.Series, exact: pd.Series, rounding: float) -> list[str]:
    is_real = exact.abs() > rounding
    if not is_real.any():
        return []
    wrong = int(((estimate * exact < 0) & is_real).sum())
    return [
        f"Of the {counted(len(exact), 'estimate')} checked for real, {wrong or 'none'} had the wrong sign."
    ]


def rounding_limit(largest: float, rounding: float) -> list[str]:
    if not 0 < _NEGLIGIBLE * largest < rounding:
        return []
    return [f"At this model's precision, rounding alone can change the metric by about {rounding:.1g}."]


def table_of_largest(
    result: Result, keys: list[str], values: xr.DataArray, by: str, also: xr.DataArray | None = None
) -> Table:
    """For each label along `by`, the keys of the heads with the largest `values`, and of any that `also` has."""
    sizes = abs(values).to_series().dropna().sort_values(ascending=False, kind="stable")
    is_shown = sizes.groupby(level=by).cumcount() < _HEADS_SHOWN
    if also is not None:
        is_shown |= also.to_series().notna()[sizes.index]
    order = {label: place for place, label in enumerate(values[by].values.tolist())}
    shown = sizes[is_shown].index
    shown = shown[np.argsort(shown.get_level_values(by).map(order), kind="stable")]
    names = [f"{row[by]} {row['layer']}.{row['head']}" for row in shown.to_frame().to_dict("records")]
    return Table(f"{by} head", names, {key: result._with_intervals(key).to_series()[shown] for key in keys})
