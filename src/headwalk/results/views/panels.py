"""The few kinds of panel that every plot is made of.

A panel is a description of one pair of axes: its numbers and its labels. A result makes panels without drawing them,
and plots.py then lays them out and calls `draw`. matplotlib is imported only inside that call.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

PANEL_INCHES = (4.6, 3.4)
# Okabe and Ito's colours, with markers so that no reading rests on colour alone.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>"
# How many names fit along an axis: written level, and at all.
_MOST_LEVEL_NAMES = 4
_MOST_NAMES = 24
_MOST_NUMBERS = 8
_LONGEST_NAME = 24
_LEGEND_ABOVE = {"loc": "lower left", "bbox_to_anchor": (0, 1), "frameon": False, "fontsize": "small"}


class Dimension(NamedTuple):
    """How an axis shows one of a result's dimensions."""

    label: str
    is_logarithmic: bool = False


# From a dimension's name.
Describe = Callable[[str], Dimension]


def in_words(name: str) -> str:
    return name.replace("_", " ").strip().capitalize()


def plain(text: str, width: int = 34) -> str:
    """Wrapped, and safe from matplotlib's maths."""
    return textwrap.fill(text, width).replace("$", r"\$")


def value_range(*arrays: xr.DataArray) -> tuple[float, float]:
    """A colour scale for all of them. It is centred on zero if any value is negative."""
    finite = np.concatenate([array.values[np.isfinite(array.values)] for array in arrays])
    reach = float(np.abs(finite).max(initial=0)) or 1.0
    return (-reach if (finite < 0).any() else 0.0), reach


@dataclass(frozen=True, kw_only=True)
class Panel:
    # The key that it is mainly about. A page puts that key's description above it.
    key: str
    # What its values are.
    label: str
    title: str = ""

    @property
    def width(self) -> float:
        """In ordinary panels' widths."""
        return 1.0

    @property
    def height(self) -> float:
        return 1.0

    def draw(self, ax: Any, describe: Describe) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Heatmap(Panel):
    """The first dimension runs down. Signed values get a diverging scale."""

    values: xr.DataArray
    limits: tuple[float, float] | None = None

    def draw(self, ax: Any, describe: Describe) -> None:
        from matplotlib import colormaps

        low, high = self.limits or value_range(self.values)
        scale = colormaps["RdBu_r" if low < 0 else "viridis"].with_extremes(bad="0.8")
        cells = self.values.values.astype(float)
        image = ax.imshow(cells, cmap=scale, vmin=low, vmax=high, aspect="auto", interpolation="nearest")
        for axis, dim in zip((ax.yaxis, ax.xaxis), self.values.dims, strict=True):
            _label_cells(axis, self.values[dim], describe)
        ax.figure.colorbar(image, ax=ax, label=plain(self.label))


