"""Which token an ablation removed, how, and whether that mattered."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from headwalk.report.findings.estimates import by_size, estimates, first_few, said, unit, which_are_clear
from headwalk.report.findings.wording import counted, layers_named, listed
from headwalk.report.result import Result
from headwalk.report.table import format_number

_TARGETS = {
    "'sink'": "each input's most-attended {}",
    "'mean_sink'": "each input's {} with the most attention over all heads",
    "'first'": "each input's first {}",
    "'virtual'": "each graph's virtual node",
}
_MODES = {
    "drop": "Mode drop sets the attention on the target to zero, and leaves the other weights as they were.",
    "renormalize": "Mode renormalize hides the target before the softmax, so its attention moves to the other keys.",
}


def _target(protocol: dict[str, Any]) -> str:
    target, noun = protocol["target"], protocol.get("unit", "token")
    if target in _TARGETS:
        return _TARGETS[target].format(noun)
    return (
        f"the {noun}s that find_sinks found" if target.startswith("find_sinks(") else f"the target {target}"
    )


def _metric(result: Result) -> str:
    return "the metric" if (name := result.data.attrs["metric"]) == "<lambda>" else name


def _removed(result: Result) -> str:
    protocol, noun = result.data.attrs, result.data.attrs.get("unit", "token")
    positions = result["sink_position"].values.reshape(result.data.sizes["input"], -1)
    # Inputs that were left out have no control.
    control = result[f"{protocol.get('controls', ['random'])[0]}_position"].values.reshape(positions.shape)
    positions = positions[(control >= 0).any(1)]
    line = f"In {layers_named(protocol['layers'])}, queries were stopped from reading {_target(protocol)}."
    if ((positions >= 0).sum(1) > 1).any():
        line += f" That was {(positions >= 0).sum()} {noun}s in {counted(len(positions), 'input')}."
    elif noun == "token" and protocol["target"] != "'first'":
        places, counts = np.unique(positions[:, 0], return_counts=True)
        share = f"{counts.max()} of {counted(len(positions), 'input')}"
        line += f" It was at position {places[counts.argmax()]} in {share}."
    if texts := protocol.get("target_texts"):
        times = (f"{text!r} ({count})" for text, count in texts)
        line += f" Its commonest texts, with their counts, were {listed(times)}."
    if "target_is_sink" in result and not protocol["only"] and result["target_is_sink"] < 1:
        sinks = int(result.per_input("target_is_sink").sum())
        inputs = counted(result.count("target_is_sink").item(), "input")
        line += f" The target passed the sink threshold in {'only ' * bool(sinks)}{sinks} of {inputs}."
    return line


def _is_larger(effect: Any, control: Any, excess: Any) -> bool:
    """A clear difference is not enough, since the control may move the metric as far the other way."""
    sign = np.sign(effect["mean"])
    least = min(sign * effect["low"], sign * effect["high"])
    return bool(sign * excess["mean"] > 0 and least > max(0, -sign * control["low"], -sign * control["high"]))


def _against(effect: Any, control: Any, excess: Any, name: str) -> str:
    change = f"Removing the {name} changed it by {format_number(control['mean'])}"
    if pd.isna(excess["low"]):
        return f"{change}."
    if not excess["is_clear"]:
        return f"{change}, which is not clearly different."
    verdict = (
        "so the target mattered more" if _is_larger(effect, control, excess) else "which is clearly different"
    )
    return f"{change}, {verdict} (a difference of {said(excess)})."


def _at_once(result: Result, mode: str, controls: Mapping[str, tuple[str, str]]) -> str:
    def one(key: str) -> Any:
        return estimates(result, key, mode=mode).reindex([0]).iloc[0]

    effect = one("sink_effect")
    verdict = "removing it mattered: " if effect["is_clear"] else "removing it had no clear effect: "
    line = (
        f"Under {mode}, {verdict * pd.notna(effect['low'])}{_metric(result)} changed by {said(effect)} "
        f"from {format_number(result['clean'].item())}."
    )
    others = (
        _against(effect, one(f"{key}_effect"), one(excess), name) for key, (name, excess) in controls.items()
    )
    return " ".join([line, *others])


def _one_at_a_time(result: Result, mode: str, controls: Mapping[str, tuple[str, str]]) -> str:
    places = int(result["sink_effect"].sel(mode=mode).count())
    effects = estimates(result, "sink_effect", among=places, mode=mode)
    line = (
        f"Under {mode}, one {unit(effects)} at a time, the change in {_metric(result)} is largest in "
        f"{first_few(by_size(effects))}.{which_are_clear(effects)}"
    )
    for name, key in controls.values():
        excess = estimates(result, key, among=places, mode=mode)
        if excess["low"].notna().any():
            line += f" It clearly differs from that of the {name} in {excess['is_clear'].sum() or 'none'} of them."
    return line


def ablation_findings(result: Result, controls: Mapping[str, tuple[str, str]]) -> list[str]:
    """`controls` gives each control's name in words, and the key that compares the sink with it."""
    modes = result.data["mode"].values.tolist()
    outcome = _one_at_a_time if "layer" in result["sink_effect"].dims else _at_once
    measured = [mode for mode in modes if result["sink_effect"].sel(mode=mode).notnull().any()]
    return [
        _removed(result),
        " ".join(_MODES[mode] for mode in modes),
        *(outcome(result, mode, controls) for mode in measured),
    ]
