"""A circuit as a picture, in which a path can be followed from the embedding up to the logits.

A line's width is its path's size, its dashes are its sign, and the lettered tab that it enters is a head's q, k or v.
Colour only repeats that letter. The picture is planned in points (see layout.py) and then scaled as a whole, text and
legend too, so nothing comes to overlap in axes of any size. Where the text would be too small, fewer paths are drawn.
"""

import math
import textwrap
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from headwalk.captures.stream.names import EMBED, LOGITS
from headwalk.captures.stream.readers import SITES
from headwalk.errors import InputError
from headwalk.results.views.panels import PANEL_INCHES, Describe, Panel
from headwalk.studies.paths.layout import Box, Path, depth, lay_out

MOST_PATHS = 150
_COLUMNS = ("sender", "receiver", "effect", "exact")
# Okabe and Ito's colours, for the lines and, paler, for the tabs.
_COLOURS = {"q": "#D55E00", "k": "#009E73", "v": "#0072B2", "": "#555555"}
_TINTS = {"q": "#F7DFCC", "k": "#CCECE3", "v": "#CCE3F0"}
# All in points.
_THINNEST, _THICKEST = 0.6, 5.0
_FONT, _SMALL_FONT, _SMALLEST_READABLE = 8.0, 7.0, 4.5
_MARGIN = 4.0
_LEGEND_WIDTH, _LEGEND_LINE = 270.0, 11.0
_NOTE_LETTERS = 70
_LONGEST_SIDE = 15 * 72


def _paths(table: pd.DataFrame) -> list[Path]:
    """The largest first."""
    if missing := [column for column in _COLUMNS if column not in table]:
        raise InputError(
            f"A table of paths has the columns {', '.join(_COLUMNS)}. This one lacks {missing[0]}."
        )
    if table.empty:
        raise InputError("The table has no paths, so there is no circuit to draw.")
    for sender, receiver in table.loc[
        table.duplicated(["sender", "receiver"]), ["sender", "receiver"]
    ].values:
        raise InputError(f"The table lists the path from {sender!r} to {receiver!r} more than once.")
    paths = []
    for sender, receiver, effect, exact in table[list(_COLUMNS)].itertuples(index=False):
        if not (isinstance(sender, str) and isinstance(receiver, str)):
            raise InputError(
                f"Senders and receivers are text, such as '9.10'; not {sender!r} and {receiver!r}."
            )
        target, _, site = receiver.rpartition(" ")
        if site not in SITES:
            target, site = receiver, ""
        if depth(sender) >= depth(target):
            raise InputError(f"The path from {sender!r} to {receiver!r} runs backwards.")
        if bool(site) != ("." in target):
            raise InputError(
                f"{receiver!r} is no receiver. A head, and only a head, is read at its q, k or v."
            )
        is_exact = not pd.isna(exact)
        paths.append(Path(sender, target, site, float(exact if is_exact else effect), is_exact))
        if not math.isfinite(paths[-1].effect):
            raise InputError(f"The path from {sender!r} to {receiver!r} has no finite effect to draw.")
    return sorted(paths, key=lambda path: -abs(path.effect))


def _ways(paths: list[Path], goal: str) -> dict[str, list[Path]]:
    """Each node's way down to the embedding, or up to the logits: the one whose smallest path is largest."""
    ways: dict[str, list[Path]] = {goal: []}
    strengths = {goal: math.inf}
    ends = [(path.sender, path.target) if goal == EMBED else (path.target, path.sender) for path in paths]
    in_turn = sorted(
        zip(ends, paths, strict=True), key=lambda pair: depth(pair[0][1]), reverse=goal == LOGITS
    )
    for (nearer, node), path in in_turn:
        strength = min(strengths.get(nearer, -1), abs(path.effect))
        if strength > strengths.get(node, -1):
            strengths[node] = strength
            ways[node] = [*ways[nearer], path]
    return ways


def _thinned(paths: list[Path], most: int) -> tuple[list[Path], str]:
    """The largest paths, each with those that join it to both ends, and a sentence that says so."""
    if len(paths) <= most:
        return paths, ""
    down, up = _ways(paths, EMBED), _ways(paths, LOGITS)
    kept: set[Path] = set()
    for path in paths:
        more = kept | {path, *down.get(path.sender, []), *up.get(path.target, [])}
        if len(more) > most:
            break
        kept = more
    kept = kept or set(paths[:most])
    largest = next(rank for rank, path in enumerate(paths) if path not in kept)
    note = f"Showing {len(kept)} of {len(paths):,} paths: the {largest} largest"
    if len(kept) > largest:
        note += f", and {len(kept) - largest} to join them to {EMBED} and {LOGITS}"
    return [path for path in paths if path in kept], note + "."


