"""Reports from several steps of training, as one result."""

from collections.abc import Mapping
from typing import Any, SupportsIndex

import xarray as xr

from headwalk._typing import checked
from headwalk.errors import InputError
from headwalk.report.findings.trends import trend_findings
from headwalk.report.protocol import combined_lengths, comparable, first_difference
from headwalk.report.report import Report
from headwalk.report.result import Result, aligned
from headwalk.report.table import Summary

# Checkpoints have different names, and a step of training has different inputs.
_MUST_MATCH = ("convention", "statistics", "max_rows")


class Series(Result, kind="series"):
    """From `series`: a report's keys, with a dimension `step`. A step that could not be measured is NaN."""

    def _findings(self) -> list[str]:
        return trend_findings(self, "step")

    def _summary(self) -> Summary:
        return self._summary_by("step")


@checked
def series(reports: Mapping[Any, Report | None]) -> Series:
    """Join reports along a dimension `step`, to plot them against it. They may be of different checkpoints.

    Args:
        reports: By step number. `None` leaves a step NaN. Each must have the same statistics and layers.
    """
    if not all(isinstance(step, SupportsIndex) for step in reports):
        raise InputError(
            f"series takes reports by step number, as in {{1000: report}}, not by {list(reports)[:3]}."
        )
    steps = {step.__index__(): report for step, report in sorted(reports.items(), key=lambda item: item[0])}
    if not all(isinstance(report, Report | None) for report in steps.values()):
        raise InputError("series takes reports, as profile and watch give them.")
    known = {step: report for step, report in steps.items() if report is not None}
    if not known:
        raise InputError("There is no report to make a series of.")
    protocols, last = [report.protocol for report in known.values()], known[max(known)]
    for step, report in known.items():
        differences = [
            name
            for name in _MUST_MATCH
            if comparable(report.protocol.get(name)) != comparable(protocols[-1].get(name))
        ]
        differences += ["settings"] * bool(
            first_difference(report.protocol.get("settings"), protocols[-1].get("settings"))
        )
        differences += ["keys"] * (report.keys() != last.keys())
        differences += [f"{dim}s" for dim in ("layer", "head") if not _same_labels(report, last, dim)]
        if differences:
            raise InputError(
                f"The reports of steps {step} and {max(known)} differ in their {differences[0]}."
            )
    parts = aligned([report.data.drop_dims("input", errors="ignore") for report in known.values()])
    whole = xr.concat(
        parts,
        xr.DataArray(list(known), dims="step"),
        coords="minimal",
        compat="override",
        combine_attrs="drop",
    )
    (whole,) = aligned([whole], {"step": list(steps)})
    return Series(
        whole.assign_attrs(
            protocols[-1]
            | {
                "inputs": sum(protocol["inputs"] for protocol in protocols),
                "lengths": combined_lengths(protocols),
                "models": list(dict.fromkeys(protocol["model"] for protocol in protocols)),
                "notes": list(dict.fromkeys(note for protocol in protocols for note in protocol["notes"])),
                "interrupted": any(protocol["interrupted"] for protocol in protocols),
            }
        )
    )


def _same_labels(a: Report, b: Report, dim: str) -> bool:
    return list(a.data.indexes.get(dim, ())) == list(b.data.indexes.get(dim, ()))
