"""Heterogeneous networks as PyG's guides write them, and each relation's layer in dense float64."""

import copy

import torch
from reference import DenseLayer
from torch import nn
from torch.nn.functional import leaky_relu
from torch_geometric.data import HeteroData
from torch_geometric.nn import GATConv, GATv2Conv, HeteroConv, TransformerConv, to_hetero

WIDTH, HEADS, SIZE = 6, 2, 3
RELATIONS = [("user", "rates", "film"), ("film", "rated_by", "user"), ("user", "follows", "user")]
CONVS = {
    "gat": lambda: GATConv((WIDTH, WIDTH), SIZE, HEADS, add_self_loops=False),
    "gatv2": lambda: GATv2Conv((WIDTH, WIDTH), SIZE, HEADS, add_self_loops=False),
    "transformer": lambda: TransformerConv((WIDTH, WIDTH), SIZE, HEADS),
}


class ByRelation(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.layers = nn.ModuleList(
            HeteroConv({relation: conv() for relation in RELATIONS}) for _ in range(2)
        )

    def forward(self, x_dict, edge_index_dict, batch_dict=None):
        for layer in self.layers:
            x_dict = {kind: x.tanh() for kind, x in layer(x_dict, edge_index_dict).items()}
        return x_dict


class Plain(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.first, self.second = conv(), conv()

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index).tanh()


def network(kind, style="HeteroConv"):
    torch.manual_seed(0)
    if style == "HeteroConv":
        net = ByRelation(CONVS[kind])
    else:
        net = to_hetero(Plain(CONVS[kind]), (["user", "film"], RELATIONS))
    for parameter in net.parameters():
        parameter.data += 0.4 * torch.randn_like(parameter)
    return net.eval()


def hetero_graph(users, films, density=0.5):
    torch.manual_seed(100 * users + films)
    graph, counts = HeteroData(), {"user": users, "film": films}
    for kind, count in counts.items():
        graph[kind].x = torch.randn(count, WIDTH)
    for relation in RELATIONS:
        linked = torch.rand(counts[relation[0]], counts[relation[2]]) < density
        graph[relation].edge_index = linked.nonzero().T
    return graph


def dense_relation(conv, sending, receiving, edge_index, on_scores=None, on_pattern=None, gate=None):
    """The layer's result, and its record. `gate` is a routing's weight, bias and strength."""
    split = lambda x: x.unflatten(-1, (HEADS, SIZE))  # noqa: E731
    if isinstance(conv, GATv2Conv):
        value = conv.lin_l
        total = split(conv.lin_r(receiving))[:, None] + split(value(sending))
        scores, descriptor = (leaky_relu(total, 0.2) * conv.att).sum(-1), total.flatten(2)
    else:
        is_gat = isinstance(conv, GATConv)
        value = conv.lin_src if is_gat else conv.lin_value
        q = split((conv.lin_dst if is_gat else conv.lin_query)(receiving))[:, None]
        k = split((value if is_gat else conv.lin_key)(sending))[None]
        descriptor = torch.cat([part.flatten(2) for part in torch.broadcast_tensors(q, k)], -1)
        scores = (q * conv.att_dst + k * conv.att_src).sum(-1) if is_gat else (q * k).sum(-1)
        scores = leaky_relu(scores, 0.2) if is_gat else scores / SIZE**0.5
    linked = torch.zeros(len(receiving), len(sending), dtype=torch.bool)
    linked[edge_index[1], edge_index[0]] = True
    scores = scores.permute(2, 0, 1).masked_fill(~linked, -torch.inf)
    A = (scores if on_scores is None else on_scores(scores)).softmax(-1).nan_to_num()
    A, v = A if on_pattern is None else on_pattern(A), split(value(sending))
    z = torch.einsum("hij,jhk->ihk", A, v)
    if gate is not None:
        omega = (descriptor @ gate[0].double().T + gate[1]).tanh().unflatten(-1, (HEADS, HEADS))
        z = z + gate[2] * torch.einsum("rij,ijrs,jsk->irk", A, omega * (1 - torch.eye(HEADS)), v)
    output = z.flatten(1) + getattr(conv, "bias", 0)
    b_V = torch.zeros(HEADS, SIZE).double() if value.bias is None else split(value.bias)
    V, U = split(value.weight.T).transpose(0, 1), torch.eye(WIDTH).double().view(HEADS, SIZE, WIDTH)
    record = DenseLayer(
        A, sending, V, U, b_V, output, receiving, is_cross=sending is not receiving, mask=linked
    )
    return output + (conv.lin_skip(receiving) if hasattr(conv, "lin_skip") else 0), record


@torch.no_grad()
def dense_run(net, graph, options=lambda layer, relation: {}, on_state=lambda layer, kind, x: x):
    """Each type's result, and the six layers' records."""
    convs = [
        m
        for m in copy.deepcopy(net).double().requires_grad_(False).modules()
        if isinstance(m, GATConv | GATv2Conv | TransformerConv)
    ]
    x, records = {kind: state.double() for kind, state in graph.x_dict.items()}, []
    for _ in range(2):
        results = dict.fromkeys(x, 0)
        for relation in RELATIONS:
            layer = len(records)
            own = {kind: on_state(layer, kind, state.clone()) for kind, state in x.items()}
            states = own[relation[0]], own[relation[2]]
            result, record = dense_relation(
                convs[layer], *states, graph[relation].edge_index, **options(layer, relation)
            )
            results[relation[2]] += result
            records.append(record)
        x = {kind: result.tanh() for kind, result in results.items()}
    return x, records
