"""The result of `patch_heads`: how far patching each head moves the metric.

By gradient, the largest estimates are also run for real. The arrays keep both, as `effect` and `exact`, but whatever
ranks, describes or draws the heads goes through `_checked`, where each real value has replaced its estimate.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, SupportsIndex

import torch
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import MissingKeyError
from headwalk.results.arrays import COUNT, PER_INPUT, STDERR, summarised
from headwalk.results.findings.wording import estimate, said, unfinished_conditions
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
from headwalk.transport.tally import Tally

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


def share_restored(data: xr.Dataset) -> tuple[dict[str, tuple], list[str]]:
    """A ratio of two means, whose error comes from each input's first-order part in it. And any notes."""
    array = _checked_effects(data)
    effects = torch.tensor(array.values, device="cpu")
    gaps = torch.tensor(data["source" + PER_INPUT].values - data["baseline" + PER_INPUT].values, device="cpu")
    # After an interruption a patch may lack some inputs, and both of its means must be over the same ones.
    gaps = gaps.view(-1, 1, 1, 1).where(~effects.isnan(), torch.nan)
    _, gap, gap_error = Tally.of(gaps).summary()
    is_undefined = gap.abs() <= rounding_of_mean(data)
    gap[is_undefined] = torch.nan
    ratio = effects.where(~gaps.isnan(), torch.nan).nanmean(0) / gap
    count, mean, stderr = Tally.of((effects - ratio * gaps) / gap + ratio).summary()
    # A ratio whose denominator may be zero has no bounded interval.
    is_unbounded = gap.abs() < 2 * gap_error
    stderr[is_unbounded] = torch.nan
    notes = []
    if is_undefined.any():
        notes.append(
            "The metric's mean is the same on the inputs and their sources, so restored is not defined."
        )
    if is_unbounded.any():
        notes.append(
            "The metric does not clearly differ between the inputs and their sources, so restored has no interval."
        )
    parts = {"restored": mean, "restored" + STDERR: stderr, "restored" + COUNT: count.long()}
    return {name: (array.dims[1:], part.numpy()) for name, part in parts.items()}, notes


class Patching(Result, kind="patching"):
    """From `patch_heads`. `effect` is the metric with one patch less `baseline`, by `site`, `layer` and `head`.

    `baseline` and `source` are the metric on each set, and `restored` is the mean effect over the mean of
    `source - baseline`. By gradient, `effect` is the estimate, and `exact` holds the real effects of the patches that
    were verified, with NaN elsewhere. `restored`, `top`, the findings and the plots use those wherever they exist.
    """

    _question = "Which heads move the metric?"
    _glossary: ClassVar[Mapping[str, Entry]] = GLOSSARY
    _listed_by = ("site",)

    def _checked(self) -> "Patching":
        """The same result, with the exact value as `effect` wherever there is one."""
        if "exact" not in self or "input" not in self.data.dims:
            return self
        effects = _checked_effects(self.data)
        return Patching(self.data.assign(summarised({"effect": effects}).data_vars))

    def top(
        self, key: str, n: SupportsIndex = 10, *, lowest: bool = False, **labels: Any
    ) -> list[tuple[int, int]]:
        """As for any result, but `"effect"` ranks a verified patch by its exact value."""
        return Result.top(self._checked(), key, n, lowest=lowest, **labels)

    @checked
    def per_input(self, key: str) -> xr.DataArray:
        if key == "restored":
            raise MissingKeyError(
                "restored is a ratio of two means, so no input has its own. Use per_input('effect')."
            )
        return super().per_input(key)

    def _findings(self) -> list[str]:
        best = self._checked()
        rounding = rounding_of_mean(self.data)
        is_unchecked = self._protocol["method"] == "gradient" and "exact" not in self
        lines = []
        if self["baseline"].notnull() and self["source"].notnull():
            baseline, source = (said(estimate(self, key)) for key in ("baseline", "source"))
            lines.append(
                f"The metric is {baseline} on the inputs, and {source} on the sources that patches come from."
            )
        change = "estimated change" if is_unchecked else "change"
        for site in self.data["site"].values.tolist():
            is_estimate = None
            if "exact" in self:
                # An interrupted run may have verified a patch on only some inputs.
                is_estimate = (self.count("exact") < best.count("effect")).sel(site=site)
            subject = f"The {change} from patching {_SITES[site]} ({site})"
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
        baseline, source = (format_number(self[key].item()) for key in ("baseline", "source"))
        footer = [
            f"Change in {protocol['metric']}, which is {baseline} on the inputs and {source} on their sources. These "
            "are each site's largest, with paired 95% intervals."
        ]
        if protocol["queries"] is not None:
            footer.append(f"Only the rows {protocol['queries']} were patched.")
        if protocol.get("verify"):
            footer.append(
                "effect is a first-order estimate, and exact is the real patch. The order and restored use exact "
                "where there is one."
            )
        elif protocol["method"] == "gradient":
            footer.append("effect and restored are first-order estimates.")
        return Summary.of(protocol, [table], *footer)

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        key = "restored" if self["restored"].notnull().any() else "effect"
        panels = self._checked()._panels(key, is_overlaid)
        if "exact" in self and not is_overlaid:
            label = self._entry("exact").label
            panels.append(Agreement(self["effect"], self["exact"], "site", key="exact", label=label))
        return panels
