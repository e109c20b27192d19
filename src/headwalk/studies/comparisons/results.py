"""The results of `compare` and `length_sweep`.

A comparison holds two distances for each layer, and its findings say where the models are farthest apart. A length
sweep is a report's keys at several lengths, so it is a `Trend` and adds only what length alone would do.
"""

from collections.abc import Mapping
from typing import ClassVar

import pandas as pd

from headwalk.results.findings.wording import estimates, highest_first, if_intervals, layers_named, said
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, Table, format_number
from headwalk.results.trend import LENGTH_EFFECT, Trend
from headwalk.results.views.panels import Dimension
from headwalk.stats.keys import NOT_NEGATIVE, UP_TO_ONE

# Two ways of storing one model can be this far apart by rounding alone, by the coarsest dtype among them.
_ROUNDING = 1e-4
_HALF_ROUNDING = {"bfloat16": 0.03, "float16": 0.004}
# What each distance is between, and how to read its size.
_DISTANCES = {
    "walk_distance": ("walks (where the layers read)", "the share of attention that moved"),
    "transport_distance": (
        "transports (what they do on the way)",
        "where unrelated ones are about 1.41 apart",
    ),
}


class Comparison(Result, kind="comparison"):
    """From `compare`: `walk_distance` and `transport_distance` by layer, paired by input."""

    _question = "Where do the two models differ?"
    _glossary: ClassVar[Mapping[str, Entry]] = {
        "walk_distance": Entry(
            "Distance between walks",
            "The share of a row's attention that moved.",
            "It is zero for layers that read alike and write differently.",
            UP_TO_ONE,
        ),
        "transport_distance": Entry(
            "Distance between transports",
            "The transports' relative difference: about 1.41 for unrelated ones.",
            "It means nothing for models with unrelated bases.",
            NOT_NEGATIVE,
        ),
    }

    def ranked(self) -> pd.DataFrame:
        """Both distances with their 95% intervals, a row for each layer, by the larger of the two."""
        frame = pd.DataFrame({key: self[key].to_series() for key in self})
        order = frame.max(axis=1).sort_values(ascending=False, kind="stable").index
        for key in self:
            frame[[f"{key}_low", f"{key}_high"]] = self.interval(key).values
        return frame.loc[order]

    def _findings(self) -> list[str]:
        return [self._distance(key) for key in _DISTANCES if key in self and self[key].notnull().any()]

    def _distance(self, key: str) -> str:
        parts, scale = _DISTANCES[key]
        dtypes = f"{self._protocol['dtype']}, {self._protocol['other_dtype']}".split(", ")
        rounding = max(_HALF_ROUNDING.get(dtype, _ROUNDING) for dtype in dtypes)
        rows = highest_first(estimates(self, key))
        same = rows[rows["mean"] < rounding]["layer"]
        if len(same) == len(rows):
            return (
                f"The two models' {parts} agree to within {rounding:g} in every layer measured, which rounding alone "
                "can explain."
            )
        best, others = rows.iloc[0], rows[1:]
        line = f"The {parts} are farthest apart in layer {best['layer']}: {said(best)}, {scale}."
        close = others[others["high"] >= best["low"]]
        if not close.empty:
            line += f" Its interval overlaps that of {layers_named(close['layer'])}."
        elif not others.empty and rows["low"].notna().all():
            line += f" That is clearly more than the next largest, {format_number(others['mean'].max())}."
        if not same.empty:
            line += f" They agree to within {rounding:g} in {layers_named(same)}."
        return line

    def _summary(self) -> Summary:
        protocol = self._protocol
        order = self.ranked().index
        other = " with ".join([protocol["other_model"], *protocol["other_edits"]])
        columns = {key: self._with_intervals(key).to_series()[order] for key in self}
        table = Table("layer", list(order), columns)
        intervals = if_intervals(protocol, ", with 95% intervals")
        return Summary.of(protocol, [table], f"Distances from {other}, largest first{intervals}.")


class LengthSweep(Trend, kind="length-sweep"):
    """From `length_sweep`: a report's keys, with a dimension `length`."""

    _along = "length"
    _listed_by = ("length", "span")
    _dimensions: ClassVar[Mapping[str, Dimension]] = {
        **Trend._dimensions,
        "length": Dimension("Tokens", is_logarithmic=True),
    }

    def _from_length_alone(self) -> list[str]:
        return [f"A change with length need not come from the model: {LENGTH_EFFECT}"]

    def _by_chance(self, key: str, start: int, end: int) -> list[str]:
        chance = key.replace("first_token_score", "first_token_chance")
        if chance == key or chance not in self:
            return []
        first, last = (format_number(self[chance].sel(length=at).mean().item()) for at in (start, end))
        return [f"Under uniform attention it would go from {first} to {last}."]
