import head_reference
import networkx as nx
import numpy as np
import operator_reference
import pytest
import reference
import torch
import torch_geometric.transforms as T
from edit_cases import CASES, random_routing, spec
from edit_reference import assert_close
from graph_models import HEADS, LAYERS, WIDTH, Net, as_data, dense_run, random_graphs
from hypothesis import given
from hypothesis import strategies as st
from models import attachments
from synthetic import LargestTensor
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GAE, GATConv, GPSConv, TransformerConv

import headwalk as hw
from headwalk.engine import tiles

GRAPHS = random_graphs(9, 6, 12)
SINKS = [key for key in reference.SINKS if not key.startswith("first")]
pytestmark = pytest.mark.filterwarnings("ignore:.*(was skipped|so small|NaN defect)")


def run(net, graphs):
    batch = Batch.from_data_list(graphs)
    return net(batch.x, batch.edge_index, batch.edge_attr, batch.batch)


def keys_of(kind):
    return SINKS + reference.WALK + (reference.TRANSPORT + reference.ENERGY) * (kind != "transformer_edges")


def expected_for(net, graphs, specs=()):
    return reference.stack_statistics(
        [[layer.dense() for layer in dense_run(net, graph, specs)[1]] for graph in graphs]
    )


@pytest.mark.parametrize("kind", LAYERS)
def test_statistics_match_batched_or_not(monkeypatch, kind):
    monkeypatch.setattr(tiles, "EDGES_PER_TILE", 17)
    net = Net(kind)
    expected, before, output = expected_for(net, GRAPHS), attachments(net), run(net, GRAPHS)
    with hw.watch(net, per_input=True) as probe:
        assert torch.equal(run(net, GRAPHS), output)
    reference.assert_matches(probe.report(), expected, keys_of(kind))
    for inputs, size in (
        (GRAPHS, 1),
        (DataLoader(GRAPHS, batch_size=2), None),
        (Batch.from_data_list(GRAPHS), None),
    ):
        report = hw.profile(net, inputs, batch_size=size, per_input=True, progress=False)
        reference.assert_matches(report, expected, keys_of(kind))
    assert set(report.keys()) == {*keys_of(kind), "sink_chance"} and attachments(net) == before
    with pytest.raises(KeyError, match="no first node"):
        report["first_token_score"]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.filterwarnings("ignore:write_from is NaN")
def test_heads_and_spans_match(monkeypatch, kind):
    monkeypatch.setattr(tiles, "EDGES_PER_TILE", 17)
    net, own, has_writes = Net(kind), [[0, 5], [1], [2, 3, 11]], kind != "transformer_edges"
    stats = [
        hw.AttentionTo({"own": hw.each(own)}),
        hw.Received(),
        hw.MaxLogit(),
        *[hw.HeadWrites()] * has_writes,
    ]
    expected = []
    for graph, span in zip(GRAPHS, own, strict=True):
        rows = list(range(graph.num_nodes))
        with torch.no_grad():
            table = [
                {key: part.mean(-1) for key, part in head_reference.span_rows(layer, [span]).items()}
                | head_reference.received(layer.A, layer.scores.isfinite(), rows)
                | head_reference.writes(layer, rows, has_first=False)
                | {"max_logit": layer.scores.amax((1, 2))}
                for layer in dense_run(net, graph, [])[1]
            ]
        expected.append({key: np.array([values[key].numpy() for values in table]) for key in table[0]})
    keys = [key for key in expected[0] if has_writes or not key.startswith(("head_", "write"))]
    for size in (1, None):
        report = hw.profile(net, GRAPHS, stats=stats, batch_size=size, per_input=True, progress=False)
        head_reference.assert_matches(report, expected, keys=keys)


@pytest.mark.parametrize("kind", LAYERS)
def test_edits_match_and_are_described(kind):
    net = Net(kind)
    cases = {
        name: case
        for name, case in CASES.items()
        if kind != "transformer_edges" or not ("rank" in name or "stacked" in name)
    }
    if kind != "own_dense":
        routing, routed = random_routing(net)
        cases["routing"] = [routing], routed
    for name, (edits, specs) in cases.items():
        with hw.intervene(net, *edits), hw.watch(net) as probe:
            output = run(net, GRAPHS)
        assert_close(output, torch.cat([dense_run(net, graph, specs)[0] for graph in GRAPHS]))
        whole = name not in ("routing", "zero heads for a query")
        reference.assert_matches(
            probe.report(), expected_for(net, GRAPHS, specs), keys_of(kind) if whole else SINKS
        )


