"""What a layer's transports are like.

A transport's numbers mean little alone, so each sentence sets them beside something: random heads of the same sizes,
the model's other layers, or the states that the messages reach.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from headwalk.results.findings.sinks import first_token_sinks, sink_thresholds
from headwalk.results.findings.wording import estimates, layers_named, said, span, within_scope
from headwalk.results.result import Result
from headwalk.results.summary import format_number

TRANSPORT_KEYS = ("isometry_deviation", "transport_gain")
# With enough inputs any two layers differ, so to stand out takes this factor as well.
_FACTOR = 1.5
_FEWEST_LAYERS = 3
# Intervals over inputs leave out that a layer's weights are a single draw. The deviation of random weights misses its
# chance level by a share that falls with the width d, and stays below the larger of these two: 5%, and 8 / d.
_LEAST_MARGIN = 0.05
_MARGIN_BY_WIDTH = 8
# Unrelated directions have a cosine of about 1 / sqrt(d). Messages are aligned if theirs is this many times that.
_TIMES_UNRELATED = 2


def _by_layer(report: Result, key: str, among_layers: bool = False) -> pd.DataFrame:
    """With each layer's `width`, which is NaN in an older file."""
    among = report.data.sizes["layer"] if among_layers else 1
    layers = estimates(report, key, among=among)
    widths = report._protocol["widths"]
    layers = layers.assign(width=[widths.get(str(layer), np.nan) for layer in layers["layer"]])
    return layers.set_index("layer", drop=False).rename_axis(None)


def _rank(value: float) -> str:
    return f"{value:.1f}" if value < 10 else f"{value:.0f}"


def _against_chance(report: Result, prefix: str) -> Iterator[str]:
    key = f"{prefix}isometry_deviation"
    layers, chance = _by_layer(report, key), _by_layer(report, f"{prefix}isometry_chance")
    if layers.empty or not layers.index.equals(chance.index):
        return
    margin = np.fmax(_LEAST_MARGIN, _MARGIN_BY_WIDTH / layers["width"])
    (low, high), (chance_low, chance_high) = (
        [rows[end].fillna(rows["mean"]) for end in ("low", "high")] for rows in (layers, chance)
    )
    is_above = low > chance_high * (1 + margin)
    is_below = high * (1 + margin) < chance_low
    is_neither = ~(is_above | is_below)
    sides = {
        "further from an isometry than random heads of the same sizes would be": is_above,
        "closer to an isometry than random heads of the same sizes would be": is_below,
        "not clearly further from an isometry, or closer, than random heads of the same sizes": is_neither,
    }
    for words, chosen in sides.items():
        if chosen.any():
            yield (
                f"In {layers_named(layers['layer'][chosen])} the transports are {words}: {key} is "
                f"{span(layers['mean'][chosen])}, against {span(chance['mean'][chosen])} by chance."
            )
    if layers["width"].notna().all():
        rank, by_chance = (1 / (rows["mean"] ** 2 + 1 / rows["width"]) for rows in (layers, chance))
        ends = [
            f"{_rank(rank[n])} of {layers['width'][n]:.0f} in layer {n} ({_rank(by_chance[n])} by chance)"
            for n in dict.fromkeys([rank.idxmin(), rank.idxmax()])
        ]
        reach = f"runs from {ends[0]} to {ends[1]}" if len(ends) > 1 else f"is {ends[0]}"
        yield f"The transports' effective rank, 1 / ({key}^2 + 1 / width), {reach}."


def _standing_out(report: Result, key: str) -> tuple[int, str] | None:
    """The layer whose deviation is most unlike the others', if those are mostly alike."""
    layers = estimates(report, key)
    if len(layers) < _FEWEST_LAYERS:
        return None
    median = layers[["mean", "low", "high"]].median(skipna=False)
    with np.errstate(divide="ignore", invalid="ignore"):
        layers["distance"] = np.log(layers["mean"] / median["mean"]).abs()
    stands_out = (layers["low"] > _FACTOR * median["high"]) | (_FACTOR * layers["high"] < median["low"])
    unusual = layers[stands_out].sort_values("distance", ascending=False, kind="stable")
    if not 0 < 2 * len(unusual) < len(layers):
        return None
    first, *others = unusual["layer"].tolist()
    also = f" It is also unusual in {layers_named(others)}." if others else ""
    return first, (
        f"Layer {first}'s transport stands out: its {key} is {said(unusual.iloc[0])}, against a median of "
        f"{format_number(median['mean'])} over the {len(layers)} layers measured.{also}"
    )


