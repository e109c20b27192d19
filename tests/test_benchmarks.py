"""The benchmarks cover what is public, and still run. Nothing here looks at a time."""

import importlib
import re
import subprocess
import sys

import pytest
import torch
import typer
from folders import ROOT

import headwalk as hw
from headwalk.cli.commands import app

BENCHMARKS = ROOT / "benchmarks"
# What is neither a statistic, an edit nor an experiment.
NOT_TIMED = {
    "ways to open a block": "attach attached detach intervene TrainingMonitor",
    "arguments": "each matching role logit_diff set_metric DenseAttention EdgeAttention",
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


def test_sinks_as_fused_calls_are_the_dense_sums(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    fused = importlib.import_module("fused_sinks")
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(2, heads, 37, 16, generator=generator, dtype=torch.float64) for heads in (4, 2))
    scores = q @ k.repeat_interleave(2, 1).mT * 0.7
    pattern = scores.masked_fill(torch.ones(37, 37).triu(1) > 0, -torch.inf).softmax(-1)
    entropy, columns = fused.entropy_and_columns(q, k, 0.7, fused.flash)
    torch.testing.assert_close(entropy, torch.special.entr(pattern).sum(-1), rtol=0, atol=1e-12)
    torch.testing.assert_close(columns, pattern.sum(2), rtol=0, atol=1e-12)


def test_a_kernel_wins_only_by_the_margin_over_every_right_contender(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    verdict = importlib.import_module("gpu").verdict

    def row(wrong="", **times):
        return {name: {"seconds": seconds, "agrees": name != wrong} for name, seconds in times.items()}

    figures = {
        ("short", "a"): row(triton=1, torch=5, compiled=1.2),
        ("long", "a"): row(triton=1, torch=5, compiled=1.4),
        ("long", "b"): row(triton=1, torch=5, compiled=2, flash=1.1),
        ("long", "c"): row("triton", triton=1, torch=5, compiled=5),
        ("long", "d"): row("compiled", triton=1, torch=5, compiled=1),
    }
    assert [verdict(kernel, figures) for kernel in "abcd"] == [
        "wins at long",
        "does not win",
        "not judged",
        "wins at long (but compiled gave no right result somewhere)",
    ]


@pytest.mark.slow
def test_the_gpu_benchmark_judges_every_kernel_though_one_contender_fails():
    """cuDNN cannot run without a GPU."""
    pytest.importorskip("triton")
    command = [sys.executable, BENCHMARKS / "gpu.py", "--tiny", "--seconds", "7200"]
    done = subprocess.run(command, capture_output=True, text=True)
    figures, _, verdicts = done.stdout.partition("Which Triton kernels win by 1.3x")
    assert re.search(r"column_sums +[\d.]+ ms +failed( +[\d.]+ ms){3}", figures), done.stdout + done.stderr
    assert "WRONG" not in figures
    assert figures.count(": failed: ") == 2
    assert len(re.findall("does not win|wins at", verdicts)) == 8 and "no right result" not in verdicts
    assert done.returncode == 1
