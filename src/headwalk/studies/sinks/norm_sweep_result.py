"""The result of `norm_sweep`: whether making one token's state larger made it a sink.

The findings pair each factor with a factor of 1 on the same input. They look only at the scaled layer and those after
it, since no scaling can reach an earlier one.
"""

from collections.abc import Mapping
from typing import ClassVar

import pandas as pd
import xarray as xr

from headwalk.results.arrays import summarised
from headwalk.results.findings.wording import (
    allowing_for,
    estimates,
    highest_first,
    said,
    unfinished_conditions,
)
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, Table
from headwalk.results.views.panels import Dimension, Heatmap, Panel
from headwalk.stats.keys import SHARE


class NormSweep(Result, kind="norm-sweep"):
    """From `norm_sweep`, by `scaled_layer`, `factor` and the `layer` measured.

    `sink_share` is the share of heads in which the token is a sink, and `token_score` its mean score.
    """

    _question = "Does a large state make a sink?"
    _glossary: ClassVar[Mapping[str, Entry]] = {
        "sink_share": Entry(
            "Heads in which it is a sink",
            "The share of heads in which the scaled token is a sink.",
            "A pre-norm layer normalises the scaling away, so look at later ones.",
            SHARE,
        ),
        "token_score": Entry(
            "Attention on the scaled token",
            "Its mean attention over heads.",
            "A late token in a causal model cannot score high.",
            SHARE,
        ),
    }
    _dimensions: ClassVar[Mapping[str, Dimension]] = {
        "scaled_layer": Dimension("Layer in which the token is scaled"),
        "factor": Dimension("Scale factor", is_logarithmic=True),
    }

    def highest(self, key: str) -> xr.DataArray:
        """A key's largest value in any layer from the scaled one on."""
        return self[key].where(self.data["layer"] >= self.data["scaled_layer"]).max("layer")

    def _findings(self) -> list[str]:
        protocol = self._protocol
        return [
            f"One token (target={protocol['target']}) had its {protocol['site']} scaled, in one layer at a time.",
            *self._outcome(),
            *unfinished_conditions(self, "sink_share"),
        ]

    def _outcome(self) -> list[str]:
        data = self.data
        is_partial = self._protocol["interrupted"]
        shares = self.per_input("sink_share").where(data["layer"] >= data["scaled_layer"])
        has_baseline = 1 in data["factor"] and data.sizes["factor"] > 1
        if has_baseline:
            shares = shares.drop_sel(factor=1) - shares.sel(factor=1, drop=True)
        paired = Result(summarised({"share": shares}).assign_coords(shares.coords))
        rows = estimates(paired, "share", among=int(paired["share"].count()))
        if rows.empty and is_partial:
            return ["The run stopped before there was anything to compare."]
        if rows.empty:
            return ["Too few rows see that token for it to be a sink at any scale."]

        clear = rows[rows["is_clear"] & (rows["mean"] > 0)] if has_baseline else rows[:0]
        best = highest_first(rows if clear.empty else clear).iloc[0]
        where = (
            f"in layer {best['layer']}, after a factor of {best['factor']:g} in layer {best['scaled_layer']}"
        )
        if not has_baseline:
            return [
                f"The share of heads in which it is a sink is highest {where}: {said(best)}. To see what the scaling "
                "itself does, put 1 and other numbers in factors=."
            ]
        if best["mean"] <= 0:
            factor = "factor that had run" if is_partial else "factor"
            return [f"On these inputs, no {factor} made it a sink in more heads than a factor of 1."]
        rise = f"The share of heads in which it is a sink is up by {said(best)} {where}."
        if not clear.empty:
            return [
                f"Scaling made it a sink in more heads. {rise}",
                allowing_for(
                    len(rows), f"the smallest factor with a clear rise is {clear['factor'].min():g}"
                ),
            ]
        return [f"{rise} {allowing_for(len(rows), 'no rise is clear')}" if pd.notna(best["low"]) else rise]

    def _summary(self) -> Summary:
        protocol = self._protocol
        share = self.highest("sink_share")
        columns = {f"x{factor:g}": share.sel(factor=factor).values for factor in share["factor"].values}
        return Summary.of(
            protocol,
            [Table("scaled layer", share["scaled_layer"].values.tolist(), columns)],
            f"Share of heads in which token {protocol['target']} is a sink once its {protocol['site']} is scaled: "
            "the highest of any layer from the scaled one on.",
        )

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        if is_overlaid or self["sink_share"].ndim < 3:
            return super()._overview(keys, is_overlaid)
        return [
            Heatmap(self.highest(key), key=key, label=f"{self._entry(key).label}, highest layer")
            for key in self
        ]
