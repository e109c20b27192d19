"""The result of `sink_ablation`, and how it prints."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import MissingKeyError
from headwalk.results.kinds import interval_cells
from headwalk.results.names import COUNT, STDERR
from headwalk.results.result import Result
from headwalk.results.table import Summary, Table, format_number
from headwalk.stats.sink_rule import rule_in_words
from headwalk.studies.sinks.ablation_findings import ablation_findings

# Each control, and what plots and findings call it.
CONTROLS = {"random": "random token", "degree": "highest-degree node", "second_sink": "second sink"}
# The control "random", by the rule that chose it.
_RANDOM = {"uniform": "random token", "nearest": "neighbouring token", "mixed": "control token"}
SINK_FLAGS = ("has_sink", "target_is_sink")
_RESAMPLES = "_resamples"
_LONGEST_TABLE = 32


def differences(controls: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The keys that are one condition less another, in the order they are printed."""
    pairs = {"sink_effect": ("sink", "clean")}
    for name in controls:
        pairs[f"{name}_effect"] = name, "clean"
        pairs["excess" if name == "random" else f"{name}_excess"] = "sink", name
    return pairs


def bootstrapped(arrays: Mapping[str, xr.DataArray], conditions: list[str], inputs: int) -> xr.Dataset:
    """Each array's first `resample` is the set as it is. The conditions' others are kept, for intervals."""
    data = xr.Dataset()
    for key, array in arrays.items():
        whole, drawn = array.isel(resample=0, drop=True), array[1:].drop_vars("resample")
        count = drawn.count("resample")
        spread = ((drawn - drawn.mean("resample")) ** 2).sum("resample") / (count - 1).where(count > 1)
        data = data.assign({key: whole, key + STDERR: spread**0.5, key + COUNT: whole.notnull() * inputs})
        data = data.assign({key + _RESAMPLES: drawn} if key in conditions else {})
    return data


class Ablation(Result, kind="ablation"):
    """From `sink_ablation`. `clean`, `sink` and `random` are the metric under each condition.

    `sink_effect` and `random_effect` are the changes from `clean`, and `excess` is `sink - random`. All
    three are paired by input. `sink_position` and `random_position` give each input's two tokens. For sets of
    tokens they have a second dimension, `member`, which is filled up with -1, and where the layers differ in
    their target, one called `layer`. The other controls have the same keys:
    `degree`, `degree_effect`, `degree_excess` and `degree_position`, and likewise for `second_sink`. In
    heterogeneous graphs, all positions count within the node type that `sink_type` gives.

    `has_sink` is the share of inputs in which some token is a sink in a head of the ablated layers, and
    `target_is_sink` the share in which an ablated token is.

    With a `set_metric`, each condition's key is its value on the whole set, and its standard error is the bootstrap's.
    """

    _plain_arrays: ClassVar[tuple[str, ...]] = (
        *(f"{name}_position" for name in ("sink", *CONTROLS)),
        "sink_type",
        *(name + _RESAMPLES for name in ("clean", "sink", *CONTROLS)),
    )

    @checked
    def interval(self, key: str, *, confidence: float = 0.95) -> xr.DataArray:
        """As for any result; but with a `set_metric`, the percentile interval of the paired bootstrap."""
        bounds, drawn = super().interval(key, confidence=confidence), self._resamples(key)
        if drawn is None:
            return bounds
        # A resample is undefined for every condition or for none.
        drawn = drawn.dropna("resample", how="all")
        if not drawn.sizes["resample"]:
            return bounds * np.nan
        ends = drawn.quantile([(1 - confidence) / 2, (1 + confidence) / 2], "resample", skipna=False)
        return bounds.copy(data=ends.rename(quantile="bound").transpose(*bounds.dims).values)

    @checked
    def per_input(self, key: str) -> xr.DataArray:
        """Each input's own value. A `set_metric` has none."""
        if self._resamples(key) is not None:
            raise MissingKeyError(
                f"{self.data.attrs['metric']} is a metric of the whole set, so {key} has no value for one input."
            )
        return super().per_input(key)

    def _resamples(self, key: str) -> xr.DataArray | None:
        ends = [name + _RESAMPLES for name in differences(self._controls).get(key, [key])]
        if ends[0] not in self:
            return None
        return self[ends[0]] if len(ends) == 1 else self[ends[0]] - self[ends[1]]

    @property
    def _controls(self) -> list[str]:
        return self.data.attrs["controls"]

    @property
    def _excess(self) -> str:
        """The key that compares the sink with the first control."""
        return list(differences(self._controls))[2]

    def _in_words(self, condition: str) -> str:
        protocol = self.data.attrs
        names = CONTROLS | {"random": _RANDOM[protocol["control_rule"]]}
        words = names.get(condition, condition).replace("token", protocol["unit"])
        return f"{words}s" if "member" in self.data.dims else words

    def _sinks_counted(self) -> list[str]:
        if "has_sink" not in self:
            return []
        anywhere, ablated = (int(self.per_input(key).sum()) for key in SINK_FLAGS)
        protocol, inputs = self.data.attrs, self.count("has_sink").item()
        line = (
            f"{anywhere} of {inputs} inputs have a sink in a head of the ablated layers, and the target is a sink in "
            f"{ablated} of the {inputs}. A sink's score is {rule_in_words(protocol['threshold'])}."
        )
        if protocol["only"]:
            line += f" The table covers only the {self.count('clean').item()} with {protocol['only']}."
        return [line]

    def _findings(self) -> list[str]:
        excess = {pair[1]: key for key, pair in differences(self._controls).items()}
        return ablation_findings(
            self, {name: (self._in_words(name), excess[name]) for name in self._controls}
        )

    def _summary(self) -> Summary:
        excess, clean = self[self._excess].to_series().dropna(), format_number(self["clean"].item())
        footer = [f"Change in {self.protocol['metric']} from a clean {clean}, with paired 95% intervals."]
        if resamples := self.protocol.get("resamples"):
            footer.append(
                f"The metric is over all {self.count('clean').item()} inputs at once, and the intervals are from "
                f"{resamples} bootstrap resamples of them."
            )
        if "member" in self["sink_position"].dims:
            sizes = (self[f"{self._controls[0]}_position"] >= 0).sum("member").values
            span = " to ".join(map(str, sorted({sizes[sizes > 0].min(), sizes.max()})))
            each = self._in_words("random") if self._controls == ["random"] else "tokens for each control"
            footer.append(f"Each input's set of {span} is ablated together, and as many {each}.")
        if "degree" in self._controls:
            sink, hub = self["sink_position"], self["degree_position"]
            others = sink.dims[1:]
            same = (sink == hub).all(others) & (hub >= 0).any(others)
            footer.append(f"In {int(same.sum())} inputs the control of highest degree is the target itself.")
        if len(excess) > 2 * _LONGEST_TABLE:
            footer.append(
                f"These are the {_LONGEST_TABLE} largest of {len(excess)}; to_frame() has them all."
            )
            excess = excess.abs().nlargest(_LONGEST_TABLE)
        columns = {key: interval_cells(self, key)[excess.index] for key in differences(self._controls)}
        rows = [" ".join(map(str, row)) if isinstance(row, tuple) else row for row in excess.index]
        table = Table(" ".join(excess.index.names), rows, columns)
        return Summary.of(self.data.attrs, [table], *footer, *self._sinks_counted())