class _Plan:
    """A picture at its natural size. The graph stands on y = 0, and the legend hangs under that."""

    def __init__(self, paths: list[Path], most: int) -> None:
        self.paths, thinning = _thinned(paths, most)
        self.largest = abs(self.paths[0].effect)
        self.layout = lay_out(self.paths, [self.line_width(path.effect) for path in self.paths])
        # Whether patching a useful path raises or lowers the metric depends on the metric. The usual sign is solid.
        self.solid_rises = sum(path.effect for path in self.paths) > 0
        exact = sum(path.is_exact for path in self.paths)
        checked = f"Effects: {exact} exact, {len(self.paths) - exact} estimated."
        self.notes = [f"Paths run upward. {checked}", *textwrap.wrap(thinning, _NOTE_LETTERS)]
        self.legend_height = _LEGEND_LINE * (4 + len(self.notes))
        self.width = max(self.layout.width, _LEGEND_WIDTH) + 2 * _MARGIN
        self.height = self.layout.height + self.legend_height + 2 * _MARGIN

    def line_width(self, effect: float) -> float:
        """By the square root, since a circuit's effects span a hundredfold."""
        return max(_THINNEST, _THICKEST * math.sqrt(abs(effect) / (self.largest or 1)))


class _Canvas:
    """Draws in the plan's points. Text and lines, which matplotlib sizes on the page, follow the axes' scale."""

    def __init__(self, ax: Any) -> None:
        from matplotlib.artist import Artist

        self._ax = ax
        self._sizes: list[tuple[Any, float]] = []
        # The axes' size is known only when they are drawn, and this is drawn before all else in them.
        first: Any = Artist()
        first.draw = self._rescale
        first.set(zorder=-1, in_layout=False)
        ax.add_artist(first)

    def _rescale(self, _renderer: Any) -> None:
        scale = self._ax.bbox.width / self._ax.viewLim.width * 72 / self._ax.figure.dpi
        for set_size, size in self._sizes:
            set_size(size * scale)

    def text(self, x: float, y: float, text: str, size: float = _SMALL_FONT, align: str = "left") -> None:
        style = {"ha": align, "va": "center_baseline", "color": "black", "in_layout": False}
        self._sizes.append((self._ax.text(x, y, text, fontsize=size, zorder=4, **style).set_fontsize, size))

    def _add(self, patch: Any, line_width: float) -> None:
        self._sizes.append((self._ax.add_patch(patch).set_linewidth, line_width))

    def box(self, box: Box, name: str, colour: str, size: float) -> None:
        from matplotlib.patches import Rectangle

        self._add(Rectangle(box[:2], box.width, box.height, fc=colour, ec="#222222", zorder=3), 0.6)
        self.text(box.left + box.width / 2, box.bottom + box.height / 2, name, size, "center")

    def line(
        self, points: list[tuple[float, float]], width: float, colour: str, is_solid: bool = True
    ) -> None:
        """It leaves and reaches each point upright. A white rim shows which of two lines passes over the other."""
        from matplotlib.patches import PathPatch
        from matplotlib.path import Path as Curve

        controls = [points[0]]
        for (x, y), (next_x, next_y) in pairwise(points):
            controls += [(x, (y + next_y) / 2), (next_x, (y + next_y) / 2), (next_x, next_y)]
        curve = Curve(controls, [Curve.MOVETO] + [Curve.CURVE4] * (len(controls) - 1))
        # matplotlib measures dashes in line widths.
        dashes = "solid" if is_solid else (0, ((2.5 + width) / width, 2 / width))
        self._add(PathPatch(curve, fill=False, ec="white", capstyle="butt", zorder=2), width + 1.2)
        self._add(PathPatch(curve, fill=False, ec=colour, ls=dashes, capstyle="butt", zorder=2), width)


