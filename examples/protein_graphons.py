"""Attention graphons of a small GPS: the variance curve on PROTEINS, and transfer to larger synthetic graphs."""

import argparse
import shutil
import tempfile
from contextlib import nullcontext
from functools import partial

import torch
from common import arguments, data_path
from graph_training import over_seeds, train
from torch import nn
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data
from torch_geometric.datasets import TUDataset
from torch_geometric.nn import GCNConv, GPSConv, global_mean_pool

import headwalk as hw

WIDTH = 32
FAMILIES = {
    "SmoothW": lambda x, y: x * y,
    "SharpW": lambda x, y: (torch.exp(-x * y) + torch.sin(16 * (x + y)).abs()) / 2,
}


class GPS(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(features, WIDTH), nn.Linear(WIDTH, classes)
        self.layers = nn.ModuleList(GPSConv(WIDTH, GCNConv(WIDTH, WIDTH), heads=4) for _ in range(2))

    def forward(self, graphs: Data) -> torch.Tensor:
        x = self.embed(graphs.x)
        for layer in self.layers:
            x = layer(x, graphs.edge_index, graphs.batch)
        return self.head(x)


def variance_trial(options: argparse.Namespace, condition: str, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        # TUDataset writes beside its files.
        shutil.copytree(data_path("tu/PROTEINS/raw"), f"{folder}/PROTEINS/raw")
        graphs = list(TUDataset(folder, "PROTEINS").shuffle())
    for graph in graphs if condition == "random features" else ():
        graph.x = torch.randn_like(graph.x)
    model, small = GPS(3, 2), [graph for graph in graphs if graph.num_nodes <= 64]
    train(
        [model],
        small,
        lambda b: cross_entropy(global_mean_pool(model(b), b.batch), b.y),
        options.epochs,
        32,
        3e-3,
    )
    graphon = hw.graphons(
        model,
        sorted(graphs, key=lambda graph: graph.num_nodes),
        resolution=32,
        bins=[16, 32, 64, 128],
        seed=seed,
        progress=False,
    )
    curve = graphon.data.mean(["layer", "head"])
    return {
        **{f"variance, {size} nodes": value for size, value in curve["variance"].to_series().items()},
        **{
            f"null variance, {size} nodes": value
            for size, value in curve["null_variance"].to_series().items()
        },
        "largest variance over its bound": (graphon["variance"] / graphon["variance_bound"]).max().item(),
        "log-log slope": curve["slope"].item(),
        "heads with slope p < 0.05": (graphon["slope_p_value"] < 0.05).mean().item(),
        "kernel mass": curve["kernel_mass"].item(),
        "mean squared residual": curve["squared_residual"].item(),
    }


def drawn(family: str, nodes: int) -> Data:
    latent = torch.rand(nodes)
    links = (torch.rand(nodes, nodes) < FAMILIES[family](latent[:, None], latent)).triu(1)
    links = links | links.T
    return Data(links.float().mean(1, keepdim=True) * 4, links.nonzero().T, y=(latent * 3).long())


def transfer_trial(options: argparse.Namespace, family: str, seed: int) -> dict:
    model, graphs = GPS(1, 3), [drawn(family, nodes) for nodes in (48, 64) * 80]
    train([model], graphs, lambda batch: cross_entropy(model(batch), batch.y), options.epochs, 8, 3e-3)
    kernels = hw.GraphonAttention(
        hw.graphons(model, graphs, resolution=16, order="graph_degree", progress=False)
    )
    figures = {}
    for nodes in (64, 512):
        unseen = [drawn(family, nodes) for _ in range(2048 // nodes)]
        for label, edit in (("own", None), ("kernel", kernels), ("uniform", hw.Temperature(1e9))):
            with torch.no_grad(), nullcontext() if edit is None else hw.intervene(model, edit):
                hits = torch.cat([model(graph).argmax(1) == graph.y for graph in unseen])
            figures[f"accuracy at {nodes} nodes, {label} attention"] = hits.float().mean().item()
    return figures


if __name__ == "__main__":
    options = arguments(__doc__, epochs=10, seeds=3)
    over_seeds(partial(variance_trial, options), ["real features", "random features"], options.seeds)
    over_seeds(partial(transfer_trial, options), list(FAMILIES), options.seeds)