@pytest.mark.parametrize("kind", ["gat", "gatv2", "transformer_edges", "gps"])
def test_routing_starts_idle_and_passes_gradcheck(kind):
    net = Net(kind).double()
    graphs = [graph.clone().apply(torch.Tensor.double, "x", "edge_attr") for graph in GRAPHS[:2]]
    routing, clean = hw.CrossHeadRouting(net), run(net, graphs)

    def routed(*parameters):
        with hw.intervene(net, routing, hw.Temperature(1)):
            return run(net, graphs)

    assert torch.equal(routed(), clean)
    assert all(g.any() for g in torch.autograd.grad(routed().sum(), list(routing.parameters())))
    routing = random_routing(net)[0]
    assert torch.autograd.gradcheck(routed, tuple(routing.parameters()), fast_mode=True)


def test_routes_by_edge_type(tmp_path):
    net, graph = Net("gatv2"), GRAPHS[0].clone()
    senders, receivers = graph.edge_index
    graph.edge_type = (senders < receivers).long()
    routing, specs = random_routing(net)
    routing.save(tmp_path / "routes")
    report = hw.CrossHeadRouting.load(tmp_path / "routes", net).routes(
        net, [graph], edge_types=2, progress=False
    )
    dense = dense_run(net, graph, specs)[1][1]
    weight = dense.A.permute(1, 2, 0)[..., None]
    means = [
        (weight * dense.omega)[half].sum(0) / weight[half].sum(0)
        for half in (torch.ones(9, 9).triu(1) > 0, torch.ones(9, 9).tril(-1) > 0)
    ]
    by_type = report["mean_route_by_type"].sel(layer=1)
    assert_close(torch.tensor(by_type.values), torch.stack(means))
    assert_close(torch.tensor(report["mean_route"][1].values), (weight * dense.omega).sum(1).mean(0))
    asymmetry = ((means[0] - means[1]).abs() / (means[0].abs() + means[1].abs())).nan_to_num()
    assert_close(torch.tensor(hw.route_asymmetry(by_type[0], by_type[1]).values), asymmetry, rtol=1e-3)
    with hw.intervene(net, routing), hw.capture(net) as captured:
        run(net, [graph])
    assert_close(captured[1].route(receivers[3], senders[3]), dense.omega[receivers[3], senders[3]])


@pytest.mark.parametrize("kind", ["gatv2", "gps", "own_sparse"])
def test_connections_and_further_statistics(kind):
    net = Net(kind)
    with (
        hw.capture(net) as captured,
        hw.watch(net, stats=[hw.Norms(), hw.Laplacian(), hw.Bounds()], per_input=True) as probe,
    ):
        run(net, GRAPHS)
    record, layer, (senders, receivers) = dense_run(net, GRAPHS[1])[1][1], captured[1], GRAPHS[1].edge_index
    dense, field = record.dense(), torch.randn(3, 12, WIDTH)
    dense.residual = record.residual
    assert_close(layer.pattern()[1, :, :6, :6], dense.A)
    assert_close(layer.output()[1, :6], dense.output)
    assert_close(layer.contributions()[1, :6, :6], operator_reference.contributions(dense))
    assert_close(layer.transport(receivers[0], senders[0], batch=1).AB, dense.O[receivers[0], senders[0]])
    assert_close(
        layer.propagator.T(field)[1, :6].flatten(),
        field[1, :6].flatten().double() @ operator_reference.propagator(dense),
    )
    expected = operator_reference.further(dense) | operator_reference.laplacian(dense)
    expected["graph_dirichlet_energy"] = (
        dense.residual[senders] - dense.residual[receivers]
    ).square().sum() / (2 * dense.residual.square().sum())
    del expected["first_token_contribution"]
    for key, value in expected.items():
        np.testing.assert_allclose(probe.report().per_input(key)[1, 1], value, rtol=1e-4, err_msg=key)
    assert layer.energy()[1].sum() == pytest.approx(
        reference.layer_statistics(dense)["connection_energy"], rel=1e-4
    )
    result = hw.compare(net, hw.Temperature(0.5, layers=1), [GRAPHS[1]], progress=False)
    sharper = dense_run(net, GRAPHS[1], [spec("temperature", t=0.5, layers=[1])])[1][1].A
    np.testing.assert_allclose(
        result["walk_distance"], [0, (sharper - dense.A).mean(0).abs().sum() / 12], rtol=1e-4
    )


EVERYTHING = [hw.Sinks(), hw.Walk(), hw.Transport(), hw.Energy(), hw.Norms(), hw.Bounds(), hw.Laplacian()]


@pytest.mark.parametrize("kind", ["gat", "transformer", "gps", "own_dense"])
def test_relabelling_the_nodes_changes_nothing(kind):
    net, graph = Net(kind), GRAPHS[2]
    order, shuffled = torch.randperm(12), torch.randperm(graph.num_edges)
    relabelled = Data(
        graph.x[order], order.argsort()[graph.edge_index][:, shuffled], graph.edge_attr[shuffled]
    )
    reference.assert_same(
        *(hw.profile(net, [one], stats=EVERYTHING, progress=False) for one in (graph, relabelled))
    )