@dataclass(frozen=True)
class Mosaic(Panel):
    """A small square of values from 0 to 1 for every layer and head, side by side."""

    squares: xr.DataArray

    @property
    def width(self) -> float:
        return max(1.0, len(self.squares) / 12)

    def draw(self, ax: Any, describe: Describe) -> None:
        layers, heads, side, _ = self.squares.shape
        gap = max(1, side // 10)
        framed = np.pad(self.squares.values, ((0, 0), (0, 0), (0, gap), (0, gap)), constant_values=np.nan)
        whole = framed.transpose(1, 2, 0, 3).reshape(heads * (side + gap), -1)
        extent = -0.5, layers - 0.5, heads - 0.5, -0.5
        image = ax.imshow(whole, cmap="viridis", vmin=0, vmax=1, aspect="auto", extent=extent)
        _label_cells(ax.xaxis, self.squares["layer"], describe)
        _label_cells(ax.yaxis, self.squares["head"], describe)
        ax.figure.colorbar(image, ax=ax, label=plain(self.label))


def _label_cells(axis: Any, coordinate: xr.DataArray, describe: Describe) -> None:
    from matplotlib.ticker import MaxNLocator

    labels = coordinate.values

    def label(place: float, _: Any) -> str:
        value = labels[int(place)] if place == int(place) and 0 <= place < len(labels) else ""
        return f"{value:g}" if isinstance(value, float) else str(value)

    dimension = describe(str(coordinate.name))
    most = 12 if labels.dtype.kind == "i" and not dimension.is_logarithmic else 7
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(label)
    axis.set_label_text(plain(dimension.label))


class Line(NamedTuple):
    name: str
    mean: xr.DataArray
    # With a dimension `bound`.
    interval: xr.DataArray | None = None

    def at(self, labels: dict[Any, Any]) -> "Line":
        return Line(
            self.name, self.mean.sel(labels), None if self.interval is None else self.interval.sel(labels)
        )


@dataclass(frozen=True)
class Curves(Panel):
    """Lines with their intervals, along one dimension. If its labels are not numbers, they are points with bars."""

    lines: Sequence[Line]
    # The dimension whose labels name the lines. If there are many, they go on a colour scale.
    across: str | None = None
    # Lines to compare with, which are drawn once however many results are overlaid.
    references: Sequence[Line] = ()

    def draw(self, ax: Any, describe: Describe) -> None:
        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import Normalize

        lines = [*self.lines, *self.references]
        dim = str(lines[0].mean.dims[0])
        places = lines[0].mean[dim].values
        is_named = any(line.mean[dim].dtype.kind not in "iuf" for line in lines)
        # Overlaid results may differ in their names, or in the order of them.
        names = list(dict.fromkeys(str(name) for line in lines for name in line.mean[dim].values))
        if is_named:
            places = np.array(names)
        legend_title = None if self.across is None else describe(self.across).label
        shade = None
        if legend_title is not None and len(lines) > len(_COLOURS):
            numbers = [float(line.name) for line in lines]
            shade = ScalarMappable(Normalize(min(numbers), max(numbers)), "viridis")
            ax.figure.colorbar(shade, ax=ax, label=plain(legend_title))

        # The user's axes may hold lines already, whose styles are then skipped.
        taken = len(ax.get_legend_handles_labels()[0])
        styles = islice(cycle(zip(_COLOURS, _MARKERS, strict=True)), taken, None)
        form = {"markersize": 5, "linestyle": ""} if is_named else {"markersize": 3, "linestyle": "-"}
        for number, (line, (own_colour, marker)) in enumerate(zip(lines, styles, strict=False)):
            x = line.mean[dim].values
            if is_named:
                x = np.array([names.index(str(name)) for name in x]) + 0.16 * (number - (len(lines) - 1) / 2)
            colour = own_colour if shade is None else shade.to_rgba(np.array(float(line.name)))
            ax.plot(x, line.mean, marker=marker, color=colour, label=plain(line.name, 26), **form)
            if line.interval is not None and shade is None:
                low, high = line.interval.transpose("bound", dim).values
                if is_named or len(x) == 1:
                    ax.vlines(x, low, high, color=colour)
                else:
                    ax.fill_between(x, low, high, alpha=0.2, linewidth=0, color=colour)

        _scale_x(ax, places, describe(dim))
        _scale_y(ax, lines)
        ax.set_ylabel(plain(self.label))
        ax.spines[["top", "right"]].set_visible(False)
        if shade is None and taken + len(lines) > 1:
            spacing = {"columnspacing": 1, "handlelength": 1.4, "ncols": 4 if self.across else 2}
            ax.legend(
                title=legend_title, title_fontsize="small", alignment="left", **spacing, **_LEGEND_ABOVE
            )


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def _scale_x(ax: Any, places: np.ndarray, dimension: Dimension) -> None:
    from matplotlib.ticker import MaxNLocator, NullLocator

    ax.set_xlabel(plain(dimension.label))
    if places.dtype.kind not in "iuf":
        shown = range(0, len(places), math.ceil(len(places) / _MOST_NAMES))
        if len(places) <= _MOST_LEVEL_NAMES:
            ax.set_xticks(shown, [plain(str(place), 14) for place in places])
        else:
            names = [plain(_shortened(str(places[n]))) for n in shown]
            ax.set_xticks(shown, names, rotation=90, fontsize="small")
        ax.set_xlim(-0.5, len(places) - 0.5)
    elif dimension.is_logarithmic and places.min() > 0:
        ax.set_xscale("log")
        ax.set_xticks(places, [f"{place:.4g}" for place in places])
        ax.xaxis.set_minor_locator(NullLocator())
    elif dimension.is_logarithmic and places.min() == 0 and len(places) > 1:
        ax.set_xscale("symlog", base=2, linthresh=np.sort(places)[1], linscale=0.5)
        ticks = places[:: math.ceil(len(places) / _MOST_NUMBERS)]
        ax.set_xticks(ticks, [f"{place:g}" for place in ticks])
    else:
        ax.xaxis.set_major_locator(MaxNLocator(8, integer=places.dtype.kind != "f", min_n_ticks=1))


def _scale_y(ax: Any, lines: list[Line]) -> None:
    values = np.concatenate([line.mean.values for line in lines])
    finite = values[np.isfinite(values)]
    # A logarithmic scale would hide that an interval reaches zero.
    reaches_zero = any(line.interval is not None and (line.interval <= 0).any() for line in lines)
    if not len(finite):
        ax.text(0.5, 0.5, "Not defined here", ha="center", transform=ax.transAxes)
    elif not reaches_zero and finite.min() > 0 and finite.max() > 100 * finite.min():
        ax.set_yscale("log")
    elif np.ptp(finite) < 1e-5 * abs(finite).max():
        ax.set_ylim(*sorted((0, 1.1 * finite[0])))
    if ax.get_yscale() == "linear" and ax.dataLim.y0 < 0 < ax.dataLim.y1:
        ax.axhline(0, color="0.7", linewidth=0.8, zorder=0)


@dataclass(frozen=True)
class Bars(Panel):
    """A bar for each real value with a mark for its estimate, or a paler bar where `real` is NaN."""

    names: list[str]
    estimates: np.ndarray
    real: np.ndarray
    # What the names are, and what gave the real values.
    names_label: str
    real_label: str

    @property
    def width(self) -> float:
        return 1.6

    def draw(self, ax: Any, describe: Describe) -> None:
        places = np.arange(len(self.names))
        is_real = ~np.isnan(self.real)
        if is_real.any():
            ax.barh(places[is_real], self.real[is_real], color=_COLOURS[5], label=self.real_label)
            marks = self.estimates[is_real], places[is_real]
            ax.plot(*marks, "D", color=_COLOURS[6], markersize=4, label="its estimate")
        if not is_real.all():
            bars = places[~is_real], self.estimates[~is_real]
            ax.barh(*bars, color=_COLOURS[5], alpha=0.45, label="estimate only")
        if self.names:
            ax.legend(ncols=3, **_LEGEND_ABOVE)
        ax.set_yticks(places, [plain(name, 200) for name in self.names], fontsize="small")
        ax.axvline(0, color="0.5", linewidth=0.8)
        ax.set(xlabel=plain(self.label, 60), ylabel=self.names_label, ylim=(len(places) - 0.4, -0.6))
        ax.spines[["top", "right"]].set_visible(False)


@dataclass(frozen=True)
class Agreement(Panel):
    """Estimates against their real values, with a marker for each label along `by`. On the line, the two agree."""

    estimates: xr.DataArray
    real: xr.DataArray
    by: str

    def draw(self, ax: Any, describe: Describe) -> None:
        for name, colour, marker in zip(np.ravel(self.real[self.by]), _COLOURS, _MARKERS, strict=False):
            chosen = {self.by: name} if self.by in self.real.dims else {}
            x, y = (part.sel(chosen).values.ravel() for part in (self.real, self.estimates))
            if not np.isnan(x).all():
                ax.plot(x, y, marker, color=colour, markersize=5, label=str(name))
        ax.axline((0, 0), slope=1, color="0.7", linewidth=0.8, zorder=0)
        ax.set(xlabel=plain(self.label), ylabel="Estimate")
        if ax.get_legend_handles_labels()[0]:
            ax.legend(title=describe(self.by).label, frameon=False, fontsize="small", title_fontsize="small")
        ax.spines[["top", "right"]].set_visible(False)
