"""The result of `norm_sweep`."""

import pandas as pd
import xarray as xr

from headwalk.results.arrays import summarised
from headwalk.results.findings.estimates import estimates, highest_first, said
from headwalk.results.findings.wording import counted
from headwalk.results.result import Result
from headwalk.results.summary import Summary, Table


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


def norm_sweep_findings(result: Result) -> list[str]:
    protocol, data = result.data.attrs, result.data
    shares = result.per_input("sink_share").where(data["layer"] >= data["scaled_layer"])
    has_baseline = 1 in data["factor"] and data.sizes["factor"] > 1
    if has_baseline:
        shares = shares.drop_sel(factor=1) - shares.sel(factor=1, drop=True)
    paired = Result(summarised({"share": shares}).assign_coords(shares.coords))
    rows = estimates(paired, "share", among=int(paired["share"].count()))
    lines = [
        f"One token (target={protocol['target']}) had its {protocol['site']} scaled, in one layer at a time."
    ]
    if rows.empty:
        return [*lines, "Too few rows see that token for it to be a sink at any scale."]
    clear = rows[rows["is_clear"] & (rows["mean"] > 0)] if has_baseline else rows[:0]
    best = highest_first(rows if clear.empty else clear).iloc[0]
    where = f"in layer {best['layer']}, after a factor of {best['factor']:g} in layer {best['scaled_layer']}"
    if not has_baseline:
        return [
            *lines,
            f"The share of heads in which it is a sink is highest {where}: {said(best)}. To see what the scaling "
            "itself does, put 1 and other numbers in factors=.",
        ]
    if best["mean"] <= 0:
        return [*lines, "On these inputs, no factor made it a sink in more heads than a factor of 1."]
    rise = f"The share of heads in which it is a sink is up by {said(best)} {where}."
    if not clear.empty:
        return [
            *lines,
            f"Scaling made it a sink in more heads. {rise}",
            f"Allowing for {counted(len(rows), 'comparison')}, the smallest factor with a clear rise is "
            f"{clear['factor'].min():g}.",
        ]
    allowing = f" Allowing for {counted(len(rows), 'comparison')}, no rise is clear."
    return [*lines, rise + allowing * pd.notna(best["low"])]
