"""Heterogeneous and bipartite graphs, and sparse adjacency matrices."""

import graph_models
import networkx as nx
import numpy as np
import pytest
import reference
import torch
import torch_geometric.transforms as T
from edit_cases import random_routing
from edit_reference import assert_close
from hetero_models import (
    CONVS,
    HEADS,
    RELATIONS,
    SIZE,
    WIDTH,
    ByRelation,
    dense_relation,
    dense_run,
    hetero_graph,
    network,
)
from hypothesis import example, given
from hypothesis import strategies as st
from models import attachments
from synthetic import LargestTensor
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GATv2Conv, global_add_pool
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

import headwalk as hw

# Both types have 16 nodes in all, so their counts do not tell them apart.
GRAPHS = [hetero_graph(4, 7), hetero_graph(6, 6), hetero_graph(6, 3)]
BATCH = Batch.from_data_list(GRAPHS)
KEYS = [key for key in reference.SINKS if not key.startswith("first")] + reference.WALK + reference.TRANSPORT
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(was skipped|so small|no edge|no sink|Sparse CS|invariant checks)"
)


def run(net, batch=BATCH):
    return net(batch.x_dict, batch.edge_index_dict, batch.batch_dict)


def statistics(records):
    table = [
        reference.layer_statistics(own, records[n - 3] if n > 2 else None) for n, own in enumerate(records)
    ]
    return {key: np.array([row.get(key, np.nan) for row in table]) for key in KEYS + reference.ENERGY}


def expected_for(net, graphs=GRAPHS, **edits):
    rows = [statistics(dense_run(net, graph, **edits)[1]) for graph in graphs]
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def assert_outputs(output, expected):
    for kind, states in output.items():
        assert_close(states, torch.cat([own[kind] for own in expected]))


@pytest.mark.parametrize("style", ["HeteroConv", "to_hetero"])
@pytest.mark.parametrize("kind", CONVS)
def test_each_relation_is_a_layer_that_matches_batched_or_not(kind, style):
    net = network(kind, style)
    expected, before = expected_for(net), attachments(net)
    for inputs, size in ((GRAPHS, 1), (GRAPHS, None), (DataLoader(GRAPHS, batch_size=2), None)):
        report = hw.profile(net, inputs, batch_size=size, per_input=True, progress=False)
        reference.assert_matches(report, expected)
    assert report.protocol["lengths"] == {"min": 9, "max": 12, "total": 32}
    assert "cross-attention" in str(report.protocol["skipped"]) and "rates" in str(
        report.data["module"][3].item()
    )
    assert "Layers [1, 4] send from film to user nodes." in str(report)
    arguments = GRAPHS[1].x_dict, GRAPHS[1].edge_index_dict
    with hw.watch(net) as probe:
        output = net(*arguments)
    reference.assert_matches(probe.report(), {key: rows[1:2] for key, rows in expected.items()})
    assert (
        all(torch.equal(output[kind], x) for kind, x in net(*arguments).items())
        and attachments(net) == before
    )


def test_a_watched_batch_needs_its_batch_vectors():
    net = network("gatv2")
    with hw.watch(net, per_input=True) as probe:
        run(net)
    reference.assert_matches(probe.report(), expected_for(net))
    with pytest.raises(hw.InputError, match="parameter named batch_dict"), hw.watch(net):
        net(BATCH.x_dict, BATCH.edge_index_dict)


@example(2, 0, 0.5)
@example(1, 3, 0.0)
@given(st.integers(1, 4), st.integers(0, 4), st.floats(0, 1))
def test_small_and_empty_node_sets_do_not_depend_on_the_batch(users, films, density):
    net, graph = network("transformer"), hetero_graph(users, films, density)
    alone = hw.profile(net, [graph], progress=False)
    together = hw.profile(net, [GRAPHS[0], graph], per_input=True, progress=False)
    for key in alone:
        np.testing.assert_allclose(alone[key], together.per_input(key)[1], rtol=1e-4, atol=1e-6, err_msg=key)
    assert np.isnan(alone["sink_score"][0]).all() == (films == 0)


