"""`Report`: what `profile` and `watch` measured, by layer and head.

A report holds each key's mean, count and standard error. Those are enough to merge two reports into the one that a
single run over all their inputs would have given. merging.py has the rules for when that is allowed.
"""

from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import combinations
from typing import Any, ClassVar, SupportsIndex

import numpy as np
import pandas as pd
import torch
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import InputError, MissingKeyError
from headwalk.record.fingerprints import digest
from headwalk.results.arrays import (
    COUNT,
    PER_INPUT,
    RESERVED,
    SAMPLING_ERROR,
    STDERR,
    aligned,
    by_head,
    size_bins,
    summarised,
    summary_arrays,
)
from headwalk.results.findings.report import report_findings, verdict_keys, verdicts
from headwalk.results.merging import lowest, merged_protocol, model_difference, shared_part
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, means_by
from headwalk.results.views.panels import Dimension, Panel
from headwalk.stats.keys import KEYS
from headwalk.transport.tally import Tally

# Any two parts of a corpus share a few inputs, such as headings. This many change a standard error by about 2%.
_REPEATS_BY_CHANCE = 0.05
_HEADLINES = (
    "first_token_score",
    "sink_rate",
    "entropy",
    "walk_drift",
    "isometry_deviation",
    "transport_gain",
)
# Someone who asks for these wants to see them, whatever else was measured.
_ASKED_FOR = ("attention_to", "distance_without_first", "attention_by_distance", "window_mass", "top_mass")
# The findings need these, but a first look does not.
_SUPPORTING = ("distance_chance", "chance_without_first", "counted_attention", "far_mass", "far_chance")
_MOST_LAYERS_OF_ROUTES = 6


class StatisticsResult(Result):
    """A result whose keys come from statistics, which describe their own keys: a report, or several side by side."""

    _question = "What else was measured?"
    _dimensions: ClassVar[Mapping[str, Dimension]] = {
        "query": Dimension("Position of the query"),
        "position": Dimension("Position of the key"),
        "distance": Dimension("Distance (start of the bin)", is_logarithmic=True),
        "budget": Dimension("Budget", is_logarithmic=True),
        "receiver": Dimension("Receiver head"),
        "source": Dimension("Source head"),
    }

    def _entry(self, key: str) -> Entry:
        """A user's own key has only its name, even if that ends as a built-in one does."""
        for prefix in ("", *(statistic["prefix"] for statistic in self._protocol["statistic_options"])):
            known = KEYS.get(key.removeprefix(prefix))
            if known is not None:
                label = f"{known.label} ({prefix.strip('_')})" if prefix else known.label
                return Entry(label, known.reading, known.caution, known.within, known.question)
        return super()._entry(key)

    def _summary_by(self, dim: str, columns: dict[str, xr.DataArray], *footer: str) -> Summary:
        """One table, with these columns and one for each span or budget of the keys that have those."""
        columns = dict(columns)
        hidden = []
        for key in self:
            last = str(self[key].dims[-1])
            if last.endswith(("span", "budget")) and not key.endswith(_SUPPORTING):
                columns |= {f"{key} {span}": self[key].sel({last: span}) for span in self[last].values}
            elif key not in columns:
                hidden.append(key)
        lines = list(footer) if columns else []
        if hidden:
            lines.append(f"Not shown: {', '.join(hidden)}. Read or plot each by its key.")
        return Summary.of(self._protocol, [means_by(dim, columns, self._protocol["maxima"])], *lines)

    def _headline_keys(self, keys: list[str]) -> list[str]:
        headlines = [key for key in _HEADLINES if key in keys]
        if len(headlines) <= 3:
            return [key for key in keys if not key.endswith(_SUPPORTING)]
        return headlines + [key for key in keys if key.endswith(_ASKED_FOR)]

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        # A key of routes takes a panel for each layer, and for each type of edge.
        routes = [key for key in keys if "receiver" in self[key].dims]
        if routes and self.data.sizes.get("layer", 0) > _MOST_LAYERS_OF_ROUTES:
            keys = routes[:1]
        return super()._overview([key for key in keys if "edge_type" not in self[key].dims], is_overlaid)


