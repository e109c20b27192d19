"""Draws a grid of values, or of marks, on an image.

The image is the model's own pixels, and the grid has a cell for each of its patches, so the two line up.
"""

from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Shaped
from matplotlib import pyplot
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from headwalk.record.inputs import Picture
from headwalk.results.views.panels import plain, value_range

_OPACITY = 0.65


def draw_overlay(picture: Picture, cells: Shaped[np.ndarray, "row column"], label: str, ax: Any) -> Any:
    """The axes count pixels from the top left corner. Boolean cells are outlined."""
    if ax is None:
        ax = pyplot.figure(figsize=(5.2, 4.2), layout="constrained").add_subplot()
    # Grey needs no knowledge of how the processor scaled each channel, and leaves colour to the values.
    grey = picture.pixels.detach().float().mean(0).cpu().numpy()
    high, wide = picture.patches.step
    top, left = picture.patches.origin
    height, width = grey.shape
    # Black is lifted, so that a value's colour depends less on what lies under it.
    black = grey.min() - 0.4 * np.ptp(grey)
    ax.imshow(grey, cmap="gray", vmin=black, extent=(0, width, height, 0), origin="upper", zorder=0)
    if cells.dtype == bool:
        style: dict[str, Any] = {
            "fill": False,
            "edgecolor": "#00E5FF",
            "path_effects": [withStroke(linewidth=2.5, foreground="black")],
        }
        for row, column in np.argwhere(cells):
            ax.add_patch(Rectangle((left + column * wide, top + row * high), wide, high, zorder=2, **style))
        if label:
            ax.set_xlabel(plain(label, 48))
    else:
        low, highest = value_range(xr.DataArray(cells))
        colours = ax.imshow(
            cells,
            cmap="RdBu_r" if low < 0 else "inferno",
            vmin=low,
            vmax=highest,
            alpha=_OPACITY,
            extent=(left, left + cells.shape[1] * wide, top + cells.shape[0] * high, top),
            origin="upper",
            interpolation="nearest",
            zorder=1,
        )
        ax.figure.colorbar(colours, cax=ax.inset_axes((1.03, 0, 0.045, 1)), label=plain(label))
    ax.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    return ax.figure
