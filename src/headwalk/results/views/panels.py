"""Which panels show a key, and which make a result's overview."""

from collections.abc import Callable, Container
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import xarray as xr
from matplotlib.axes import Axes

from headwalk.errors import InputError
from headwalk.results import Result
from headwalk.results.arrays import PER_INPUT, summarised
from headwalk.results.views.drawing import Curve, against, curves, edge_bars, heatmap, mosaic, value_range
from headwalk.results.views.glossary import entry, in_words
from headwalk.studies.circuits.edge_effects_result import EdgeEffects
from headwalk.studies.circuits.patching_result import Patching
from headwalk.studies.graphons.result import Graphon
from headwalk.studies.sinks.ablation_result import Ablation
from headwalk.studies.sinks.norm_sweep_result import NormSweep

_MAPS = (("layer", "head"), ("receiver", "source"), ("row", "column"))
_HEADLINES = (
    "first_token_score",
    "sink_rate",
    "entropy",
    "walk_drift",
    "isometry_deviation",
    "transport_gain",
)
# Dimensions that take the x axis before the layers do.
_ALONG = ("threshold", "position", "query", "step")
_OF_TRAINING = ("first_token_sink_rate", "entropy", "max_logit")
_EDGES_DRAWN = 14
MAX_PANELS = 64


class Panel(NamedTuple):
    draw: Callable[[Axes], None]
    title: str = ""
    # In ordinary panels' widths.
    width: float = 1.0
    # The key that it is mainly about.
    key: str = ""


def _curve(result: Result, key: str, name: str, over_heads: bool) -> Curve:
    if key not in result.keys():  # noqa: SIM118
        return Curve(
            name, result[key].mean("head") if over_heads and "head" in result[key].dims else result[key]
        )
    if over_heads and key in result.data.attrs.get("maxima", ()):
        return Curve(name, result[key].max("head"))
    if over_heads and "head" in result[key].dims:
        if key + PER_INPUT in result:
            means = summarised({key: result.per_input(key).mean("head")})
            result = type(result)(means.assign_attrs(result.data.attrs))
        else:
            # The mean of the heads' intervals holds whatever their correlation.
            return Curve(name, result[key].mean("head"), result.interval(key).mean("head"))
    return Curve(name, result[key], result.interval(key))


def _at(series: Curve, place: dict[Any, Any], name: str | None = None) -> Curve:
    return Curve(
        name or series.name,
        series.mean.sel(place),
        None if series.interval is None else series.interval.sel(place),
    )


def _facets(array: xr.DataArray, shown: tuple[Any, ...]) -> list[tuple[dict[Any, Any], str]]:
    dims = [dim for dim in array.dims if dim not in shown]
    places = [
        dict(zip(dims, labels, strict=True))
        for labels in product(*(array[dim].values.tolist() for dim in dims))
    ]
    if len(places) > MAX_PANELS:
        raise InputError(
            f"This would take {len(places)} panels. Narrow it, as in {dims[0]}={places[0][dims[0]]!r}."
        )
    return [
        (place, ", ".join(f"{in_words(str(dim))} {label}" for dim, label in place.items()))
        for place in places
    ]


def key_panels(results: list[Result], names: list[str], key: str) -> list[Panel]:
    return [panel._replace(key=key) for panel in _panels_of(results, names, key)]


def _panels_of(results: list[Result], names: list[str], key: str) -> list[Panel]:
    array, label = results[0][key], entry(key).label
    if array.dtype.kind not in "iuf" or not array.ndim:
        raise InputError(f"{key} is a single value or text, so there is nothing to plot.")
    if isinstance(results[0], Graphon) and key == "variance":
        return [Panel(partial(_variance_curves, results, names))]
    if spans := [dim for dim in array.dims if str(dim).endswith("span")]:
        # Each span gets panels of its own.
        return (
            [
                panel._replace(title=", ".join(filter(None, (title, panel.title))))
                for place, title in _facets(array, tuple(dim for dim in array.dims if dim != spans[0]))
                for panel in key_panels(
                    [type(result)(result.data.sel(place)) for result in results], names, key
                )
            ]
            if array.ndim > 1
            else _curves_of(results, names, key)
        )
    if array.dims == ("layer", "head", "row", "column"):
        return [
            Panel(partial(mosaic, kernels=result[key]), name * (len(results) > 1), max(1, len(array) / 12))
            for result, name in zip(results, names, strict=True)
        ]
    is_map = array.dims[-2:] in _MAPS and (
        array.dims[-1] != "head" or (len(results) == 1 and not {"length", "step"} & set(array.dims))
    )
    if is_map:
        limits = value_range(xr.DataArray([end for result in results for end in value_range(result[key])]))
        return [
            Panel(
                partial(heatmap, values=result[key].sel(place), label=label, limits=limits),
                ", ".join(filter(None, (name * (len(results) > 1), title))),
            )
            for result, name in zip(results, names, strict=True)
            for place, title in _facets(array, array.dims[-2:])
        ]
    return _curves_of(results, names, key)


