"""The result of `sink_ablation`: whether removing the target matters more than removing another token.

A condition is the clean model, the model without the target, or the model without a control. Every other key is one
condition less another on the same input. The findings rest on the excess, which is the target less a control, and they
draw a conclusion about sinks only if the target is a sink in most inputs.
"""

from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from headwalk._typing import checked
from headwalk.engine.sinks import rule_in_words
from headwalk.errors import MissingKeyError
from headwalk.results.arrays import COUNT, STDERR, from_to
from headwalk.results.findings.wording import (
    by_size,
    counted,
    estimate,
    estimates,
    first_few,
    if_intervals,
    layers_named,
    listed,
    metric_named,
    said,
    unfinished_conditions,
    unit,
    which_are_clear,
)
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, Table, format_number
from headwalk.results.views.panels import Curves, Line, Panel
from headwalk.results.views.plots import facets
from headwalk.stats.keys import SHARE

# Each control, and what plots and findings call it.
CONTROLS = {"random": "random token", "degree": "highest-degree node", "second_sink": "second sink"}
# The control "random", by the rule that chose it.
_RANDOM = {"uniform": "random token", "nearest": "neighbouring token", "mixed": "control token"}
SINK_FLAGS = ("has_sink", "target_is_sink")
_RESAMPLES = "_resamples"
_LONGEST_TABLE = 32
# By the protocol's `target_rule`.
_TARGETS = {
    "sink": "each layer's most-attended {unit}",
    "mean_sink": "each input's {unit} with the most attention over all heads",
    # What "sink" meant in earlier releases.
    "top_in_any_head": "each input's {unit} with the most attention in any one head",
    "first": "each input's first {unit}",
    "virtual": "each graph's virtual node",
    "found": "the {unit}s that find_sinks found",
    "given": "what target={target} picks",
}
_MODES = {
    "drop": "Mode drop sets the attention on the target to zero, and leaves the other weights as they were.",
    "renormalize": "Mode renormalize hides the target before the softmax, so its attention moves to the other keys.",
}
_NEIGHBOUR = (
    "In a causal layer, the control is the nearest token before or after the target, by a seeded coin, that is not a "
    "sink, the first or the last."
)
_UNPAIRED = "Its interval is not paired; use the effects."
_CAUSE = "It does not show which later computation depends on the token."
_GLOSSARY = {
    "clean": Entry("Metric with no edit", "The baseline.", "It says nothing of any token."),
    "sink": Entry("Metric without the sink", "The metric once the sink is ablated.", _UNPAIRED),
    "random": Entry("Metric without the control", "The metric once the control is ablated.", _UNPAIRED),
    "sink_effect": Entry("Change from ablating the sink", "The paired change in the metric.", _CAUSE),
    "random_effect": Entry("Change from the control", "The same for the control.",
        "In a causal model the control is a neighbour of the target, so that about as many queries see it."),
    "excess": Entry("Sink's effect over the control's",
        "Away from zero where the sink matters more than another token.", _CAUSE),
    "degree": Entry("Metric without the highest-degree node",
        "The metric once the node with the most neighbours is ablated.", _UNPAIRED),
    "degree_effect": Entry("Change from the highest-degree node", "The paired change for that control.",
        "That node may be the sink itself."),
    "degree_excess": Entry("Sink's effect over the highest-degree node's",
        "Away from zero where the sink matters more than the node with the most neighbours.",
        "Graphs in which the two are one node count as 0."),
    "second_sink": Entry("Metric without the second sink", "The metric once the next strongest token is ablated.",
        _UNPAIRED),
    "second_sink_effect": Entry("Change from the second sink", "The paired change for that control.",
        "That token need not be a sink."),
    "second_sink_excess": Entry("Sink's effect over the second sink's",
        "Away from zero where the sink matters more than the next strongest token.", _CAUSE),
    "has_sink": Entry("Inputs with a sink",
        "The share of inputs in which some token is a sink in a head of the ablated layers.",
        "It does not say which token that is.", SHARE),
    "target_is_sink": Entry("Inputs whose target is a sink", "The share in which an ablated token is a sink.",
        "One head is enough.", SHARE),
}  # fmt: skip


