"""From a result to a figure.

Each result says which panels show it. `usual_panels` is its default answer, which goes by a key's dimensions alone.
`plot` asks every result for its panels, joins those of overlaid results, and lays them out.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from headwalk.errors import InputError
from headwalk.results.arrays import PER_INPUT, summarised
from headwalk.results.result import Result
from headwalk.results.views.panels import (
    PANEL_INCHES,
    Curves,
    Describe,
    Heatmap,
    Line,
    Panel,
    plain,
    value_range,
)

_MAPS = (("layer", "head"), ("receiver", "source"), ("row", "column"))
# Dimensions that take the x axis before the layers do.
_ALONG = ("threshold", "position", "query", "step", "distance")
_MOST_PANELS = 64


def _titled(panel: Panel, title: str) -> Panel:
    return replace(panel, title=", ".join(filter(None, (title, panel.title))))


def facets(result: Result, key: str, dims: Iterable[Hashable]) -> list[tuple[dict[Any, Any], str]]:
    """Each combination of a key's labels along `dims`, which gets a panel of its own, with that panel's title."""
    labels = {str(dim): result[key][dim].values.tolist() for dim in dims}
    places = [dict(zip(labels, chosen, strict=True)) for chosen in product(*labels.values())]
    if len(places) > _MOST_PANELS:
        dim, label = next(iter(places[0].items()))
        raise InputError(f"This would take {len(places)} panels. Narrow it, as in {dim}={label!r}.")
    return [
        (place, ", ".join(f"{result._dimension(dim).label} {label}" for dim, label in place.items()))
        for place in places
    ]


def usual_panels(result: Result, key: str, is_overlaid: bool) -> list[Panel]:
    """Maps for a key that ends in a pair of dimensions such as layer and head, and curves for any other."""
    array = result[key]
    if array.dtype.kind not in "iuf" or not array.ndim:
        raise InputError(f"{key} is a single value or text, so there is nothing to plot.")
    spans = [dim for dim in array.dims if str(dim).endswith("span")]
    if spans and array.ndim > 1:
        return [
            _titled(panel, title)
            for place, title in facets(result, key, spans[:1])
            for panel in result._with(result.data.sel(place))._panels(key, is_overlaid)
        ]
    last = str(array.dims[-1])
    if last.endswith("budget") and array.ndim > 2:
        return [
            _titled(replace(panel, limits=value_range(array)) if isinstance(panel, Heatmap) else panel, title)
            for place, title in facets(result, key, [last])
            for panel in result._with(result.data.sel(place))._panels(key, is_overlaid)
        ]
    if last == "distance" and array.dims[0] in ("layer", "head") and not is_overlaid:
        label = result._entry(key).label
        if array.ndim > 2:
            return [Heatmap(array.mean("head"), key=key, label=f"{label}, mean of heads")]
        return [Heatmap(array, key=key, label=label)]
    # Maps cannot be overlaid, so several results' heads are compared by their means.
    if array.dims[-2:] not in _MAPS or (is_overlaid and array.dims[-1] == "head"):
        return curve_panels(result, key, is_overlaid)
    return [
        Heatmap(array.sel(place), value_range(array), key=key, label=result._entry(key).label, title=title)
        for place, title in facets(result, key, array.dims[:-2])
    ]


def _over_heads(result: Result, key: str) -> Line:
    if key not in result.keys():  # noqa: SIM118
        return Line("", result[key].mean("head"))
    if key in result._protocol["maxima"]:
        return Line("", result[key].max("head"))
    if key + PER_INPUT not in result:
        # The mean of the heads' intervals holds whatever their correlation.
        return Line("", result[key].mean("head"), result.interval(key).mean("head"))
    means = result._with(summarised({key: result.per_input(key).mean("head")}))
    return Line("", means[key], means.interval(key))


def curve_panels(result: Result, key: str, is_overlaid: bool) -> list[Panel]:
    """One dimension runs along the x axis, and the next gives the lines unless results are overlaid."""
    array = result[key]
    label = result._entry(key).label
    if "head" in array.dims and array.ndim > 1:
        line = _over_heads(result, key)
        label += ", highest head" if key in result._protocol["maxima"] else ", mean of heads"
    else:
        line = Line("", array, result.interval(key) if key in result.keys() else None)  # noqa: SIM118
    dims = list(map(str, line.mean.dims))
    candidates = (
        [dim for dim in dims if dim.endswith(_ALONG)] or [dim for dim in dims if dim == "layer"] or dims
    )
    dims.remove(candidates[-1])
    across = dims.pop() if dims and not is_overlaid else None
    panels: list[Panel] = []
    for place, title in facets(result, key, dims):
        lines = [line.at(place)]
        if across is not None:
            lines = [
                lines[0]
                .at({across: value})
                ._replace(name=f"{value:g}" if isinstance(value, float) else str(value))
                for value in array[across].values.tolist()
            ]
        panels.append(Curves(lines, across, key=key, label=label, title=title))
    return panels


def _overlaid(each: list[list[Panel]], names: list[str]) -> list[Panel]:
    """Several results' panels, key by key. Like curves share one panel. The rest stand side by side."""
    by_key = defaultdict(list)
    for panels, name in zip(each, names, strict=True):
        for panel in panels:
            by_key[panel.key].append((panel, name))
    joined: list[Panel] = []
    for of_key in by_key.values():
        maps = [panel.values for panel, _ in of_key if isinstance(panel, Heatmap)]
        curves: dict[str, Curves] = {}
        for panel, name in of_key:
            if isinstance(panel, Curves):
                shared = curves.get(panel.title, replace(panel, lines=[]))
                lines = [*shared.lines, *(line._replace(name=name) for line in panel.lines)]
                curves[panel.title] = replace(shared, lines=lines)
            elif isinstance(panel, Heatmap):
                joined.append(_titled(replace(panel, limits=value_range(*maps)), name))
            else:
                joined.append(_titled(panel, name))
        joined += curves.values()
    return joined