def _extremes(layers: pd.DataFrame) -> str:
    ends = [f"{said(layers.loc[n])} in layer {n}" for n in (layers["mean"].idxmin(), layers["mean"].idxmax())]
    return f"is {ends[0]}" if len(layers) == 1 else f"runs from {ends[0]} to {ends[1]}"


def _gain_and_alignment(report: Result, prefix: str) -> Iterator[str]:
    gain_key, key = f"{prefix}transport_gain", f"{prefix}transport_alignment"
    gains = _by_layer(report, gain_key)
    if gains.empty:
        return
    median = ""
    if len(gains) >= _FEWEST_LAYERS:
        median = f", with a median of {format_number(gains['mean'].median())}"
    yield (
        f"{gain_key} {_extremes(gains)}{median}. It is the squared size of one edge's message, a mean over its heads "
        "without biases, relative to the states. It is not the size of the layer's whole output."
    )
    if key not in report:
        return
    layers = _by_layer(report, key, among_layers=True)
    if layers["width"].isna().any():
        yield f"{key}, which is positive where messages point along the states that get them, {_extremes(layers)}."
        return
    cosines = layers["mean"] / np.sqrt(gains["mean"])
    bar = _TIMES_UNRELATED / np.sqrt(layers["width"])
    is_large = cosines.abs() > bar
    is_aligned = is_large & (layers["is_clear"] | layers["low"].isna())
    for word, chosen in (("along", is_aligned & (cosines > 0)), ("against", is_aligned & (cosines < 0))):
        if chosen.any():
            yield (
                f"In {layers_named(layers['layer'][chosen])} the messages point partly {word} the states that get "
                f"them, biases aside: their cosine, {key} over the root of the gain, is {span(cosines[chosen])}."
            )
    if not is_aligned.any() and cosines.notna().any():
        yield (
            "In no layer do the messages clearly point along or against the states that get them, biases aside: their "
            f"cosine, {key} over the root of the gain, is {span(cosines)}."
        )
    if (is_open := is_large & ~is_aligned).any():
        yield (
            f"In {layers_named(layers['layer'][is_open])} that cosine is {span(cosines[is_open])}, which would count "
            "as aligned, but these inputs leave it not clear of zero."
        )


def _next_steps(report: Result, layer: int, is_stored: bool) -> Iterator[str]:
    prefixes = [prefix for prefix in sink_thresholds(report) if f"{prefix}first_token_score" in report]
    if any(layer in first_token_sinks(report, prefix)["layer"].values for prefix in prefixes):
        options = 'basis="stored", keys=slice(1, None)' if is_stored else "keys=slice(1, None)"
        yield f"To see whether the sink's edge explains it: hw.profile(model, inputs, stats=[hw.Transport({options})])"
    yield (
        f"To test whether the model needs what layer {layer} carries, replace that by its mean and measure your task "
        f'inside: hw.intervene(model, hw.AblateHeads(None, mode="mean", reference=inputs, layers=[{layer}]))'
    )


def transport_findings(report: Result, prefix: str) -> list[str]:
    lines: list[str] = []
    steps: list[str] = []
    key, gain = f"{prefix}isometry_deviation", f"{prefix}transport_gain"
    is_stored = report._protocol["basis"] == "stored"
    if key in report:
        if f"{prefix}isometry_chance" in report:
            lines += _against_chance(report, prefix)
        elif report[key].notnull().any():
            lines.append(f"{key}, which is 0 for a scaled rotation, {_extremes(_by_layer(report, key))}.")
        if found := _standing_out(report, key):
            layer, line = found
            lines.append(line)
            steps += _next_steps(report, layer, is_stored)
    lines = within_scope(report, key, lines) + steps
    if gain in report:
        lines += within_scope(report, gain, _gain_and_alignment(report, prefix))
    if lines and is_stored:
        lines.append(
            "The transports are those of the weights as stored, so folding a norm's gain would change them."
        )
    return lines
