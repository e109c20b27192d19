"""`Report`: a thin wrapper round an `xarray.Dataset`."""

from collections.abc import Iterable
from functools import reduce
from itertools import combinations
from typing import Any, SupportsIndex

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
)
from headwalk.results.findings.reports import report_findings
from headwalk.results.merging import lowest, merged_protocol, model_difference, shared_part
from headwalk.results.result import Result
from headwalk.results.summary import Summary, by_span, means_by, not_shown
from headwalk.results.verdicts import verdict_keys, verdicts
from headwalk.transport.tally import Tally

# Any two parts of a corpus share a few inputs, such as headings. This many change a standard error by about 2%.
_REPEATS_BY_CHANCE = 0.05


class Report(Result, kind="report"):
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
        is_maximum = key in self.data.attrs.get("maxima", ())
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
        array, pair = by_head(self[key], labels), [part.__index__() for part in head]
        if self._examples is None:
            raise MissingKeyError(
                "Examples were not kept. Run again with examples=5, or as many as you want."
            )
        if len(pair) != 2 or pair[0] not in array["layer"] or pair[1] not in array["head"]:
            raise InputError(
                f"head is one of the report's (layer, head) pairs, as top() gives them, not {head}."
            )
        if (ranking := self._examples.rankings.get((pair[0], key, kind))) is None or pair[1] >= len(
            ranking.texts
        ):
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
            if (models := model_difference(a, b)) and not allow_different_models:
                raise InputError(
                    f"These reports cannot be merged: they are of different models ({models}). To average over "
                    "models, pass allow_different_models=True."
                )
            if (
                not (models or allow_shared_inputs)
                and (part := shared_part(mine, theirs)) > _REPEATS_BY_CHANCE
            ):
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
        return self.data.attrs["inputs"] + self.data.attrs.get("empty_inputs", 0)

    def _require_whole(self) -> None:
        merged_protocol(self.protocol, self.protocol)
        super()._require_whole()

    def _findings(self) -> list[str]:
        return report_findings(self)

    def _summary(self) -> Summary:
        shown = [key for key in self if set(self[key].dims) <= {"layer", "head"}]
        routes = [key for key in self if self[key].dims == ("layer", "receiver", "source")]
        spans = by_span(self.data, self.keys())
        columns, footer = [*shown, *routes, *spans], []
        if columns:
            footer.append("Means over inputs, and over heads where a key has them.")
        footer += [f"{key} is the maximum over both." for key in self.data.attrs.get("maxima", ())]
        if routes:
            footer.append("Routes are mean absolute values over pairs of heads.")
        footer += not_shown(self.keys(), columns)
        data = self.data.assign(
            {key: abs(self[key]).where(self.data["receiver"] != self.data["source"]) for key in routes}
            | spans
        )
        return Summary.of(self.data.attrs, [means_by(data, columns, "layer")], *footer)


def with_common_keys(reports: list[Report]) -> list[xr.Dataset]:
    """A statistic may have gained a key since one of them was saved."""
    common = set.intersection(*(set(report.keys()) for report in reports))
    return [
        report.data.drop_vars(
            [key + suffix for key in set(report.keys()) - common for suffix in ("", *RESERVED)],
            errors="ignore",
        )
        for report in reports
    ]


def _merged(a: Report, b: Report) -> Report:
    protocol = merged_protocol(a.protocol, b.protocol)
    if not np.array_equal(a.data["layer"], b.data["layer"]):
        raise InputError("These reports cannot be merged: they cover different layers.")
    if (a._examples is None) != (b._examples is None):
        raise InputError("These reports cannot be merged: only one of them has examples.")
    examples = a._examples and b._examples and a._examples + b._examples.renumbered(a._next_number)
    inputs = lowest(a._known_inputs() | b._known_inputs())
    a, b = map(Report, aligned(with_common_keys([a, b])))
    if not a.keys() or any(a[key].shape != b[key].shape for key in a):
        raise InputError("These reports cannot be merged: their keys or shapes differ.")
    if ("input" in a.data.dims) != ("input" in b.data.dims):
        raise InputError("These reports cannot be merged: only one of them has per-input values.")
    variables: dict[str, Any] = {}
    coords: dict[Any, Any] = dict(a.data.coords)
    for key in a:
        tallies = [
            Tally.from_summary(
                *(torch.tensor(part.values, device="cpu") for part in (r.count(key), r[key], r.stderr(key)))
            )
            for r in (a, b)
        ]
        maxima = torch.tensor(True, device="cpu") if key in protocol.get("maxima", ()) else None
        count, mean, stderr = (part.numpy() for part in tallies[0].plus(tallies[1], maxima).summary())
        dims = a[key].dims
        variables.update(
            {key: (dims, mean), key + STDERR: (dims, stderr), key + COUNT: (dims, count.astype(np.int64))}
        )
        if key + SAMPLING_ERROR in a:
            errors = (np.nan_to_num(r.sampling_error(key).values) * r.count(key).values for r in (a, b))
            variables[key + SAMPLING_ERROR] = dims, np.hypot(*errors) / np.where(count > 0, count, np.nan)
        if key + PER_INPUT in a:
            variables[key + PER_INPUT] = (
                ("input", *dims),
                np.concatenate([a.per_input(key), b.per_input(key)]),
            )
    if "input" in coords:
        coords["input"] = np.concatenate([a.data["input"].values, b.data["input"].values + a._next_number])
        coords.pop("input_size", None)
        if all("input_size" in r.data.coords for r in (a, b)):
            coords["input_size"] = "input", np.concatenate([a.data["input_size"], b.data["input_size"]])
    merged = Report(xr.Dataset(variables, coords, protocol))
    merged._examples, merged._input_digests = examples, inputs
    return merged
