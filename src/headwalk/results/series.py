"""Reports from several steps of training, as one result.

A series sets its reports side by side and pools nothing, so they may be of different weights and of the same inputs.
They must still measure the same thing.
"""

from collections.abc import Mapping
from typing import Any, SupportsIndex

import xarray as xr

from headwalk._typing import checked
from headwalk.errors import InputError
from headwalk.results.arrays import aligned
from headwalk.results.merging import MEASURED_ALIKE, combined_lengths, difference
from headwalk.results.report import Report, with_common_keys
from headwalk.results.trend import LENGTH_EFFECT, Trend

_OF_TRAINING = ["first_token_sink_rate", "entropy", "max_logit"]
# Mean lengths that differ by less than this share count as alike.
_LIKE_LENGTHS = 0.1


class Series(Trend, kind="series"):
    """From `series`: a report's keys, with a dimension `step`. A step that could not be measured is NaN."""

    _along = "step"

    def _headline_keys(self, keys: list[str]) -> list[str]:
        if "step" in self.data.dims and set(_OF_TRAINING) <= set(keys):
            return _OF_TRAINING
        return super()._headline_keys(keys)

    def _from_length_alone(self) -> list[str]:
        lengths = list(self._protocol["mean_lengths"].values())
        if not lengths or abs(lengths[-1] - lengths[0]) <= _LIKE_LENGTHS * lengths[0]:
            return []
        return [
            f"The inputs' mean length also went from {lengths[0]:.0f} to {lengths[-1]:.0f}, and {LENGTH_EFFECT}"
        ]


@checked
def series(reports: Mapping[Any, Report | None], *, allow_different_models: bool = False) -> Series:
    """Join reports along a dimension `step`, to plot them against it. They may be of different checkpoints.

    Args:
        reports: By step number. `None` leaves a step NaN. Each must have the same statistics and layers, and its
            inputs must have been cut in the same way.
        allow_different_models: Accept models of different architectures, which cannot be checkpoints of one.
    """
    if not all(isinstance(step, SupportsIndex) for step in reports):
        raise InputError(
            f"series takes reports by step number, as in {{1000: report}}, not by {list(reports)[:3]}."
        )
    steps = {step.__index__(): reports[step] for step in sorted(reports)}
    if not all(isinstance(report, Report | None) for report in steps.values()):
        raise InputError("series takes reports, as profile and watch give them.")
    known = {step: report for step, report in steps.items() if report is not None}
    if not known:
        raise InputError("There is no report to make a series of.")
    _require_alike(known, allow_different_models)
    parts = aligned(
        [data.drop_dims("input", errors="ignore") for data in with_common_keys(list(known.values()))]
    )
    whole = xr.concat(
        parts,
        xr.DataArray(list(known), dims="step"),
        coords="minimal",
        compat="override",
        combine_attrs="drop",
    )
    (whole,) = aligned([whole], {"step": list(steps)})
    return Series(whole.assign_attrs(_joint_protocol(known)))


def _require_alike(reports: dict[int, Report], allow_different_models: bool) -> None:
    end = max(reports)
    last = reports[end]
    for step, report in reports.items():
        unlike = difference(report.data.attrs, last.data.attrs, MEASURED_ALIKE)
        for dim in ("layer", "head"):
            if not unlike and list(report.data.indexes.get(dim, ())) != list(last.data.indexes.get(dim, ())):
                unlike = f"{dim}s"
        if unlike:
            raise InputError(f"The reports of steps {step} and {end} differ in their {unlike}.")
    # Checkpoints differ in their names, their weights and even their configs.
    models = {report.data.attrs["architecture"]: step for step, report in reports.items()}
    models.pop(None, None)
    if len(models) > 1 and not allow_different_models:
        (one, step), (other, later), *_ = models.items()
        raise InputError(
            f"The reports of steps {step} and {later} are of different models ({one}; and {other}), not checkpoints "
            "of one. To set them side by side, pass allow_different_models=True."
        )


def _joint_protocol(reports: dict[int, Report]) -> dict[str, Any]:
    protocols = [report.protocol for report in reports.values()]
    joint = protocols[-1] | {
        "inputs": sum(each["inputs"] for each in protocols),
        "lengths": combined_lengths(protocols),
        "mean_lengths": {
            str(step): each["lengths"]["total"] / max(1, each["inputs"])
            for step, each in zip(reports, protocols, strict=True)
        },
        "models": list(dict.fromkeys(each["model"] for each in protocols)),
        "dtype": ", ".join(dict.fromkeys(each["dtype"] for each in protocols)),
        "skipped": {name: why for each in protocols for name, why in each["skipped"].items()},
        "notes": list(dict.fromkeys(note for each in protocols for note in each["notes"])),
        "interrupted": any(each["interrupted"] for each in protocols),
    }
    if any(each["edits"] != joint["edits"] for each in protocols):
        joint["edits"] = [
            f"{edit} at step {step}"
            for step, each in zip(reports, protocols, strict=True)
            for edit in each["edits"]
        ]
    return joint
