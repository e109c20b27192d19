"""On a CUDA device if there is one, and otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import torch
from models import padded, tiny, token_lists
from synthetic import assert_backend_matches, random_call, streamed

import headwalk as hw

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "options",
    [
        dict(lengths=(70, 9), heads=2, groups=1, size=64),
        dict(left=True, before=5, softcap=2.0, sinks=True, size=80),
        dict(after=None, heads=9, groups=3, lengths=(7, 1)),
        dict(lengths=(37,), before=3, after=3, heads=2, size=256, temperature=0.3),
        dict(lengths=(19,), dtype=torch.float16, size=128),
        dict(lengths=(19,), dtype=torch.bfloat16, size=96),
    ],
    ids=str,
)
def test_every_kernel_matches_the_dense_reference(options):
    assert_backend_matches("triton", "triton", device=DEVICE, **options)


def test_the_sample_is_pytorchs_own():
    call, _ = random_call(lengths=(40, 5, 23), heads=2, size=256, sinks=True, device=DEVICE)
    stats = [hw.Transport(max_edges=100)]
    torch.testing.assert_close(
        *(streamed([call], name, stats)[0] for name in ("triton", "torch")), rtol=1e-4, atol=1e-9
    )


def test_a_model_through_cached_decoding_with_a_sliding_layer():
    model, prompt = tiny("gpt_oss").to(DEVICE), token_lists(6)
    with hw.watch(model, backend="triton") as probe:
        tokens = model.generate(torch.tensor(prompt, device=DEVICE), max_new_tokens=3, do_sample=False)
    assert probe.report().protocol["backend"] == "triton"
    reference.assert_matches(probe.report(), reference.statistics(model.cpu(), [tokens[0, :-1].tolist()]))


def test_what_no_kernel_covers_takes_the_pytorch_path():
    model, inputs = tiny("llama").to(DEVICE), token_lists(7, 4)
    with hw.watch(model, stats=[hw.Sinks(), hw.Transport(edges="uniform")], backend="triton") as probe:
        model(**{name: part.to(DEVICE) for name, part in padded(inputs).items()})
    assert probe.report().protocol["backend"] == "torch, triton"
    expected = reference.statistics(model.cpu(), inputs, uniform=True)
    reference.assert_matches(probe.report(), expected, reference.SINKS + reference.TRANSPORT)


# The most that one block may use. sm_86 and sm_89 have 99 KiB, which the tiles are sized for.
@pytest.mark.parametrize(
    ("architecture", "limit"), [(80, 99 * 1024), pytest.param(90, 227 * 1024, marks=pytest.mark.slow)]
)
def test_every_kernel_compiles_within_shared_memory(architecture, limit):
    script = Path(__file__).with_name("compile_kernels.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(script.parents[1])}
    done = subprocess.run(
        [sys.executable, script, str(architecture)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    used = json.loads(done.stdout)
    assert len({name for name, _ in used}) == 6
    assert max(size for _, size in used) <= limit, used
