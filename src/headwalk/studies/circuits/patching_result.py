"""The result of `patch_heads`: how far patching each head moves the metric.

By gradient, the largest estimates are also run for real. The arrays keep both, as `effect` and `exact`, but whatever
ranks, describes or draws the heads goes through `_checked`, where each real value has replaced its estimate.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, SupportsIndex

import xarray as xr

from headwalk._typing import checked
from headwalk.errors import MissingKeyError
from headwalk.results.arrays import PER_INPUT, summarised
from headwalk.results.findings.wording import (
    estimate,
    if_intervals,
    metric_named,
    said,
    unfinished_conditions,
)
from headwalk.results.ratios import ratio_of_means
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, format_number
from headwalk.results.views.panels import Agreement, Panel
from headwalk.studies.circuits.findings import (
    GLOSSARY,
    how_estimates_held,
    largest_heads,
    rounding_limit,
    rounding_of_mean,
    table_of_largest,
)

_SITES = {
    "z": "a whole head",
    "pattern": "where a head reads",
    "v": "what a head carries",
    "q": "what a head looks for",
    "k": "what the tokens offer a head",
}


def _checked_effects(data: xr.Dataset) -> xr.DataArray:
    """Each input's exact effect where there is one, and else its estimate."""
    effects = data["effect" + PER_INPUT]
    return data["exact" + PER_INPUT].fillna(effects) if "exact" in data else effects


def share_restored(data: xr.Dataset) -> tuple[dict[str, Any], list[str]]:
    """Its arrays, and any notes."""
    gaps = data["source" + PER_INPUT] - data["baseline" + PER_INPUT]
    ratio = ratio_of_means(_checked_effects(data), gaps, rounding_of_mean(data))
    notes = []
    if ratio.is_undefined:
        notes.append(
            "The metric's mean is the same on the inputs and their sources, so restored is not defined."
        )
    if ratio.is_unbounded:
        notes.append(
            "The metric does not clearly differ between the inputs and their sources, so restored has no interval."
        )
    return ratio.arrays("restored"), notes


class Patching(Result, kind="patching"):
    """From `patch_heads`. `effect` is the metric with one patch less `baseline`, by `site`, `layer` and `head`.

    `baseline` and `source` are the metric on each set, and `restored` is the mean effect over the mean of
    `source - baseline`. By gradient, `effect` is the estimate, and `exact` holds the real effects of the patches that
    were verified, with NaN elsewhere. `restored`, `top`, the findings and the plots use those wherever they exist.
    """

    _question = "Which heads move the metric?"
    _glossary: ClassVar[Mapping[str, Entry]] = GLOSSARY
    _listed_by = ("site",)
    # What is done to a head, as a noun and as a participle.
    _edit_words: ClassVar[tuple[str, str]] = ("patch", "patched")

    def _checked(self) -> "Patching":
        """The same result, with the exact value as `effect` wherever there is one."""
        if "exact" not in self or "input" not in self.data.dims:
            return self
        effects = _checked_effects(self.data)
        return type(self)(self.data.assign(summarised({"effect": effects}).data_vars))

    def top(
        self, key: str, n: SupportsIndex = 10, *, lowest: bool = False, **labels: Any
    ) -> list[tuple[int, int]]:
        """As for any result, but `"effect"` ranks a verified patch by its exact value."""
        return Result.top(self._checked(), key, n, lowest=lowest, **labels)

    @checked
    def per_input(self, key: str) -> xr.DataArray:
        if key == "restored" and key in self:
            raise MissingKeyError(
                "restored is a ratio of two means, so no input has its own. Use per_input('effect')."
            )
        return super().per_input(key)

    def _subject(self, site: str) -> str:
        return f"patching {_SITES[site]} ({site})"

    def _opening(self) -> list[str]:
        if self["baseline"].isnull() or self["source"].isnull():
            return []
        baseline, source = (said(estimate(self, key)) for key in ("baseline", "source"))
        return [
            f"The metric is {baseline} on the inputs, and {source} on the sources that patches come from."
        ]

    def _metric_is(self) -> str:
        baseline, source = (format_number(self[key].item()) for key in ("baseline", "source"))
        return f"{baseline} on the inputs and {source} on their sources. These are each site's largest"

    def _findings(self) -> list[str]:
        best = self._checked()
        rounding = rounding_of_mean(self.data)
        is_unchecked = self._protocol["method"] == "gradient" and "exact" not in self
        lines = self._opening()
        change = "estimated change" if is_unchecked else "change"
        for site in self.data["site"].values.tolist():
            is_estimate = None
            if "exact" in self:
                # An interrupted run may have verified a patch on only some inputs.
                is_estimate = (self.count("exact") < best.count("effect")).sel(site=site)
            subject = f"The {change} from {self._subject(site)}"
            lines += largest_heads(best, "effect", {"site": site}, subject, is_estimate)
        if "exact" in self:
            exact = self["exact"].to_series().dropna()
            lines += how_estimates_held(self["effect"].to_series()[exact.index], exact, rounding)
        elif is_unchecked:
            lines.append(
                "No estimate was checked, and they can be wrong in sign. To check the largest, pass verify=10."
            )
        lines += rounding_limit(float(abs(best["effect"]).max()), rounding)
        return lines + unfinished_conditions(self, "effect")

    def _summary(self) -> Summary:
        protocol = self._protocol
        keys = [key for key in ("effect", "exact", "restored") if key in self]
        table = table_of_largest(self, keys, self._checked()["effect"], "site", self.data.get("exact"))
        edit, edited = self._edit_words
        has_share = "restored" in self
        footer = [
            f"Change in {metric_named(protocol)}, which is {self._metric_is()}{if_intervals(protocol)}."
        ]
        if protocol["queries"] is not None:
            footer.append(f"Only the rows {protocol['queries']} were {edited}.")
        if protocol.get("verify"):
            users = "The order and restored use" if has_share else "The order uses"
            footer.append(
                f"effect is a first-order estimate, and exact is the real {edit}. {users} exact where there is one."
            )
        elif protocol["method"] == "gradient" and has_share:
            footer.append("effect and restored are first-order estimates.")
        elif protocol["method"] == "gradient":
            footer.append("effect is a first-order estimate.")
        return Summary.of(protocol, [table], *footer)

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        key = "restored" if "restored" in self and self["restored"].notnull().any() else "effect"
        panels = self._checked()._panels(key, is_overlaid)
        if "exact" in self and not is_overlaid:
            label = self._entry("exact").label
            panels.append(Agreement(self["effect"], self["exact"], "site", key="exact", label=label))
        return panels