@pytest.mark.parametrize("kind", LAYERS)
def test_cycles_of_identical_nodes_get_uniform_attention(kind):
    cycles = [as_data(nx.cycle_graph(n), identical=True) for n in (5, 8)]
    report = hw.profile(Net(kind), cycles, stats=[hw.Sinks(), hw.Bounds()], per_input=True, progress=False)
    for key in ("sink_score", "orbit_bound"):
        np.testing.assert_allclose(
            report.per_input(key), np.full((2, 2, HEADS), [[[1 / 5]], [[1 / 8]]]), rtol=1e-5
        )
    assert report["orbit_rules_out"].all()
    np.testing.assert_allclose(
        report.by_size("peak_share", [6])["mean"].sel(size_bin=["5", "8"]), 1, rtol=1e-5
    )


def locality_by_definition(A, graph):
    hops, n = dict(nx.all_pairs_shortest_path_length(graph)), len(graph)

    def bound(head, j, radius):
        outside = [i for i in graph if hops[j].get(i, n) > radius]
        return (
            n
            - len(outside)
            + sum(A[head, i, k] for i in outside for k in graph if hops[i].get(k, n) > radius)
        ) / n

    return [
        max(min(float(bound(head, j, radius)) for radius in range(n + 1)) for j in graph)
        for head in range(HEADS)
    ]


@given(
    st.sampled_from(["gat", "gatv2", "gps"]),
    st.integers(1, 8),
    st.floats(0, 0.7),
    st.booleans(),
    st.integers(0, 99),
)
def test_no_bound_is_below_the_true_score(kind, nodes, density, identical, seed):
    shape, net = nx.gnp_random_graph(nodes, density, seed), Net(kind, seed)
    graph = as_data(shape, seed, identical)
    report = hw.profile(
        net, [GRAPHS[0], graph], stats=[hw.Sinks(), hw.Bounds()], per_input=True, progress=False
    )
    score = report.per_input("sink_score")
    for name in ("spread", "locality", "orbit"):
        assert (score <= report.per_input(f"{name}_bound") + 1e-5).all(), name
    is_sink = (score > 0.3 + 1e-5) & (score > 1.5 * report.per_input("sink_chance") + 1e-5)
    assert not (report.per_input("any_rules_out") * is_sink).any()
    np.testing.assert_allclose(
        report.per_input("locality_bound")[1, 0],
        locality_by_definition(dense_run(net, graph)[1][0].A, shape),
        rtol=1e-4,
        atol=1e-6,
    )
    matcher = nx.isomorphism.GraphMatcher(shape, shape)
    if identical and nodes < 7:
        smallest = min(len({mapping[node] for mapping in matcher.isomorphisms_iter()}) for node in shape)
        assert (report.per_input("orbit_bound")[1] == 1 / smallest).all()


def test_the_orbit_bound_is_withheld_from_a_model_that_is_not_equivariant():
    net = Net("gps")
    net.layers[0].register_forward_pre_hook(
        lambda module, args: (args[0] + torch.randn_like(args[0]), *args[1:])
    )
    with pytest.warns(hw.HeadwalkWarning, match="symmetric nodes"):
        report = hw.profile(
            net, [as_data(nx.cycle_graph(6), identical=True)], stats=[hw.Bounds()], progress=False
        )
    assert np.isnan(report["orbit_bound"][0]).all() and not report["orbit_rules_out"][0].any()


@pytest.mark.parametrize("kind", ["gat", "gatv2", "transformer", "gps"])
@pytest.mark.parametrize(
    "shape",
    [
        nx.empty_graph(1),
        nx.empty_graph(3),
        nx.disjoint_union_all([nx.path_graph(3), nx.empty_graph(1), nx.cycle_graph(4)]),
    ],
    ids=["one node", "no edges", "components"],
)
def test_degenerate_graphs_are_right_or_explained(kind, shape):
    net, graph = Net(kind), as_data(shape)
    report = hw.profile(net, [graph], stats=EVERYTHING, progress=False)
    reference.assert_matches(report, expected_for(net, [graph]), keys_of(kind))
    explained = " ".join(report.protocol["notes"])
    for key in report:
        assert (
            np.isfinite(report[key][1]).all()
            or "no edge" in explained
            or ("defect" in key and "NaN defect" in explained)
        ), key


