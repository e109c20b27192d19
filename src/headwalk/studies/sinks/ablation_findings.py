"""Which token an ablation removed, how, and whether that mattered."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from headwalk.results.findings.estimates import by_size, estimates, first_few, said, unit, which_are_clear
from headwalk.results.findings.wording import counted, layers_named, listed
from headwalk.results.result import Result
from headwalk.results.table import format_number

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
