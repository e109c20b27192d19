"""Graph models as people write them: a graph token of their own, their own edge softmax, and masks over nodes."""

import copy

import numpy as np
import pytest
import reference
import torch
from edit_cases import spec
from edit_reference import assert_close
from graph_models import HEADS, SIZE, WIDTH, Net, Projected, dense_run, random_graphs
from models import attachments
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.nn import HGTConv
from torch_geometric.utils import scatter, softmax, to_dense_adj, to_dense_batch

import headwalk as hw

GRAPHS = random_graphs(9, 6, 12)
BATCH = Batch.from_data_list(GRAPHS)
KEYS = [key for key in reference.SINKS if not key.startswith("first")] + reference.WALK
pytestmark = pytest.mark.filterwarnings("ignore:.*(was skipped|of its own nodes)")


class Written(Projected):
    def forward(self, x, real):
        q, k, v = (part.transpose(1, 2) for part in self.split(x))
        pattern = (q @ k.mT).masked_fill(~real[:, None, None], -torch.inf).softmax(-1)
        return self.o((pattern @ v).transpose(1, 2).flatten(2))


class Adapted(Projected):
    def __init__(self):
        super().__init__()
        self.attend = hw.DenseAttention(HEADS, SIZE, value=self.v, output=self.o)

    def forward(self, x, real):
        q, k, v = self.split(x)
        return self.o(self.attend(torch.einsum("bihk,bjhk->bhij", q, k), v, real).flatten(2))