class Report(StatisticsResult, kind="report"):
    """Means over inputs, labelled with the model's own layer and head numbers.

    `report[key]` is an `xarray.DataArray`. `data` holds every array: each key, with `key_stderr`,
    `key_count`, and where they apply `key_sampling_error` and `key_per_input`.
    """

    @checked
    def __getitem__(self, key: str) -> xr.DataArray:
        return verdicts(self.data, key) if key in verdict_keys(self.data) else super().__getitem__(key)

    @checked
    def sampling_error(self, key: str) -> xr.DataArray:
        """The standard error that sampling rows or edges alone gives the mean. Zero if nothing was sampled."""
        return self.data.get(key + SAMPLING_ERROR, self[key] * 0)

    def to_frame(self) -> pd.DataFrame:
        """One row for each key, layer and head, with `mean`, `stderr` and `count`."""
        frame = super().to_frame()
        if "head" not in frame:
            frame.insert(3, "head", pd.NA)
        return frame

    @checked
    def by_size(self, key: str, bins: int | Iterable[int] = 4) -> xr.Dataset:
        """A key's `mean`, `stderr` and `count` among inputs of like size. Needs `per_input=True`.

        `bins` is a number of equally full bins, or the sizes at which each next bin starts.
        """
        values = self.per_input(key)
        if "input_size" not in values.coords:
            raise MissingKeyError("This report does not hold its inputs' sizes.")
        labels, members = size_bins(values["input_size"].values, bins)
        is_maximum = key in self._protocol["maxima"]
        parts = [summarised({key: values.isel(input=own)}, is_maximum).drop_dims("input") for own in members]
        return xr.concat(parts, xr.DataArray(labels, dims="size_bin")).rename(
            {key: "mean", key + STDERR: "stderr", key + COUNT: "count"}
        )

    @checked
    def top_inputs(self, key: str, head: Iterable[SupportsIndex], **labels: Any) -> pd.DataFrame:
        """The inputs on which one (layer, head) pair scored highest: `input`, `score` and `text`. Needs `examples=`.

        A long input's text is its first and last 64 tokens. `labels` are as for `top`.
        """
        return self._best(key, head, labels, "input")[["input", "score", "text"]]

    @checked
    def top_tokens(self, key: str, head: Iterable[SupportsIndex], **labels: Any) -> pd.DataFrame:
        """The same for single tokens: `input`, `position`, `score`, `token`, and `text` with the token in [[ ]].

        The tokens are the queries whose rows scored highest, and for `sink_score` the keys.
        """
        return self._best(key, head, labels, "token")

    def _best(
        self, key: str, head: Iterable[SupportsIndex], labels: dict[str, Any], kind: str
    ) -> pd.DataFrame:
        if {"query", "position"} & set(self[key].dims):
            raise MissingKeyError(
                f"{key} has a value for each position already, so it keeps no examples. Read report.per_input, after a "
                "run with per_input=True; or leave out per_query."
            )
        array = by_head(self[key], labels)
        pair = [part.__index__() for part in head]
        if self._examples is None:
            raise MissingKeyError(
                "Examples were not kept. Run again with examples=5, or as many as you want."
            )
        if len(pair) != 2 or pair[0] not in array["layer"] or pair[1] not in array["head"]:
            raise InputError(
                f"head is one of the report's (layer, head) pairs, as top() gives them, not {head}."
            )
        ranking = self._examples.rankings.get((pair[0], key, kind))
        if ranking is None or pair[1] >= len(ranking.texts):
            known = dict.fromkeys(at[1] for at in self._examples.rankings if at[::2] == (pair[0], kind))
            raise MissingKeyError(
                f"Head {tuple(pair)} has no best {kind}s for {key}. "
                f"Its layer has them for: {', '.join(known) or 'no key'}."
            )
        cell = pair[1], *(self.data.indexes[dim].get_loc(array[dim].item()) for dim in self[key].dims[2:])
        rows = [
            (int(number), int(position), score, *text)
            for (score, number, position), text in zip(
                ranking.entries[cell], ranking.texts[cell], strict=True
            )
            if np.isfinite(score)
        ]
        return pd.DataFrame(rows, columns=["input", "position", "score", "token", "text"])

    def merge(
        self, *others: "Report", allow_different_models: bool = False, allow_shared_inputs: bool = False
    ) -> "Report":
        """The report that one run over all of their inputs would give. Reports measured in unlike ways are refused.

        Args:
            allow_different_models: Average over models, such as several seeds of one. They may share inputs.
            allow_shared_inputs: Count an input again if it is in several reports, as where a corpus repeats itself.
        """
        for other in others:
            if not isinstance(other, Report):
                raise InputError(f"merge takes reports, as in a.merge(b, c), not {type(other).__name__}.")
        merged = reduce(_merged, others, self)
        samples = [(report.data.attrs, report._known_inputs()) for report in (self, *others)]
        for (a, mine), (b, theirs) in combinations(samples, 2):
            models = model_difference(a, b)
            if models and not allow_different_models:
                raise InputError(
                    f"These reports cannot be merged: they are of different models ({models}). To average over "
                    "models, pass allow_different_models=True."
                )
            part = shared_part(mine, theirs)
            if part > _REPEATS_BY_CHANCE and not (models or allow_shared_inputs):
                raise InputError(
                    f"These reports cannot be merged: {part:.0%} of the inputs of one are in another too, and counting "
                    "them twice would make the errors too small. If the corpus itself repeats them, pass "
                    "allow_shared_inputs=True."
                )
        return merged

    def _known_inputs(self) -> frozenset[str]:
        """A report with no digests of its inputs is known by its means, so that at least it cannot count twice."""
        return self._input_digests or frozenset(
            [digest(b"".join(self[key].values.tobytes() for key in self))]
        )

    @property
    def _next_number(self) -> int:
        """The number that follows this report's inputs."""
        if "input" in self.data.dims:
            return int(self.data["input"].max()) + 1
        return self._protocol["inputs"] + self._protocol["empty_inputs"]

    def _require_whole(self) -> None:
        merged_protocol(self.protocol, self.protocol)
        super()._require_whole()

    def _findings(self) -> list[str]:
        return report_findings(self)

    def _summary(self) -> Summary:
        columns = {key: self[key] for key in self if set(self[key].dims) <= {"layer", "head"}}
        footer = ["Means over inputs, and over heads where a key has them."]
        footer += [f"{key} is the maximum over both." for key in self._protocol["maxima"]]
        for key in self:
            if self[key].dims == ("layer", "receiver", "source"):
                columns[key] = abs(self[key]).where(self.data["receiver"] != self.data["source"])
                footer.append("Routes are mean absolute values over pairs of heads.")
        return self._summary_by("layer", columns, *footer)


