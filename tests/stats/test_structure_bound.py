"""`structure_rules_out` against its definition, on attention whose reach is set by hand."""

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_batch

import headwalk as hw
from headwalk.engine import graphs

# How many hops each head reaches before its scores fall away.
REACH = torch.tensor([0, 1, 2, 3, 4, 99])
SHAPES = [
    nx.path_graph(26),
    nx.cycle_graph(6),
    # Only symmetry bounds the clique's nodes, and only locality the rest.
    nx.disjoint_union(nx.complete_graph(6), nx.path_graph(3)),
    nx.disjoint_union(nx.path_graph(9), nx.path_graph(2)),
    nx.path_graph(1),
]
SHAPES = [nx.convert_node_labels_to_integers(shape) for shape in SHAPES]


def scores_at(hops):
    return -9.0 * (hops[..., None] > REACH)


def hops_of(shape):
    return torch.from_numpy(nx.floyd_warshall_numpy(shape, range(len(shape))))


def as_data(shape):
    ends, n = torch.tensor(list(shape.to_directed().edges), dtype=torch.long).view(-1, 2).T, len(shape)
    pairs = torch.cartesian_prod(torch.arange(n), torch.arange(n)).T
    return Data(
        torch.ones(n, 6), ends, pair_index=pairs, pair_hops=hops_of(shape).flatten()[:, None].tolist()
    )


class Reaching(torch.nn.Module):
    def __init__(self, is_sparse):
        super().__init__()
        self.attend = (hw.EdgeAttention if is_sparse else hw.DenseAttention)(6, 1)

    def forward(self, data):
        hops, pairs = torch.tensor([row for rows in data.pair_hops for row in rows])[:, 0], data.pair_index
        if isinstance(self.attend, hw.EdgeAttention):
            return self.attend(scores_at(hops), data.x[..., None], pairs)
        x, mask = to_dense_batch(data.x, data.batch)
        scores = torch.zeros(*mask.shape, mask.shape[1], 6)
        scores[mask[:, None] & mask[..., None]] = scores_at(hops)
        return self.attend(scores.permute(0, 3, 1, 2), x[..., None], mask)[mask]


def bounds_by_definition(shape, radii):
    """The locality bound as [head, node], and the orbit bound as [node]."""
    hops, n = hops_of(shape), len(shape)
    A = scores_at(hops).double().softmax(1).permute(2, 0, 1)
    local = [((hops <= r).sum(0) + (A * (hops > r)).sum(2) @ (hops > r).double()) / n for r in radii]

    def marked(node):
        nx.set_node_attributes(copy := shape.copy(), {node: True}, "marked")
        return copy

    twins = [
        sum(nx.vf2pp_is_isomorphic(marked(j), marked(k), "marked", False) for k in shape) for j in range(n)
    ]
    return torch.stack(local).amin(0), 1 / torch.tensor(twins).double()


@pytest.fixture(scope="module")
def dense_bounds():
    return [bounds_by_definition(shape, range(4)) for shape in SHAPES]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_each_node_takes_the_better_of_orbit_and_locality_to_radius_3(is_sparse, dense_bounds):
    thresholds = [0.1, 0.15, 0.21, 0.3, 0.36, 0.55, 0.7]
    stats = [hw.Bounds(threshold=threshold, prefix=f"t{n}_") for n, threshold in enumerate(thresholds)]
    expected = torch.stack([torch.minimum(*pair).amax(1) for pair in dense_bounds])
    for size in (1, None):
        report = hw.profile(
            Reaching(is_sparse),
            [*map(as_data, SHAPES)],
            stats=stats,
            batch_size=size,
            per_input=True,
            progress=False,
        )
        for n, threshold in enumerate(thresholds):
            ruled_out = report.per_input(f"t{n}_structure_rules_out")[:, 0]
            np.testing.assert_array_equal(ruled_out, expected <= threshold)
            assert (report.per_input(f"t{n}_any_rules_out")[:, 0] >= ruled_out).all()

    def at(key, threshold, graph, head):
        return report.per_input(f"t{thresholds.index(threshold)}_{key}_rules_out")[graph, 0, head].item()

    # The spread bound does not count, nor does radius 4; and two bounds that fail alone may succeed together.
    assert (at("spread", 0.3, 0, 5), at("structure", 0.3, 0, 5)) == (1, 0)
    assert (at("locality", 0.36, 0, 4), at("structure", 0.36, 0, 4)) == (not is_sparse, 0)
    assert [at(key, 0.55, 2, 1) for key in ("locality", "orbit", "structure")] == [0, 0, 1]
    if is_sparse:
        np.testing.assert_allclose(
            report.per_input("t0_locality_bound")[:, 0],
            [local.amax(1) for local, _ in dense_bounds],
            rtol=1e-5,
        )


def test_a_sparse_layer_keeps_to_radius_1_on_a_large_graph(monkeypatch):
    monkeypatch.setattr(graphs, "_SMALL_GRAPH", 20)
    shapes = [SHAPES[0], SHAPES[3]]
    report = hw.profile(
        Reaching(True), [*map(as_data, shapes)], stats=hw.Bounds(), per_input=True, progress=False
    )
    expected = [
        bounds_by_definition(shape, range(r))[0].amax(1) for shape, r in zip(shapes, (2, 4), strict=True)
    ]
    np.testing.assert_allclose(report.per_input("locality_bound")[:, 0], expected, rtol=1e-5)