def _excess_over(control: str) -> str:
    return "excess" if control == "random" else f"{control}_excess"


def differences(controls: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The keys that are one condition less another, in the order they are printed."""
    pairs = {"sink_effect": ("sink", "clean")}
    for name in controls:
        pairs[f"{name}_effect"] = name, "clean"
        pairs[_excess_over(name)] = "sink", name
    return pairs


def bootstrapped(arrays: Mapping[str, xr.DataArray], conditions: list[str], inputs: int) -> xr.Dataset:
    """Each array's first `resample` is the set as it is. The conditions' others are kept, for intervals."""
    data = xr.Dataset()
    for key, array in arrays.items():
        whole, drawn = array.isel(resample=0, drop=True), array[1:].drop_vars("resample")
        count = drawn.count("resample")
        spread = ((drawn - drawn.mean("resample")) ** 2).sum("resample") / (count - 1).where(count > 1)
        data = data.assign({key: whole, key + STDERR: spread**0.5, key + COUNT: whole.notnull() * inputs})
        if key in conditions:
            data[key + _RESAMPLES] = drawn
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

    _question = "Does the target matter more than another token?"
    _glossary: ClassVar[Mapping[str, Entry]] = _GLOSSARY
    _listed_by = ("mode",)
    _plain_arrays = (
        *(f"{name}_position" for name in ("sink", *CONTROLS)),
        "sink_type",
        *(name + _RESAMPLES for name in ("clean", "sink", *CONTROLS)),
    )

    @checked
    def interval(self, key: str, *, confidence: float = 0.95) -> xr.DataArray:
        """As for any result; but with a `set_metric`, the percentile interval of the paired bootstrap."""
        bounds = super().interval(key, confidence=confidence)
        drawn = self._resamples(key)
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
                f"{self._protocol['metric']} is a metric of the whole set, so {key} has no value for one input."
            )
        return super().per_input(key)

    def _resamples(self, key: str) -> xr.DataArray | None:
        ends = [name + _RESAMPLES for name in differences(self._controls).get(key, [key])]
        if ends[0] not in self:
            return None
        return self[ends[0]] if len(ends) == 1 else self[ends[0]] - self[ends[1]]

    @property
    def _controls(self) -> list[str]:
        return self._protocol["controls"]

    def _in_words(self, condition: str) -> str:
        names = CONTROLS | {"random": _RANDOM[self._protocol["control_rule"]]}
        words = names.get(condition, condition).replace("token", self._protocol["unit"])
        return f"{words}s" if "member" in self.data.dims else words

    def _has_value(self, key: str, mode: str) -> bool:
        return bool(self[key].sel(mode=mode).notnull().any())

    def _findings(self) -> list[str]:
        modes = self.data["mode"].values.tolist()
        measured = [mode for mode in modes if self._has_value("sink_effect", mode)]
        if not measured:
            return ["There is no value with the target removed, so nothing can be said of it."]
        how_often, concludes = self._how_often_a_sink()
        outcome = self._one_at_a_time if "layer" in self["sink_effect"].dims else self._at_once
        outcomes = [outcome(mode, concludes) for mode in measured]
        outcomes += unfinished_conditions(self, *map(_excess_over, self._controls))
        terms = " ".join(
            ["The excess is the target's effect less the control's.", *map(_MODES.__getitem__, modes)]
        )
        if concludes:
            return [*outcomes, self._removed() + how_often, terms]
        return [how_often, *outcomes, self._removed(), terms]

    def _how_often_a_sink(self) -> tuple[str, bool]:
        """How often the target is a sink, and whether that is often enough to speak of sinks."""
        # find_sinks has a test of its own, and looks for sets in which no one token need pass this one.
        if "target_is_sink" not in self or self._protocol["target_rule"] == "found":
            return "", True
        sinks = int(self.per_input("target_is_sink").sum())
        inputs = self.count("clean").item()
        of_inputs = f"{sinks} of {counted(inputs, 'input')}"
        if 2 * sinks > inputs:
            return f" The target is a sink in {of_inputs}.", True
        consequence = "so what follows supports no conclusion about sinks."
        if not sinks:
            return f"The target is a sink in {of_inputs}, {consequence}", False
        way_out = "To measure those alone, add only='target_is_sink' (--only target_is_sink)."
        return f"The target is a sink in only {of_inputs}, {consequence} {way_out}", False

    @property
    def _metric(self) -> str:
        return "the metric" if self._protocol["metric"] == "<lambda>" else metric_named(self._protocol)

    def _at_once(self, mode: str, concludes: bool) -> str:
        effect = estimate(self, "sink_effect", mode=mode)
        change = (
            f"the target changed {self._metric} by {said(effect)} from {format_number(self['clean'].item())}"
        )
        excesses, others = [], []
        for name in self._controls:
            if not self._has_value(_excess_over(name), mode):
                continue
            control = estimate(self, f"{name}_effect", mode=mode)
            excess = estimate(self, _excess_over(name), mode=mode)
            verdict = _verdict(effect, control, excess) if concludes else ""
            excesses.append(f"the target's excess over the {self._in_words(name)} is {said(excess)}{verdict}")
            others.append(f"the {self._in_words(name)} by {format_number(control['mean'])}")
        if not excesses:
            return f"Under {mode}, removing {change}. No control has a value to set beside that."
        return f"Under {mode}, {'; '.join(excesses)}. Removing {change}, and removing {listed(others)}."

    def _one_at_a_time(self, mode: str, concludes: bool) -> str:
        effects = estimates(self, "sink_effect", mode=mode)
        opening = f"Under {mode}, one {unit(effects)} at a time,"
        change = f"the target changed {self._metric} most in {first_few(by_size(effects))}."
        sentences: list[str] = []
        for name in self._controls:
            excess = estimates(self, _excess_over(name), among=len(effects), mode=mode)
            if excess.empty:
                continue
            whose = "Its" if sentences else f"{opening} the target's"
            verdict = which_are_clear(excess) if concludes else ""
            sentences.append(
                f"{whose} excess over the {self._in_words(name)} is largest in {first_few(by_size(excess))}.{verdict}"
            )
        if not sentences:
            return f"{opening} removing {change} No control has a value to set beside that."
        return " ".join([*sentences, f"Removing {change}"])

    def _removed(self) -> str:
        protocol = self._protocol
        rule, noun = protocol["target_rule"], protocol["unit"]
        target = _TARGETS[rule].format(unit=noun, target=protocol["target"])
        line = f"In {layers_named(protocol['layers'])}, queries were stopped from reading {target}."
        # Inputs that were left out have no control.
        control = self[f"{self._controls[0]}_position"]
        chosen = self["sink_position"][(control >= 0).any(control.dims[1:])]
        inputs = counted(len(chosen), "input")
        if chosen.sizes.get("member", 1) > 1:
            if "layer" not in chosen.dims:
                line += f" That was {int((chosen >= 0).sum())} {noun}s in {inputs}."
        elif noun == "token" and rule != "first":
            places, counts = np.unique(chosen.values[chosen.values >= 0], return_counts=True)
            among = f"{counts.sum()} pairs of an input and a layer" if "layer" in chosen.dims else inputs
            line += f" It was at position {places[counts.argmax()]} in {counts.max()} of {among}."
        if protocol.get("target_texts"):
            times = (f"{text!r} ({count})" for text, count in protocol["target_texts"])
            line += f" Its commonest texts, with their counts, were {listed(times)}."
        if protocol["control_rule"] != "uniform" and "random_position" in self:
            line += f" {_NEIGHBOUR}"
        return line

    def _summary(self) -> Summary:
        protocol = self._protocol
        clean = format_number(self["clean"].item())
        footer = [f"Change in {metric_named(protocol)} from a clean {clean}{if_intervals(protocol)}."]
        if protocol.get("resamples"):
            footer.append(
                f"The metric is over all {self.count('clean').item()} inputs at once, and the intervals are from "
                f"{protocol['resamples']} bootstrap resamples of them."
            )
        if "member" in self["sink_position"].dims:
            sizes = (self[f"{self._controls[0]}_position"] >= 0).sum("member").values
            size = from_to(sizes[sizes > 0].min(), sizes.max())
            each = self._in_words("random") if self._controls == ["random"] else "tokens for each control"
            footer.append(f"Each input's set of {size} is ablated together, and as many {each}.")
        if "degree" in self._controls:
            sink, hub = self["sink_position"], self["degree_position"]
            others = sink.dims[1:]
            same = (sink == hub).all(others) & (hub >= 0).any(others)
            footer.append(f"In {int(same.sum())} inputs the control of highest degree is the target itself.")
        was_run = self["sink_effect"].to_series().notna()
        shown = self[_excess_over(self._controls[0])].to_series()[was_run]
        if len(shown) > 2 * _LONGEST_TABLE:
            footer.append(f"These are the {_LONGEST_TABLE} largest of {len(shown)}; to_frame() has them all.")
            shown = shown.abs().fillna(-1).nlargest(_LONGEST_TABLE)
        columns = {
            key: self._with_intervals(key).to_series()[shown.index] for key in differences(self._controls)
        }
        rows = [" ".join(map(str, row)) if isinstance(row, tuple) else row for row in shown.index]
        table = Table(" ".join(shown.index.names), rows, columns)
        return Summary.of(protocol, [table], *footer, *self._sinks_counted())

    def _sinks_counted(self) -> list[str]:
        if "has_sink" not in self:
            return []
        anywhere, ablated = (int(self.per_input(key).sum()) for key in SINK_FLAGS)
        protocol = self._protocol
        inputs = self.count("has_sink").item()
        line = (
            f"{anywhere} of {inputs} inputs have a sink in a head of the ablated layers, and the target is a sink in "
            f"{ablated} of the {inputs}. A sink's score is {rule_in_words(protocol['threshold'])}."
        )
        if protocol["only"]:
            line += f" The table covers only the {self.count('clean').item()} with {protocol['only']}."
        return [line]

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        """The target's effect beside the controls'; or where that would be too many lines, the excess."""
        excesses = [_excess_over(name) for name in self._controls]
        dims = self["sink_effect"].dims
        if is_overlaid:
            return super()._overview(excesses[:1], is_overlaid)
        if "head" in dims or not dims:
            return super()._overview(excesses, is_overlaid)
        lines = [
            Line(self._in_words(name), self[f"{name}_effect"], self.interval(f"{name}_effect"))
            for name in ("sink", *self._controls)
        ]
        label = f"Change in {metric_named(self._protocol)}"
        return [
            Curves([line.at(place) for line in lines], key="sink_effect", label=label, title=title)
            for place, title in facets(self, "sink_effect", dims[:-1])
        ]


def _is_larger(effect: pd.Series, control: pd.Series, excess: pd.Series) -> bool:
    """A clear difference is not enough, since the control may move the metric as far the other way."""
    sign = np.sign(effect["mean"])
    least = min(sign * effect["low"], sign * effect["high"])
    return bool(sign * excess["mean"] > 0 and least > max(0, -sign * control["low"], -sign * control["high"]))


def _verdict(effect: pd.Series, control: pd.Series, excess: pd.Series) -> str:
    if pd.isna(excess["low"]):
        return ""
    if not excess["is_clear"]:
        return ", so the two are not clearly different"
    if _is_larger(effect, control, excess):
        return ", so the target mattered more"
    if _is_larger(control, effect, -excess[["mean"]]):
        return ", so the target mattered less"
    return ", so the two are clearly different"
