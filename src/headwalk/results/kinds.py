"""The results of experiments, and how each prints."""

import pandas as pd
import xarray as xr

from headwalk.results.findings.experiments import comparison_findings, norm_sweep_findings
from headwalk.results.findings.trends import trend_findings
from headwalk.results.result import Result
from headwalk.results.table import Summary, Table, with_interval


def interval_cells(result: Result, key: str) -> pd.Series:
    """The text "mean [low, high]" for each combination of a key's labels."""
    bounds = result.interval(key)
    low, high = (bounds.sel(bound=side, drop=True) for side in ("low", "high"))
    return xr.apply_ufunc(
        with_interval, result[key], low, high, vectorize=True, output_dtypes=[object]
    ).to_series()


class NormSweep(Result, kind="norm-sweep"):
    """From `norm_sweep`, by `scaled_layer`, `factor` and the `layer` measured.

    `sink_share` is the share of heads in which the token is a sink, and `token_score` its mean score.
    """

    def highest(self, key: str) -> xr.DataArray:
        """A key's largest value in any layer from the scaled one on."""
        return self[key].where(self.data["layer"] >= self.data["scaled_layer"]).max("layer")

    def _findings(self) -> list[str]:
        return norm_sweep_findings(self)

    def _summary(self) -> Summary:
        share, protocol = self.highest("sink_share"), self.protocol
        columns = {f"x{factor:g}": share.sel(factor=factor).values for factor in share["factor"].values}
        return Summary.of(
            protocol,
            [Table("scaled layer", share["scaled_layer"].values.tolist(), columns)],
            f"Share of heads in which token {protocol['target']} is a sink once its {protocol['site']} is scaled: "
            "the highest of any layer from the scaled one on.",
        )


class Comparison(Result, kind="comparison"):
    """From `compare`: `walk_distance` and `transport_distance` by layer, paired by input."""

    def ranked(self) -> pd.DataFrame:
        """Both distances with their 95% intervals, a row for each layer, by the larger of the two."""
        frame = pd.DataFrame({key: self[key].to_series() for key in self})
        order = frame.max(axis=1).sort_values(ascending=False, kind="stable").index
        for key in self:
            frame[[f"{key}_low", f"{key}_high"]] = self.interval(key).values
        return frame.loc[order]

    def _findings(self) -> list[str]:
        return comparison_findings(self)

    def _summary(self) -> Summary:
        order, protocol = self.ranked().index, self.protocol
        other = " with ".join([protocol["other_model"], *protocol["other_edits"]])
        table = Table("layer", list(order), {key: interval_cells(self, key)[order] for key in self})
        return Summary.of(protocol, [table], f"Distances from {other}, largest first, with 95% intervals.")


class LengthSweep(Result, kind="length-sweep"):
    """From `length_sweep`: a report's keys, with a dimension `length`."""

    def _findings(self) -> list[str]:
        return trend_findings(self, "length")

    def _summary(self) -> Summary:
        return self._summary_by("length")
