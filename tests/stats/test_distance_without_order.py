"""`Distance` across an image's patches, and in a graph's hops."""

import math

import media
import networkx as nx
import numpy as np
import pytest
import reach_reference as dense
import reference
import torch
from graph_models import WIDTH, Net, OwnSparse, as_data, dense_run, random_graphs
from hetero_models import hetero_graph, network
from hypothesis import given
from hypothesis import strategies as st
from models import build, tiny
from synthetic import LargestTensor
from torch import nn
from torch_geometric.utils import to_dense_batch

import headwalk as hw
from headwalk.engine import distances, tiles
from headwalk.record.edge_lists import EdgeList

SHAPES = [nx.path_graph(11), nx.disjoint_union(nx.cycle_graph(5), nx.path_graph(3)), nx.petersen_graph()]
GRAPHS = [as_data(shape, seed) for seed, shape in enumerate(SHAPES)]


def profile(model, inputs, stat=None, **options):
    return hw.profile(model, inputs, stats=[stat or hw.Distance()], per_input=True, progress=False, **options)


def hops_of(shape):
    hops = nx.floyd_warshall_numpy(shape)
    return np.where(np.isinf(hops), np.nan, hops)


@pytest.mark.parametrize("registers", [0, 2])
def test_an_images_distances_are_straight_lines_between_patches(registers):
    model = tiny("vit", "eager", image_size=(12, 20))
    if registers:
        sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, image_size=12, patch_size=4)
        model = build("Dinov2WithRegistersModel", "eager", num_register_tokens=registers, **sizes)
    pixels = torch.randn(2, 3, 12, 20, generator=torch.Generator().manual_seed(0))
    with hw.watch(model, stats=hw.Distance(), per_input=True) as probe:
        patterns = model(pixels, output_attentions=True).attentions
    places = [(math.nan, math.nan)] * (1 + registers) + [
        (row, column) for row in range(3) for column in range(5)
    ]
    table = np.array([[math.dist(a, b) for b in places] for a in places])
    report = probe.report()
    dense.assert_matches(
        report, [[dense.distance(A[n].detach().double(), True, table) for A in patterns] for n in (0, 1)]
    )
    assert "distance_without_first" not in report and " patches, where uniform" in report.findings()[0]


def test_an_image_among_text_is_measured_in_tokens():
    model, processor = media.llava()
    model.set_attn_implementation("eager")
    batch = processor(media.pictures(1), "w4 <image> w7 w8", return_tensors="pt")
    with hw.watch(model, stats=hw.Distance(), per_input=True) as probe:
        patterns = [A[0].detach().double() for A in model(**batch, output_attentions=True).attentions]
    dense.assert_matches(probe.report(), [[dense.distance(A, A > 0) for A in patterns]])


def test_shuffled_patches_are_refused():
    model = build("ViTMAEModel", **media.SIZES, image_size=12, patch_size=4)
    with (
        pytest.raises(hw.NotApplicableError, match="shuffles its patches"),
        hw.watch(model, stats=hw.Distance()),
    ):
        model(torch.randn(1, 3, 12, 12))


