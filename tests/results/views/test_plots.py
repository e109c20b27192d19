import networkx as nx
import numpy as np
import pytest
import reference
import torch
from circuitsvis.attention import attention_patterns
from edit_cases import random_routing
from graph_models import Net, random_graphs
from matplotlib import pyplot
from models import padded, tiny, tiny_tokenizer, token_lists, traced

import headwalk as hw

INPUTS = token_lists(12, 10, 11, 12)
SOURCES, CIRCUIT = token_lists(12, 10, 11, 12, seed=1), {"metric": hw.logit_diff(7, 11), "progress": False}
EVERYTHING = [
    hw.Sinks(),
    hw.Walk(),
    hw.Transport(),
    hw.Energy(),
    hw.Norms(),
    hw.Bounds(),
    hw.HeadRoles(),
    hw.Contribution(),
    hw.Laplacian(),
]
RESULTS = {
    "report": lambda m: hw.profile(m, INPUTS, progress=False),
    "one input, one layer": lambda m: hw.profile(
        m, INPUTS[:1], layers=1, stats=[hw.Sinks(threshold=[0.1, 0.2]), hw.Walk()], progress=False
    ),
    "ablation": lambda m: hw.sink_ablation(m, INPUTS, progress=False),
    "ablation by layer": lambda m: hw.sink_ablation(m, INPUTS, by="layer", progress=False),
    "ablation by head": lambda m: hw.sink_ablation(m, INPUTS, by="head", modes="drop", progress=False),
    "norm sweep": lambda m: hw.norm_sweep(m, INPUTS, progress=False),
    "length sweep": lambda m: hw.length_sweep(m, INPUTS, lengths=[5, 10], stats=hw.Sinks(), progress=False),
    "comparison": lambda m: hw.compare(m, hw.LowRankOV(2), INPUTS, progress=False),
    "routes": lambda m: random_routing(m)[0].routes(m, INPUTS, progress=False),
    "graphons": lambda m: hw.graphons(m, INPUTS, bins=[12], resolution=6, progress=False),
    "patching": lambda m: hw.patch_heads(m, INPUTS, SOURCES, heads=[1], **CIRCUIT),
    "patching by gradient": lambda m: hw.patch_heads(
        m, INPUTS, SOURCES, sites=("pattern", "v"), method="gradient", verify=3, **CIRCUIT
    ),
    "pruning": lambda m: hw.patch_heads(m, INPUTS, "zero", method="gradient", prune=[2, 4], **CIRCUIT),
    "edges": lambda m: hw.edge_effects(
        m, INPUTS, spans={"first": 0, "rest": slice(1, None)}, verify=2, **CIRCUIT
    ),
    "edges of one input": lambda m: hw.edge_effects(m, INPUTS[:1], top=1, **CIRCUIT),
    "graphon": lambda m: hw.estimate_graphon([torch.randn(n, n) for n in (4, 4, 9, 9)], bins=2),
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("name", RESULTS)
def test_every_result_plots_within_its_figure_and_displays(name):
    result = RESULTS[name](tiny("gpt2"))
    axes = np.ravel(result.plot())
    figure = axes[0].figure
    figure.draw_without_rendering()
    drawn, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert drawn.x0 >= 0 and drawn.y0 >= 0 and drawn.x1 <= width and drawn.y1 <= height
    assert all(
        ax.get_xlabel() and ax.get_ylabel() and "_" not in ax.get_xlabel() + ax.get_ylabel() for ax in axes
    )
    for key in (key for key in result.keys()[:3] if result[key].ndim):
        assert all(ax.has_data() for ax in np.ravel(result.plot(key, others=[result])))
    assert (
        "<table>" in result._repr_html_() and "data:image/png" in result.to_html() and len(str(result)) > 100
    )


@pytest.mark.filterwarnings("ignore:.*NaN defect")
def test_every_built_in_key_has_words():
    text, graphs = (
        hw.profile(tiny("gpt2"), INPUTS, stats=EVERYTHING, progress=False),
        hw.profile(Net("gps"), random_graphs(9), stats=[hw.Norms(), hw.Bounds()], progress=False),
    )
    entries = [report._entry(key) for report in (text, graphs) for key in report]
    assert all(entry.reading and entry.caution for entry in entries)


def test_plots_hold_the_reports_numbers_on_the_users_axes():
    first, second = (
        hw.profile(tiny("gpt2", seed=seed), INPUTS, layers=[0, 1], per_input=True, progress=False)
        for seed in (0, 1)
    )
    _, (left, right) = pyplot.subplots(1, 2)
    assert first.plot("entropy", ax=left) is left
    np.testing.assert_array_equal(left.images[0].get_array(), first["entropy"])
    first.plot("connection_energy", ax=right, others=[second], labels=["before", "after"])
    for line, band, report in zip(right.lines, right.collections, (first, second), strict=True):
        np.testing.assert_array_equal(line.get_ydata(), report["connection_energy"])
        assert set(band.get_paths()[0].vertices[:, 1]) == set(
            report.interval("connection_energy").values.flat
        )
    assert [text.get_text() for text in right.get_legend().texts] == ["before", "after"]
    np.testing.assert_array_equal(first.plot("entropy", head=2).lines[0].get_ydata(), first["entropy"][:, 2])
    for options, message in (
        ({"ax": left}, "6 panels"),
        ({"layer": 9}, "nothing at"),
        ({"mode": 1}, "no dimension"),
        ({"labels": ["a", "b"]}, "2 labels"),
    ):
        with pytest.raises(hw.InputError, match=message):
            first.plot(**options)


def test_circuit_plots_hold_the_estimates_and_their_real_values():
    patches, edges = (RESULTS[name](tiny("gpt2")) for name in ("patching by gradient", "edges"))
    by_pattern, _, verified = np.ravel(patches.plot())
    np.testing.assert_array_equal(by_pattern.images[0].get_array(), patches["restored"].sel(site="pattern"))
    points = np.concatenate([line.get_xydata() for line in verified.lines[:-1]])
    is_run = patches["exact"].notnull().values
    np.testing.assert_array_equal(
        points[~np.isnan(points[:, 0])].T, [patches[key].values[is_run] for key in ("exact", "effect")]
    )
    bars, table = np.ravel(edges.plot())[0], edges.edges
    largest = table.assign(best=table["exact"].fillna(table["effect"])).sort_values("best", key=abs)[-14:]
    np.testing.assert_allclose(sorted(bar.get_width() for bar in bars.patches), sorted(largest["best"]))
    np.testing.assert_allclose(sorted(bars.lines[0].get_xdata()), sorted(largest.dropna()["effect"]))


def test_networkx_and_circuitsvis_exports():
    model = tiny("gpt2")
    hosted = traced(model, tiny_tokenizer())
    with hw.capture(hosted) as run, hosted.trace(**padded(INPUTS, "left")):
        pass
    A = reference.dense_layers(model, INPUTS[1])[1].A
    whole = run[1].to_networkx(batch=1)
    np.testing.assert_allclose(nx.to_numpy_array(whole).T, A.mean(0), atol=1e-6)
    whole.remove_edges_from(list(nx.selfloop_edges(whole)))
    assert nx.is_directed_acyclic_graph(whole) and whole.nodes[2]["token"] == f"w{INPUTS[1][2]}"
    expected = {
        (key, query)
        for query in range(10)
        for key in A[3, query].topk(2).indices.tolist()
        if A[3, query, key] >= 0.2
    }
    assert set(run[1].to_networkx(batch=1, head=3, top_k=2, threshold=0.2).edges) == expected
    exported = run[1].to_circuitsvis(batch=1)
    assert exported["tokens"] == [f"w{token}" for token in INPUTS[1]]
    np.testing.assert_allclose(exported["attention"], A, atol=1e-6)
    assert "AttentionPatterns" in attention_patterns(**exported).cdn_src


def test_a_sparse_layer_exports_its_own_edges():
    net, graph = Net("gat"), random_graphs(9)[0]
    with hw.capture(net) as run:
        net(graph.x, graph.edge_index, graph.edge_attr)
    assert set(run[0].to_networkx().edges) == set(map(tuple, graph.edge_index.T.tolist()))


def test_a_character_split_over_tokens_is_shown_whole(gpt2, gpt2_tokenizer):
    with hw.capture(gpt2, layers=0) as run:
        gpt2(gpt2_tokenizer("an🦉!", return_tensors="pt").input_ids)
    assert run[0].to_circuitsvis()["tokens"] == ["an", "🦉 (1/3)", "🦉 (2/3)", "🦉 (3/3)", "!"]


def test_a_key_with_no_heads_cannot_be_narrowed_to_one():
    report = hw.profile(tiny("llama"), token_lists(12, 14), progress=False)
    with pytest.raises(hw.InputError, match="isometry_deviation has no heads"):
        report.plot("isometry_deviation", head=3)
    assert len(report.plot(head=3)) == sum("head" in report[key].dims for key in report)


def test_spans_and_positions_plot_and_make_a_page():
    spans = {"<b>first": 0, "$rest$": slice(1, None)}
    stats = [hw.AttentionTo(spans), hw.AttentionTo(spans, per_query=True, prefix="row_"), hw.Received()]
    report = hw.profile(tiny("llama"), token_lists(12, 10), stats=stats, progress=False)
    maps = report.plot("attention_to")
    np.testing.assert_array_equal(maps[1].images[0].get_array(), report["attention_to"].sel(span="$rest$"))
    for key, where in (("received", {}), ("row_attention_to", {"row_span": "<b>first"})):
        line = report.plot(key, **where).lines[1]
        np.testing.assert_allclose(line.get_ydata(), report[key].sel(layer=1, **where).mean("head"))
        assert line.get_xdata().tolist() == list(range(12))
    page = report.to_html()
    assert "<b>first" not in page and "&lt;b&gt;first" in page
    assert set(report.to_frame()["key"]) == set(report)


def test_distances_and_budgets_plot_and_make_a_page():
    stats = [hw.Distance(), hw.Coverage([4, 8], sinks=1)]
    report = hw.profile(tiny("llama"), INPUTS, stats=stats, progress=False)
    by_distance = report["attention_by_distance"]
    for where, cells in (({}, by_distance.mean("head")), ({"layer": 1}, by_distance.sel(layer=1))):
        np.testing.assert_array_equal(
            report.plot("attention_by_distance", **where).images[0].get_array(), cells
        )
    for key, labels in (("attention_by_distance", [0, 1, 2, 4, 8]), ("top_mass", [4, 8])):
        (line,) = report.plot(key, layer=1, head=2).lines
        np.testing.assert_array_equal(line.get_data(), [labels, report[key].sel(layer=1, head=2)])
    small, large = (ax.images[0] for ax in report.plot("window_mass"))
    np.testing.assert_array_equal(large.get_array(), report["window_mass"].sel(budget=8))
    assert small.get_clim() == large.get_clim()
    assert len(report.plot()) == 3 + 2 * 2
    assert len(report.plot("window_mass", others=[report])) == 2
    assert "How much attention would a small cache keep?" in report.to_html()
    assert report.top("window_mass", 1, budget=4)[0] in report.top("far_mass", 1, lowest=True, budget=4)