def _draw(panels: list[Panel], axes: list[Any], describe: Describe) -> None:
    for panel, ax in zip(panels, axes, strict=False):
        panel.draw(ax, describe)
        if not panel.title:
            continue
        # A legend sits above the axes, so it takes the title too.
        legend = ax.get_legend()
        if legend is None:
            ax.set_title(plain(panel.title, 40), fontsize="medium")
        else:
            legend.set_title(plain("; ".join(filter(None, (panel.title, legend.get_title().get_text()))), 48))


def laid_out(panels: list[Panel], figure: Any, describe: Describe) -> list[Any]:
    """Draws them in a grid on an empty figure, and returns their axes."""
    columns = min(len(panels), 3 if len(panels) <= 18 else 5)
    if len(panels) == 4:
        columns = 2
    rows = math.ceil(len(panels) / columns)
    widths = [max(panel.width for panel in panels[column::columns]) for column in range(columns)]
    heights = [max(panel.height for panel in panels[row * columns :][:columns]) for row in range(rows)]
    figure.set_size_inches(PANEL_INCHES[0] * sum(widths), PANEL_INCHES[1] * sum(heights))
    figure.set_layout_engine("constrained", w_pad=0.14, h_pad=0.08)
    grid = figure.add_gridspec(rows, columns, width_ratios=widths, height_ratios=heights)
    axes = [figure.add_subplot(grid[number]) for number in range(len(panels))]
    _draw(panels, axes, describe)
    return axes


def _selected(result: Result, key: str | None, selection: dict[str, Any]) -> Result:
    for dim in selection:
        if dim not in result.data.dims:
            raise InputError(
                f"There is no dimension {dim!r} to select along; there are {list(result.data.dims)}."
            )
        if key is not None and dim not in result[key].dims:
            raise InputError(
                f"{key} has no {dim}s to choose from: it has one value for each "
                f"{' and '.join(map(str, result[key].dims)) or 'result'}. Leave out {dim}=."
            )
    try:
        return result._with(result.data.sel(selection))
    except KeyError as error:
        raise InputError(f"The result has nothing at {selection}.") from error


def plot(
    results: list[Result], key: str | None, ax: Any, labels: list[str] | None, selection: dict[str, Any]
) -> Any:
    first = results[0]
    is_overlaid = len(results) > 1
    if any(type(result) is not type(first) for result in results):
        raise InputError("Only results of one kind can be overlaid.")
    if labels is None:
        labels = [str(result._protocol.get("model", result.kind)).rpartition("/")[2] for result in results]
        if len(set(labels)) < len(labels):
            labels = [f"{name} ({number})" for number, name in enumerate(labels, 1)]
    if len(labels) != len(results):
        raise InputError(f"There are {len(results)} results but {len(labels)} labels.")

    chosen = [_selected(result, key, selection) for result in results]
    if key is None:
        keys = [name for name in first if all(name in result for result in results)]
        # A key that the selection does not narrow would show the whole layer beside one head.
        narrowed = [name for name in keys if set(selection) <= set(first[name].dims)]
        keys = chosen[0]._headline_keys(narrowed or keys)
        each = [result._overview(keys, is_overlaid) for result in chosen]
    else:
        each = [result._panels(key, is_overlaid) for result in chosen]
    panels = _overlaid(each, labels) if is_overlaid else each[0]
    if not panels:
        raise InputError("Each key is a single value here, so there is nothing to plot.")

    if ax is None:
        from matplotlib import pyplot

        axes = laid_out(panels, pyplot.figure(), first._dimension)
    else:
        axes = list(np.ravel(ax))
        if len(axes) < len(panels):
            raise InputError(
                f"This plot has {len(panels)} panels, but ax holds {len(axes)}. Pass a key, narrow it, or pass more "
                "axes."
            )
        _draw(panels, axes, first._dimension)
    return axes[0] if len(panels) == 1 else np.array(axes[: len(panels)])
