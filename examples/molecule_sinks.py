"""Do gated scores form fewer sinks than dot products? Two small graph transformers on molecules."""

import argparse
from functools import partial

import pandas as pd
import torch
from common import arguments, data_path
from graph_layers import GatedAttention
from graph_training import over_seeds, train
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import global_add_pool
from torch_geometric.utils import from_smiles, to_dense_adj

import headwalk as hw

WIDTH, HEADS, LAYERS, STEPS = 32, 4, 4, 8


def molecule(smiles: str, target: float) -> Data:
    """Each pair of atoms carries its bond type and its random-walk probabilities."""
    parsed = from_smiles(smiles)
    count = parsed.num_nodes
    bonds = to_dense_adj(
        parsed.edge_index,
        edge_attr=(parsed.edge_attr[:, :1] == torch.tensor([1, 2, 3, 12])).float(),
        max_num_nodes=count,
    )[0]
    step = torch.nn.functional.normalize(bonds.sum(-1), p=1, dim=1)
    pairs = torch.cat([bonds, torch.stack([step.matrix_power(n) for n in range(STEPS)], -1)], -1)
    return Data(
        parsed.x[:, 0],
        parsed.edge_index,
        parsed.edge_attr[:, :1],
        y=torch.tensor([target]),
        returns=pairs.diagonal().T,
        pair_index=torch.ones(count, count).nonzero().T.flip(0),
        pair_state=pairs.flatten(0, 1),
    )


class Block(nn.Module):
    def __init__(self, gated: bool) -> None:
        super().__init__()
        self.attention, self.norms = (
            GatedAttention(WIDTH, HEADS, STEPS + 4, gated),
            nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(2)),
        )
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: torch.Tensor, batch: Data) -> torch.Tensor:
        x = self.norms[0](x + self.attention(x, batch.pair_index, batch.pair_state))
        return self.norms[1](x + self.mlp(x))


class Regressor(nn.Module):
    def __init__(self, gated: bool) -> None:
        super().__init__()
        self.element, self.position = nn.Embedding(119, WIDTH), nn.Linear(STEPS + 4, WIDTH)
        self.blocks = nn.ModuleList(Block(gated) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, batch: Data) -> torch.Tensor:
        x = self.element(batch.x) + self.position(batch.returns)
        for block in self.blocks:
            x = block(x, batch)
        return self.head(global_add_pool(x, batch.batch) / 8)[:, 0]


def error(output: torch.Tensor, batch: Data) -> torch.Tensor:
    return (output - batch.y).abs()


def trial(options: argparse.Namespace, condition: str, seed: int) -> dict:
    table = pd.read_csv(data_path("zinc/molecules.csv")).sample(options.molecules + 300, random_state=0)
    graphs = list(map(molecule, table["smiles"], table["logP"] - table["SAS"] - table["ring_penalty"]))
    model, held_out = Regressor(gated=condition == "gated"), graphs[:300]
    train([model], graphs[300:], lambda batch: error(model(batch), batch).mean(), options.epochs, 16, 3e-3)
    report = hw.profile(model, held_out, stats=[hw.Sinks(), hw.Bounds()], progress=False)
    ablation = hw.sink_ablation(model, held_out, metric=error, modes="drop", progress=False)
    return {
        "held-out MAE": ablation["clean"].item(),
        "sink rate, highest layer": report["sink_rate"].max().item(),
        "peak share, highest layer": report["peak_share"].max().item(),
        "MAE ratio, sink dropped": (ablation["sink"] / ablation["clean"]).item(),
        "MAE ratio, random node dropped": (ablation["random"] / ablation["clean"]).item(),
        "heads in which a bound rules a sink out": report["any_rules_out"].mean().item(),
    }


if __name__ == "__main__":
    options = arguments(__doc__, molecules=1000, epochs=20, seeds=3)
    over_seeds(partial(trial, options), ["gated", "dot product"], options.seeds)
