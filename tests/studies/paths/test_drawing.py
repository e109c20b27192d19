"""The circuit's picture, read back from the artists that it is drawn with."""

import re
from itertools import combinations, pairwise

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Rectangle

import headwalk as hw
from headwalk.results.views.panels import Dimension
from headwalk.results.views.plots import laid_out
from headwalk.studies.paths import layout
from headwalk.studies.paths.drawing import Circuit, draw_circuit


def table_of(*rows):
    return pd.DataFrame(
        [(*row, np.nan)[:4] for row in rows], columns=["sender", "receiver", "effect", "exact"]
    )


def place(node):
    """Its depth, worked out apart from the package."""
    ends = {"embed": (-1, 0), "logits": (999, 0)}
    return ends.get(node) or (int(re.search(r"\d+", node)[0]), node.startswith("mlp"))


def node_of(receiver):
    return re.sub(" [qkv]$", "", receiver)


def random_table(count, layers, seed=0):
    """With a few busy nodes, as real circuits have. The largest paths come first."""
    chance = np.random.default_rng(seed)
    drawn = chance.integers(0, (layers, 15), (min(max(6, count // 3), 80), 2))
    nodes = ["embed", "logits", *sorted({f"mlp {a}" if b > 11 else f"{a}.{b}" for a, b in drawn})]
    shares = np.r_[4, 4, chance.lognormal(size=len(nodes) - 2)]
    pairs = {}
    while len(pairs) < count:
        sender, target = sorted(chance.choice(nodes, 2, p=shares / shares.sum()).tolist(), key=place)
        if place(sender) < place(target):
            pairs[sender, f"{target} {chance.choice(list('qkv'))}" if "." in target else target] = None
    effects = np.sort(chance.lognormal(size=count))[::-1] * chance.choice([-1, 1], count, p=[0.8, 0.2])
    return table_of(*((*pair, effect) for pair, effect in zip(pairs, effects, strict=True)))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


class Seen:
    """What a reader sees: labelled boxes, and lines from one to another."""

    def __init__(self, ax):
        self.renderer = FigureCanvasAgg(ax.figure).get_renderer()
        ax.figure.draw_without_rendering()
        self.ax = ax
        self.words = " ".join(text.get_text() for text in ax.texts)
        self.boxes = [
            (patch.get_bbox(), next(t for t in ax.texts if patch.get_bbox().contains(*t.get_position())))
            for patch in ax.patches
            if isinstance(patch, Rectangle)
        ]
        self.nodes = {text.get_text(): box for box, text in self.boxes if text.get_text() not in "qkv"}
        self.lines = {}
        for patch in ax.patches:
            is_line = isinstance(patch, PathPatch) and patch.get_edgecolor() != (1, 1, 1, 1)
            # The legend is under the graph.
            if is_line and patch.get_path().vertices[0, 1] > 0:
                (x, y), (end_x, end_y) = patch.get_path().vertices[[0, -1]]
                receiver = self.label_at(end_x, end_y + 1)
                if receiver in "qkv":
                    receiver = f"{self.label_at(end_x, end_y + 1 + layout.PORT_HEIGHT)} {receiver}"
                self.lines[self.label_at(x, y - 1), receiver] = patch

    def label_at(self, x, y):
        (label,) = (text.get_text() for box, text in self.boxes if box.contains(x, y))
        return label

    def points(self, path):
        steps = np.linspace(0, 1, 41)[1:]
        return np.concatenate([curve(steps) for curve, _ in self.lines[path].get_path().iter_bezier()])

    def crossings(self):
        count = 0
        for one, other in combinations(map(self.points, self.lines), 2):
            heights = np.arange(max(one[0, 1], other[0, 1]), min(one[-1, 1], other[-1, 1]))
            sides = np.interp(heights, *one.T[::-1]) > np.interp(heights, *other.T[::-1])
            count += np.count_nonzero(np.diff(sides))
        return count

    def assert_readable(self):
        extents = [text.get_window_extent(self.renderer) for text in self.ax.texts]
        assert all(extent.count_overlaps(extents) == 1 for extent in extents)
        assert all(self.ax.bbox.count_contains(extent.corners()) == 4 for extent in extents)
        assert min(text.get_fontsize() for text in self.ax.texts) >= 4.5
        boxes = [box for box, _ in self.boxes]
        for box, text in self.boxes:
            assert box.padded(-1e-3).count_overlaps(boxes) == 1
            assert text.get_window_extent(self.renderer).width < box.transformed(self.ax.transData).width
        scale = self.ax.bbox.width / self.ax.viewLim.width * 72 / self.ax.figure.dpi
        for path, line in self.lines.items():
            points, reach = self.points(path), line.get_linewidth() / scale / 2
            assert not any(box.padded(reach, -1e-3).count_contains(points) for box in boxes), path


@pytest.mark.parametrize("layers", [6, 32])
@pytest.mark.parametrize("count", [10, 40, 150])
def test_each_path_joins_its_own_nodes_and_nothing_overlaps(count, layers):
    table = random_table(count, layers, seed=count + layers)
    seen = Seen(draw_circuit(table))
    assert set(seen.lines) == set(zip(table.sender, table.receiver, strict=True))
    assert "Showing" not in seen.words
    seen.assert_readable()
    for earlier, later in pairwise(sorted(seen.nodes, key=place)):
        assert seen.nodes[earlier].y0 <= seen.nodes[later].y0
    assert all(seen.nodes[sender].y1 < seen.nodes[node_of(receiver)].y0 for sender, receiver in seen.lines)


def test_size_and_sign_need_no_colour_and_follow_the_exact_effect():
    rows = [("embed", "0.1 q", -4.0, -0.25), ("embed", "0.1 v", 0.5, -1.0), ("0.1", "logits", 0.09)]
    for sign, solid in ((1, "lowers the metric"), (-1, "raises it")):
        table = table_of(*rows)
        table[["effect", "exact"]] *= sign
        seen = Seen(draw_circuit(table))
        lines = [seen.lines[row[:2]] for row in rows]
        widths = np.array([line.get_linewidth() for line in lines])
        np.testing.assert_allclose((widths / widths.max()) ** 2, [0.25, 1, 0.09])
        assert [line.get_linestyle() == "solid" for line in lines] == [True, True, False]
        assert "2 exact, 1 estimated" in seen.words
        # Each of the legend's samples ends just before its words.
        samples = {
            text.get_text(): min(
                reversed(seen.ax.patches),
                key=lambda patch: np.hypot(*patch.get_path().vertices[-1] - text.get_position()),
            )
            for text in seen.ax.texts
        }
        assert [
            name for name in ("lowers the metric", "raises it") if samples[name].get_linestyle() == "solid"
        ] == [solid]
        assert samples["1"].get_linewidth() == widths[1]


def test_a_circuit_that_needs_no_crossing_has_none():
    rows = []
    for head in (3, 0, 4, 1, 2):
        first, second = f"1.{head}", f"4.{(2 * head) % 5}"
        rows += [("embed", f"{first} v"), (first, f"{second} q"), (first, f"{second} k"), (second, "logits")]
        rows += [("embed", f"{second} v"), (first, "logits")]
    assert Seen(draw_circuit(table_of(*((*row, 1 + n % 3) for n, row in enumerate(rows))))).crossings() == 0


def test_the_order_has_far_fewer_crossings_than_the_tables_own(monkeypatch):
    table = random_table(40, 12)
    ordered = Seen(draw_circuit(table)).crossings()
    monkeypatch.setattr(layout, "_ordered", lambda blocks, *_: blocks)
    assert ordered < Seen(draw_circuit(table)).crossings() / 4


@pytest.mark.parametrize(("most", "limit"), [(12, 12), (10_000, 150)])
def test_a_long_table_is_thinned_to_joined_paths_and_says_so(most, limit):
    table = random_table(1200, 6)
    seen = Seen(draw_circuit(table.sample(frac=1, random_state=0), most=most))
    shown, largest = map(
        int, re.search(r"Showing (\d+) of 1,200 paths: the (\d+) largest", seen.words).groups()
    )
    assert limit * 2 / 3 <= len(seen.lines) == shown <= limit
    ranked = list(zip(table.sender, table.receiver, strict=True))
    assert set(ranked[:largest]) <= set(seen.lines) and ranked[largest] not in seen.lines
    whole, drawn = (nx.DiGraph((a, node_of(b)) for a, b in paths) for paths in (ranked, seen.lines))
    assert nx.descendants(drawn, "embed") == nx.descendants(whole, "embed") & set(drawn)
    assert nx.ancestors(drawn, "logits") == nx.ancestors(whole, "logits") & set(drawn)


def test_small_axes_get_fewer_paths_and_a_panel_gets_its_room():
    table = random_table(60, 32)
    seen = Seen(draw_circuit(table, Figure(figsize=(8, 4), layout="constrained").subplots(1, 2)[0]))
    assert f"Showing {len(seen.lines)} of 60" in seen.words
    seen.assert_readable()
    with pytest.raises(hw.InputError, match="too small"):
        draw_circuit(table, Figure(figsize=(1, 1)).subplots())
    (ax,) = laid_out([Circuit(table, key="path_effect", label="")], Figure(), Dimension)
    assert len(Seen(ax).lines) == 60


def test_a_circuit_too_deep_for_one_figure_is_thinned():
    nodes = ["embed", *(name for layer in range(32) for name in (f"{layer}.0", f"mlp {layer}")), "logits"]
    rows = [(a, f"{b} v" if "." in b else b, 1 + n % 7) for n, (a, b) in enumerate(pairwise(nodes))]
    seen = Seen(draw_circuit(table_of(*rows)))
    assert seen.ax.figure.get_figheight() <= 15 and f"Showing {len(seen.lines)} of 65" in seen.words
    seen.assert_readable()


def test_one_path_with_no_effect_is_drawn():
    Seen(draw_circuit(table_of(("embed", "logits", 0.0)))).assert_readable()


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (table_of(), "no paths"),
        (table_of(("embed", "logits", 1)).drop(columns="exact"), "lacks exact"),
        (table_of(("3.1", "3.2 q", 1)), "runs backwards"),
        (table_of(("embed", "3.2", 1)), "no receiver"),
        (table_of(("a3.h1", "logits", 1)), "a head such as"),
        (table_of((9.1, "logits", 1)), "are text"),
        (table_of(("embed", "logits", np.nan)), "no finite effect"),
        (table_of(("embed", "logits", 1), ("embed", "logits", 2)), "more than once"),
    ],
)
def test_a_table_that_is_no_circuit_is_refused(table, reason):
    with pytest.raises(hw.InputError, match=reason):
        draw_circuit(table)
    assert not pyplot.get_fignums()
