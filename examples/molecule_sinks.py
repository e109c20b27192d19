"""Does a gated logit form fewer sinks than a dot product? Two graph transformers that differ in nothing else."""

import argparse
from functools import cache, partial
from math import ceil

import pandas as pd
import torch
from common import arguments, data_path
from graph_training import over_seeds, train
from molecule_model import Regressor, molecule
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import headwalk as hw

CONTROLS = {
    "random": "a random node",
    "degree": "the node of highest degree",
    "second_sink": "the second sink",
}
FACTORS = (0.5, 1, 2, 4, 8, 16, 32)
# The paper's threshold, with no allowance for what uniform attention gives.
PAPER = 0.3
ABLATED_GRAPHS, SCALED_GRAPHS = 500, 200


@cache
def splits(molecules: int, held_out: int, steps: int) -> tuple[list[Data], list[Data], list[Data]]:
    """Training, validation and test molecules. Those of under 4 atoms would be sinks under uniform attention."""
    table = pd.read_csv(data_path("zinc/molecules.csv")).sample(frac=1, random_state=0)
    if molecules + 2 * held_out > len(table):
        raise SystemExit(f"The three splits need {molecules + 2 * held_out} molecules, of {len(table)}.")
    table["target"] = table["logP"] - table["SAS"] - table["ring_penalty"]

    def graphs(rows: pd.DataFrame) -> list[Data]:
        parsed = (molecule(row.smiles, row.target, steps) for row in rows.itertuples())
        return [graph for graph in parsed if graph.num_nodes >= 4]

    return graphs(table[:molecules]), graphs(table[-2 * held_out : -held_out]), graphs(table[-held_out:])


def error(output: torch.Tensor, batch: Data) -> torch.Tensor:
    return (output - batch.y).abs()


@torch.no_grad()
def mean_error(model: Regressor, graphs: list[Data]) -> float:
    return torch.cat([error(model(batch), batch) for batch in DataLoader(graphs, 16)]).mean().item()


def sinks(model: Regressor, graphs: list[Data]) -> dict:
    report = hw.profile(
        model, graphs, stats=[hw.Sinks(threshold=PAPER), hw.Bounds(threshold=PAPER)], progress=False
    )
    return {
        "sink rate, highest layer": report["sink_rate"].max().item(),
        "peak share, highest layer": report["peak_share"].max().item(),
        "% of heads where orbits and locality rule a sink out": 100
        * report["structure_rules_out"].mean().item(),
    }


def ablations(model: Regressor, graphs: list[Data]) -> dict:
    result = hw.sink_ablation(
        model,
        graphs,
        metric=error,
        controls=tuple(CONTROLS),
        modes="drop",
        progress=False,
    )
    return {
        "MAE without the sink": result["sink"].item(),
        **{f"MAE without {words}": result[key].item() for key, words in CONTROLS.items()},
        "sink over random node": (result["sink"] / result["random"]).item(),
    }


def norm_scaling(model: Regressor, graphs: list[Data]) -> dict:
    """In the 3rd, 5th and 8th of 10 layers, or as far through another depth. Each is read in that layer itself."""
    layers = sorted({ceil(tenths * len(model.blocks) / 10) - 1 for tenths in (3, 5, 8)})
    sweep = hw.norm_sweep(
        model, graphs, factors=FACTORS, layers=layers, site="attention_input", threshold=PAPER, progress=False
    )
    return {
        f"% of layer {layer}'s heads that sink on a node scaled by {factor}": 100
        * sweep["sink_share"].sel(scaled_layer=layer, layer=layer, factor=factor).item()
        for layer in layers
        for factor in FACTORS
    }


def trial(options: argparse.Namespace, logit: str, seed: int) -> dict:
    """The seed gives both arms the same initial weights, batch order and dropout draws."""
    training, validation, test = splits(options.molecules, options.held_out, options.steps)
    model = Regressor(options.layers, options.width, options.heads, options.steps, logit == "gated")
    schedule = options.epochs, options.batch, options.rate
    train([model], training, lambda batch: error(model(batch), batch).mean(), *schedule)
    return {
        "validation MAE": mean_error(model, validation),
        "test MAE": mean_error(model, test),
        **sinks(model, test),
        **ablations(model, test[:ABLATED_GRAPHS]),
        **norm_scaling(model, test[:SCALED_GRAPHS]),
    }


if __name__ == "__main__":
    options = arguments(
        __doc__,
        paper=dict(
            layers=10,
            width=64,
            heads=8,
            steps=21,
            molecules=10_000,
            held_out=1000,
            epochs=2000,
            batch=32,
            rate=1e-3,
        ),
        layers=5,
        width=32,
        heads=4,
        steps=12,
        molecules=4000,
        held_out=500,
        epochs=6,
        batch=16,
        rate=3e-3,
        seeds=3,
        workers=2,
    )
    over_seeds(partial(trial, options), ["gated", "dot product"], options.seeds, options.workers)
