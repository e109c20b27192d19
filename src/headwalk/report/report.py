"""`Report`: a thin wrapper round an `xarray.Dataset`."""

import copy
import difflib
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import FileError, InputError, MissingKeyError
from headwalk.report.names import COUNT, PER_INPUT, SAMPLING_ERROR, STDERR
from headwalk.report.protocol import merged_protocol
from headwalk.report.storage import PathLike, encode_dataset, load_dataset, write_atomically
from headwalk.report.table import report_text
from headwalk.stats.tally import Tally


class Report:
    """Means over inputs, labelled with the model's own layer and head numbers.

    `report[key]` is an `xarray.DataArray`. `data` holds every array: each key, with `key_stderr`,
    `key_count`, and where they apply `key_sampling_error` and `key_per_input`.
    """

    def __init__(self, data: xr.Dataset) -> None:
        self.data = data

    @property
    def protocol(self) -> dict[str, Any]:
        """How the numbers were measured."""
        return copy.deepcopy(self.data.attrs)

    def keys(self) -> list[str]:
        return [
            str(name)
            for name in self.data
            if f"{name}{COUNT}" in self.data and f"{name}{STDERR}" in self.data
        ]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: object) -> bool:
        return key in self.data.data_vars

    @checked
    def __getitem__(self, key: str) -> xr.DataArray:
        if key in self.data:
            return self.data[key]
        close = difflib.get_close_matches(key, self.keys(), n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(self.keys())}."
        raise MissingKeyError(
            " ".join([f"The report has no {key!r}.", hint, *self.data.attrs["skipped"].values()])
        )

    @checked
    def stderr(self, key: str) -> xr.DataArray:
        """The standard error of the mean over inputs, edge sampling included. NaN for a single input."""
        return self[f"{self[key].name}{STDERR}"]

    @checked
    def count(self, key: str) -> xr.DataArray:
        """How many inputs each mean is over."""
        return self[f"{self[key].name}{COUNT}"]

    @checked
    def sampling_error(self, key: str) -> xr.DataArray:
        """The standard error that edge sampling alone gives the mean. Zero where it is exact."""
        return self.data.get(key + SAMPLING_ERROR, self[key] * 0)

    @checked
    def per_input(self, key: str) -> xr.DataArray:
        """Each input's own value. The `input` coordinate is its place in the order given."""
        if f"{self[key].name}{PER_INPUT}" not in self.data:
            raise MissingKeyError("Per-input values were not kept. Run again with per_input=True.")
        return self.data[key + PER_INPUT]

    def to_frame(self) -> pd.DataFrame:
        """One row for each key, layer and head, with `mean`, `stderr` and `count`."""
        frames = []
        for key in self.keys():
            parts = xr.Dataset({"mean": self[key], "stderr": self.stderr(key), "count": self.count(key)})
            frames.append(parts.to_dataframe().reset_index().assign(key=key))
        frame = pd.concat(frames, ignore_index=True)
        frame["head"] = frame["head"].astype("Int64") if "head" in frame else pd.NA
        first, last = ["key", "layer", "module", "head"], ["mean", "stderr", "count"]
        return frame[first + [name for name in frame if name not in first + last] + last]

    def merge(self, *others: "Report") -> "Report":
        """The report that one run over all of their inputs would give. Unlike protocols are refused."""
        for other in others:
            if not isinstance(other, Report):
                raise InputError(f"merge takes reports, as in a.merge(b, c), not {type(other).__name__}.")
        return reduce(_merged, others, self)

    @checked
    def save(self, path: PathLike) -> None:
        """Write versioned JSON. An existing file is replaced only once the new one is whole."""
        write_atomically(path, encode_dataset(self.data, "report"))

    @classmethod
    @checked
    def load(cls, path: PathLike) -> "Report":
        report = cls(load_dataset(path, "report")[0])
        try:
            merged_protocol(report.protocol, report.protocol)
            str(report)
            whole = {
                key + suffix for key in report for suffix in ("", STDERR, COUNT, PER_INPUT, SAMPLING_ERROR)
            }
            if stray := sorted(set(map(str, report.data)) - whole):
                raise ValueError(f"{stray[0]} lacks its mean, count or standard error")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise FileError(f"{path} is damaged: {type(error).__name__}: {error}") from error
        return report

    def __repr__(self) -> str:
        return report_text(self.data, self.keys())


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
            Tally.from_summary(*(torch.tensor(part.values) for part in (r.count(key), r[key], r.stderr(key))))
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
    return Report(xr.Dataset(variables, coords, protocol))