class Stock(Projected):
    """The same function, through torch's own layer."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS)
        self.attention.in_proj_weight.data = torch.cat(
            [self.q.weight * SIZE**0.5, self.k.weight, self.v.weight]
        )
        self.attention.in_proj_bias.data = torch.cat([self.q.bias * SIZE**0.5, self.k.bias, self.v.bias])
        self.attention.out_proj.load_state_dict(self.o.state_dict())

    def forward(self, x, real):
        x = x.transpose(0, 1)
        return self.attention(x, x, x, key_padding_mask=~real)[0].transpose(0, 1)


class Biased(Stock):
    """Its padding is folded into the bias."""

    def forward(self, x, real):
        x, bias = x.transpose(0, 1), torch.where(real, 0.0, -1e9)[:, None].expand(-1, real.shape[1], -1)
        return self.attention(x, x, x, attn_mask=bias.repeat_interleave(HEADS, 0))[0].transpose(0, 1)


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.attention = kind()

    def forward(self, x, real):
        return x + self.attention(x, real)


class Graphormer(nn.Module):
    def __init__(self, kind, is_first=True, shift=0.0, padded_to=None):
        super().__init__()
        torch.manual_seed(0)
        self.is_first, self.shift, self.padded_to = is_first, shift, padded_to
        self.token, self.norm = nn.Embedding(1, WIDTH), nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList(Block(kind) for _ in range(2))

    def forward(self, data):
        x, real = to_dense_batch(data.x, data.batch, max_num_nodes=self.padded_to)
        own = self.token.weight.expand(len(x), 1, -1), real.new_ones(len(x), 1)
        x, real = (
            torch.cat(pair if self.is_first else pair[::-1], 1) for pair in zip(own, (x, real), strict=True)
        )
        x = self.norm(x + self.shift)
        for block in self.blocks:
            x = block(x, real)
        return x[:, 0 if self.is_first else -1].sum(1)

    @torch.no_grad()
    def dense(self, graph, dropped=None):
        """The output and the layers. `dropped` marks keys, among the token and then the nodes."""
        model, records = copy.deepcopy(self).double().requires_grad_(False), []
        x = model.norm(torch.cat([model.token.weight, graph.x.double()]) + self.shift)
        for layer in (block.attention for block in model.blocks):
            q, k, v = layer.split(x)
            A = torch.einsum("ihk,jhk->hij", q, k).softmax(-1) * (1 if dropped is None else ~dropped)
            output = layer.o(torch.einsum("hij,jhk->ihk", A, v).flatten(1))
            weights = reference.head_weights(layer.v, slice(None), layer.o, HEADS)
            records.append(reference.DenseLayer(A, x, *weights, output, x))
            x = x + output
        return x[0].sum(), records


def only_token(graph):
    return torch.arange(graph.num_nodes + 1) == 0


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("kind", [Written, Adapted, Stock, Biased])
def test_a_graph_token_is_a_node_and_virtual_finds_it(kind, is_first):
    model = Graphormer(kind, is_first, padded_to=14 if kind is Adapted else None).eval()
    expected = reference.stack_statistics([model.dense(graph)[1] for graph in GRAPHS])
    before = attachments(model)
    for size in (1, None):
        with pytest.warns(hw.HeadwalkWarning, match="adds 1 of its own nodes"):
            report = hw.profile(model, GRAPHS, batch_size=size, per_input=True, progress=False)
        reference.assert_matches(report, expected, KEYS + reference.TRANSPORT + reference.ENERGY)
        result = hw.sink_ablation(
            model,
            GRAPHS,
            metric=lambda y, _: y,
            target="virtual",
            modes="drop",
            batch_size=size,
            progress=False,
        )
        without = [model.dense(graph, only_token(graph))[0] for graph in GRAPHS]
        np.testing.assert_allclose(result.per_input("sink")[:, 0], without, rtol=1e-4)
    assert report.protocol["lengths"]["total"] == 30 and attachments(model) == before
    with hw.intervene(model, hw.Knockout(None, BATCH.x[:, 2] > 0, mode="drop")):
        output = model(BATCH)
    masks = (torch.cat([torch.tensor([False]), graph.x[:, 2] > 0]) for graph in GRAPHS)
    assert_close(
        output, torch.stack([model.dense(g, mask)[0] for g, mask in zip(GRAPHS, masks, strict=True)])
    )


def test_a_later_layer_alone_sees_the_token_and_the_graphs_edges_move_with_it():
    model, graph = Graphormer(Adapted), GRAPHS[1]
    report = hw.profile(
        model, GRAPHS, stats=[hw.Norms(), hw.Bounds()], layers=1, per_input=True, progress=False
    )
    u, linked = model.dense(graph)[1][1].residual, to_dense_adj(graph.edge_index)[0]
    energy = (torch.cdist(u[1:], u[1:]).square() * linked).sum() / (2 * u.square().sum())
    np.testing.assert_allclose(report.per_input("graph_dirichlet_energy")[1, 0], energy, rtol=1e-4)
    assert (report["orbit_bound"] == 1).all()


def test_a_token_at_an_unknown_end_is_measured_but_not_guessed_at():
    model = Graphormer(Adapted, shift=1.0)
    expected = reference.stack_statistics([model.dense(graph)[1] for graph in GRAPHS])
    reference.assert_matches(hw.profile(model, GRAPHS, progress=False), expected, KEYS)
    with (
        pytest.raises(hw.UnsupportedModelError, match="first or last"),
        hw.intervene(model, hw.AblateSink("virtual")),
    ):
        model(BATCH)
    with hw.intervene(model, hw.AblateSink(hw.each([0, 0, 0]))):
        assert_close(
            model(BATCH), torch.stack([model.dense(graph, only_token(graph))[0] for graph in GRAPHS])
        )


def test_a_last_token_of_zeros_is_told_from_the_padding():
    model = Graphormer(Adapted, is_first=False)
    nn.init.zeros_(model.token.weight)
    with hw.intervene(model, hw.AblateSink("virtual")):
        assert_close(
            model(BATCH), torch.stack([model.dense(graph, only_token(graph))[0] for graph in GRAPHS])
        )


def test_a_token_is_found_where_torchs_encoder_trims_the_padding():
    class Encoded(nn.Module):
        def __init__(self):
            super().__init__()
            self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
            self.encoder = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(WIDTH, HEADS, 8, batch_first=True), 1
            )

        def forward(self, x, batch):
            x, real = to_dense_batch(x, batch, max_num_nodes=15)
            x, real = (
                torch.cat([self.token.expand(len(x), -1, -1), x], 1),
                nn.functional.pad(real, (1, 0), value=True),
            )
            return self.encoder(x, src_key_padding_mask=~real)[:, 0, 0]

    result = hw.sink_ablation(Encoded(), GRAPHS, metric=lambda y, _: y, target="virtual", progress=False)
    assert result["sink_position"].values.tolist() == [0, 0, 0]


@pytest.mark.parametrize("kind", [Adapted, Biased])
def test_a_model_that_attends_to_its_padding_is_refused(kind):
    model = Graphormer(kind)
    for block in model.blocks:
        block.register_forward_pre_hook(lambda module, args: (args[0], torch.ones_like(args[1])))
    with pytest.raises(hw.UnsupportedModelError, match="attend to padding"):
        hw.profile(model, GRAPHS, progress=False)


class OwnSoftmax(Projected):
    def forward(self, x, edge_index):
        q, k, v = self.split(x)
        pattern = softmax(torch.einsum("ehk,ehk->eh", q[edge_index[1]], k[edge_index[0]]), edge_index[1])
        return scatter(torch.einsum("eh,ehk->ehk", pattern, v[edge_index[0]]), edge_index[1])


class OwnExponential(Projected):
    def forward(self, batch):
        (q, k, v), (senders, receivers) = self.split(batch.x), batch.edge_index
        weights = torch.exp((q[receivers] * k[senders]).sum(-1, keepdim=True))
        return scatter(weights * v[senders], receivers) / scatter(weights, receivers)


@pytest.mark.parametrize(
    "make", [OwnSoftmax, OwnExponential, lambda: HGTConv(4, 4, (["a"], [("a", "to", "a")]))]
)
def test_a_layers_own_edge_softmax_is_shown_the_adapter(make):
    with pytest.raises(
        hw.UnsupportedModelError, match=r"own softmax over edges(?s:.*)hw\.EdgeAttention\(heads"
    ):
        hw.profile(nn.Sequential(make()), GRAPHS)


def test_the_adapter_as_that_message_shows_it_keeps_the_layers_result():
    with pytest.raises(hw.UnsupportedModelError) as refusal:
        hw.watch(layer := OwnSoftmax())
    setup, call = (line.strip() for line in str(refusal.value).splitlines()[1:3])

    class Mended(Projected):
        def __init__(self):
            super().__init__()
            exec(setup, {"self": self, "hw": hw, "heads": HEADS, "d_head": SIZE})

        def forward(self, x, edge_index):
            q, k, values = self.split(x)
            scores = (q[edge_index[1]] * k[edge_index[0]]).sum(-1)
            exec(call, names := {"self": self, "scores": scores, "values": values, "edge_index": edge_index})
            return names["z"]

    (mended := Mended()).load_state_dict(layer.state_dict())
    assert_close(mended(BATCH.x, BATCH.edge_index), layer(BATCH.x, BATCH.edge_index))
    np.testing.assert_allclose(hw.profile(mended, GRAPHS, progress=False)["row_mass"], 1, rtol=1e-5)


@pytest.mark.parametrize("kind", ["gatv2", "gps"])
def test_a_mask_over_the_batchs_nodes(kind):
    net, masks = Net(kind), [graph.x[:, 2] > 0 for graph in GRAPHS]
    specs = [[spec("renormalize", keys=mask.nonzero()[:, 0].tolist())] for mask in masks]
    expected = torch.cat([dense_run(net, graph, own)[0] for graph, own in zip(GRAPHS, specs, strict=True)])
    for keys in (BATCH.x[:, 2] > 0, (BATCH.x[:, 2] > 0).numpy(), hw.each(masks)):
        with hw.intervene(net, hw.Knockout(None, keys)):
            assert_close(net(BATCH.x, BATCH.edge_index, BATCH.edge_attr, BATCH.batch), expected)
    for numbers in (torch.cat(masks).long(), torch.cat(masks).float()):
        with (
            pytest.raises(hw.InputError, match="pass values == 1"),
            hw.intervene(net, hw.Knockout(None, numbers)),
        ):
            net(BATCH.x, BATCH.edge_index, BATCH.edge_attr, BATCH.batch)
    with pytest.raises(hw.InputError, match=r"27 entries for 9 nodes.*hw\.each"):
        hw.profile(net, GRAPHS, stats=[hw.Sinks(queries=torch.cat(masks))], batch_size=1, progress=False)
    whole, apart = (
        hw.profile(net, GRAPHS, stats=[hw.Sinks(queries=queries)], batch_size=size, progress=False)
        for queries, size in ((torch.cat(masks), 3), (hw.each(masks), 1))
    )
    reference.assert_same(whole, apart)
