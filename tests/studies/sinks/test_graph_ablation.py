"""`sink_ablation` under Bismuth's protocol, against dense float64 runs of one graph at a time."""

import networkx as nx
import numpy as np
import pytest
import scipy.stats
import torch
from edit_cases import spec
from edit_reference import edited_run
from graph_models import Net, as_data, dense_run, random_graphs
from matplotlib.figure import Figure
from models import tiny, token_lists
from reference import assert_same
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import headwalk as hw

GRAPHS = random_graphs(9, 6, 12, 7, 8, 10)
CONTROLS = ("random", "degree", "second_sink")
PAPER = {"target": "mean_sink", "controls": CONTROLS, "progress": False}


def total(output, batch):
    return output.new_zeros(batch.num_graphs).index_add(0, batch.batch, output[:, 0])


def dense_total(net, graph, *specs):
    return float(dense_run(net, graph, specs)[0][:, 0].sum())


def dense_scores(net, graph):
    """[layer, head, node]"""
    return torch.stack([layer.A.mean(1) for layer in dense_run(net, graph)[1]])


def positions(result, key):
    return result[f"{key}_position"].values.tolist()


@pytest.mark.parametrize("kind", ["gps", "gatv2"])
def test_the_papers_target_and_controls_match_dense_runs(kind):
    net = Net(kind)
    result = hw.sink_ablation(net, GRAPHS, metric=total, batch_size=4, **PAPER)
    for number, graph in enumerate(GRAPHS):
        order = dense_scores(net, graph).mean((0, 1)).argsort(descending=True).tolist()
        degrees = graph.edge_index[0].bincount().tolist()
        nodes = {"sink": order[0], "second_sink": order[1], "degree": degrees.index(max(degrees))}
        assert {key: positions(result, key)[number] for key in nodes} == nodes
        nodes["random"] = positions(result, "random")[number]
        assert nodes["random"] != order[0]
        for key, node in nodes.items():
            expected = [dense_total(net, graph, spec(mode, keys=[node])) for mode in ("drop", "renormalize")]
            np.testing.assert_allclose(result.per_input(key)[number], expected, rtol=1e-4, atol=1e-5)
    for name in CONTROLS[1:]:
        for key, ends in ((f"{name}_effect", (name, "clean")), (f"{name}_excess", ("sink", name))):
            paired = scipy.stats.ttest_rel(
                *(result.data[f"{end}_per_input"].broadcast_like(result.per_input("sink")) for end in ends)
            )
            np.testing.assert_allclose(result.interval(key).T, paired.confidence_interval(), atol=1e-12)
    default = hw.sink_ablation(net, GRAPHS, metric=total, modes="drop", progress=False)
    assert positions(default, "sink") == positions(result, "sink")
    assert "degree" not in default and "second_sink" not in default


def test_ties_go_to_the_earliest_node_and_the_hub_may_be_the_sink():
    net = Net("gatv2")
    star = as_data(nx.relabel_nodes(nx.star_graph(5), {0: 3, 3: 0}), identical=True)
    # Node 1 has more edges, but node 2 has more neighbours.
    edges = torch.tensor([[1, 1, 1, 1, 0, 2, 2, 4], [1, 0, 0, 0, 1, 0, 3, 2]])
    graphs = [as_data(nx.cycle_graph(7), identical=True), star, Data(star.x[:5], edges, torch.ones(8, 2))]
    for size in (1, 3):
        result = hw.sink_ablation(net, graphs, metric=total, modes="drop", batch_size=size, **PAPER)
        assert positions(result, "sink")[:2] == [0, 3] and positions(result, "second_sink")[:2] == [1, 0]
        assert positions(result, "degree") == [0, 3, 2]
    assert (result.per_input("degree_excess")[:2] == 0).all()
    same = 2 + (positions(result, "sink")[2] == 2)
    assert f"In {same} inputs the control of highest degree is the target itself" in " ".join(
        str(result).split()
    )


@pytest.mark.parametrize("kind", ["gps", "gat"])
def test_graphs_of_one_to_three_nodes(kind):
    net, shapes = Net(kind), [nx.path_graph(1), nx.path_graph(2), nx.path_graph(3), nx.empty_graph(3)]
    graphs = [*map(as_data, shapes), *GRAPHS[:2]]
    with pytest.warns(hw.HeadwalkWarning) as caught:
        result = hw.sink_ablation(net, graphs, metric=total, threshold=0.3, **PAPER)
    said = " ".join(str(warning.message) for warning in caught)
    assert (
        "1 inputs were too short" in said
        and "3 graphs are so small" in said
        and "Leave out threshold=" in said
    )
    assert all((result.count(key) == 5).all() for key in result)
    assert (
        positions(result, "second_sink")[1]
        == positions(result, "random")[1]
        == 1 - positions(result, "sink")[1]
    )
    for number in (1, 2, 3):
        for key in ("sink", *CONTROLS):
            edits = [spec(mode, keys=[positions(result, key)[number]]) for mode in ("drop", "renormalize")]
            expected = [dense_total(net, graphs[number], edit) for edit in edits]
            np.testing.assert_allclose(result.per_input(key)[number], expected, rtol=1e-4, atol=1e-5)
    with pytest.warns(hw.HeadwalkWarning, match="4 inputs are shorter than min_length=4"):
        large = hw.sink_ablation(net, graphs, metric=total, min_length=4, batch_size=1, **PAPER)
    alone = hw.sink_ablation(net, GRAPHS[:2], metric=total, **PAPER)
    for key in alone:
        np.testing.assert_allclose(large[key], alone[key], rtol=1e-4, atol=1e-5, err_msg=key)
    with pytest.raises(hw.InputError, match="Every input is shorter than min_length=4"):
        hw.sink_ablation(net, graphs[:4], metric=total, min_length=4, **PAPER)


