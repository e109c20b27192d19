"""Ablations and tables of sinks where a graph has several node types, or the model adds a node."""

from collections import Counter

import numpy as np
import pytest
import torch
from graph_models import random_graphs
from hetero_models import RELATIONS, dense_run, hetero_graph, network
from hosts.pyg.test_graph_models import Adapted, Graphormer
from torch_geometric.nn import global_add_pool

import headwalk as hw

NET, GRAPHS = (
    network("gatv2"),
    [hetero_graph(4, 7), hetero_graph(6, 6), hetero_graph(12, 2, 0.9), hetero_graph(2, 5)],
)
for number, graph in enumerate(GRAPHS):
    graph["film"].genre, graph.y = torch.arange(graph["film"].num_nodes) % 2, torch.tensor([number % 2])
pytestmark = pytest.mark.filterwarnings("ignore:.*(is no sink in|of its own nodes|undefined in)")


def total(output, batch):
    return global_add_pool(output["user"], batch["user"].batch).sum(1)


def dense_scores(graph):
    """By (type, node): its score in each head of the layers in which that type sends."""
    records = dense_run(NET, graph)[1]
    return {
        (kind, node): torch.cat(
            [
                one.A[..., node].mean(1)
                for one, ends in zip(records, RELATIONS * 2, strict=True)
                if ends[0] == kind
            ]
        )
        for kind in graph.node_types
        for node in range(graph[kind].num_nodes)
    }


def dense_total(graph, kind=None, node=None):
    def options(layer, relation):
        return {"on_pattern": lambda A: A * (torch.arange(A.shape[2]) != node)} if relation[0] == kind else {}

    return dense_run(NET, graph, options)[0]["user"].sum().item()


def test_controls_have_the_sinks_node_type(tmp_path):
    options = {
        "target": "mean_sink",
        "controls": ["random", "second_sink"],
        "modes": "drop",
        "progress": False,
    }

    def metric(output, batch):
        return total(output, batch) + batch["input_index"]

    result, apart = (
        hw.sink_ablation(NET, GRAPHS, metric=metric, batch_size=size, **options) for size in (4, 1)
    )
    assert set(result["sink_type"].values) == {"user", "film"}
    for number, graph in enumerate(GRAPHS):
        scores = dense_scores(graph)
        (kind, sink), *rest = sorted(scores, key=lambda node: -scores[node].sum())
        nodes = {"sink": sink, "second_sink": next(node for other, node in rest if other == kind)}
        nodes["random"] = apart["random_position"][number].item()
        assert result["sink_type"][number] == kind and nodes["random"] != sink
        for key, node in nodes.items():
            assert result[f"{key}_position"][number] == node
            expected = dense_total(graph, kind, node) + number
            assert result.per_input(key)[number].item() == pytest.approx(expected, rel=1e-4, abs=1e-5)
    result.save(tmp_path / "result.json")
    assert hw.Result.load(tmp_path / "result.json").data.identical(result.data) and result.to_html()
    with pytest.raises(hw.InputError, match="each relation has its own degrees"):
        hw.sink_ablation(NET, GRAPHS, metric=total, controls="degree")


def test_a_set_metric_finds_a_heterogeneous_graphs_label():
    result = hw.sink_ablation(
        NET,
        GRAPHS,
        metric=hw.set_metric(lambda outputs, labels: (outputs * labels).sum(), resamples=2),
        forward=lambda model, batch: total(model(batch.x_dict, batch.edge_index_dict), batch),
        progress=False,
    )
    assert result["clean"] == pytest.approx(dense_total(GRAPHS[1]) + dense_total(GRAPHS[3]), rel=1e-4)


def assert_counts(table, nodes):
    """`nodes` has each one's type, and whether it is a sink."""
    table, sinks = table.set_index("type"), Counter(name for name, is_sink in nodes if is_sink)
    assert table["occurrences"].to_dict() == Counter(name for name, _ in nodes)
    assert table["as_sink"][table["as_sink"] > 0].to_dict() == sinks and 0 < sinks.total() < len(nodes)


@pytest.mark.parametrize("by", [None, "genre", lambda graph: {"film": graph["film"].genre}])
def test_the_table_goes_by_node_type(by):
    nodes = [
        (f"film {node % 2}" if by and kind == "film" else kind, scores.max() > 0.3)
        for graph in GRAPHS
        for (kind, node), scores in dense_scores(graph).items()
    ]
    assert_counts(hw.sink_tokens(NET, GRAPHS, by=by, threshold=0.3, batch_size=3, progress=False), nodes)


@pytest.mark.parametrize("by", ["degree", "year", lambda graph: graph["film"].genre])
def test_what_does_not_split_node_types_is_refused(by):
    with pytest.raises(hw.InputError, match="node types user, film"):
        hw.sink_tokens(NET, GRAPHS, by=by, progress=False)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_graph_token_has_a_type_of_its_own_and_is_no_hub(is_first):
    model, graphs = Graphormer(Adapted, is_first).eval(), random_graphs(9, 6, 12)
    degrees = [graph.edge_index[0].bincount().tolist() for graph in graphs]
    peaks = [torch.cat([one.A.mean(1) for one in model.dense(graph)[1]]).amax(0) for graph in graphs]
    nodes = [
        pair
        for own, peak in zip(degrees, peaks, strict=True)
        for pair in zip(["added", *own], peak > 0.15, strict=True)
    ]
    for by in (None, lambda graph: graph.edge_index[0].bincount()):
        assert_counts(hw.sink_tokens(model, graphs, by=by, threshold=0.15, progress=False), nodes)
    result = hw.sink_ablation(
        model,
        graphs,
        metric=lambda y, _: y,
        target="virtual",
        controls="degree",
        modes="drop",
        progress=False,
    )
    expected = [
        model.dense(graph, torch.arange(len(own) + 1) == 1 + own.index(max(own)))[0]
        for graph, own in zip(graphs, degrees, strict=True)
    ]
    np.testing.assert_allclose(result.per_input("degree")[:, 0], expected, rtol=1e-4, atol=1e-5)
