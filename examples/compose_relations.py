"""Does cross-head routing help attention compose relations along chains longer than it was trained on?

Each edge of a chain is one of the six permutations of three things, and its reverse is the inverse. Every
node must name the product of the permutations between the marked first node and itself.
"""

import argparse
from contextlib import nullcontext
from functools import partial
from itertools import permutations

import torch
from common import arguments
from graph_training import over_seeds, train
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GATv2Conv, TransformerConv

import headwalk as hw

GROUP = list(permutations(range(3)))
PRODUCT = torch.tensor([[GROUP.index(tuple(b[i] for i in a)) for b in GROUP] for a in GROUP])
INVERSE = (PRODUCT == 0).nonzero()[:, 1]
WIDTH, HEADS, TRAINED_UP_TO, TESTED = 32, 4, 3, (3, 4, 6)


def chain(length: int) -> Data:
    steps, answers = torch.randint(6, (length,)), [torch.tensor(0)]
    for step in steps:
        answers.append(PRODUCT[answers[-1], step])
    forward, types = (
        torch.stack([torch.arange(length), torch.arange(1, length + 1)]),
        torch.cat([steps, 6 + INVERSE[steps]]),
    )
    return Data(
        (torch.arange(length + 1) == 0).long(),
        torch.cat([forward, forward.flip(0)], 1),
        one_hot(types, 12).float(),
        torch.stack(answers),
        edge_type=types,
    )


class Composer(nn.Module):
    """One layer, applied once for each hop. The copies share their weights, so that any length can be run."""

    def __init__(self, kind: type) -> None:
        super().__init__()
        self.embed, self.head, self.norm = nn.Embedding(2, WIDTH), nn.Linear(WIDTH, 6), nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(
            kind(WIDTH, WIDTH // HEADS, HEADS, edge_dim=12) for _ in range(max(TESTED))
        )
        tie(self.layers)

    def forward(self, graphs: Data) -> torch.Tensor:
        x = self.embed(graphs.x)
        for layer in self.layers:
            x = self.norm(x + layer(x, graphs.edge_index, graphs.edge_attr).relu())
        return self.head(x)


def tie(modules: list[nn.Module]) -> None:
    for module in modules[1:]:
        for name, parameter in modules[0].named_parameters():
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, parameter)


def trial(options: argparse.Namespace, condition: str, seed: int) -> dict:
    model = Composer(GATv2Conv if condition.startswith("GATv2") else TransformerConv)
    routing = hw.CrossHeadRouting(model) if condition.endswith("routed") else None
    if routing is not None:
        tie(list(routing.gates.values()))
    graphs, figures = [chain(1 + n % TRAINED_UP_TO) for n in range(1280)], {}
    with nullcontext() if routing is None else hw.intervene(model, routing):
        train(
            [model, *[routing] * (routing is not None)],
            graphs,
            lambda batch: cross_entropy(model(batch), batch.y),
            options.epochs,
            64,
            1e-2,
        )
        for length in TESTED:
            unseen = Batch.from_data_list([chain(length) for _ in range(500)])
            figures[f"accuracy at hop {length}"] = (
                (model(unseen).argmax(1) == unseen.y)[unseen.ptr[1:] - 1].float().mean().item()
            )
    if routing is not None:
        routes = routing.routes(model, graphs[:300], edge_types=12, progress=False)["mean_route_by_type"]
        along, back = (
            routes.isel(edge_type=types).drop_vars("edge_type")
            for types in (list(range(6)), (6 + INVERSE).tolist())
        )
        figures["asymmetry, an edge against its reverse"] = (
            hw.route_asymmetry(along, back).where(routes["receiver"] != routes["source"]).mean().item()
        )
    return figures


if __name__ == "__main__":
    options = arguments(__doc__, epochs=50, seeds=3)
    over_seeds(
        partial(trial, options),
        ["GATv2", "GATv2, routed", "TransformerConv", "TransformerConv, routed"],
        options.seeds,
    )