class Halved(hw.Edit):
    def pattern(self, pattern, tile):
        return pattern * torch.where(tile.key_positions == 2, 0.5, 1)[:, None, None]


def column(index, factor):
    return lambda A: A * torch.where(torch.arange(A.shape[2]) == index, factor, 1.0)


def without(index):
    def narrowed(scores):
        rest = scores.masked_fill(torch.arange(scores.shape[2]) == index, -torch.inf)
        return torch.where(rest.isfinite().any(-1, keepdim=True), rest, scores)

    return narrowed


def scaled_film(layer, kind, x):
    x[1] *= 3 if kind == "film" and layer < 3 else 1
    return x


EDITS = {
    "a film dropped": (
        hw.AblateSink({"film": 2}),
        {"options": lambda n, relation: {"on_pattern": column(2, 0.0)} if relation[0] == "film" else {}},
    ),
    "a position in one layer": (
        hw.Knockout(None, 1, layers=3),
        {"options": lambda n, relation: {"on_scores": without(1)} if n == 3 else {}},
    ),
    "each layer's sink": (
        hw.AblateSink("sink"),
        {"options": lambda n, relation: {"on_pattern": lambda A: column(A.mean((0, 1)).argmax(), 0.0)(A)}},
    ),
    "temperature": (hw.Temperature(0.5), {"options": lambda n, relation: {"on_scores": lambda s: s / 0.5}}),
    "a user's edit": (Halved(), {"options": lambda n, relation: {"on_pattern": column(2, 0.5)}}),
    "residual": (hw.ScaleToken({"film": 1}, 3.0, layers=[0, 1, 2]), {"on_state": scaled_film}),
    "x": (hw.ScaleToken({"film": 1}, 3.0, layers=[0, 1], site="attention_input"), {"on_state": scaled_film}),
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("kind", ["gat", "transformer"])
def test_edits_match_and_are_described(kind, name):
    net, (edit, dense) = network(kind), EDITS[name]
    with hw.intervene(net, edit), hw.watch(net) as probe:
        output = run(net)
    assert_outputs(output, [dense_run(net, graph, **dense)[0] for graph in GRAPHS])
    reference.assert_matches(probe.report(), expected_for(net, **dense))


@pytest.mark.parametrize("style", ["HeteroConv", "to_hetero"])
@pytest.mark.parametrize("kind", CONVS)
def test_routing_starts_idle_trains_and_matches(kind, style, tmp_path):
    net, graph = network(kind, style), GRAPHS[0]
    routing, clean = hw.CrossHeadRouting(net), net(graph.x_dict, graph.edge_index_dict)
    with hw.intervene(net, routing):
        output = net(graph.x_dict, graph.edge_index_dict)
    assert all(torch.equal(output[name], clean[name]) for name in clean)
    assert all(
        g.any() for g in torch.autograd.grad(sum(x.sum() for x in output.values()), routing.parameters())
    )
    random_routing(net)[0].save(tmp_path / "routes")
    routing = hw.CrossHeadRouting.load(tmp_path / "routes", net)
    gates = [(gate.weight, gate.bias, routing.strength) for gate in routing.gates.values()]
    with hw.intervene(net, routing):
        output = net(graph.x_dict, graph.edge_index_dict)
    assert_outputs(output, [dense_run(net, graph, lambda n, relation: {"gate": gates[n]})[0]])
    assert routing.routes(net, GRAPHS, progress=False)["mean_route"].shape == (6, HEADS, HEADS)


def test_a_capture_is_indexed_by_each_types_own_numbers_and_saves(tmp_path):
    net = network("gatv2")
    with hw.capture(net) as captured:
        run(net)
    captured.save(tmp_path / "run")
    dense, (user, film) = dense_run(net, GRAPHS[2])[1][3], GRAPHS[2][RELATIONS[0]].edge_index[:, -1]
    for layer in (captured[3], hw.load_capture(tmp_path / "run")[3]):
        assert_close(layer.pattern()[2, :, :3, :6], dense.A)
        assert_close(layer.select(batch=2).output()[0, :3], dense.output)
        assert_close(layer.transport(film, user, batch=2).AB, dense.O[film, user])
        assert_close(layer.residual[2, :3], dense.residual)
        assert_close(layer.x[2, :6], dense.x)


def test_masks_and_spans_choose_nodes_by_type():
    net, liked = network("gat"), [graph["film"].x[:, 0] > 0 for graph in GRAPHS]
    expected = [
        dense_run(net, g)[1][1].A[..., mask].sum(-1).mean(-1) for g, mask in zip(GRAPHS, liked, strict=True)
    ]
    for span, size in (({"film": torch.cat(liked)}, None), (hw.each([{"film": mask} for mask in liked]), 2)):
        stats = [hw.AttentionTo({"liked": span})]
        report = hw.profile(net, GRAPHS, stats=stats, batch_size=size, per_input=True, progress=False)
        found = report.per_input("attention_to").squeeze("span")
        np.testing.assert_allclose(found.sel(layer=1), np.stack(expected), rtol=1e-4)
        assert found.sel(layer=0).isnull().all()
    with hw.intervene(net, hw.Knockout(None, liked[0], mode="drop")):
        output = net(GRAPHS[0].x_dict, GRAPHS[0].edge_index_dict)
    dropped = lambda n, relation: {"on_pattern": lambda A: A * ~liked[0]} if relation[0] == "film" else {}  # noqa: E731
    assert_outputs(output, [dense_run(net, GRAPHS[0], dropped)[0]])
    for keys, message in ((torch.cat(liked), "Name the type"), ({"movie": 0}, "no type 'movie'")):
        with pytest.raises(hw.InputError, match=message), hw.intervene(net, hw.Knockout(None, keys)):
            run(net)


def test_a_relation_that_a_graph_lacks_is_named():
    net, graph = network("gat"), GRAPHS[0].clone()
    del graph[RELATIONS[2]]
    with pytest.warns(hw.HeadwalkWarning, match=r"Layers \[2, 5\] never ran"):
        report = hw.profile(net, [graph], progress=False)
    np.testing.assert_allclose(report["entropy"][:2], expected_for(net)["entropy"][0, :2], rtol=1e-4)


def test_lazy_layers_are_measured_on_their_first_call():
    net = ByRelation(lambda: GATConv((-1, -1), SIZE, HEADS, add_self_loops=False))
    routing = hw.CrossHeadRouting(net)
    with hw.intervene(net, routing):
        run(net)
    net = ByRelation(lambda: GATConv((-1, -1), SIZE, HEADS, add_self_loops=False))
    report = hw.profile(net, GRAPHS, per_input=True, progress=False)
    reference.assert_matches(report, expected_for(net))


class Bipartite(Data):
    def __inc__(self, key, value, *args, **kwargs):
        sizes = torch.tensor([[len(self.x_s)], [len(self.x_t)]])
        return sizes if key == "edge_index" else super().__inc__(key, value, *args, **kwargs)


@pytest.mark.parametrize("kind", CONVS)
def test_a_bipartite_layer_on_its_own(kind):
    conv = network(kind).layers[0].convs[RELATIONS[0]]
    pairs = [
        Bipartite(x_s=g["user"].x, x_t=g["film"].x, edge_index=g[RELATIONS[0]].edge_index) for g in GRAPHS
    ]
    expected = {key: rows[:, :1] for key, rows in expected_for(network(kind)).items()}
    reference.assert_matches(hw.profile(conv, pairs, per_input=True, progress=False), expected, KEYS)
    with hw.watch(conv) as probe:
        conv((pairs[1].x_s, pairs[1].x_t), pairs[1].edge_index)
    reference.assert_matches(probe.report(), {key: rows[1:2] for key, rows in expected.items()}, KEYS)


def test_gat_with_no_state_for_its_receivers():
    conv, graph = network("gat").layers[0].convs[RELATIONS[0]], GRAPHS[0]
    x, edge_index = graph["user"].x, graph[RELATIONS[0]].edge_index
    with hw.capture(conv) as captured:
        conv((x, None), edge_index, size=(4, 7))
    assert_close(captured[0].pattern()[0], dense_relation(conv, x, torch.zeros(7, WIDTH), edge_index)[1].A)


def test_sampled_layers_that_write_to_only_the_first_nodes():
    class Sampled(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(CONVS["gatv2"]() for _ in range(2))

        def forward(self, x, edge_index):
            for conv, size in zip(self.convs, (5, 2), strict=True):
                x = conv((x, x[:size]), edge_index[:, (edge_index[1] < size) & (edge_index[0] < len(x))])
            return x

    model, x, edge_index = Sampled(), torch.randn(9, WIDTH), torch.ones(9, 9).triu().nonzero().T.flip(0)
    with pytest.warns(hw.HeadwalkWarning, match="rows of its own states"), hw.capture(model) as captured:
        model(x, edge_index)
    hidden, _ = dense_relation(model.convs[0], x, x[:5], edge_index[:, edge_index[1] < 5])
    edges = edge_index[:, (edge_index[1] < 2) & (edge_index[0] < 5)]
    assert_close(captured[1].pattern()[0], dense_relation(model.convs[1], hidden, hidden[:2], edges)[1].A)


def test_the_adapter_takes_two_node_sets():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.v, self.o = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
            self.attend = hw.EdgeAttention(HEADS, SIZE, value=self.v, output=self.o)

        def forward(self, x, edge_index):
            sending, receiving = x if isinstance(x, tuple) else (x, x)
            scores = (sending[edge_index[0]] * receiving[edge_index[1]]).view(-1, HEADS, SIZE).sum(-1)
            count = None if sending is receiving else len(receiving)
            z = self.attend(scores, self.v(sending).view(-1, HEADS, SIZE), edge_index, receivers=count)
            return self.o(z.flatten(1))

    net, graph = ByRelation(Own), GRAPHS[2]
    with hw.capture(net) as captured:
        run(net)
    users, films = (graph[kind].x.double().view(-1, HEADS, SIZE) for kind in ("user", "film"))
    linked = torch.zeros(3, 6).index_put(tuple(graph[RELATIONS[0]].edge_index.flip(0)), torch.tensor(1.0))
    A = (torch.einsum("ihk,jhk->hij", films, users) + linked.log()).softmax(-1).nan_to_num()
    assert_close(captured[0].pattern()[2, :, :3, :6], A)
    own = net.layers[0].convs[RELATIONS[0]](
        (graph["user"].x, graph["film"].x), graph[RELATIONS[0]].edge_index
    )
    assert_close(captured[0].output()[2, :3], own)


def test_an_adapter_in_a_loop_over_relations_is_a_layer_for_each():
    class Looped(nn.Module):
        def __init__(self):
            super().__init__()
            self.v, self.o = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
            self.attend = hw.EdgeAttention(HEADS, SIZE, value=self.v, output=self.o)

        def along(self, x_dict, relation, edge_index):
            sending, receiving = x_dict[relation[0]], x_dict[relation[2]]
            count = None if sending is receiving else len(receiving)
            values = self.v(sending).view(-1, HEADS, SIZE)
            return self.o(
                self.attend(sending[edge_index[0], :HEADS], values, edge_index, receivers=count).flatten(1)
            )

        def forward(self, x_dict, edge_index_dict, batch_dict=None):
            return [self.along(x_dict, *item) for item in edge_index_dict.items()]

    model, graph = Looped(), GRAPHS[0]
    with hw.capture(model) as captured:
        outputs = run(model)
    report = hw.profile(model, GRAPHS, per_input=True, progress=False)
    for layer, relation in enumerate(RELATIONS):
        x, count = graph[relation[0]].x.double(), graph[relation[2]].num_nodes
        linked = torch.zeros(count, len(x)).index_put(
            tuple(graph[relation].edge_index.flip(0)), torch.tensor(1.0)
        )
        A = (x.T[:HEADS, None] + linked.log()).softmax(-1).nan_to_num()
        np.testing.assert_allclose(report.per_input("sink_score")[0, layer], A.mean(1).amax(-1), rtol=1e-4)
        assert_close(captured[layer].output()[0, :count], outputs[layer][:count])


def test_a_link_predictor_with_embeddings_is_called_as_pygs_guide_calls_it():
    class Predictor(nn.Module):
        def __init__(self):
            super().__init__()
            self.x = nn.ParameterDict(GRAPHS[0].x_dict)
            self.encoder = network("gat")

        def forward(self, edge_index_dict, edge_label_index):
            z = self.encoder(dict(self.x), edge_index_dict)
            return (z["user"][edge_label_index[0]] * z["film"][edge_label_index[1]]).sum(1)

    graph = GRAPHS[0].clone()
    graph[RELATIONS[0]].edge_label_index = graph[RELATIONS[0]].edge_index[:, :3]
    for store in graph.node_stores:
        store.num_nodes = len(store.pop("x"))
    report = hw.profile(Predictor(), [graph], progress=False)
    reference.assert_matches(report, expected_for(network("gat"), GRAPHS[:1]))


def test_node_sets_that_cannot_be_told_apart_are_refused_for_that_reason():
    class Reversed(nn.Module):
        def __init__(self, **options):
            super().__init__()
            self.conv = GATv2Conv(WIDTH, SIZE, HEADS, **options)

        def forward(self, data):
            return self.conv((data["film"].x, data["user"].x), data[RELATIONS[0]].edge_index.flip(0))

    with pytest.raises(hw.UnsupportedModelError, match="fits several of the batch's types"):
        hw.profile(Reversed(add_self_loops=False), GRAPHS, progress=False)
    assert hw.profile(Reversed(add_self_loops=False), GRAPHS[:2], progress=False).protocol["inputs"] == 2
    with pytest.raises(hw.UnsupportedModelError, match="add_self_loops=False"):
        hw.profile(Reversed(), GRAPHS[:2], progress=False)


def test_cost_follows_the_edges_between_two_large_sets():
    net, sizes = network("gatv2"), []
    for count in (1000, 2000):
        graph, counts = HeteroData(), {"user": count, "film": 2 * count}
        for kind in counts:
            graph[kind].x = torch.randn(counts[kind], WIDTH)
        for relation in RELATIONS:
            graph[relation].edge_index = torch.stack(
                [torch.randint(counts[k], (3 * count,)) for k in relation[::2]]
            )
        edits = hw.AblateSink("sink", mode="renormalize"), Halved(), hw.CrossHeadRouting(net, layers=0)
        for graphs in ([graph], [T.ToSparseTensor()(graph.clone())]):
            with LargestTensor() as largest, hw.intervene(net, *edits):
                hw.profile(net, graphs, progress=False)
            sizes.append(largest.size)
    assert max(sizes[2:]) <= 2.1 * min(sizes[:2]) and max(sizes) < 1000**2


@pytest.mark.parametrize("as_matrix", [to_torch_coo_tensor, to_torch_csr_tensor])
@pytest.mark.parametrize("kind", ["gat_mean", "transformer"])
def test_a_sparse_matrix_gives_what_its_edges_do(kind, as_matrix):
    net = graph_models.Net(kind)
    graph = graph_models.as_data(nx.gnp_random_graph(8, 0.4, seed=1, directed=True))
    matrix, (routing, specs) = as_matrix(graph.edge_index.flip(0), size=(8, 8)), random_routing(net)
    output, records = graph_models.dense_run(net, graph)
    with hw.watch(net) as probe:
        assert_close(net(graph.x, matrix, None), output)
    expected = reference.stack_statistics([[record.dense() for record in records]])
    reference.assert_matches(probe.report(), expected, KEYS + reference.ENERGY)
    with hw.intervene(net, routing):
        assert_close(net(graph.x, matrix, None), graph_models.dense_run(net, graph, specs)[0])


def test_graphs_made_sparse_by_pygs_transform():
    net = network("gat")
    sparse = [T.ToSparseTensor()(graph.clone()) for graph in GRAPHS]
    reference.assert_matches(hw.profile(net, sparse, per_input=True, progress=False), expected_for(net))
    conv, stats = GATConv(12, 3, 4), [hw.Sinks(), hw.Norms(), hw.Bounds()]
    graphs = [Data(graph.x, graph.edge_index) for graph in graph_models.random_graphs(6, 9)]
    sparse = [T.ToSparseTensor()(graph.clone()) for graph in graphs]
    reference.assert_same(*(hw.profile(conv, own, stats=stats, progress=False) for own in (graphs, sparse)))


def test_edge_features_inside_a_matrix_and_the_attention_that_comes_back():
    conv, graph = GATv2Conv(12, 3, 4, edge_dim=2, add_self_loops=False), graph_models.random_graphs(7)[0]
    matrix = to_torch_coo_tensor(graph.edge_index.flip(0), graph.edge_attr, size=(7, 7))
    with hw.intervene(conv, hw.Temperature(0.5)):
        output = conv(graph.x, matrix)
    with hw.intervene(conv, hw.Temperature(0.5)):
        assert_close(output, conv(graph.x, graph.edge_index, graph.edge_attr))
    conv, matrix = GATv2Conv(12, 3, 4), to_torch_coo_tensor(graph.edge_index.flip(0), size=(7, 7))
    with hw.intervene(conv, hw.Temperature(0.5)), hw.capture(conv) as captured:
        _, (returned, _) = conv(graph.x, matrix, return_attention_weights=True)
    assert_close(returned.to_dense().permute(2, 0, 1), captured[0].pattern()[0])


def test_routes_by_edge_type_survive_a_matrixs_sorting():
    conv, graph = GATv2Conv(12, 3, 4), graph_models.random_graphs(7)[0]
    graph = Data(graph.x, graph.edge_index, edge_type=(graph.edge_index[0] < graph.edge_index[1]).long())
    routing = random_routing(conv)[0]
    own, sparse = (
        routing.routes(conv, [one], edge_types=2, progress=False)
        for one in (graph, T.ToSparseTensor()(graph.clone()))
    )
    reference.assert_same(own, sparse)


def total(output, batch):
    return global_add_pool(output["user"], batch["user"].batch).sum(1)


def test_sinks_are_found_by_node_type():
    net = network("gat")
    found = hw.find_sinks(net, GRAPHS, ratio=1.5, layers=1, progress=False)
    layers = [dense_run(net, graph)[1][1] for graph in GRAPHS]
    scores = [layer.A.mean((0, 1)) for layer in layers]
    chances = [(layer.mask / layer.mask.sum(1, keepdim=True).clamp(min=1)).mean(0) for layer in layers]
    passed = [s > 1.5 * chance.clamp(min=s.mean()) for s, chance in zip(scores, chances, strict=True)]
    expected = {(n, "film", j) for n, own in enumerate(passed) for j in own.nonzero()[:, 0].tolist()}
    assert set(found.table[["input", "token", "position"]].itertuples(index=False, name=None)) == expected
    report = hw.profile(net, GRAPHS, stats=[hw.AttentionTo({"found": found})], layers=[0, 1], progress=False)
    share = np.mean([s[own].sum() for s, own in zip(scores, passed, strict=True) if own.any()])
    np.testing.assert_allclose(report["attention_to"].mean(["head", "span"]), [np.nan, share], rtol=1e-4)


def test_an_edges_estimate_and_gradients_reach_across_types():
    net = network("gatv2")
    found = hw.edge_effects(net, GRAPHS, metric=total, mode="drop", layers=4, progress=False)
    top, step = found.edges.iloc[0], 1e-6

    def metric(factor):
        def weakened(A):
            A[top["head"], top["query"], top["key"]] *= factor
            return A

        output = dense_run(
            net, GRAPHS[top["input"]], lambda n, _: {"on_pattern": weakened} if n == 4 else {}
        )[0]
        return output["user"].sum()

    assert top["effect"] == pytest.approx(float(metric(1 - step) - metric(1)) / step, rel=1e-3)
    assert found.protocol["lengths"]["total"] == 32
    with hw.capture(net, grad=True, layers=1) as captured:
        output = run(net)
    captured[1].v.retain_grad()
    output["user"].sum().backward()
    assert captured[1].v.grad[0].abs().sum() > 0 and not captured[1].v.grad[2, :, 3:].any()