def test_the_result_counts_the_inputs_with_a_sink_and_can_keep_only_those():
    net = Net("gps")
    scores = [dense_scores(net, graph) for graph in GRAPHS]
    highest = np.array([float(one[1].max()) for one in scores])
    of_target = np.array([float(one[1, :, one.mean((0, 1)).argmax()].max()) for one in scores])
    threshold = float(np.sort(highest)[1:3].mean())
    flags = {"has_sink": highest > threshold, "target_is_sink": of_target > threshold}
    options = {"metric": total, "layers": 1, "modes": "drop", "threshold": threshold, **PAPER}
    whole = hw.sink_ablation(net, GRAPHS, **options)
    assert 0 < flags["target_is_sink"].sum() < 4 and "4 of 6 inputs have a sink" in str(whole)
    for key, kept in flags.items():
        np.testing.assert_array_equal(whole.per_input(key), kept)
        part = hw.sink_ablation(net, GRAPHS, only=key, batch_size=2, **options)
        assert part[key] == pytest.approx(kept.mean()) and part.count("clean") == kept.sum()
        assert f"covers only the {kept.sum()} with {key}" in " ".join(str(part).split())
        effects = [
            dense_total(net, graph, spec("drop", keys=[node], layers=[1])) - dense_total(net, graph)
            for graph, node in zip(GRAPHS, positions(whole, "sink"), strict=True)
        ]
        assert part["sink_effect"].item() == pytest.approx(np.mean(effects, where=kept), rel=1e-4)
    with pytest.raises(hw.InputError, match="Lower threshold="):
        hw.sink_ablation(net, GRAPHS, only="has_sink", **options | {"threshold": 0.9999})


@pytest.mark.parametrize(("controls", "by"), [(CONTROLS, "layer"), ("degree", None), (CONTROLS[1:], "head")])
def test_controls_print_plot_and_save(tmp_path, controls, by):
    result = hw.sink_ablation(
        Net("gps"), GRAPHS[:3], metric=total, controls=controls, by=by, modes="drop", progress=False
    )
    result.save(tmp_path / "result.json")
    loaded = hw.Result.load(tmp_path / "result.json")
    assert_same(loaded, result)
    assert str(loaded) == str(result) and "degree_" in str(result) and "degree excess" in loaded.to_html()
    axes = Figure().subplots(1, 2)
    result.plot(ax=axes)
    if by == "head":
        assert all(ax.has_data() for ax in axes)
    else:
        line = next(line for line in axes[0].lines if line.get_label() == "highest-degree node")
        np.testing.assert_allclose(line.get_ydata(), result["degree_effect"].values.flatten())
    assert result.plot(others=[loaded], ax=Figure().subplots()).has_data()


def test_on_text_the_second_sink_works_and_degree_is_refused():
    model, inputs = tiny("llama"), token_lists(9, 6)
    with pytest.raises(hw.InputError, match="these inputs are not graphs"):
        hw.sink_ablation(model, inputs, **PAPER)
    options = {"controls": "second_sink", "modes": "drop", "progress": False}
    results = [
        hw.sink_ablation(model, inputs, target=aim, **options) for aim in ("mean_sink", "first", [1, 2])
    ]
    for number, ids in enumerate(inputs):
        scores = torch.cat([layer.A.mean(1) for layer in edited_run(model, ids, [])[1]])
        means, peaks = (part.argsort(descending=True).tolist() for part in (scores.mean(0), scores.amax(0)))
        expected = [
            [means[1]],
            [next(token for token in peaks if token)],
            sorted([token for token in peaks if token not in (1, 2)][:2]),
        ]
        for result, tokens in zip(results, expected, strict=True):
            assert np.ravel(positions(result, "second_sink")[number]).tolist() == tokens
            logits = edited_run(model, ids, [spec("drop", keys=tokens)])[0]
            loss = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])).item()
            assert result.per_input("second_sink")[number].item() == pytest.approx(loss, rel=1e-4)
    assert "as many tokens for each control" in str(results[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controls": []}, "controls is empty"),
        ({"controls": "hub"}, "'random' or 'degree' or 'second_sink'"),
        ({"target": "mean"}, "'mean_sink'"),
        ({"only": "sinks"}, "only is 'has_sink'"),
        ({"threshold": 3}, "between 0 and 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(hw.InputError, match=message):
        hw.sink_ablation(Net("gps"), GRAPHS, metric=total, **options)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.filterwarnings("ignore:.*restored is unreliable")
def test_a_metric_on_graphs_gets_input_index(size):
    net, weights = Net("gatv2"), torch.arange(1.0, 7)
    expected = [weight * dense_total(net, graph) for weight, graph in zip(weights, GRAPHS, strict=True)]

    def metric(output, batch):
        return total(output, batch) * weights[batch["input_index"]]

    options = {"metric": metric, "batch_size": size, "progress": False}
    sources = [Data(graph.x.flip(0), graph.edge_index, graph.edge_attr) for graph in GRAPHS]
    batches = list(DataLoader(GRAPHS, batch_size=size))
    for values in (
        hw.sink_ablation(net, GRAPHS, modes="drop", **options).per_input("clean"),
        hw.sink_ablation(net, batches, modes="drop", **options).per_input("clean"),
        hw.edge_effects(net, GRAPHS, **options).per_input("baseline"),
        hw.patch_heads(net, GRAPHS, sources, heads=[(0, 1)], **options).per_input("baseline"),
        hw.patch_heads(net, sources, GRAPHS, method="gradient", **options).per_input("source"),
    ):
        np.testing.assert_allclose(values, expected, rtol=1e-4)
    assert not any("input_index" in given for given in (*batches, *GRAPHS))