def test_parallel_edges_count_as_one_and_an_edit_shows_in_the_returned_weights():
    conv, graph = TransformerConv(WIDTH, 3, HEADS, edge_dim=2), GRAPHS[1]
    edge_index, features = graph.edge_index.repeat(1, 2)[:, :31], torch.randn(31, 2)
    with hw.intervene(conv, hw.Temperature(0.5)), hw.capture(conv) as captured:
        _, (_, weights) = conv(graph.x, edge_index, features, return_attention_weights=True)
    plain = conv(graph.x, edge_index, features, return_attention_weights=True)[1][1].square()
    assert_close(weights, plain / torch.zeros(6, HEADS).index_add(0, edge_index[1], plain)[edge_index[1]])
    assert_close(captured[0].edges()[1], weights)
    assert_close(
        captured[0].pattern()[0].permute(1, 2, 0),
        torch.zeros(6, 6, HEADS).index_put(tuple(edge_index.flip(0)), weights, accumulate=True),
    )


def test_a_sparse_layer_never_builds_anything_pairwise():
    net, sizes = Net("gatv2"), []
    for nodes in (1000, 2000):
        with LargestTensor() as largest, hw.intervene(net, hw.AblateSink("sink", mode="renormalize")):
            hw.profile(net, [as_data(nx.cycle_graph(nodes))], stats=EVERYTHING, progress=False)
        sizes.append(largest.size)
    assert sizes[1] <= 2.1 * sizes[0] and sizes[1] < 2000**2


def test_experiments_on_graphs_and_a_virtual_node():
    net, graphs = Net("gps"), [T.VirtualNode()(graph.clone()) for graph in GRAPHS]

    def total(output, batch):
        return torch.zeros(batch.num_graphs).index_add(0, batch.batch, output[:, 0])

    result = hw.sink_ablation(net, graphs, metric=total, target="virtual", modes="drop", progress=False)
    expected = [dense_run(net, graph, [spec("drop", keys=[-1])])[0][:, 0].sum() for graph in graphs]
    np.testing.assert_allclose(result.per_input("sink")[:, 0], expected, rtol=1e-4)
    sweep = hw.norm_sweep(net, graphs, target="virtual", factors=[3], layers=0, progress=False)
    scaled = [
        dense_run(net, graph, [spec("residual", token=-1, factor=3, layers=[0])])[1][0].A[..., -1].mean()
        for graph in graphs
    ]
    np.testing.assert_allclose(sweep.per_input("token_score")[:, 0, 0, 0], scaled, rtol=1e-4)
    with pytest.raises(hw.InputError, match="VirtualNode"):
        hw.sink_ablation(net, GRAPHS, metric=total, target="virtual", progress=False)


def test_a_gps_layer_with_local_attention_has_two_sites_and_one_residual():
    layer, batch = GPSConv(WIDTH, GATConv(WIDTH, 3, HEADS), HEADS).eval(), Batch.from_data_list(GRAPHS)
    with hw.intervene(layer, hw.ScaleToken(0, 3.0)), hw.watch(layer) as probe:
        output = layer(batch.x, batch.edge_index, batch.batch)
    batch.x[batch.ptr[:-1]] *= 3
    assert_close(output, layer(batch.x, batch.edge_index, batch.batch))
    assert probe.report().data["module"].values.tolist() == ["conv", "attn"]


def test_what_cannot_be_described_is_refused_or_warned_of():
    graph, batch = GRAPHS[0], Batch.from_data_list(GRAPHS)
    conv = GATConv(WIDTH, 3, HEADS, aggr="max")
    with pytest.raises(hw.UnsupportedModelError, match="another aggr"), hw.watch(conv):
        conv(graph.x, graph.edge_index)
    conv = GATConv(WIDTH, 3, HEADS)
    for block in (hw.watch(conv), hw.intervene(conv, hw.AblateSink())):
        with pytest.raises(hw.InputError, match="no batch vector"), block:
            conv(edge_index=batch.edge_index, x=batch.x)
    with pytest.raises(hw.InputError, match="Pass forward="):
        hw.profile(GAE(conv), GRAPHS)
    reference.assert_same(
        hw.profile(GAE(conv), GRAPHS, forward=lambda m, b: m.encode(b.x, b.edge_index), progress=False),
        hw.profile(conv, GRAPHS, progress=False),
    )
    assert hw.profile(conv, GRAPHS, progress=False).protocol["inputs"] == 3
    with pytest.raises(hw.NotApplicableError, match="not token ids"):
        hw.profile(conv, GRAPHS, stats=[hw.HeadRoles()], progress=False)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_block_that_takes_the_data_object_is_edited_and_the_data_kept(in_place):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = GATConv(WIDTH, 3, HEADS)

        def forward(self, data):
            x = self.conv(data.x, data.edge_index)
            data.x = x if in_place else data.x
            return x

    model, data, scaled = torch.nn.Sequential(Block()), GRAPHS[0].clone(), GRAPHS[0].clone()
    scaled.x[2] *= 3
    with hw.intervene(model, hw.ScaleToken(2, 3.0)):
        output = model(data)
    assert_close(output, model(scaled))
    assert torch.equal(data.x, output if in_place else GRAPHS[0].x)
