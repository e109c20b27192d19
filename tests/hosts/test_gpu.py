"""Whole models on a CUDA device, offline."""

import copy
from importlib.util import find_spec

import pytest
import reference
import torch
from edit_cases import CASES, random_routing
from edit_reference import assert_close, edited_run
from models import TEXT_FAMILIES, tiny, token_lists

import headwalk as hw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
INPUTS = token_lists(40, 11)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_statistics_match_the_dense_reference(family, backend):
    report = hw.profile(tiny(family).cuda(), INPUTS, backend=backend, progress=False)
    assert report.protocol["backend"] == ("triton" if backend == "auto" and find_spec("triton") else "torch")
    reference.assert_matches(report, reference.statistics(tiny(family), INPUTS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("attention", ["sdpa", "flex_attention", "flash_attention_2"])
def test_half_precision_kernels_agree_with_pytorch(dtype, attention):
    if attention.startswith("flash") and not find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    model = tiny("llama", head_dim=64).to("cuda", dtype)
    model.set_attn_implementation(attention)
    reference.assert_same(
        *(hw.profile(model, INPUTS, backend=b, progress=False) for b in ("auto", "torch")), rtol=1e-3
    )


def test_edits_match_the_dense_reference():
    plain = tiny("llama")
    model, (routing, routed) = copy.deepcopy(plain).cuda(), random_routing(plain)
    for edits, specs in [*CASES.values(), ([copy.deepcopy(routing).cuda()], routed)]:
        with hw.intervene(model, *edits):
            logits = model(torch.tensor(INPUTS[:1]).cuda()).logits
        assert_close(logits[0].cpu(), edited_run(plain, INPUTS[0], specs)[0])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_layers_on_two_devices():
    from accelerate import dispatch_model

    places = {
        "model.embed_tokens": 0,
        "model.rotary_emb": 0,
        "model.layers.0": 0,
        "model.layers.1": 1,
        "model.norm": 1,
        "lm_head": 1,
    }
    report = hw.profile(dispatch_model(tiny("llama"), places), INPUTS, progress=False)
    reference.assert_matches(report, reference.statistics(tiny("llama"), INPUTS))
