"""The result of `sink_ablation`."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import MissingKeyError
from headwalk.results.arrays import COUNT, STDERR
from headwalk.results.findings.estimates import (
    by_size,
    estimates,
    first_few,
    interval_cells,
    said,
    unit,
    which_are_clear,
)
from headwalk.results.findings.wording import counted, layers_named, listed
from headwalk.results.result import Result
from headwalk.results.summary import Summary, Table, format_number
from headwalk.stats.sink_rule import rule_in_words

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


_TARGETS = {
    "'sink'": "each layer's most-attended {}",
    "'mean_sink'": "each input's {} with the most attention over all heads",
    # What "sink" meant in earlier releases, whose files name it as their `target_rule`.
    "top_in_any_head": "each input's {} with the most attention in any one head",
    "'first'": "each input's first {}",
    "'virtual'": "each graph's virtual node",
}
_MODES = {
    "drop": "Mode drop sets the attention on the target to zero, and leaves the other weights as they were.",
    "renormalize": "Mode renormalize hides the target before the softmax, so its attention moves to the other keys.",
}

_NEIGHBOUR = (
    "In a causal layer, the control is the nearest token before or after the target, by a seeded coin, that is not a "
    "sink, the first or the last."
)


def _is_found(protocol: dict[str, Any]) -> bool:
    return protocol["target"].startswith("find_sinks(")


def _target(protocol: dict[str, Any]) -> str:
    target, noun = protocol.get("target_rule", protocol["target"]), protocol["unit"]
    if target in _TARGETS:
        return _TARGETS[target].format(noun)
    return f"the {noun}s that find_sinks found" if _is_found(protocol) else f"what target={target} picks"


def _metric(result: Result) -> str:
    return "the metric" if (name := result.data.attrs["metric"]) == "<lambda>" else name


def _removed(result: Result) -> str:
    protocol, noun = result.data.attrs, result.data.attrs["unit"]
    # Inputs that were left out have no control.
    control = result[f"{protocol['controls'][0]}_position"]
    chosen = result["sink_position"][(control >= 0).any(control.dims[1:])]
    line = f"In {layers_named(protocol['layers'])}, queries were stopped from reading {_target(protocol)}."
    inputs = counted(len(chosen), "input")
    if chosen.sizes.get("member", 1) > 1:
        if "layer" not in chosen.dims:
            line += f" That was {int((chosen >= 0).sum())} {noun}s in {inputs}."
    elif noun == "token" and protocol["target"] != "'first'":
        places, counts = np.unique(chosen.values[chosen.values >= 0], return_counts=True)
        among = f"{counts.sum()} pairs of an input and a layer" if "layer" in chosen.dims else inputs
        line += f" It was at position {places[counts.argmax()]} in {counts.max()} of {among}."
    if texts := protocol.get("target_texts"):
        times = (f"{text!r} ({count})" for text, count in texts)
        line += f" Its commonest texts, with their counts, were {listed(times)}."
    if protocol["control_rule"] != "uniform" and "random_position" in result:
        line += f" {_NEIGHBOUR}"
    return line


def _sink_count(result: Result) -> tuple[str, bool]:
    """How often the target is a sink, and whether that is often enough to speak of sinks."""
    # find_sinks has a test of its own, and looks for sets in which no one token need pass this one.
    if "target_is_sink" not in result or _is_found(result.data.attrs):
        return "", True
    sinks, inputs = int(result.per_input("target_is_sink").sum()), result.count("clean").item()
    of_inputs = f"{sinks} of {counted(inputs, 'input')}"
    if 2 * sinks > inputs:
        return f" The target is a sink in {of_inputs}.", True
    consequence = "so what follows supports no conclusion about sinks."
    if not sinks:
        return f"The target is a sink in {of_inputs}, {consequence}", False
    return (
        f"The target is a sink in only {of_inputs}, {consequence} To measure those alone, add only='target_is_sink'.",
        False,
    )


def _is_larger(effect: Any, control: Any, excess: Any) -> bool:
    """A clear difference is not enough, since the control may move the metric as far the other way."""
    sign = np.sign(effect["mean"])
    least = min(sign * effect["low"], sign * effect["high"])
    return bool(sign * excess["mean"] > 0 and least > max(0, -sign * control["low"], -sign * control["high"]))


def _verdict(effect: Any, control: Any, excess: Any) -> str:
    if pd.isna(excess["low"]):
        return ""
    if not excess["is_clear"]:
        return ", so the two are not clearly different"
    if _is_larger(effect, control, excess):
        return ", so the target mattered more"
    if _is_larger(control, effect, -excess[["mean"]]):
        return ", so the target mattered less"
    return ", so the two are clearly different"


def _at_once(result: Result, mode: str, controls: Mapping[str, tuple[str, str]], concludes: bool) -> str:
    def one(key: str) -> Any:
        return estimates(result, key, mode=mode).reindex([0]).iloc[0]

    effect, excesses, others = one("sink_effect"), [], []
    for key, (name, excess_key) in controls.items():
        control, excess = one(f"{key}_effect"), one(excess_key)
        verdict = _verdict(effect, control, excess) if concludes else ""
        excesses.append(f"the target's excess over the {name} is {said(excess)}{verdict}")
        others.append(f"the {name} by {format_number(control['mean'])}")
    return (
        f"Under {mode}, {'; '.join(excesses)}. Removing the target changed {_metric(result)} by {said(effect)} from "
        f"{format_number(result['clean'].item())}, and removing {listed(others)}."
    )


def _one_at_a_time(
    result: Result, mode: str, controls: Mapping[str, tuple[str, str]], concludes: bool
) -> str:
    places = int(result["sink_effect"].sel(mode=mode).count())
    effects = estimates(result, "sink_effect", mode=mode)
    sentences: list[str] = []
    for name, key in controls.values():
        if (excess := estimates(result, key, among=places, mode=mode)).empty:
            continue
        opening = "Its" if sentences else f"Under {mode}, one {unit(effects)} at a time, the target's"
        verdict = which_are_clear(excess) if concludes else ""
        sentences.append(
            f"{opening} excess over the {name} is largest in {first_few(by_size(excess))}.{verdict}"
        )
    sentences.append(f"Removing the target changed {_metric(result)} most in {first_few(by_size(effects))}.")
    return " ".join(sentences)


def ablation_findings(result: Result, controls: Mapping[str, tuple[str, str]]) -> list[str]:
    """`controls` gives each control's name in words, and the key that compares the sink with it."""
    modes = result.data["mode"].values.tolist()
    outcome = _one_at_a_time if "layer" in result["sink_effect"].dims else _at_once
    measured = [mode for mode in modes if result["sink_effect"].sel(mode=mode).notnull().any()]
    count, concludes = _sink_count(result)
    outcomes = [outcome(result, mode, controls, concludes) for mode in measured]
    terms = " ".join(
        ["The excess is the target's effect less the control's.", *(_MODES[mode] for mode in modes)]
    )
    if concludes:
        return [*outcomes, _removed(result) + count, terms]
    return [count, *outcomes, _removed(result), terms]
