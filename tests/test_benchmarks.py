"""The benchmarks cover what is public, and still run. Nothing here looks at a time."""

import importlib
import re

import pytest
import typer
from folders import ROOT

import headwalk as hw
from headwalk.cli.commands import app

BENCHMARKS = ROOT / "benchmarks"
# What is neither a statistic, an edit nor an experiment.
NOT_TIMED = {
    "ways to open a block": "attach attached detach intervene TrainingMonitor",
    "arguments": "each matching logit_diff set_metric DenseAttention EdgeAttention",
    "results": "Connection Report Result load_capture overlay series",
    "maths with no model": "cut_norm estimate_graphon route_asymmetry",
}


@pytest.fixture
def everything(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("everything")


def test_every_statistic_edit_experiment_and_command_has_a_row(everything):
    wanted = {name for name in hw.__all__ if not re.search("Error|Warning|__", name)}
    wanted -= set(" ".join(NOT_TIMED.values()).split())
    wanted |= {f"headwalk {name}" for name in typer.main.get_command(app).commands}
    timed = {name.partition(",")[0] for name in (*everything.ROWS, *everything.COMMANDS)}
    assert wanted - timed == set()


@pytest.mark.slow
def test_every_row_in_python_runs(everything, capsys):
    size = everything.Size(layers=1, inputs=2, tokens=16, edges=200)
    assert everything.main("^(?!headwalk)", {"tiny": size}, budget=0) == []
    ratios = [float(ratio) for ratio in re.findall(r"(?m)^ *([\d.]+)x", capsys.readouterr().out)]
    assert len(ratios) == len(everything.ROWS)
    assert ratios == sorted(ratios, reverse=True)
