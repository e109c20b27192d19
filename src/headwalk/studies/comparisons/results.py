"""The results of `compare` and `length_sweep`."""

import pandas as pd

from headwalk.results.findings.estimates import estimates, highest_first, interval_cells, said
from headwalk.results.findings.trends import trend_findings
from headwalk.results.findings.wording import layers_named
from headwalk.results.result import Result
from headwalk.results.summary import Summary, Table, format_number

# Two ways of storing one model can be this far apart by rounding alone, by the coarsest dtype among them.
_ROUNDING, _HALF_ROUNDING = 1e-4, {"bfloat16": 0.03, "float16": 0.004}
_DISTANCES = {
    "walk_distance": ("walks", "where the layers read", "the share of attention that moved"),
    "transport_distance": (
        "transports",
        "what they do on the way",
        "where unrelated ones are about 1.41 apart",
    ),
}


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


def comparison_findings(result: Result) -> list[str]:
    dtypes = {
        dtype for name in ("dtype", "other_dtype") for dtype in result.data.attrs.get(name, "").split(", ")
    }
    rounding, lines = max(_HALF_ROUNDING.get(dtype, _ROUNDING) for dtype in dtypes), []
    for key, (parts, meaning, scale) in _DISTANCES.items():
        if key not in result or (rows := highest_first(estimates(result, key))).empty:
            continue
        best, others, same = rows.iloc[0], rows[1:], rows[rows["mean"] < rounding]["layer"]
        if len(same) == len(rows):
            lines.append(
                f"The two models' {parts} ({meaning}) agree to within {rounding:g} in every layer measured, "
                "which rounding alone can explain."
            )
            continue
        line = f"The {parts} ({meaning}) are farthest apart in layer {best['layer']}: {said(best)}, {scale}."
        if not (close := others[others["high"] >= best["low"]]).empty:
            line += f" Its interval overlaps that of {layers_named(close['layer'])}."
        elif not others.empty and rows["low"].notna().all():
            line += f" That is clearly more than the next largest, {format_number(others['mean'].max())}."
        lines.append(
            line + (f" They agree to within {rounding:g} in {layers_named(same)}." if len(same) else "")
        )
    return lines
