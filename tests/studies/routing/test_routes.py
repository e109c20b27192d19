"""The effective route, and routing on a module that runs several times, against dense float64 values."""

import pytest
import torch
from edit_cases import INPUTS, random_routing, spec
from edit_reference import assert_close, edited_run
from graph_models import HEADS, Net, dense_run, random_graphs
from models import tiny
from torch import nn
from torch_geometric.data import Batch

import headwalk as hw

STRENGTH = 0.7


def typed_graphs():
    graphs = random_graphs(9, 6)
    for graph in graphs:
        graph.edge_type = (graph.edge_index[0] < graph.edge_index[1]).long()
    return graphs


def effective(layer, chosen):
    """The mean of D (I + strength Omega) over the chosen [query, key] pairs."""
    maps = torch.diag_embed(layer.A.permute(1, 2, 0)) @ (torch.eye(len(layer.A)) + STRENGTH * layer.omega)
    return maps[chosen].mean(0)


def values(array):
    return torch.tensor(array.values)


def run(net, graphs):
    batch = Batch.from_data_list(graphs)
    return net(batch.x, batch.edge_index, batch.edge_attr, batch.batch)


@pytest.mark.parametrize("kind", ["gatv2", "transformer_edges", "own_sparse"])
def test_effective_route_and_its_asymmetry_on_graphs(kind):
    net, graphs = Net(kind), typed_graphs()
    routing, specs = random_routing(net, STRENGTH)
    report = routing.routes(net, graphs, edge_types=2, progress=False)
    expected = []
    for graph in graphs:
        layer = dense_run(net, graph, specs)[1][1]
        linked = layer.scores[0].isfinite()
        expected.append(torch.stack([effective(layer, e) for e in (linked, linked.triu(1), linked.tril(-1))]))
    overall, down, up = torch.stack(expected).mean(0)
    by_type = report["effective_route_by_type"].sel(layer=1)
    assert_close(values(report["effective_route"].sel(layer=1)), overall)
    assert_close(values(by_type), torch.stack([down, up]))
    asymmetry = (down - up).abs() / (down.abs() + up.abs())
    assert_close(values(hw.route_asymmetry(by_type[0], by_type[1])), asymmetry, rtol=1e-3)


def test_parallel_edges_count_as_one():
    net, graph = Net("transformer"), typed_graphs()[0]
    doubled = graph.clone()
    doubled.edge_index, doubled.edge_type = graph.edge_index.repeat(1, 2), graph.edge_type.repeat(2)
    routing = random_routing(net)[0]
    once, twice = (routing.routes(net, [each], edge_types=2, progress=False) for each in (graph, doubled))
    for key in ("effective_route", "effective_route_by_type"):
        assert_close(values(twice[key]), values(once[key]))


def test_untrained_routing_shows_attention_alone():
    net, graph = Net("transformer"), typed_graphs()[0]
    report = hw.CrossHeadRouting(net).routes(net, [graph], progress=False)
    assert_close(values(report["effective_route"][0]), torch.eye(HEADS) * graph.num_nodes / graph.num_edges)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_effective_route_on_ragged_texts(family):
    """gpt-oss has a window, and a sink logit that keeps a row's attention below 1."""
    model = tiny(family)
    routing, specs = random_routing(model, STRENGTH)
    report = routing.routes(model, INPUTS, per_input=True, progress=False)
    for number, ids in enumerate(INPUTS):
        expected = [effective(layer, layer.A.sum(0) > 0) for layer in edited_run(model, ids, specs)[1]]
        assert_close(values(report.per_input("effective_route")[number]), torch.stack(expected))


def looped(kind, rounds):
    net = Net(kind)
    net.layers = nn.ModuleList([net.layers[0]] * rounds)
    return net


@pytest.mark.parametrize("kind", ["gatv2", "transformer_edges"])
def test_the_runs_of_a_module_share_its_gate(kind, tmp_path):
    net, graphs = looped(kind, 2), typed_graphs()
    routing = random_routing(net, STRENGTH)[0]
    (gate,) = routing.gates.values()
    routing.save(tmp_path / "routes")
    net.layers.append(net.layers[0])
    specs = [spec("routing", gate=(gate.weight, gate.bias), strength=STRENGTH)]
    expected = torch.cat([dense_run(net, graph, specs, grad=True)[0] for graph in graphs])
    for each in (hw.CrossHeadRouting.load(tmp_path / "routes", net), routing):
        with hw.intervene(net, each):
            output = run(net, graphs)
        assert_close(output.detach(), expected.detach())
    assert_close(*(torch.autograd.grad(result.sum(), gate.weight)[0] for result in (output, expected)))
    layers = dense_run(net, graphs[0], specs)[1]
    assert_close(
        values(routing.routes(net, graphs[:1], progress=False)["effective_route"]),
        torch.stack([effective(layer, layer.scores[0].isfinite()) for layer in layers]),
    )


@pytest.mark.parametrize("layers", [[0], [0, 2]])
def test_named_runs_have_gates_of_their_own(layers, tmp_path):
    net, graphs = looped("gatv2", 3), typed_graphs()
    routing, specs = hw.CrossHeadRouting(net, layers=layers), []
    for layer, gate in routing.gates.items():
        nn.init.normal_(gate.weight, std=0.2)
        specs.append(spec("routing", layers=[int(layer)], gate=(gate.weight, gate.bias), strength=1.0))
    routing.save(tmp_path / "routes")
    with torch.no_grad(), hw.intervene(net, hw.CrossHeadRouting.load(tmp_path / "routes", net)):
        assert_close(run(net, graphs), torch.cat([dense_run(net, graph, specs)[0] for graph in graphs]))


def test_albert_has_one_gate_for_all_its_layers():
    from transformers import AlbertConfig, AlbertModel

    sizes = {"embedding_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = AlbertModel(
        AlbertConfig(vocab_size=9, num_hidden_layers=3, initializer_range=0.5, **sizes)
    ).eval()
    shared, apart = random_routing(model)[0], hw.CrossHeadRouting(model, layers=[0, 1, 2], strength=STRENGTH)
    assert list(shared.gates) == ["0"]
    for gate in apart.gates.values():
        gate.load_state_dict(shared.gates["0"].state_dict())
    ids, outputs = torch.arange(1, 7)[None], []
    for routing in (shared, apart):
        with hw.intervene(model, routing):
            outputs.append(model(ids).last_hidden_state)
    assert torch.equal(*outputs) and not torch.allclose(outputs[0], model(ids).last_hidden_state)
