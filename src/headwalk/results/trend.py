"""`Trend`: a report's keys along one more dimension, such as the steps of training.

Its findings say what changed from the first label of that dimension to the last. They call a change a rise or a fall
only where the intervals at the two ends do not overlap.
"""

from typing import Any, ClassVar

import pandas as pd

from headwalk.results.findings.sinks import first_token_sinks, judged, sink_thresholds
from headwalk.results.findings.wording import (
    CHANCE,
    estimates,
    first_few,
    highest_first,
    named,
    rows_of,
    said,
    unit,
)
from headwalk.results.report import StatisticsResult
from headwalk.results.summary import Summary, format_number
from headwalk.results.views.panels import Panel
from headwalk.results.views.plots import curve_panels

LENGTH_EFFECT = (
    "a longer input gives even uniform attention a higher entropy and a lower score for each token."
)
_FOLLOW_LENGTH = ("first_token_score", "entropy")
_HEADLINES = ("first_token_score", "entropy", "max_logit", "isometry_deviation", "transport_gain")
_MOST_KEYS = 5
# A relative difference.
_ROUNDING = 1e-5


class Trend(StatisticsResult):
    _along: ClassVar[str]

    def _summary(self) -> Summary:
        columns = {key: self[key] for key in self if set(self[key].dims) <= {self._along, "layer", "head"}}
        maxima = [f"{key} is the maximum." for key in self._protocol["maxima"]]
        return self._summary_by(self._along, columns, "Means over inputs, layers and heads.", *maxima)

    def _panels(self, key: str, is_overlaid: bool) -> list[Panel]:
        """Curves show a change better than a map of the heads for each label would."""
        if self._along in self[key].dims and self[key].dims[-1] == "head":
            return curve_panels(self, key, is_overlaid)
        return super()._panels(key, is_overlaid)

    def _findings(self) -> list[str]:
        dim = self._along
        keys = [key for key in self if set(self[key].dims) - {"head"} == {dim, "layer"}]
        headlines = [key for key in keys if key.endswith(_HEADLINES)] or keys
        lines: list[str] = []
        measured: set[int] = set()
        for key in headlines[:_MOST_KEYS]:
            rows = estimates(self, key)
            measured.update(rows[dim])
            if rows[dim].nunique() > 1:
                is_maximum = key in self._protocol["maxima"]
                lines += [_peak(rows, key, dim)] if is_maximum else self._change(rows, key)
        if len(measured) == 1:
            lines.append(f"Only {dim} {min(measured)} was measured, so there is no change to describe.")
        elif measured:
            if any(key.endswith(_FOLLOW_LENGTH) for key in self):
                lines += self._from_length_alone()
            if missing := sorted(set(self.data[dim].values.tolist()) - measured):
                lines.append(f"There are no values for {named(dim, missing)}.")
        return lines + self._first_sink()

    def _from_length_alone(self) -> list[str]:
        """A warning of `LENGTH_EFFECT` if the inputs' lengths changed, since such a change is not the model's."""
        return []

    def _by_chance(self, key: str, start: int, end: int) -> list[str]:
        """What uniform attention would have done to this key, if that is worth saying."""
        return []

    def _change(self, rows: pd.DataFrame, key: str) -> list[str]:
        dim = self._along
        start, end = int(rows[dim].min()), int(rows[dim].max())
        by_place = rows.set_index("place")
        before, after = (by_place[by_place[dim] == at][["mean", "low", "high"]] for at in (start, end))
        before, after = before.align(after, join="inner")
        if before.empty:
            return []
        # The mean of the heads' intervals holds whatever their correlation.
        change = _change_in_words(before.mean(skipna=False), after.mean(skipna=False))
        sentences = [
            f"From {dim} {start} to {end}, the mean {key} {change}",
            *self._by_chance(key, start, end),
        ]
        # Among many heads, chance alone moves one the most.
        moves = self._clearly_moved(key, start, end, among=len(before))
        if len(before) > 1 and not moves.empty:
            place = moves.abs().idxmax()
            values = " to ".join(format_number(side["mean"][place]) for side in (before, after))
            sentences.append(
                f"Among {unit(rows)}s with a clear change, it moved most in {unit(rows)} {place}, from {values}."
            )
        return [" ".join(sentences)]

    def _clearly_moved(self, key: str, start: int, end: int, among: int) -> pd.Series:
        """By head or layer, the change in the mean where it is clear even as one of `among` comparisons."""
        bounds = self.interval(key, confidence=1 - CHANCE / among)
        a, b = (bounds.sel({self._along: at}, drop=True) for at in (start, end))
        before, after = (self[key].sel({self._along: at}, drop=True) for at in (start, end))
        is_apart = (b.min("bound") > a.max("bound")) | (b.max("bound") < a.min("bound"))
        moves = (after - before).where(is_apart & ~_is_rounding(before, after))
        return rows_of(moves.to_dataset(name="move")).set_index("place")["move"].dropna()

    def _first_sink(self) -> list[str]:
        if "" not in sink_thresholds(self) or "first_token_score" not in self:
            return []
        sinks = first_token_sinks(self, "")
        if sinks.empty:
            return []
        dim = self._along
        scores = estimates(self, "first_token_score")
        start, at = int(scores[dim].min()), int(sinks[dim].min())
        # A head that sits at the threshold throughout passes it at some point by chance.
        moves = self._clearly_moved("first_token_score", start, at, among=len(scores))
        risen = sinks[(sinks[dim] == at) & sinks["place"].isin(moves.index[moves > 0])]
        if risen.empty:
            return []
        line = (
            f"The first token is clearly a sink earliest at {dim} {at}, in {first_few(highest_first(risen))}."
        )
        passing = judged(self, "", "first_token_score").query("passes")
        if (sooner := int(passing[dim].min())) < at:
            line += f" Its mean score passes in some head as early as {dim} {sooner}."
        return [line]


def _change_in_words(a: pd.Series, b: pd.Series) -> str:
    if _is_rounding(a["mean"], b["mean"]):
        return f"stayed at {said(b)}."
    if b["low"] > a["high"] or b["high"] < a["low"]:
        return f"{'rose' if b['mean'] > a['mean'] else 'fell'} from {said(a)} to {said(b)}."
    ending = "." if pd.isna(a["low"] + b["low"]) else "; the intervals overlap."
    return f"went from {said(a)} to {said(b)}{ending}"


def _is_rounding(before: Any, after: Any) -> Any:
    """Where all inputs agree, an interval can be narrower than the rounding."""
    return abs(after - before) <= _ROUNDING * (abs(before) + abs(after))


def _peak(rows: pd.DataFrame, key: str, dim: str) -> str:
    peaks = rows.groupby(dim)["mean"].max()
    best = highest_first(rows).iloc[0]
    return (
        f"The largest {key} is {format_number(peaks.iloc[0])} at {dim} {peaks.index[0]} and "
        f"{format_number(peaks.iloc[-1])} at {dim} {peaks.index[-1]}. Its peak is {format_number(best['mean'])}, in "
        f"{unit(rows)} {best['place']} at {dim} {best[dim]}."
    )
