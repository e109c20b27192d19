"""The few kinds of panel that every plot is made of."""

import textwrap
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from headwalk.results.views.glossary import in_words

# Okabe and Ito's colours, with markers so that no reading rests on colour alone.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>"
_LOGARITHMIC = ("length", "factor", "bin_size")


@dataclass(frozen=True)
class Curve:
    name: str
    mean: xr.DataArray
    # With a dimension `bound`.
    interval: xr.DataArray | None = None


def plain(text: str, width: int = 34) -> str:
    """Wrapped, and safe from matplotlib's maths."""
    return textwrap.fill(text, width).replace("$", r"\$")


def _label_cells(axis: Any, labels: np.ndarray) -> None:
    def label(place: float, _: Any) -> str:
        value = labels[int(place)] if place == int(place) and 0 <= place < len(labels) else ""
        return f"{value:g}" if isinstance(value, float) else str(value)

    axis.set_major_locator(
        MaxNLocator(12 if labels.dtype.kind == "i" else 7, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
    )
    axis.set_major_formatter(FuncFormatter(label))


def heatmap(ax: Axes, values: xr.DataArray, label: str, limits: tuple[float, float] | None = None) -> None:
    """The first dimension runs down. Signed values get a diverging scale centred on zero."""
    low, high = limits or value_range(values)
    scale = colormaps["RdBu_r" if low < 0 else "viridis"].with_extremes(bad="0.8")
    image = ax.imshow(
        values.values.astype(float), cmap=scale, vmin=low, vmax=high, aspect="auto", interpolation="nearest"
    )
    for axis, dim in zip((ax.yaxis, ax.xaxis), values.dims, strict=True):
        _label_cells(axis, values[dim].values)
        axis.set_label_text(plain(in_words(str(dim))))
    ax.figure.colorbar(image, ax=ax, label=plain(label))


def value_range(values: xr.DataArray) -> tuple[float, float]:
    finite = values.values[np.isfinite(values.values)]
    reach = float(np.abs(finite).max(initial=0)) or 1.0
    return (-reach if (finite < 0).any() else 0.0), reach


def curves(ax: Axes, series: list[Curve], label: str, shaded_by: str | None = None) -> None:
    """Lines with intervals. With `shaded_by`, their names are numbers on a colour scale of that name."""
    dim = str(series[0].mean.dims[0])
    places, shade = series[0].mean[dim].values, None
    is_named = places.dtype.kind not in "iuf"
    if shaded_by is not None and len(series) > len(_COLOURS):
        numbers = [float(one.name) for one in series]
        shade = ScalarMappable(Normalize(min(numbers), max(numbers)), "viridis")
        ax.figure.colorbar(shade, ax=ax, label=plain(in_words(shaded_by)))
    styles = cycle(zip(_COLOURS, _MARKERS, strict=True))
    for _ in ax.get_legend_handles_labels()[0]:
        next(styles)
    for number, (one, (colour, marker)) in enumerate(zip(series, styles, strict=False)):
        x = (
            np.arange(len(places)) + 0.16 * (number - (len(series) - 1) / 2)
            if is_named
            else one.mean[dim].values
        )
        style: dict[str, Any] = {
            "color": colour if shade is None else shade.to_rgba(np.array(float(one.name)))
        }
        ax.plot(
            x,
            one.mean,
            marker=marker,
            markersize=5 if is_named else 3,
            linestyle="" if is_named else "-",
            label=plain(one.name, 26),
            **style,
        )
        if one.interval is not None and shade is None:
            low, high = one.interval.transpose("bound", dim).values
            if is_named or len(x) == 1:
                ax.vlines(x, low, high, **style)
            else:
                ax.fill_between(x, low, high, alpha=0.2, linewidth=0, **style)
    # A logarithmic scale would hide that an interval reaches zero.
    reaches_zero = any(one.interval is not None and (one.interval <= 0).any() for one in series)
    _scale(ax, dim, places, np.concatenate([one.mean.values for one in series]), reaches_zero)
    ax.set(xlabel=plain("Input size" if dim == "bin_size" else in_words(dim)), ylabel=plain(label))
    if ax.get_yscale() == "linear" and ax.dataLim.y0 < 0 < ax.dataLim.y1:
        ax.axhline(0, color="0.7", linewidth=0.8, zorder=0)
    ax.spines[["top", "right"]].set_visible(False)
    if shade is None and len(ax.get_legend_handles_labels()[0]) > 1:
        ax.legend(
            title=shaded_by and in_words(shaded_by),
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=4 if shaded_by else 2,
            frameon=False,
            fontsize="small",
            title_fontsize="small",
            columnspacing=1,
            handlelength=1.4,
            alignment="left",
        )


def _scale(ax: Axes, dim: str, places: np.ndarray, values: np.ndarray, reaches_zero: bool) -> None:
    if places.dtype.kind not in "iuf":
        ax.set_xticks(range(len(places)), [plain(str(place), 14) for place in places])
        ax.set_xlim(-0.5, len(places) - 0.5)
    elif dim in _LOGARITHMIC and places.min() > 0:
        ax.set_xscale("log")
        ax.set_xticks(places, [f"{place:.4g}" for place in places])
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        ax.xaxis.set_major_locator(MaxNLocator(8, integer=places.dtype.kind != "f", min_n_ticks=1))
    finite = values[np.isfinite(values)]
    if not len(finite):
        ax.text(0.5, 0.5, "Not defined here", ha="center", transform=ax.transAxes)
    elif not reaches_zero and finite.min() > 0 and finite.max() > 100 * finite.min():
        ax.set_yscale("log")
    elif np.ptp(finite) < 1e-5 * abs(finite).max():
        ax.set_ylim(*sorted((0, 1.1 * finite[0])))


def mosaic(ax: Axes, kernels: xr.DataArray) -> None:
    """Every head's kernel, side by side."""
    layers, heads, blocks, _ = kernels.shape
    gap = max(1, blocks // 10)
    framed = np.pad(kernels.values, ((0, 0), (0, 0), (0, gap), (0, gap)), constant_values=np.nan)
    whole = framed.transpose(1, 2, 0, 3).reshape(heads * (blocks + gap), -1)
    image = ax.imshow(
        whole, cmap="viridis", vmin=0, vmax=1, aspect="auto", extent=(-0.5, layers - 0.5, heads - 0.5, -0.5)
    )
    for axis, dim in ((ax.xaxis, "layer"), (ax.yaxis, "head")):
        _label_cells(axis, kernels[dim].values)
        axis.set_label_text(in_words(dim))
    ax.figure.colorbar(image, ax=ax, label="Kernel")


def edge_bars(ax: Axes, edges: pd.DataFrame, label: str) -> None:
    """A bar for each real knockout with a mark for its estimate, or a paler bar where there is only the estimate."""
    places, several = np.arange(len(edges)), edges["input"].nunique() > 1
    is_exact = edges["exact"].notna().to_numpy() if "exact" in edges else np.zeros(len(edges), bool)
    if is_exact.any():
        ax.barh(places[is_exact], edges["exact"][is_exact], color=_COLOURS[5], label="real knockout")
        ax.plot(
            edges["effect"][is_exact],
            places[is_exact],
            "D",
            color=_COLOURS[6],
            markersize=4,
            label="its estimate",
        )
    if not is_exact.all():
        ax.barh(
            places[~is_exact],
            edges["effect"][~is_exact],
            color=_COLOURS[5],
            alpha=0.45,
            label="estimate only",
        )
    if len(edges):
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize="small")
    names = (f"{f'input {e.input}, ' * several}head {e.layer}.{e.head}: {e.ends}" for e in edges.itertuples())
    ax.set_yticks(places, [plain(name, 200) for name in names], fontsize="small")
    ax.axvline(0, color="0.5", linewidth=0.8)
    ax.set(xlabel=plain(label, 60), ylabel="Edge, from key to query", ylim=(len(edges) - 0.4, -0.6))
    ax.spines[["top", "right"]].set_visible(False)


def against(ax: Axes, estimates: xr.DataArray, exact: xr.DataArray) -> None:
    """Verified estimates beside their real values. On the line, the two agree."""
    for site, colour, marker in zip(np.ravel(exact["site"]), _COLOURS, _MARKERS, strict=False):
        x, y = (
            (part.sel(site=site) if "site" in part.dims else part).values.ravel()
            for part in (exact, estimates)
        )
        if not np.isnan(x).all():
            ax.plot(x, y, marker, color=colour, markersize=5, label=str(site))
    ax.axline((0, 0), slope=1, color="0.7", linewidth=0.8, zorder=0)
    ax.set(xlabel="Real change in the metric", ylabel="Estimate")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(title="Site", frameon=False, fontsize="small", title_fontsize="small")
    ax.spines[["top", "right"]].set_visible(False)