@pytest.mark.parametrize("kind", ["gat", "gatv2", "gps", "own_dense"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_graphs_distances_are_hops_between_nodes_that_have_a_path(monkeypatch, kind, is_large):
    if is_large:
        monkeypatch.setattr(distances, "HELD_PAIRS", 10)
        monkeypatch.setattr(tiles, "MAX_CPU_TILE_ROWS", 4)
        monkeypatch.setattr(tiles, "EDGES_PER_TILE", 17)
    net = Net(kind)
    rows, keys = ([1, 6], [0, 2, 3, 7]) if is_large else (None, None)
    report = profile(net, GRAPHS, hw.Distance(queries=rows, keys=keys))
    expected = [
        [
            dense.distance(one.A, one.scores.isfinite(), hops_of(shape), rows, keys)
            for one in dense_run(net, graph)[1]
        ]
        for graph, shape in zip(GRAPHS, SHAPES, strict=True)
    ]
    dense.assert_matches(report, expected)
    assert report.protocol["distance_units"] == {"hops": [0, 1]}


class Rewired(nn.Module):
    """Its layer runs on other edges than the graph's: each node reads itself and some at fixed steps."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = OwnSparse()

    def forward(self, x, edge_index):
        receivers = torch.arange(len(x)).repeat(3)
        senders = (receivers + torch.tensor([0, 1, 3]).repeat_interleave(len(x))) % len(x)
        return self.layer(x, torch.stack([senders, receivers]))


@torch.no_grad()
def test_a_sparse_layers_own_edges_may_span_several_hops():
    model, expected = Rewired(), []
    for graph, shape in zip(GRAPHS, SHAPES, strict=True):
        q, k, _ = (part.double() for part in model.layer.split(graph.x))
        ahead = (torch.arange(len(q)) - torch.arange(len(q))[:, None]) % len(q)
        mask = torch.isin(ahead, torch.tensor([0, 1, 3]))
        A = (torch.einsum("ihk,jhk->hij", q, k).sin() * 3).masked_fill(~mask, -torch.inf).softmax(-1)
        expected.append([dense.distance(A, mask, hops_of(shape))])
    dense.assert_matches(profile(model, GRAPHS, batch_size=1), expected)


def test_a_large_sparse_graph_takes_memory_in_proportion_to_its_edges():
    graph, model = as_data(nx.cycle_graph(6000)), Rewired()
    with LargestTensor() as largest, hw.watch(model, stats=hw.Distance()) as probe:
        model(graph.x, graph.edge_index)
    assert largest.size < 6000 * 1000
    np.testing.assert_allclose(probe.report()["distance_chance"], (0 + 1 + 3) / 3, rtol=1e-6)


@given(
    st.lists(st.tuples(st.integers(1, 150), st.floats(0, 0.05)), min_size=1, max_size=3), st.integers(0, 99)
)
def test_hops_are_shortest_paths_that_ignore_direction(sizes, seed):
    shapes = [nx.gnp_random_graph(nodes, density, seed) for nodes, density in sizes]
    slots = max(map(len, shapes))
    ends = torch.tensor(
        [(n, *edge) for n, shape in enumerate(shapes) for edge in shape.edges], dtype=torch.long
    )
    every = torch.arange(slots)
    hops = distances.Hops(EdgeList(*ends.view(-1, 3).T, slots), every < torch.tensor(sizes)[:, :1])
    found = hops.between(torch.arange(len(shapes))[:, None, None], every[:, None], every)
    for own, shape in zip(found, shapes, strict=True):
        np.testing.assert_array_equal(own[: len(shape), : len(shape)], nx.floyd_warshall_numpy(shape))
        assert own[len(shape) :].isinf().all()


class WithToken(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.token, self.norm = nn.Embedding(1, WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, data):
        x, real = to_dense_batch(data.x, data.batch)
        x = self.norm(torch.cat([self.token.weight.expand(len(x), 1, -1), x], 1))
        padding = nn.functional.pad(~real, (1, 0))
        return self.attention(x, x, x, key_padding_mask=padding, average_attn_weights=False)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*of its own nodes")
def test_a_node_that_the_model_adds_has_no_distance():
    model = WithToken()
    expected = [
        [
            dense.distance(
                model(graph)[1][0].double(), True, np.pad(hops_of(shape), (1, 0), constant_values=np.nan)
            )
        ]
        for graph, shape in zip(GRAPHS, SHAPES, strict=True)
    ]
    dense.assert_matches(profile(model, GRAPHS), expected)


def test_graphs_of_very_different_sizes_give_the_same_together():
    graphs, net = random_graphs(200, *[5] * 30), Net("gatv2")
    reference.assert_same(profile(net, graphs, batch_size=31), profile(net, graphs, batch_size=1))


def test_what_has_no_hops_or_no_order_is_refused():
    with pytest.raises(hw.NotApplicableError, match="no first and last"):
        profile(Net("gps"), GRAPHS, hw.Coverage(4))
    with pytest.raises(hw.NotApplicableError, match="several sets of nodes"):
        profile(network("gat"), [hetero_graph(4, 5)])
    net = Net("own_dense")
    with pytest.raises(hw.NotApplicableError, match="edges are unknown"), hw.watch(net, stats=hw.Distance()):
        net(GRAPHS[0].x, None, None, torch.zeros(11, dtype=torch.long))
