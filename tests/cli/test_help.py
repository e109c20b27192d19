"""The help pages need no torch, and so they repeat some of the Python API, which these tests hold them to."""

import inspect
import subprocess
import sys

import pytest
import typer

import headwalk as hw
from headwalk.cli import options
from headwalk.cli.commands import app
from headwalk.engine.sweep import Backend
from headwalk.stats import BY_COMMAND_NAME

HELP = """
import sys
from headwalk.cli import main
try:
    main()
finally:
    print("heavy:", [name for name in ("torch", "transformers", "numpy") if name in sys.modules])
"""


@pytest.mark.parametrize(
    "arguments, expected",
    [("--help", "Commands"), ("profile --help", "--stats"), ("--version", hw.__version__)],
)
def test_help_does_not_import_torch(arguments, expected):
    printed = subprocess.check_output([sys.executable, "-c", HELP, *arguments.split()], text=True)
    assert expected in printed and printed.endswith("heavy: []\n")


@pytest.mark.parametrize(
    "command, function",
    [
        ("profile", hw.profile),
        ("compare", hw.compare),
        ("sweep", hw.length_sweep),
        ("ablate", hw.sink_ablation),
        ("patch", hw.patch_heads),
    ],
)
def test_the_defaults_are_those_of_python(command, function):
    in_python = {
        name: parameter.default for name, parameter in inspect.signature(function).parameters.items()
    }
    typed = {
        option.name: option.default
        for option in typer.main.get_command(app).commands[command].params
        if option.default is not None and in_python.get(option.name, inspect._empty) is not inspect._empty
    }
    assert "checkpoint_seconds" in typed
    for name, default in typed.items():
        assert in_python[name] in (default, (default,)), name


def test_the_help_names_every_statistic_and_only_real_backends():
    assert set(options.STATISTICS.split(", ")) == set(BY_COMMAND_NAME)
    assert [Backend(name.value).choice for name in options.Backend] == ["auto", "torch", "compiled", "triton"]
