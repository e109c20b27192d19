"""Small graph networks on each kind of layer, and the same networks in dense float64, one graph at a time."""

import copy

import networkx as nx
import torch
from edit_reference import EditedLayer, of_layer
from torch import nn
from torch.nn.functional import leaky_relu
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GATv2Conv, GPSConv, TransformerConv
from torch_geometric.utils import to_dense_batch

import headwalk as hw

WIDTH, HEADS, SIZE = 12, 4, 3


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def split(self, x):
        return (layer(x).unflatten(-1, (HEADS, SIZE)) for layer in (self.q, self.k, self.v))


class OwnDense(Projected):
    def __init__(self):
        super().__init__()
        self.attend = hw.DenseAttention(HEADS, SIZE, value=self.v, output=self.o)

    def forward(self, x, batch):
        x, mask = to_dense_batch(x, batch)
        q, k, v = self.split(x)
        return self.o(self.attend(torch.einsum("bihk,bjhk->bhij", q, k).sin() * 3, v, mask).flatten(2))[mask]


class OwnSparse(Projected):
    def __init__(self):
        super().__init__()
        self.attend = hw.EdgeAttention(HEADS, SIZE, value=self.v, output=self.o, descriptor_size=WIDTH)

    def forward(self, x, edge_index):
        q, k, v = self.split(x)
        products = q[edge_index[1]] * k[edge_index[0]]
        return self.o(
            self.attend(products.sum(-1).sin() * 3, v, edge_index, descriptor=products.flatten(1)).flatten(1)
        )


LAYERS = {
    "gat": lambda: GATConv(WIDTH, SIZE, HEADS, edge_dim=2, add_self_loops=False),
    "gat_mean": lambda: GATConv(WIDTH, WIDTH, HEADS, concat=False),
    "gatv2": lambda: GATv2Conv(WIDTH, SIZE, HEADS, edge_dim=2, fill_value=0.5),
    "transformer": lambda: TransformerConv(WIDTH, SIZE, HEADS, root_weight=False),
    "transformer_edges": lambda: TransformerConv(WIDTH, SIZE, HEADS, edge_dim=2, root_weight=False),
    "gps": lambda: GPSConv(WIDTH, None, HEADS, norm=None),
    "own_dense": OwnDense,
    "own_sparse": OwnSparse,
}


