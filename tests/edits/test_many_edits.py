"""An edit may be given hundreds of times, as the edges of a circuit are."""

import random
from contextlib import nullcontext

import pytest
import torch
from edit_cases import assert_edits_match, spec
from graph_models import Net, random_graphs
from models import tiny
from work import Work

import headwalk as hw

LENGTH = 36


class Boost(hw.Edit):
    def scores(self, scores, tile):
        return scores + 0.1 * (tile.key_positions == 0)[:, None, None]


class Fade(hw.Edit):
    def pattern(self, pattern, tile):
        return pattern * 0.9


# From a row and a source to patch from.
EDITS = {
    "knockout": lambda row, source: hw.Knockout(row, row // 2, heads=row % 3),
    "knockout of a key": lambda row, source: hw.Knockout(None, row),
    "drop": lambda row, source: hw.Knockout(row, row // 2, mode="drop"),
    "sink": lambda row, source: hw.AblateSink(mode="renormalize", queries=row),
    "scale": lambda row, source: hw.ScaleAttention(2, row // 2, queries=row),
    "temperature": lambda row, source: hw.Temperature(2, queries=row),
    "heads": lambda row, source: hw.AblateHeads(0, queries=row),
    "own scores": lambda row, source: Boost(queries=row),
    "own pattern": lambda row, source: Fade(queries=row),
    **{
        f"patch {site}": lambda row, source, site=site: hw.Patch(source, site, queries=row)
        for site in ("z", "v", "q", "k", "pattern")
    },
}


@torch.no_grad()
def assert_linear(model, run, edit, is_watched):
    def operations(count):
        edits = [edit(row) for row in range(1, count + 1)]
        watch = hw.watch(model, stats=[hw.Sinks()], backend="torch") if is_watched else nullcontext()
        with Work() as work, watch, hw.intervene(model, *edits):
            run()
        return work.operations

    # The first call finds out how the layers are built.
    operations(2)
    few, more, most = map(operations, (10, 20, 30))
    assert most - more <= 1.1 * (more - few)


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_each_further_edit_costs_the_same(name, is_watched):
    model, ids = tiny("gpt2"), torch.arange(3, 3 + LENGTH)[None]
    with torch.no_grad(), hw.capture(model, layers=0) as source:
        model(ids.flip(1))
    assert_linear(model, lambda: model(ids), lambda row: EDITS[name](row, source), is_watched)


def test_each_further_knockout_costs_the_same_on_a_graph():
    model, (data,) = Net("gat_mean"), random_graphs(LENGTH)

    def run():
        model(data.x, data.edge_index, data.edge_attr)

    assert_linear(model, run, lambda row: hw.Knockout(None, row), is_watched=True)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_overlapping_knockouts_each_leave_a_row_its_last_keys(family):
    draw = random.Random(0)
    choices = [
        {
            "queries": [draw.randrange(4), 4],
            "keys": draw.sample(range(5), 2),
            "heads": draw.sample(range(4), 2),
        }
        for _ in range(30)
    ]
    model = tiny(family)
    edits = [hw.Knockout(**choice) for choice in choices]
    assert_edits_match(model, model, edits, [spec("renormalize", **choice) for choice in choices])
