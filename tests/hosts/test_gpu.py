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
DEVICE = "cuda"
HAS_KERNELS = (
    torch.cuda.is_available() and find_spec("triton") and torch.cuda.get_device_capability() >= (8, 0)
)
FUSED = "triton" if HAS_KERNELS else "torch"


@pytest.mark.parametrize("family", TEXT_FAMILIES)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_statistics_match_the_dense_reference(family, backend):
    model = tiny(family).cuda()
    report = hw.profile(model, INPUTS, backend=backend, progress=False)
    # Off the CPU, an eager layer's own pattern is taken, unless it lacks its learned sinks.
    takes_own_pattern = model.config._attn_implementation == "eager" and family != "gpt_oss"
    assert report.protocol["backend"] == ("torch" if takes_own_pattern or backend == "torch" else FUSED)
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


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_decoding_matches_the_dense_reference(family):
    plain = tiny(family, max_position_embeddings=128)
    model = copy.deepcopy(plain).to(DEVICE)
    with hw.watch(model) as probe:
        tokens = model.generate(
            torch.tensor(INPUTS[1:], device=DEVICE), min_new_tokens=70, max_new_tokens=70, do_sample=False
        )
    assert probe.report().protocol["backend"] == FUSED
    reference.assert_matches(probe.report(), reference.statistics(plain, [tokens[0, :-1].tolist()]))


def test_sampled_rows_agree_with_pytorch():
    model = tiny("llama").to(DEVICE)
    fused, plain = (
        hw.profile(model, INPUTS, max_rows=16, backend=b, progress=False) for b in ("auto", "torch")
    )
    assert fused.protocol["backend"] == FUSED
    reference.assert_same(fused, plain)


def test_masked_and_dropped_keys_keep_the_kernels():
    model = tiny("llama").to(DEVICE)
    for edit in (
        hw.AblateSink(),
        hw.AblateSink("sink", mode="renormalize"),
        hw.Knockout(3, None, mode="drop"),
    ):
        with hw.intervene(model, edit):
            fused, plain = (hw.profile(model, INPUTS, backend=b, progress=False) for b in ("auto", "torch"))
        assert fused.protocol["backend"] == FUSED
        reference.assert_same(fused, plain)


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
