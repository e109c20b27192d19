"""One large graph among many small ones is packed, since padding them all to its size would be quadratic."""

from contextlib import nullcontext

import pytest
import torch
import xarray as xr
from edit_reference import assert_close
from graph_models import Net, random_graphs
from torch_geometric.data import Batch
from torch_geometric.transforms import VirtualNode
from work import Work

import headwalk as hw
from headwalk.hosts.pyg import graph_inputs

SIZES = (6, 30, 5, 13, 7)
NODES = torch.arange(sum(SIZES) + len(SIZES)) % 3 == 0
SLOTS = torch.rand(len(SIZES), max(SIZES) + 1, generator=torch.Generator().manual_seed(0)) < 0.5


def run(model, data):
    return model(data.x, data.edge_index, data.edge_attr, data.batch)


@torch.no_grad()
@pytest.mark.parametrize("edits", [[], [hw.AblateSink(mode="renormalize"), hw.AblateHeads(1)]])
def test_memory_follows_the_nodes(edits):
    model = Net("gatv2")

    def work(size):
        data = Batch.from_data_list(random_graphs(size) + random_graphs(5) * (size // 5))
        with Work() as counted, hw.watch(model), hw.intervene(model, *edits) if edits else nullcontext():
            run(model, data)
        return counted

    work(5)
    small, large = work(200), work(2000)
    assert large.bytes < 10.5 * small.bytes
    assert large.largest < 10.5 * small.largest


def padded_and_packed(monkeypatch, measure):
    padded = measure()
    monkeypatch.setattr(graph_inputs, "_FEW_SLOTS", 0)
    monkeypatch.setattr(graph_inputs, "_MOST_SLOTS_PER_NODE", 0)
    return padded, measure()


def batch(sizes=SIZES):
    return Batch.from_data_list([VirtualNode()(graph) for graph in random_graphs(*sizes)])


@torch.no_grad()
@pytest.mark.parametrize("kind", ["gatv2", "transformer", "own_sparse"])
def test_packing_changes_no_statistic(monkeypatch, kind):
    model, data = Net(kind), batch()
    stats = [hw.Sinks(), hw.Walk(), hw.Energy(), hw.Bounds(), hw.Laplacian(), hw.HeadWrites(), hw.Norms()]
    choices = {"nodes_": NODES, "slots_": SLOTS, "each_": hw.each([0, 1, 2, 3, 4]), "last_": -1}
    stats += [hw.Sinks(prefix=prefix, queries=queries) for prefix, queries in choices.items()]

    def measure():
        with hw.watch(model, stats=stats, per_input=True) as probe:
            run(model, data)
        return probe.report().data

    xr.testing.assert_allclose(*padded_and_packed(monkeypatch, measure), rtol=1e-4, atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["gatv2", "transformer_edges"])
def test_packing_changes_no_edit_and_no_capture(monkeypatch, kind):
    model, data, other = Net(kind), batch(), batch()
    other.x = other.x.flip(1)

    def measure():
        with hw.capture(model) as source:
            run(model, other)
        edits = [
            *(hw.AblateSink(target, heads=0) for target in ("first", "sink", "random", "virtual")),
            hw.Knockout(NODES, SLOTS),
            hw.ScaleAttention(3, -1),
            hw.ScaleToken(1, 2.0),
            *(hw.Patch(source, site, heads=head) for head, site in enumerate(("pattern", "v", "z"), 1)),
        ]
        with hw.capture(model) as edited, hw.intervene(model, *edits):
            return run(model, data), edited[1].pattern()

    for padded, packed in zip(*padded_and_packed(monkeypatch, measure), strict=True):
        assert_close(packed, padded.double())


@torch.no_grad()
def test_packed_graphs_may_give_a_layer_a_pair_of_states(monkeypatch):
    model, data = Net("transformer"), batch()
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda _, args: ((args[0], 2 * args[0]), *args[1:]))

    def measure():
        with hw.watch(model, stats=[hw.Sinks(), hw.Walk()], per_input=True) as probe:
            run(model, data)
        return probe.report().data

    xr.testing.assert_allclose(*padded_and_packed(monkeypatch, measure), rtol=1e-4, atol=1e-5)


def test_an_edge_between_packed_graphs_is_refused():
    model, data = Net("gat_mean"), batch([200] + [5] * 40)
    data.edge_index[0, 0] = data.num_nodes - 1
    with pytest.raises(hw.UnsupportedModelError, match="joins two graphs"), hw.watch(model):
        run(model, data)
