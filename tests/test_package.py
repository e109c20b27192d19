"""The package as users import it, without the tests' own type checker."""

import ast
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from models import tiny, token_lists

import headwalk as hw

CHECKS_ARGUMENTS = """
try:
    hw.Sinks(threshold="high")
except hw.HeadwalkError as error:
    print(isinstance(error, TypeError), "threshold" in str(error))
"""
ALONE = """
import sys
import headwalk as hw
hw.watch
print([name for name in ("transformers", "nnsight", "transformer_lens", "matplotlib") if name in sys.modules])
"""
TRACES = """
import headwalk as hw, nnsight, torch
from models import tiny
model = nnsight.NNsight(tiny("llama"))
with hw.watch(model) as probe, model.trace(torch.arange(3, 15)[None]):
    sizes = list(model.output.logits.shape).save()
print(sizes, probe.report().protocol["inputs"])
"""


def printed(script, tmp_path):
    # In a file, since nnsight reads the source of a trace.
    (tmp_path / "script.py").write_text(script + CHECKS_ARGUMENTS)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    return subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True, env=environment)


def test_importing_loads_no_host_and_arguments_are_checked(tmp_path):
    assert printed(ALONE, tmp_path) == "[]\nTrue True\n"


@pytest.mark.slow
def test_a_pickled_report_keeps_its_intervals_as_the_first_use_of_headwalk(tmp_path):
    report = hw.profile(tiny("llama"), token_lists(12, 9), stats=hw.HeadRoles(), progress=False)
    (tmp_path / "report").write_bytes(pickle.dumps(report))
    script = """
import pathlib, pickle
report = pickle.loads(pathlib.Path(__file__).with_name("report").read_bytes())
print([report.interval(key).values.tolist() for key in report])
import headwalk as hw
"""
    expected = [report.interval(key).values.tolist() for key in report]
    assert printed(script, tmp_path) == f"{expected}\nTrue True\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "order",
    [
        "nnsight, headwalk, transformer_lens, torch_geometric",
        "headwalk, nnsight",
        "torch_geometric, transformer_lens, nnsight, headwalk",
    ],
)
def test_any_order_of_imports_works(order, tmp_path):
    assert printed(f"import {order}{TRACES}", tmp_path) == "[1, 12, 61] 1\nTrue True\n"


def test_every_new_tensor_names_its_device():
    """Otherwise `torch.set_default_device` would move headwalk's bookkeeping off the CPU."""
    factories = "zeros ones full empty eye arange linspace tensor as_tensor rand randn randint randperm"
    unplaced = [
        f"{path.name}:{call.lineno}"
        for path in Path(hw.__file__).parent.rglob("*.py")
        for call in ast.walk(ast.parse(path.read_text()))
        if isinstance(call, ast.Call)
        and ast.unparse(call.func) in [f"torch.{name}" for name in factories.split()]
        and not any(keyword.arg in ("device", None) for keyword in call.keywords)
    ]
    assert unplaced == []
