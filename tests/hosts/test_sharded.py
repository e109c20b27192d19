"""Tensor-parallel and FSDP models, on two processes. A launch is slow, so one runs all of `sharded_cases.py`."""

import json
import subprocess
from pathlib import Path

import pytest
from processes import LOOPBACK, TORCHRUN
from sharded_cases import CASES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each process, each case's traceback, which is empty if it passed."""
    folder = tmp_path_factory.mktemp("sharded")
    done = subprocess.run(
        [*TORCHRUN, Path(__file__).parents[1] / "sharded_cases.py", folder],
        env={**LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return [json.loads((folder / f"outcomes-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_on_two_processes(case, outcomes):
    for own in outcomes:
        assert not own[case], own[case]