def _draw_legend(canvas: _Canvas, plan: _Plan) -> None:
    left = (plan.layout.width - _LEGEND_WIDTH) / 2
    heights = -_LEGEND_LINE * (1.5 + np.arange(3 + len(plan.notes)))

    def entry(line: int, x: float, name: str, width: float, site: str = "", is_solid: bool = True) -> None:
        y = heights[line]
        canvas.line([(left + x, y), (left + x + 15, y)], width, _COLOURS[site], is_solid)
        canvas.text(left + x + 18, y, name)

    for line, title in enumerate(("Enters", "Patching it", "Effect's size")):
        canvas.text(left, heights[line], title)
    for column, site in enumerate(_COLOURS):
        entry(0, 50 + 38 * column, site or "an MLP or the logits", 2, site)
    entry(1, 50, "lowers the metric", 1.5, is_solid=not plan.solid_rises)
    entry(1, 164, "raises it", 1.5, is_solid=plan.solid_rises)
    for column, share in enumerate((1, 1 / 5, (_THINNEST / _THICKEST) ** 2)):
        size = plan.largest * share
        entry(2, 50 + 57 * column, f"{size:.2g}" + (" or less" if column == 2 else ""), plan.line_width(size))
    for y, note in zip(heights[3:], plan.notes, strict=True):
        canvas.text(left, y, note)


def _draw(plan: _Plan, ax: Any) -> None:
    layout = plan.layout
    left = (layout.width - plan.width) / 2
    ax.set(xlim=(left, left + plan.width), ylim=(-plan.legend_height - _MARGIN, layout.height + _MARGIN))
    ax.set_aspect("equal")
    ax.set_axis_off()
    canvas = _Canvas(ax)
    # The largest go on top.
    for path, route in reversed(list(zip(plan.paths, layout.routes, strict=True))):
        is_solid = (path.effect > 0) == plan.solid_rises
        canvas.line(route, plan.line_width(path.effect), _COLOURS[path.site], is_solid)
    for name, box in layout.nodes.items():
        canvas.box(box, name, "white" if "." in name else "#E4E4E4", _FONT)
    for (_, site), box in layout.ports.items():
        canvas.box(box, site, _TINTS[site], _SMALL_FONT)
    _draw_legend(canvas, plan)


@dataclass(frozen=True)
class Circuit(Panel):
    """A table of paths as one of a result's panels, which asks for the room that it needs."""

    table: pd.DataFrame
    most: int = MOST_PATHS

    @cached_property
    def _all_paths(self) -> list[Path]:
        return _paths(self.table)

    @cached_property
    def _plan(self) -> _Plan:
        if self.most < 1:
            raise InputError(f"A circuit needs at least one path to draw, not {self.most}.")
        return _Plan(self._all_paths, min(self.most, MOST_PATHS))

    @property
    def inches(self) -> tuple[float, float]:
        """Its natural size, but no more than can be taken in as one figure."""
        width, height = self._plan.width, self._plan.height
        scale = min(1, _LONGEST_SIDE / max(width, height)) / 72
        return max(width * scale, _LEGEND_WIDTH / 72), height * scale

    @property
    def width(self) -> float:
        return max(1.0, self.inches[0] / PANEL_INCHES[0])

    @property
    def height(self) -> float:
        return max(1.0, self.inches[1] / PANEL_INCHES[1])

    def draw(self, ax: Any, describe: Describe | None = None) -> None:
        width, height = ax.get_position(original=True).size * ax.figure.bbox.size * 72 / ax.figure.dpi
        plan = self._plan
        while _SMALL_FONT * min(width / plan.width, height / plan.height) < _SMALLEST_READABLE:
            if len(plan.paths) == 1:
                raise InputError(
                    f"Axes of {width / 72:.1f} by {height / 72:.1f} inches are too small for a circuit that can be "
                    f"read. This one asks for {self.inches[0]:.1f} by {self.inches[1]:.1f}."
                )
            plan = _Plan(self._all_paths, len(plan.paths) * 3 // 4)
        _draw(plan, ax)


def draw_circuit(table: pd.DataFrame, ax: Any = None, *, most: int = MOST_PATHS) -> Any:
    """Draws a table of paths, and returns the matplotlib Axes. Without `ax`, it makes a figure to fit.

    Args:
        table: With the columns `sender`, `receiver`, `effect` and `exact`. `exact` is drawn unless it is NaN.
        most: How many paths to draw at most. The figure says when it shows only some of the table.
    """
    circuit = Circuit(table, most, key="path_effect", label="")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=circuit.inches).add_axes((0, 0, 1, 1))
    circuit.draw(ax)
    return ax
