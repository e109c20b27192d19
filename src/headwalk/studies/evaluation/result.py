"""The result of `evaluate`: a metric under each of several conditions, beside a baseline on the same inputs.

It keeps each input's values, so any other comparison can still be paired. `against` makes one of the conditions the
baseline, and `share` divides where `effect` subtracts.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import InputError, warn
from headwalk.results.arrays import PER_INPUT, STDERR, summarised
from headwalk.results.findings.wording import (
    by_size,
    counted,
    estimate,
    estimates,
    first_few,
    if_intervals,
    metric_named,
    named,
    said,
    unfinished_conditions,
    which_are_clear,
)
from headwalk.results.ratios import ratio_of_means
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, Table, format_number
from headwalk.results.views.panels import Curves, Line, Panel
from headwalk.stats.keys import NOT_NEGATIVE
from headwalk.studies.circuits.findings import rounding_limit, rounding_of_mean
from headwalk.studies.evaluation.names import Label, label_among

_LONGEST_TABLE = 32


def paired(data: xr.Dataset) -> xr.Dataset:
    """With `effect`, from each input's `value` and `baseline`."""
    effects = data["value" + PER_INPUT] - data["baseline" + PER_INPUT]
    return data.assign(summarised({"effect": effects}).data_vars)


class Evaluation(Result, kind="evaluation"):
    """From `evaluate`. `baseline` is the metric with none of the conditions' edits.

    Along `condition`, `value` is the metric under each one's edits, and `effect` is `value - baseline`, paired by
    input. The protocol's `conditions` describes those edits.
    """

    _question = "What do the edits do to the metric?"
    _glossary: ClassVar[Mapping[str, Entry]] = {
        "baseline": Entry("Baseline", "The metric that each condition is set beside."),
        "value": Entry(
            "Metric",
            "The metric under each condition's edits.",
            "Its interval is not paired with the baseline's; use the effect.",
        ),
        "effect": Entry(
            "Change in the metric",
            "The paired change from the baseline.",
            "An edit may move the metric just by disturbing the model, so set it beside a control.",
        ),
    }

    @checked
    def against(self, condition: Any) -> "Evaluation":
        """The other conditions, with this one as their baseline. Each `effect` is then a paired contrast with it."""
        label = label_among(self._labels, condition)
        if len(self._labels) == 1:
            raise InputError(f"{label!r} is the only condition, so there is no other to set against it.")
        values = self.per_input("value")
        arrays = {
            "baseline": values.sel(condition=label, drop=True),
            "value": values.drop_sel(condition=label),
        }
        return Evaluation(paired(summarised(arrays)).assign_attrs(self.protocol, against=label))

    @checked
    def share(self, *, above: Any = None, confidence: float = 0.95) -> pd.DataFrame:
        """Each condition's mean `value` over the mean `baseline`, which for a circuit is its faithfulness.

        The columns are `share`, and `low` and `high` for its paired interval.

        Args:
            above: A condition to measure both from, such as one that ablates everything. Its own share is then 0.
                It is needed unless the baseline is positive and zero means no performance: for a `logit_diff` of two
                sides, a `prob_diff`, or a function of your own. It is also needed if any edit takes a source.
        """
        values, whole = self.per_input("value"), self.per_input("baseline")
        divisor = "The baseline"
        if above is not None:
            label = label_among(self._labels, above)
            floor = values.sel(condition=label, drop=True)
            values, whole = values - floor, whole - floor
            divisor = f"The gap between the baseline and condition {label!r}"
        ratio = ratio_of_means(values, whole, rounding_of_mean(self.data))
        if ratio.is_undefined:
            raise InputError(
                f"{divisor} is zero, so nothing is a share of it. Give above= a condition that differs from the "
                "baseline."
            )
        if above is None:
            self._require_share_from_zero()
        if ratio.is_unbounded:
            warn(f"{divisor} is not clear of zero, so a share of it has no interval.")
        shares = Result(xr.Dataset(ratio.arrays("share"), {"condition": values["condition"]}))
        table = shares.interval("share", confidence=confidence).to_dataset("bound")
        return table.assign(share=shares["share"]).to_dataframe()[["share", "low", "high"]]

    def _require_share_from_zero(self) -> None:
        if self._protocol.get("has_sources"):
            raise InputError(
                "What these conditions leave out comes from the sources, so with nothing kept the metric is the "
                "sources' and not zero. Give above= a condition that keeps nothing, such as hw.KeepOnly([])."
            )
        has_true_zero = self._protocol.get("has_true_zero")
        if has_true_zero is None:
            cause = "This result does not record whether its metric's zero means no performance"
        elif not has_true_zero:
            cause = f"For {self._metric}, zero does not mean no performance"
        elif (baseline := self["baseline"].item()) < 0:
            cause = f"The baseline is negative ({format_number(baseline)})"
        else:
            return
        raise InputError(
            f"{cause}, so a worse condition could get a larger share. Give above= a condition to measure from, such "
            "as one that ablates everything."
        )

    @property
    def _labels(self) -> list[Label]:
        return self.data["condition"].values.tolist()

    @property
    def _metric(self) -> str:
        """For a sentence. A lambda's name and a long list of answers stand in angle brackets, and are left out."""
        name = self._protocol["metric"]
        if name.startswith("<"):
            return "the metric"
        return name.partition("(")[0] if "<" in name else name

    @property
    def _baseline(self) -> str:
        if "against" in self._protocol:
            return f"in condition {self._protocol['against']!r}"
        return "with none of the conditions' edits"

    def _entry(self, key: str) -> Entry:
        entry = super()._entry(key)
        is_contrast = key == "effect" and "against" in self._protocol
        if self._protocol["is_divergence"] and not is_contrast:
            return entry._replace(within=NOT_NEGATIVE)
        return entry

    def _judged(self, effects: xr.DataArray, among: int) -> pd.DataFrame:
        """The `estimates` of these per-input changes. Like inputs round alike, which their spread does not show."""
        data = summarised({"effect": effects})
        rounded = data.assign(
            {"effect" + STDERR: data["effect" + STDERR].clip(min=rounding_of_mean(self.data))}
        )
        rows = estimates(self._with(data), "effect")
        # A plain result's interval is Student's. On the log scale, as for a divergence, none could reach zero.
        return rows.assign(is_clear=estimates(Result(rounded), "effect", among=among)["is_clear"])

    def _findings(self) -> list[str]:
        rows = self._judged(self.per_input("effect"), among=int(self["effect"].count()))
        if rows.empty:
            return ["No condition has a value, so nothing can be said of any."]
        rounding = rounding_of_mean(self.data)
        is_real = rows["mean"].abs() > rounding
        real = by_size(rows[is_real])
        lines = []
        if len(rows) == len(real) == 1:
            lines.append(self._only_change(real.iloc[0]))
        elif not real.empty:
            lines.append(
                f"On these inputs, the change in {self._metric} is largest in {first_few(real)}.{which_are_clear(rows)}"
            )
            lines += self._how_far_ahead(real, len(rows))
        if not is_real.all():
            lines.append(
                f"In {named('condition', rows['place'][~is_real].tolist())}, the mean change in {self._metric} is "
                "zero, to within rounding."
            )
        lines.append(
            f"Changes are from {said(estimate(self, 'baseline'))}, which is the value {self._baseline}."
        )
        lines += rounding_limit(rows["mean"].abs().max(), rounding)
        return lines + unfinished_conditions(self, "effect")

    def _only_change(self, row: pd.Series) -> str:
        line = f"In condition {row['place']}, the change in {self._metric} is {said(row)}"
        if pd.isna(row["low"]):
            return f"{line}."
        return f"{line}, which is {'clear' if row['is_clear'] else 'not clear'} of zero."

    def _how_far_ahead(self, real: pd.DataFrame, compared: int) -> list[str]:
        """Among conditions that do the same, chance alone makes one the largest."""
        first = real.iloc[0]
        if len(real) == 1 or not first["is_clear"]:
            return []
        sizes = (self.per_input("effect") * np.sign(self["effect"])).sel(condition=real["condition"].tolist())
        leads = sizes.isel(condition=0, drop=True) - sizes.isel(condition=slice(1, None))
        # Any pair might have been the one to be compared.
        rows = self._judged(leads, among=compared * (compared - 1) // 2)
        is_ahead = rows["is_clear"] & (rows["mean"] > 0)
        opening = f"Paired by input, the change in condition {first['place']} is"
        if is_ahead.all():
            return [f"{opening} clearly the largest in size."]
        return [
            f"{opening} not clearly larger than in {named('condition', rows['place'][~is_ahead].tolist())}."
        ]

    def _summary(self) -> Summary:
        baseline = format_number(self["baseline"].item())
        footer = [
            f"value is {metric_named(self._protocol)}, and effect is its paired change from {baseline} "
            f"{self._baseline}.{if_intervals(self._protocol, ' Intervals are 95%, for one condition at a time.')}"
        ]
        shown = np.arange(len(self._labels))
        if len(shown) > 2 * _LONGEST_TABLE:
            footer.append(
                f"These are the {_LONGEST_TABLE} largest of {counted(len(shown), 'condition')}; to_frame() has all."
            )
            shown = np.argsort(-abs(self["effect"].values), kind="stable")[:_LONGEST_TABLE]
        columns = {key: self._with_intervals(key).values[shown] for key in ("value", "effect")}
        table = Table("condition", self.data["condition"].values[shown].tolist(), columns)
        return Summary.of(self._protocol, [table], *footer)

    def _panels(self, key: str, is_overlaid: bool) -> list[Panel]:
        """Numbers run in order along the axis, and the values stand beside the baseline."""
        labels = self.data["condition"]
        is_numbered = labels.ndim and labels.dtype.kind in "if"
        ordered = self._with(self.data.sortby("condition")) if is_numbered else self
        panels = Result._panels(ordered, key, is_overlaid)
        if key != "value" or is_overlaid:
            return panels
        (panel,) = panels
        assert isinstance(panel, Curves)
        lines = [panel.lines[0]._replace(name="edited")]
        baseline = Line("baseline", self["baseline"].broadcast_like(ordered[key]))
        return [replace(panel, lines=lines, references=[baseline])]

    def _page_tables(self) -> dict[str, pd.DataFrame]:
        ends = self.interval("effect").to_dataset("bound").rename(low="effect_low", high="effect_high")
        return {"conditions": self.data[["value", "effect"]].merge(ends).to_dataframe()}
