"""The result of `patch_heads` with an ablation: what the metric loses with each head, and with many heads at once.

It is a `Patching` with no sources, and so with nothing to restore. With `prune=` it also holds the pruning curve.
"""

from collections.abc import Mapping
from typing import ClassVar

import pandas as pd

from headwalk.errors import MissingKeyError
from headwalk.results.arrays import summarised
from headwalk.results.findings.wording import allowing_for, counted, estimate, estimates, listed, said
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, Table, format_number
from headwalk.results.views.panels import Curves, Dimension, Line, Panel
from headwalk.studies.circuits.findings import GLOSSARY, rounding_of_mean
from headwalk.studies.circuits.patching_result import Patching

_REPLACED_BY = {"zero": "zero", "mean": "its mean", "position_mean": "its mean at each position"}
_SIZES_LISTED = 6
_HELD_OUT = "It is over the half of the inputs that did not rank the heads."
_RANDOM_TWINS = {"pruned": "random", "pruned_effect": "random_effect"}


class HeadAblation(Patching, kind="head-ablation"):
    """From `patch_heads` with an ablation. It has the keys of a `Patching`, less `source` and `restored`.

    With `prune=`, along `heads_pruned`: `pruned` is the metric with that many heads ablated in `order`, and `random`
    its mean over random orders. `pruned_effect` and `random_effect` are their changes, and `excess` is their
    difference. These are over the inputs that did not rank the heads. `rank` is each head's place in `order`.
    """

    _glossary: ClassVar[Mapping[str, Entry]] = {
        "baseline": GLOSSARY["baseline"],
        "effect": GLOSSARY["effect"]._replace(
            label="Change from ablating the head", reading="The paired change in the metric."
        ),
        "exact": GLOSSARY["exact"],
        **{
            key: Entry(label, reading, caution, question="How many heads can be pruned?")
            for key, label, reading, caution in (
                (
                    "pruned",
                    "Metric",
                    "The metric with the least important heads ablated together.",
                    _HELD_OUT,
                ),
                ("random", "Metric in random orders", "The same with as many random heads.", _HELD_OUT),
                ("pruned_effect", "Change from pruning", "The paired change, in order.", _HELD_OUT),
                ("random_effect", "Change from random pruning", "The paired change, at random.", _HELD_OUT),
                (
                    "excess",
                    "In order, less at random",
                    "The paired difference between the two curves.",
                    "Its interval is for this one order. Other inputs would give another.",
                ),
            )
        },
        "rank": Entry("Place in the pruning order"),
    }
    _dimensions: ClassVar[Mapping[str, Dimension]] = {"heads_pruned": Dimension("Heads pruned")}
    _plain_arrays = ("rank",)
    _edit_words = ("ablation", "ablated")

    @property
    def order(self) -> list[tuple[int, int]]:
        """The heads as they were pruned, the least important first. `order[:n]` suits `AblateHeads`."""
        if "rank" not in self:
            raise MissingKeyError("This result has no pruning curve, so no order. Run again with prune=True.")
        return self.top("rank", self["rank"].size, lowest=True)

    def _subject(self, site: str) -> str:
        return "ablating one head"

    def _opening(self) -> list[str]:
        if self["baseline"].isnull():
            return []
        return [
            f"The metric is {said(estimate(self, 'baseline'))} with no head ablated. An ablated head's output is "
            f"replaced by {self._replacement()}."
        ]

    def _replacement(self) -> str:
        protocol = self._protocol
        words = _REPLACED_BY[protocol["ablation"]]
        if protocol["ablation"] == "zero":
            return words
        return f"{words} over the {'inputs' if protocol['reference'] is None else 'reference'}"

    def _metric_is(self) -> str:
        return f"{format_number(self['baseline'].item())} with no head ablated. These are the largest"

    def _findings(self) -> list[str]:
        lines = super()._findings()
        if "pruned" in self:
            return lines + self._curve_findings()
        if self._protocol["prune"]:
            lines.append("The run stopped before the pruning curve.")
        return lines

    def _curve_findings(self) -> list[str]:
        heads = int(self["rank"].count())
        held_out = int(self.count("pruned").max())
        lines = [
            f"For the pruning curve, {counted(int(self.count('baseline')) - held_out, 'input')} ranked the heads by "
            f"the mean size of their effects, and it was measured on the other {held_out}."
        ]
        rows = self._comparisons(heads)
        if rows.empty:
            return lines
        # The size that is quoted is not chosen by its outcome.
        size = min(rows.index, key=lambda size: abs(size - heads / 2))
        own, random, start = (
            said(estimate(self, key, heads_pruned=at))
            for key, at in (("pruned_effect", size), ("random_effect", size), ("pruned", 0))
        )
        lines.append(
            f"Pruning the {size} least important of the {heads} heads changes the metric by {own} from {start}, and "
            f"pruning as many at random changes it by {random}. The difference is {said(rows.loc[size])}."
        )
        if rows["low"].isna().all():
            return lines
        for verdict, sizes in rows.groupby("verdict").groups.items():
            where = f"with {listed(sizes)} pruned"
            if len(sizes) > _SIZES_LISTED:
                where = f"at {len(sizes)} sizes from {min(sizes)} to {max(sizes)} heads"
            lines.append(allowing_for(len(rows), f"{where} this order {verdict}"))
        if rows["verdict"].isna().all():
            lines.append(
                allowing_for(len(rows), "this order is not clearly different from random orders at any size")
            )
        return lines

    def _comparisons(self, heads: int) -> pd.DataFrame:
        """`excess` at each size at which orders can differ, with a `verdict` where it is clear."""
        sizes = [size for size in self.data["heads_pruned"].values.tolist() if 0 < size < heads]
        if not sizes:
            return pd.DataFrame()
        own, random = (
            self.per_input(key).sel(heads_pruned=sizes) for key in ("pruned_effect", "random_effect")
        )
        # One change is nearer to zero than another if their difference and their sum have opposite signs.
        paired = Result(summarised({"excess": own - random, "sum": own + random}))
        rows, sums = (estimates(paired, key, among=len(sizes)).set_index("heads_pruned") for key in paired)
        differs = rows["is_clear"] & (rows["mean"].abs() > rounding_of_mean(self.data))
        is_nearer = rows["mean"] * sums["mean"] < 0
        verdict = pd.Series("moves the metric further than random orders do", rows.index)
        verdict[is_nearer] = "keeps the metric nearer to its unpruned value than random orders do"
        verdict[~sums["is_clear"]] = (
            "differs from random orders, but is not clearly nearer to the unpruned value"
        )
        return rows.assign(verdict=verdict.where(differs))

    def _summary(self) -> Summary:
        summary = super()._summary()
        if "pruned" in self:
            columns = {key: self._with_intervals(key).values for key in ("pruned", "random", "excess")}
            summary.tables.append(Table("heads pruned", self.data["heads_pruned"].values.tolist(), columns))
            summary.footer.append(
                "pruned is the metric without the least important heads, and random without as many at random. "
                "excess is their paired difference. All three are over the inputs that did not rank the heads."
            )
        return summary

    def _panels(self, key: str, is_overlaid: bool) -> list[Panel]:
        if key not in _RANDOM_TWINS or is_overlaid or not self[key].ndim:
            return super()._panels(key, is_overlaid)
        names = {key: "least important first", _RANDOM_TWINS[key]: "random orders"}
        lines = [Line(name, self[own], self.interval(own)) for own, name in names.items()]
        return [Curves(lines, key=key, label=self._entry(key).label)]

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        panels = super()._overview(keys, is_overlaid) if "effect" in keys else []
        for key in ("pruned", "excess"):
            if key in keys and self[key].ndim:
                panels += self._panels(key, is_overlaid)
        return panels
