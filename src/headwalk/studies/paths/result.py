"""The result of `patch_paths`: how far patching each path moves the metric, and the circuits that the largest make.

`path_effect` holds every estimate, and `exact` the real effects of the few paths that were verified. Whatever ranks,
describes or draws the paths goes through the table `paths`, in whose order a real value has replaced its estimate.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, SupportsIndex

import numpy as np
import pandas as pd
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import InputError, MissingKeyError
from headwalk.results.arrays import COUNT, STDERR
from headwalk.results.findings.wording import (
    HEADS_NAMED,
    allowing_for,
    counted,
    estimate,
    estimates,
    if_intervals,
    listed,
    metric_named,
    said,
    unfinished_conditions,
)
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, Table, format_number, with_interval
from headwalk.results.views.panels import Bars, Curves, Dimension, Line, Panel
from headwalk.studies.circuits.findings import GLOSSARY, how_estimates_held, rounding_limit, rounding_of_mean
from headwalk.studies.paths.circuits import Wiring, largest_first, node_of
from headwalk.studies.paths.drawing import Circuit, draw_circuit

_PRINTED = 20
_DRAWN = 40
_ON_A_PAGE = 500
_RATIOS = ("faithfulness", "random_faithfulness", "excess")
_RANDOM_TWINS = {"faithfulness": "random_faithfulness", "kept": "random"}
_HELD_OUT = "It is over the half of the inputs that did not rank the paths."
_OF_THE_CURVE = {
    "kept": ("Metric", "The metric with only the circuit of the largest paths kept.", _HELD_OUT),
    "random": ("Metric of random circuits", "The same for random circuits with as many paths.", _HELD_OUT),
    "faithfulness": (
        "Faithfulness",
        "How far the circuit takes the metric from the sources' (0) to the inputs' (1).",
        "It can pass 1, where a circuit leaves out paths that work against the metric.",
    ),
    "random_faithfulness": (
        "Faithfulness of random circuits",
        "The same for the random circuits.",
        _HELD_OUT,
    ),
    "excess": (
        "Faithfulness beyond random circuits",
        "The paired difference between the two curves.",
        "Its interval is for these circuits. Other inputs, or another seed, would give others.",
    ),
}


def path_name(sender: str, receiver: str) -> str:
    return f"{sender} -> {receiver}"


def _names(table: pd.DataFrame) -> list[str]:
    return list(map(path_name, table["sender"], table["receiver"]))


def _best(table: pd.DataFrame) -> pd.Series:
    return table["exact"].fillna(table["effect"])


class PathPatching(Result, kind="path-patching"):
    """From `patch_paths`. `path_effect` is the estimated change in the metric, by `sender` and `receiver`.

    It is NaN where there is no path. `exact` is the real change, along `path`, for those that were verified. `baseline`
    and `source` are the metric on each set.

    With `curve=`, along `size`: `kept` is the metric under the circuit of that many paths, of which `paths_kept` are
    joined up, and `faithfulness` is the share of the way from `source` to `baseline` that this is. `random` and
    `random_faithfulness` are the same for random circuits, and `excess` is the difference in faithfulness. These are
    over the inputs that did not rank the paths.
    """

    _question = "Which paths move the metric?"
    _glossary: ClassVar[Mapping[str, Entry]] = {
        **{key: GLOSSARY[key] for key in ("baseline", "source", "exact")},
        "path_effect": Entry(
            "Change in the metric",
            "The paired change when one receiver gets one sender's output from the source.",
            "It is an estimate unless it was verified, and other paths may make up for a path.",
        ),
        **{
            key: Entry(*words, question="How large a circuit does it take?")
            for key, words in _OF_THE_CURVE.items()
        },
        "paths_kept": Entry("Paths that are joined up"),
    }
    _dimensions: ClassVar[Mapping[str, Dimension]] = {"size": Dimension("Largest paths", is_logarithmic=True)}
    _plain_arrays = ("paths_kept",)

    @cached_property
    def _ranked(self) -> pd.DataFrame:
        effects = self["path_effect"]
        # A plot may have chosen one sender or one receiver.
        chosen = [dim for dim in ("sender", "receiver") if dim not in effects.dims]
        effects = effects.expand_dims(chosen).transpose("sender", "receiver")
        exact = np.full(effects.shape, np.nan)
        if "exact" in self:
            at = np.stack(
                [effects.get_index(dim).get_indexer(np.ravel(self[f"path_{dim}"])) for dim in effects.dims]
            )
            is_here = (at >= 0).all(0)
            exact[tuple(at[:, is_here])] = np.ravel(self["exact"])[is_here]
        senders, receivers = largest_first(np.where(np.isnan(exact), effects.values, exact)).T
        return pd.DataFrame(
            {
                "sender": effects.get_index("sender").take(senders),
                "receiver": effects.get_index("receiver").take(receivers),
                "effect": effects.values[senders, receivers],
                "exact": exact[senders, receivers],
            }
        )

    @property
    def paths(self) -> pd.DataFrame:
        """Every path, the largest first, with `sender`, `receiver`, its estimated `effect`, and `exact` or NaN.

        The order uses `exact` where there is one.
        """
        return self._ranked.copy()

    @checked
    def circuit(self, n: SupportsIndex) -> pd.DataFrame:
        """The `n` largest paths, less those that are not joined to both `"embed"` and `"logits"` by the rest.

        They are rows of `paths`, which `KeepOnly` takes.
        """
        if isinstance(n, bool) or n.__index__() < 0:
            raise InputError(f"n is a number of paths, at least 0, not {n}.")
        table = self._ranked.head(n.__index__())
        senders, receivers = self.data.get_index("sender"), self.data.get_index("receiver")
        pairs = np.stack([senders.get_indexer(table["sender"]), receivers.get_indexer(table["receiver"])], 1)
        return table[Wiring(list(senders), list(receivers)).are_joined(pairs)].copy()

    def _chosen(self, paths: int | pd.DataFrame | None) -> pd.DataFrame:
        if not isinstance(paths, pd.DataFrame):
            return self._ranked if paths is None else self.circuit(paths)
        if missing := [column for column in self._ranked if column not in paths]:
            raise InputError(f"Pass rows of this result's paths. This table has no column {missing[0]!r}.")
        return paths

    @checked
    def to_networkx(self, paths: int | pd.DataFrame | None = None) -> Any:
        """A `MultiDiGraph` whose nodes are the senders and `"logits"`. Each edge is keyed by its receiver's name.

        `paths` is some rows of the table, or a number for `circuit`; by default all. An edge has `effect` and `exact`,
        and its `weight` is the size of the exact value, or of the estimate where there is none.
        """
        import networkx as nx

        table = self._chosen(paths)
        graph = nx.MultiDiGraph()
        for path, weight in zip(table.itertuples(), _best(table).abs(), strict=True):
            facts = {"weight": weight, "effect": path.effect, "exact": path.exact}
            graph.add_edge(path.sender, node_of(path.receiver), path.receiver, **facts)
        return graph

    @checked
    def draw(self, paths: int | pd.DataFrame | None = None, *, ax: Any = None) -> Any:
        """Some paths as a graph, from the embedding up to the logits. Returns the matplotlib Axes.

        `paths` is as for `to_networkx`. By default it is the largest, with those that join them up: 40 in all.
        """
        if paths is None:
            return draw_circuit(self._ranked, ax, most=_DRAWN)
        return draw_circuit(self._chosen(paths), ax)

    @checked
    def per_input(self, key: str) -> xr.DataArray:
        if key in _RATIOS and key in self:
            raise MissingKeyError(
                f"{key} is a ratio of two means, so no input has its own. Use per_input('kept')."
            )
        return super().per_input(key)

    def _with_intervals(self, key: str) -> xr.DataArray:
        """Three decimals are enough for a share, and a random circuit's is often rounding error."""
        if key not in _RATIOS:
            return super()._with_intervals(key)
        ends = self.interval(key)
        parts = self[key], *(ends.sel(bound=side, drop=True) for side in ("low", "high"))
        # Adding zero turns -0.0 into 0.0.
        rounded = [part.round(3) + 0.0 for part in parts]
        return xr.apply_ufunc(with_interval, *rounded, vectorize=True, output_dtypes=[object])

    def _of_rows(self, table: pd.DataFrame) -> Result:
        """These paths' `path_effect` and `exact` along `path`, since millions of intervals would be slow to make."""
        names = _names(table)
        at = {dim: xr.DataArray(table[dim].to_numpy(str), {"path": names}) for dim in ("sender", "receiver")}
        arrays = {}
        for suffix in ("", STDERR, COUNT):
            arrays["path_effect" + suffix] = self["path_effect" + suffix].sel(at)
            if "exact" in self:
                arrays["exact" + suffix] = self["exact" + suffix].reset_coords(drop=True).reindex(path=names)
        return Result(xr.Dataset(arrays))

    def _findings(self) -> list[str]:
        if self._ranked.empty:
            return []
        rounding, verified = rounding_of_mean(self.data), self._ranked.dropna(subset="exact")
        baseline, source = (said(estimate(self, key)) for key in ("baseline", "source"))
        lines = [
            f"The metric is {baseline} on the inputs, and {source} on the sources that patches come from."
        ]
        largest = self._ranked.head(HEADS_NAMED)
        largest = largest[_best(largest).abs() > rounding]
        if largest.empty:
            lines.append("The change from patching a path is zero for every path, to within rounding.")
        else:
            lines.append(self._largest_paths(largest) + self._which_are_clear(verified, rounding))
            lines += self._how_estimates_held(verified, rounding)
            lines += rounding_limit(abs(_best(largest).iloc[0]), rounding)
        if "kept" in self:
            lines += self._curve_findings()
        elif self._protocol["curve"]:
            lines.append("The run stopped before the curve.")
        return lines + unfinished_conditions(self, *(key for key in ("path_effect", "exact") if key in self))

    def _largest_paths(self, largest: pd.DataFrame) -> str:
        rows = self._of_rows(largest)
        parts: list[str] = []
        for name, is_estimate in zip(_names(largest), largest["exact"].isna(), strict=True):
            row = estimate(rows, "path_effect" if is_estimate else "exact", path=name)
            value = format_number(row["mean"]) if parts else said(row)
            parts.append(f"{name} (estimated at {value})" if is_estimate else f"{name} ({value})")
        return f"Of the {len(self._ranked):,} paths, the change from patching one is largest for {listed(parts)}."

    def _which_are_clear(self, verified: pd.DataFrame, rounding: float) -> str:
        """An estimate may be wrong in sign however steady it is, so nothing is said of those."""
        if verified.empty:
            return ""
        # The verified paths were picked from all of them, on these same inputs.
        rows = estimates(self._of_rows(verified), "exact", among=len(self._ranked))
        if rows["low"].isna().all():
            return ""
        clear = rows.loc[rows["is_clear"] & (rows["mean"].abs() > rounding), "path"].tolist()
        verdict = f"{len(clear) or 'none'} of the {len(rows)} that were run for real"
        verdict += (
            f" {'are' if len(clear) > 1 else 'is'} clear of zero{f': {listed(clear)}' if clear else ''}"
        )
        advice = "" if clear else " So many comparisons need many inputs."
        return f" Allowing for all {len(self._ranked):,} paths, {verdict}.{advice}"

    def _how_estimates_held(self, verified: pd.DataFrame, rounding: float) -> list[str]:
        if verified.empty:
            advice = "" if self._protocol["verify"] else " To check the largest, pass verify=20."
            return [f"No estimate was checked, and they can be wrong in sign.{advice}"]
        real = verified[verified["exact"].abs() > rounding]
        if real.empty:
            return ["Every estimate that was checked for real turned out to be zero, to within rounding."]
        factors = (real["effect"] / real["exact"]).quantile([0, 0.5, 1]).map("{:.2f}".format).tolist()
        sizes = f" An estimate was {factors[1]} times the real value"
        if len(real) > 1:
            sizes += f" at the median, and from {factors[0]} to {factors[2]} times"
        return [
            f"{line}{sizes}." for line in how_estimates_held(verified["effect"], verified["exact"], rounding)
        ]

    def _curve_findings(self) -> list[str]:
        held_out = int(self.count("kept").max())
        lines = [
            f"For the curve, {counted(int(self.count('baseline')) - held_out, 'input')} ranked the paths by their "
            f"estimates, and it was measured on the other {held_out}."
        ]
        # With no path or with all of them, every circuit is the same.
        counts = self["paths_kept"].to_series()
        sizes = counts.index[(counts > 0) & (counts < len(self._ranked))]
        if not counts.any():
            return [
                *lines,
                "At no size are the largest paths joined up from embed to logits. Try larger sizes.",
            ]
        rows = estimates(self, "excess", among=len(sizes)).set_index("size")
        rows = rows[rows.index.isin(sizes)]
        if rows.empty:
            return lines
        # The size that is quoted is not chosen by its outcome.
        size = rows.index[(len(rows) - 1) // 2]
        own, random = (self._with_intervals(key).sel(size=size).item() for key in _RATIOS[:2])
        lines.append(
            f"Of the {size} largest paths, {counts[size]} are joined up. Their faithfulness is {own}, where 0 is the "
            f"sources' metric and 1 is the inputs'. For random circuits as large it is {random}."
        )
        if rows["low"].isna().all():
            return lines
        gaps = (self["kept"] - self["random"]).to_series()[rows.index]
        is_clear = rows["is_clear"] & (gaps.abs() > rounding_of_mean(self.data))
        for word, is_so in (("higher", rows["mean"] > 0), ("lower", rows["mean"] < 0)):
            if len(where := rows.index[is_clear & is_so]):
                verdict = f"with the largest {listed(where)} paths, faithfulness is {word} than in the random circuits"
                lines.append(allowing_for(len(rows), verdict))
        if not is_clear.any():
            lines.append(
                allowing_for(len(rows), "at no size is faithfulness clearly unlike the random circuits'")
            )
        return lines

    def _summary(self) -> Summary:
        protocol, shown = self._protocol, self._ranked.head(_PRINTED)
        tables = []
        if len(shown):
            rows = self._of_rows(shown)
            columns = {key.removeprefix("path_"): rows._with_intervals(key).values for key in rows}
            tables.append(Table("path", _names(shown), columns))
        baseline, source = (format_number(self[key].item()) for key in ("baseline", "source"))
        how = (
            "the gradient"
            if protocol["steps"] is None
            else f"{counted(protocol['steps'], 'integrated gradient')}"
        )
        footer = [
            f"Change in {metric_named(protocol)}, which is {baseline} on the inputs and {source} on their sources. "
            f"These are the largest{if_intervals(protocol)}.",
            f"effect is an estimate from {how}."
            + (
                " exact is the real patch, and the order uses it where there is one."
                if "exact" in self
                else ""
            ),
        ]
        if "kept" in self:
            columns = {"paths_kept": self["paths_kept"].values.astype(str)}
            columns |= {key: self._with_intervals(key).values for key in _RATIOS}
            tables.append(Table("size", self["size"].values.tolist(), columns))
            footer.append(
                "paths_kept is how many of the largest are joined up. faithfulness runs from the sources' metric (0) "
                "to the inputs' (1), over the inputs that did not rank the paths. excess is its paired difference "
                "from that of random circuits."
            )
        return Summary.of(protocol, tables, *footer)

    def _panels(self, key: str, is_overlaid: bool) -> list[Panel]:
        label = self._entry(key).label
        if key == "path_effect":
            return [Circuit(self._ranked, _DRAWN, key=key, label=label)]
        if key == "exact" and key in self:
            table = self._ranked.dropna(subset="exact").head(_PRINTED)
            values = table["effect"].to_numpy(), table["exact"].to_numpy()
            return [Bars(_names(table), *values, "Path", "real patch", key=key, label=label)]
        if key not in _RANDOM_TWINS or is_overlaid or not self[key].ndim:
            return super()._panels(key, is_overlaid)
        names = {key: "largest paths", _RANDOM_TWINS[key]: "random circuits"}
        lines = [Line(name, self[own], self.interval(own)) for own, name in names.items()]
        return [Curves(lines, key=key, label=label)]

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        shown = [
            key
            for key in ("path_effect", "exact", "faithfulness")
            if key in keys and self[key].notnull().any()
        ]
        return [panel for key in shown for panel in self._panels(key, is_overlaid)]

    def _headline_keys(self, keys: list[str]) -> list[str]:
        """The circuit needs a figure to itself."""
        return ["path_effect"] if "path_effect" in keys else keys

    def _page_tables(self) -> dict[str, pd.DataFrame]:
        return {"the largest paths": self._ranked.head(_ON_A_PAGE).set_index(["sender", "receiver"])}
