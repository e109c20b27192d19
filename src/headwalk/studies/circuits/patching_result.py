"""The result of `patch_heads`."""

from typing import Any, SupportsIndex

import numpy as np
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import MissingKeyError
from headwalk.results.arrays import COUNT, PER_INPUT, STDERR, summarised
from headwalk.results.findings.estimates import interval_cells
from headwalk.results.result import Result
from headwalk.results.summary import Summary, Table, format_number
from headwalk.studies.circuits.findings import (
    head_names,
    largest,
    patching_findings,
    rounding_of_mean,
)


def _checked_effects(data: xr.Dataset) -> xr.DataArray:
    """Each input's exact effect where there is one, and else its estimate."""
    effects = data["effect" + PER_INPUT]
    return data["exact" + PER_INPUT].fillna(effects) if "exact" in data else effects


def share_restored(data: xr.Dataset) -> tuple[dict[str, xr.DataArray], list[str]]:
    """A ratio of two means, whose error comes from each input's first-order part in it. And any notes."""
    effects, gaps = _checked_effects(data), data["source" + PER_INPUT] - data["baseline" + PER_INPUT]
    gap, notes = float(gaps.mean()), []
    if abs(gap) <= rounding_of_mean(data):
        gap = np.nan
        notes.append(
            "The metric's mean is the same on the inputs and their sources, so restored is not defined."
        )
    ratio = effects.mean("input") / gap
    parts = summarised({"restored": (effects - ratio * gaps) / gap + ratio, "gap": gaps})
    if abs(gap) < 2 * parts["gap" + STDERR]:
        # A ratio whose denominator may be zero has no bounded interval.
        parts["restored" + STDERR] *= np.nan
        notes.append(
            "The metric does not clearly differ between the inputs and their sources, so restored has no interval."
        )
    return {name: parts[name] for name in ("restored", "restored" + STDERR, "restored" + COUNT)}, notes


class Patching(Result, kind="patching"):
    """From `patch_heads`. `effect` is the metric with one patch less `baseline`, by `site`, `layer` and `head`.

    `baseline` and `source` are the metric on each set, and `restored` is the mean effect over the mean of
    `source - baseline`. By gradient, `effect` is the estimate, and `exact` holds the real effects of the patches that
    were verified, with NaN elsewhere. `restored`, `top`, the findings and the plots use those wherever they exist.
    """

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
        return patching_findings(self._checked(), self["effect"])

    def _summary(self) -> Summary:
        protocol, exact = self.protocol, self.data.get("exact")
        shown = largest(self._checked()["effect"], "site", exact)
        columns = {
            key: interval_cells(self, key)[shown] for key in ("effect", "exact", "restored") if key in self
        }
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
        return Summary.of(protocol, [Table("site head", head_names(shown, "site"), columns)], *footer)