class Net(nn.Module):
    def __init__(self, kind, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.kind, self.layers = kind, nn.ModuleList(LAYERS[kind]() for _ in range(2))
        for parameter in self.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
        self.eval()

    def forward(self, x, edge_index, edge_attr, batch=None):
        for layer in self.layers:
            more = (
                (edge_attr,)
                if getattr(layer, "lin_edge", None) is not None
                else (batch,)
                if self.kind == "gps"
                else ()
            )
            x = (layer(x, batch) if self.kind == "own_dense" else layer(x, edge_index, *more)).tanh()
        return x


def as_data(graph, seed=0, identical=False):
    torch.manual_seed(seed)
    edge_index, draw = (
        torch.tensor(list(graph.to_directed().edges), dtype=torch.long).view(-1, 2).T,
        torch.ones if identical else torch.randn,
    )
    return Data(draw(len(graph), WIDTH), edge_index, draw(edge_index.shape[1], 2))


def random_graphs(*sizes):
    return [as_data(nx.connected_watts_strogatz_graph(n, 4, 0.5, seed=n), n) for n in sizes]


def _heads(x):
    return x.unflatten(-1, (HEADS, -1))


def _dense_parts(kind, layer, x, linked, features):
    """Scores [query, key, head], the value and output maps, the routing descriptor and the edges' own values."""
    n = len(x)
    if getattr(layer, "add_self_loops", False):
        linked, features = linked | torch.eye(n).bool(), features + 0.5 * torch.eye(n)[..., None]
    edge = (
        _heads(features @ layer.lin_edge.weight.T)
        if getattr(layer, "lin_edge", None) is not None
        else torch.zeros(n, n, 1, 1)
    )
    if kind == "gps":
        (W_Q, W_K, W_V), (b_Q, b_K, b_V) = (
            layer.attn.in_proj_weight.chunk(3),
            layer.attn.in_proj_bias.chunk(3),
        )
        scores = (_heads(x @ W_Q.T + b_Q)[:, None] * _heads(x @ W_K.T + b_K)).sum(-1) / SIZE**0.5
        descriptor = torch.cat([scores, x[:, None].expand(n, n, -1), (x @ W_V.T + b_V).expand(n, n, -1)], -1)
        return scores, W_V, b_V, layer.attn.out_proj.weight, layer.attn.out_proj.bias, descriptor, None
    if kind.startswith("own"):
        products = _heads(layer.q(x))[:, None] * _heads(layer.k(x))
        scores = (products.sum(-1).sin() * 3).masked_fill(
            ~linked[..., None] & (kind == "own_sparse"), -torch.inf
        )
        return scores, layer.v.weight, layer.v.bias, layer.o.weight, layer.o.bias, products.flatten(2), None
    if kind == "gatv2":
        value, total = layer.lin_l, _heads(layer.lin_r(x))[:, None] + _heads(layer.lin_l(x)) + edge
        scores, descriptor = (leaky_relu(total, 0.2) * layer.att).sum(-1), total.flatten(2)
    else:
        is_gat = kind.startswith("gat")
        value, query, key = (layer.lin,) * 3 if is_gat else (layer.lin_value, layer.lin_query, layer.lin_key)
        q, k = _heads(query(x))[:, None], _heads(key(x))
        descriptor = torch.cat([q.expand(n, n, -1, -1).flatten(2), (k + edge).flatten(2)], -1)
        if is_gat:
            scores = leaky_relu(
                (q * layer.att_dst + k * layer.att_src + (edge * layer.att_edge if kind == "gat" else 0)).sum(
                    -1
                ),
                0.2,
            )
        else:
            scores = (q * (k + edge)).sum(-1) / SIZE**0.5
    W_O = torch.eye(WIDTH).double() if layer.concat else torch.eye(WIDTH).double().repeat(1, HEADS) / HEADS
    b_V = torch.zeros(len(value.weight)).double() if value.bias is None else value.bias
    own = edge.permute(2, 0, 1, 3) if kind == "transformer_edges" else None
    return (
        scores.masked_fill(~linked[..., None], -torch.inf),
        value.weight,
        b_V,
        W_O,
        getattr(layer, "bias", 0),
        descriptor,
        own,
    )


def dense_run(net, graph, edits=(), grad=False):
    with torch.set_grad_enabled(grad):
        return _dense_run(net, graph, edits, grad)


def _dense_run(net, graph, edits, grad):
    net, x, n = (
        copy.deepcopy(net).double().requires_grad_(False),
        graph.x.double().requires_grad_(grad),
        graph.num_nodes,
    )
    senders, receivers = graph.edge_index
    linked = torch.zeros(n, n).bool().index_put((receivers, senders), torch.tensor(True))
    features, records = (
        torch.zeros(n, n, 2).double().index_put((receivers, senders), graph.edge_attr.double()),
        [],
    )
    for number, layer in enumerate(net.layers):
        mine, states = of_layer(edits, number), []
        for site in ("residual", "attention_input"):
            states.append(x := x.clone())
            for edit in (edit for edit in mine if edit["kind"] == site):
                x[edit["token"], edit.get("dims", slice(None))] *= edit["factor"]
        scores, W_V, b_V, W_O, b_O, descriptor, own = _dense_parts(net.kind, layer, x, linked, features)
        record = EditedLayer(
            mine, _heads(W_V.T).transpose(0, 1), W_O.T.unflatten(0, (HEADS, -1)), _heads(b_V)
        )
        record.x, record.residual, record.scores = x, states[0], scores.permute(2, 0, 1)
        x = record.output = record.steered(
            record.attend(
                record.scores, x @ record.V + record.b_V[:, None], descriptor, edge_values=own
            ).flatten(1)
            @ W_O.T
            + b_O
        )
        if net.kind == "gps":
            x = x + states[0] + layer.mlp(x + states[0])
        x = x.tanh()
        records.append(record)
    return x, records
