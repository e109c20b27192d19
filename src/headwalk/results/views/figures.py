"""Lays panels out on a new figure, or on the user's own axes."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from headwalk.errors import InputError
from headwalk.results import Result
from headwalk.results.views.drawing import plain
from headwalk.results.views.panels import Panel, key_panels, overview

_PANEL_INCHES = (4.6, 3.4)


def draw(panels: list[Panel], axes: list[Any]) -> None:
    for panel, ax in zip(panels, axes, strict=False):
        panel.draw(ax)
        if panel.title:
            # A legend sits above the axes, so it takes the title too.
            legend = ax.get_legend()
            if legend is None:
                ax.set_title(plain(panel.title, 40), fontsize="medium")
            else:
                legend.set_title(
                    plain("; ".join(filter(None, (panel.title, legend.get_title().get_text()))), 48)
                )


def laid_out(panels: list[Panel], figure: Figure) -> list[Any]:
    columns = 2 if len(panels) == 4 else min(len(panels), 3 if len(panels) <= 18 else 5)
    rows = math.ceil(len(panels) / columns)
    widths = [max(panel.width for panel in panels[column::columns]) for column in range(columns)]
    figure.set_size_inches(_PANEL_INCHES[0] * sum(widths), _PANEL_INCHES[1] * rows)
    figure.set_layout_engine("constrained", w_pad=0.14, h_pad=0.08)
    grid = figure.add_gridspec(rows, columns, width_ratios=widths)
    axes = [figure.add_subplot(grid[number]) for number in range(len(panels))]
    draw(panels, axes)
    return axes


def _selected(result: Result, key: str | None, selection: dict[str, Any]) -> Result:
    if unknown := [dim for dim in selection if dim not in result.data.dims]:
        raise InputError(
            f"There is no dimension {unknown[0]!r} to select along; there are {list(result.data.dims)}."
        )
    if key is not None and (lacking := [dim for dim in selection if dim not in result[key].dims]):
        raise InputError(
            f"{key} has no {lacking[0]}s to choose from: it has one value for each "
            f"{' and '.join(map(str, result[key].dims)) or 'result'}. Leave out {lacking[0]}=."
        )
    try:
        return type(result)(result.data.sel(selection))
    except KeyError as error:
        raise InputError(f"The result has nothing at {selection}.") from error


def plot(
    results: list[Result], key: str | None, ax: Any, labels: list[str] | None, selection: dict[str, Any]
) -> Any:
    if any(type(result) is not type(results[0]) for result in results):
        raise InputError("Only results of one kind can be overlaid.")
    if labels is None:
        labels = [str(result.protocol.get("model", result.kind)).rpartition("/")[2] for result in results]
        labels = (
            labels
            if len(set(labels)) == len(labels)
            else [f"{label} ({n + 1})" for n, label in enumerate(labels)]
        )
    if len(labels) != len(results):
        raise InputError(f"There are {len(results)} results but {len(labels)} labels.")
    # A key that the selection does not narrow would show the whole layer beside one head.
    narrowed = [name for name in results[0] if set(selection) <= set(results[0][name].dims)]
    results = [_selected(result, key, selection) for result in results]
    panels = (
        overview(results, labels, among=narrowed or None) if key is None else key_panels(results, labels, key)
    )
    if ax is None:
        from matplotlib import pyplot

        axes = laid_out(panels, pyplot.figure())
    elif len(axes := list(np.ravel(ax))) < len(panels):
        raise InputError(
            f"This plot has {len(panels)} panels, but ax holds {len(axes)}. Pass a key, narrow it, or pass more axes."
        )
    else:
        draw(panels, axes)
    return axes[0] if len(panels) == 1 else np.array(axes[: len(panels)])
