"""`Report`: a thin wrapper round an `xarray.Dataset`."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import InputError, MissingKeyError
from headwalk.geometry.tally import Tally
from headwalk.report.bins import size_bins
from headwalk.report.names import COUNT, PER_INPUT, SAMPLING_ERROR, STDERR
from headwalk.report.protocol import merged_protocol
from headwalk.report.result import Result, summarised
from headwalk.report.table import Summary, means_by
from headwalk.report.verdicts import verdict_keys, verdict_lines, verdicts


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
        parts = [summarised({key: values.isel(input=chosen)}).drop_dims("input") for chosen in members]
        return xr.concat(parts, xr.DataArray(labels, dims="size_bin")).rename(
            {key: "mean", key + STDERR: "stderr", key + COUNT: "count"}
        )

    def merge(self, *others: "Report") -> "Report":
        """The report that one run over all of their inputs would give. Unlike protocols are refused."""
        for other in others:
            if not isinstance(other, Report):
                raise InputError(f"merge takes reports, as in a.merge(b, c), not {type(other).__name__}.")
        return reduce(_merged, others, self)

    def _require_whole(self) -> None:
        merged_protocol(self.protocol, self.protocol)
        super()._require_whole()

    def _summary(self) -> Summary:
        shown = [key for key in self if set(self[key].dims) <= {"layer", "head"}]
        routes = [key for key in self if self[key].dims == ("layer", "receiver", "source")]
        footer = ["Means over inputs, and over heads where a key has them.", *verdict_lines(self.data)]
        footer += ["Routes are mean absolute values over pairs of heads."] * bool(routes)
        if hidden := [key for key in self if key not in shown + routes]:
            footer.append(f"Not shown: {', '.join(hidden)}.")
        data = self.data.assign(
            {key: abs(self[key]).where(self.data["receiver"] != self.data["source"]) for key in routes}
        )
        return Summary.of(self.data.attrs, [means_by(data, shown + routes, "layer")], *footer)


def _merged(a: Report, b: Report) -> Report:
    protocol = merged_protocol(a.protocol, b.protocol)
    if not np.array_equal(a.data["layer"], b.data["layer"]):
        raise InputError("These reports cannot be merged: they cover different layers.")
    if a.keys() != b.keys() or any(a[key].shape != b[key].shape for key in a):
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
        count, mean, stderr = (part.numpy() for part in (tallies[0] + tallies[1]).summary())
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
        first = a.data["input"].values
        coords["input"] = np.concatenate([first, b.data["input"].values + first.max() + 1])
        coords.pop("input_size", None)
        if all("input_size" in r.data.coords for r in (a, b)):
            coords["input_size"] = "input", np.concatenate([a.data["input_size"], b.data["input_size"]])
    return Report(xr.Dataset(variables, coords, protocol))