def with_common_keys(reports: list[Report]) -> list[xr.Dataset]:
    """A statistic may have gained a key since one of them was saved."""
    keys = [set(report.keys()) for report in reports]
    uncommon = set.union(*keys) - set.intersection(*keys)
    names = [key + suffix for key in uncommon for suffix in ("", *RESERVED)]
    return [report.data.drop_vars(names, errors="ignore") for report in reports]


def _merged(a: Report, b: Report) -> Report:
    protocol = merged_protocol(a.protocol, b.protocol)
    if not np.array_equal(a.data["layer"], b.data["layer"]):
        raise InputError("These reports cannot be merged: they cover different layers.")
    if (a._examples is None) != (b._examples is None):
        raise InputError("These reports cannot be merged: only one of them has examples.")
    examples = None
    if a._examples is not None and b._examples is not None:
        examples = a._examples + b._examples.renumbered(a._next_number)
    inputs = lowest(a._known_inputs() | b._known_inputs())
    a, b = map(Report, aligned(with_common_keys([a, b])))
    if not a.keys() or any(a[key].shape != b[key].shape for key in a):
        raise InputError("These reports cannot be merged: their keys or shapes differ.")
    if ("input" in a.data.dims) != ("input" in b.data.dims):
        raise InputError("These reports cannot be merged: only one of them has per-input values.")
    variables: dict[str, Any] = {}
    for key in a:
        mine, theirs = (
            Tally.from_summary(
                *(torch.tensor(part.values, device="cpu") for part in (r.count(key), r[key], r.stderr(key)))
            )
            for r in (a, b)
        )
        maxima = torch.tensor(True, device="cpu") if key in a._protocol["maxima"] else None
        dims = a[key].dims
        variables |= summary_arrays(key, dims, mine.plus(theirs, maxima))
        if key + SAMPLING_ERROR in a:
            errors = (np.nan_to_num(r.sampling_error(key).values) * r.count(key).values for r in (a, b))
            count = a.count(key).values + b.count(key).values
            variables[key + SAMPLING_ERROR] = dims, np.hypot(*errors) / np.where(count > 0, count, np.nan)
        if key + PER_INPUT in a:
            values = np.concatenate([a.per_input(key), b.per_input(key)])
            variables[key + PER_INPUT] = ("input", *dims), values
    coords: dict[Any, Any] = dict(a.data.coords)
    if "input" in coords:
        coords["input"] = np.concatenate([a.data["input"].values, b.data["input"].values + a._next_number])
        coords.pop("input_size", None)
        if all("input_size" in r.data.coords for r in (a, b)):
            coords["input_size"] = "input", np.concatenate([a.data["input_size"], b.data["input_size"]])
    merged = Report(xr.Dataset(variables, coords, protocol))
    merged._examples = examples
    merged._input_digests = inputs
    return merged
