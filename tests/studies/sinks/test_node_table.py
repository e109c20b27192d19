"""`sink_tokens` on graphs, against counts from dense float64 attention."""

import pandas as pd
import pytest
import torch
from graph_models import WIDTH, Net, dense_run, random_graphs
from models import tiny, token_lists

import headwalk as hw

GRAPHS = random_graphs(9, 6, 12, 7)
for graph in GRAPHS:
    graph.atom = graph.x[:, :3].argmax(1)
    graph.one_hot = torch.eye(4)[graph.atom]
    graph.symbol = ["CNO"[atom] for atom in graph.atom]
    graph.column = graph.atom[:, None].float()


def dense_table(net, types_of, threshold, layers):
    rows = []
    for graph in GRAPHS:
        records = dense_run(net, graph)[1]
        passed = torch.cat([records[layer].A.mean(1) for layer in layers]) > threshold
        chance = passed.any(0).double().mean().item()
        rows += [
            (name, 1, int(heads.any()), heads.double().mean().item(), chance)
            for name, heads in zip(types_of(graph), passed.T, strict=True)
        ]
    table = pd.DataFrame(rows, columns=["type", "occurrences", "as_sink", "head_share", "expected"])
    table = table.groupby("type").sum()
    return table.assign(
        head_share=table.head_share / table.occurrences,
        node_share=table.occurrences / len(rows),
        enrichment=table.as_sink / table.expected,
    )


@pytest.mark.parametrize("kind", ["gps", "gatv2"])
@pytest.mark.parametrize(
    ("by", "types_of"),
    [
        (None, lambda graph: graph.edge_index[0].bincount().tolist()),
        ("one_hot", lambda graph: graph.atom.tolist()),
        ("column", lambda graph: graph.atom.tolist()),
        ("symbol", lambda graph: graph.symbol),
        (
            lambda graph: graph.x[:, 0] > graph.x[:, 0].mean(),
            lambda graph: (graph.x[:, 0] > graph.x[:, 0].mean()).tolist(),
        ),
    ],
)
def test_the_table_by_type_matches_dense_counts(kind, by, types_of):
    net = Net(kind)
    for size, layers in ((3, [0, 1]), (1, [1])):
        table = hw.sink_tokens(
            net, GRAPHS, by=by, threshold=0.2, layers=layers, batch_size=size, progress=False
        )
        expected = dense_table(net, types_of, 0.2, layers)
        assert 0 < table.as_sink.sum() < 34 and table.attrs["inputs"] == 4
        assert (table.head_share * table.occurrences).round(9).is_monotonic_decreasing
        pd.testing.assert_frame_equal(table.set_index("type"), expected, check_like=True)


def test_types_that_are_never_sinks_are_listed():
    table = hw.sink_tokens(Net("gps"), GRAPHS, by="atom", threshold=0.9999, progress=False)
    assert table.type.tolist() == [0, 1, 2] and not table.as_sink.any() and table.enrichment.isna().all()


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("x", f"{WIDTH} columns that are not one-hot"),
        ("element", "one of the graphs' fields .*atom"),
        ("edge_attr", "not a type for each of a graph's 9 nodes"),
        (lambda graph: graph.x[:, 0], "not whole"),
    ],
)
def test_what_is_no_type_is_refused(by, message):
    with pytest.raises(hw.InputError, match=message):
        hw.sink_tokens(Net("gps"), GRAPHS, by=by, progress=False)


def test_by_is_refused_on_text():
    with pytest.raises(hw.InputError, match="not graphs"):
        hw.sink_tokens(tiny("gpt2"), token_lists(9), by="degree", progress=False)