def _curves_of(results: list[Result], names: list[str], key: str) -> list[Panel]:
    array, label = results[0][key], entry(key).label
    over_heads = "head" in array.dims and array.ndim > 1
    is_maximum = key in results[0].data.attrs.get("maxima", ())
    series = [_curve(result, key, name, over_heads) for result, name in zip(results, names, strict=True)]
    dims, label = (
        series[0].mean.dims,
        label + (", highest head" if is_maximum else ", mean of heads") * over_heads,
    )
    along = next(
        (dim for dim in reversed(dims) if str(dim).endswith(_ALONG)), "layer" if "layer" in dims else dims[-1]
    )
    across = next((dim for dim in reversed(dims) if dim != along), None) if len(results) == 1 else None
    panels = []
    for place, title in _facets(series[0].mean, (along, across)):
        lines = [_at(one, place) for one in series]
        if across is not None:
            lines = [
                _at(lines[0], {across: value}, f"{value:g}" if isinstance(value, float) else str(value))
                for value in array[across].values.tolist()
            ]
        panels.append(
            Panel(
                partial(curves, series=lines, label=label, shaded_by=None if across is None else str(across)),
                title,
            )
        )
    return panels


def _variance_curves(results: list[Result], names: list[str], ax: Axes) -> None:
    def by_size(result: Result, *keys: str) -> xr.DataArray:
        parts = xr.concat(
            [result[key].mean([dim for dim in result[key].dims if dim != "size_bin"]) for key in keys],
            "bound",
        )
        return parts.assign_coords(bin_size=result["bin_size"]).swap_dims(size_bin="bin_size")

    series = [
        Curve(
            name if len(results) > 1 else "measured",
            by_size(result, "variance")[0],
            by_size(result, "variance_low", "variance_high"),
        )
        for result, name in zip(results, names, strict=True)
    ]
    series += [
        Curve(name, by_size(results[0], key)[0])
        for name, key in (("rejection bound", "variance_bound"), ("random scores", "null_variance"))
    ]
    curves(ax, series, entry("variance").label + ", mean of heads" * ("head" in results[0].data.dims))


def _ablation_panels(result: Ablation) -> list[Panel]:
    excess = result[result._excess]
    if "head" in excess.dims or not excess.ndim:
        return [
            panel for key in result if key.endswith("excess") for panel in key_panels([result], [""], key)
        ]
    series = [
        _curve(result, f"{key}_effect", result._in_words(key), False) for key in ("sink", *result._controls)
    ]
    label, along = f"Change in {result.protocol['metric']}", excess.dims[-1]
    return [
        Panel(
            partial(curves, series=[_at(one, place) for one in series], label=label), title, key="sink_effect"
        )
        for place, title in _facets(excess, (along,))
    ]


def _patching_panels(results: list[Result], names: list[str]) -> list[Panel]:
    first = results[0]
    if first["restored"].notnull().any():
        panels = key_panels(results, names, "restored")
    else:
        checked: list[Result] = [result._checked() for result in results if isinstance(result, Patching)]
        panels = key_panels(checked, names, "effect")
    if len(results) == 1 and "exact" in first:
        panels.append(Panel(partial(against, estimates=first["effect"], exact=first["exact"]), key="exact"))
    return panels


def _edge_panels(results: list[Result], names: list[str]) -> list[Panel]:
    panels = [
        Panel(
            partial(
                edge_bars,
                edges=result._largest_edges(_EDGES_DRAWN),
                label="Change in the metric if knocked out",
            ),
            name * (len(results) > 1),
            1.6,
            "effect",
        )
        for result, name in zip(results, names, strict=True)
        if isinstance(result, EdgeEffects)
    ]
    return panels + (
        key_panels(results, names, "span_effect") if all("span_effect" in r for r in results) else []
    )


def overview(
    results: list[Result], names: list[str], everything: bool = False, among: Container[str] | None = None
) -> list[Panel]:
    first = results[0]
    if isinstance(first, Ablation):
        return _ablation_panels(first) if len(results) == 1 else key_panels(results, names, first._excess)
    if isinstance(first, Patching | EdgeEffects):
        return (_patching_panels if isinstance(first, Patching) else _edge_panels)(results, names)
    if isinstance(first, NormSweep) and len(results) == 1 and first["sink_share"].ndim == 3:
        return [
            Panel(
                partial(heatmap, values=first.highest(key), label=f"{entry(key).label}, highest layer"),
                key=key,
            )
            for key in first
        ]
    keys = [key for key in first if all(key in result for result in results) and key != "mean_route_by_type"]
    keys = [key for key in keys if among is None or key in among]
    if isinstance(first, Graphon):
        keys = ["kernel", "variance"]
    elif "step" in first.data.dims and set(_OF_TRAINING) <= set(keys) and not everything:
        keys = list(_OF_TRAINING)
    elif len(headlines := [key for key in _HEADLINES if key in keys]) > 3 and not everything:
        keys = headlines + [key for key in keys if key.endswith("attention_to")]
    elif "mean_route" in keys and first.data.sizes.get("layer", 0) > 6:
        keys = ["mean_route"]
    return [panel for key in keys for panel in key_panels(results, names, key)]
