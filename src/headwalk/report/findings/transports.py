"""Which layer's transport is unlike the others'."""

import numpy as np
import pandas as pd

from headwalk.report.findings.estimates import estimates, said
from headwalk.report.findings.wording import layers_named, listed
from headwalk.report.result import Result
from headwalk.report.table import format_number

# With enough inputs any two layers differ, so to stand out takes this factor as well.
_FACTOR = 1.5
_FEWEST_LAYERS = 3
TRANSPORT_KEYS = {
    "isometry_deviation": "how far it is from a scaled rotation",
    "connection_energy": "how far its messages are from the tokens that receive them",
}


def _beside_the_median(layers: pd.DataFrame) -> pd.DataFrame:
    """Adds `stands_out`. The layer farthest from the median comes first."""
    median = layers[["mean", "low", "high"]].median(skipna=False)
    with np.errstate(divide="ignore", invalid="ignore"):
        distance = np.log(layers["mean"] / median["mean"]).abs()
    stands_out = (layers["low"] > _FACTOR * median["high"]) | (_FACTOR * layers["high"] < median["low"])
    return layers.assign(stands_out=stands_out, distance=distance).sort_values(
        ["stands_out", "distance"], ascending=False, kind="stable"
    )


def transport_findings(report: Result, prefix: str, sink_layers: set[int]) -> list[str]:
    lines, ordinary, tested = [], [], list[int]()
    for name, meaning in TRANSPORT_KEYS.items():
        key = prefix + name
        if key not in report or len(layers := estimates(report, key)) < _FEWEST_LAYERS:
            continue
        layers = _beside_the_median(layers)
        first, unusual = layers.iloc[0], layers[layers["stands_out"]]["layer"].tolist()
        median = format_number(layers["mean"].median())
        numbers = (
            f"{key} ({meaning}) is {said(first)}, against a median of {median} over all {len(layers)} layers."
        )
        if 2 * len(unusual) >= len(layers):
            ends = (layers.loc[row] for row in (layers["mean"].idxmin(), layers["mean"].idxmax()))
            reach = " to ".join(f"{said(end)} in layer {end['layer']}" for end in ends)
            lines.append(f"The transport's {key} ({meaning}) varies widely between layers, from {reach}.")
        elif unusual:
            also = f" It is also unusual in {layers_named(unusual[1:])}." if unusual[1:] else ""
            opening = (
                "Likewise, its"
                if tested == unusual[:1]
                else f"Layer {unusual[0]}'s transport stands out: its"
            )
            lines.append(f"{opening} {numbers}{also}")
            tested.append(unusual[0])
        elif layers["low"].isna().any():
            lines.append(f"In layer {first['layer']}, the transport's {numbers}")
        else:
            ordinary.append(key)
    if ordinary and not lines:
        return [
            f"No layer's transport stands out: in {listed(ordinary)}, none is clearly a factor of {_FACTOR:g} from the "
            "median layer."
        ]
    for layer in tested[:1]:
        if layer in sink_layers:
            stats = "[hw.Transport(keys=slice(1, None)), hw.Energy(keys=slice(1, None))]"
            lines.append(
                f"To see whether the sink's edge explains it: hw.profile(model, inputs, stats={stats})"
            )
        lines.append(
            f"To test whether the model needs layer {layer}'s transport, cut its rank and measure your task inside: "
            f"hw.intervene(model, hw.LowRankOV(1, layers=[{layer}]))"
        )
    return lines
