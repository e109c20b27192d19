import pytest
import torch
from edit_cases import CASES, INPUTS, spec
from edit_reference import assert_close, edited_run
from models import HOSTS, bridge, in_host, logits_of, padded, tiny, traced
from transformer_lens import FactoredMatrix, patching

import headwalk as hw

IDS = torch.tensor(INPUTS[:1])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_users_cache_sees_every_edit(family):
    model = tiny(family)
    hosted = bridge(model)
    for edits, specs in CASES.values():
        with hw.intervene(hosted, *edits):
            _, cache = hosted.run_with_cache(IDS)
        for n, dense in enumerate(edited_run(model, INPUTS[0], specs)[1]):
            assert_close(cache[f"blocks.{n}.attn.hook_pattern"][0], dense.A)
            assert_close(cache[f"blocks.{n}.attn.hook_z"][0], dense.z.transpose(0, 1))


def test_a_users_pattern_hook_acts_after_the_edit_and_capture_sees_both():
    model = tiny("gpt2")
    hosted = bridge(model)

    def drop_key_two(pattern, hook):
        return pattern.index_fill(-1, torch.tensor([2]), 0)

    with hw.capture(hosted) as run, hw.intervene(hosted, hw.AblateSink(mode="renormalize")):
        logits = hosted.run_with_hooks(IDS, fwd_hooks=[("blocks.1.attn.hook_pattern", drop_key_two)])
    expected, layers = edited_run(
        model, INPUTS[0], [spec("renormalize", keys=[0]), spec("drop", keys=[2], layers=[1])]
    )
    assert_close(logits[0], expected)
    assert_close(run[1].pattern()[0], layers[1].A)
    assert_close(run[1].output()[0], layers[1].output)


def test_patching_runs_under_the_edit():
    model, corrupted = tiny("gpt2"), IDS.clone()
    corrupted[0, 3] = 9
    hosted = bridge(model, compatibility=True, no_processing=True)
    with hw.intervene(hosted, hw.AblateSink()):
        _, cache = hosted.run_with_cache(IDS)
        effects = patching.get_act_patch_resid_pre(hosted, corrupted, cache, lambda logits: logits[0, -1, 5])
    clean, broken = (
        edited_run(model, ids[0].tolist(), [spec("drop", keys=[0])])[0][-1, 5] for ids in (IDS, corrupted)
    )
    assert_close(effects[0, 3], clean)
    assert_close(effects[0, 2], broken)


def test_scaling_the_residual_of_the_start_layer():
    model = tiny("gpt2")
    hosted = bridge(model)
    residual = hosted(IDS, stop_at_layer=1)
    with hw.intervene(hosted, hw.ScaleToken(2, 5.0, layers=1)):
        logits = hosted(residual, start_at_layer=1)
    assert_close(
        logits[0], edited_run(model, INPUTS[0], [spec("residual", token=2, factor=5.0, layers=[1])])[0]
    )


def test_an_nnsight_trace_sees_the_edit_and_adds_its_own():
    model = tiny("llama")
    hosted = traced(model)
    with hw.intervene(hosted, hw.AblateSink()), hw.capture(hosted) as run, hosted.trace(IDS):
        z = hosted.model.layers[0].self_attn.o_proj.input.save()
        hosted.model.layers[0].output[:, 1] *= 3
        logits = hosted.output.logits.save()
    expected, layers = edited_run(
        model, INPUTS[0], [spec("drop", keys=[0]), spec("residual", token=1, factor=3, layers=[1])]
    )
    assert_close(z[0], layers[0].z.transpose(0, 1).flatten(1))
    assert_close(logits[0], expected)
    assert_close(run[1].pattern()[0], layers[1].A)


def test_nested_blocks_stack_outer_first():
    model, matrix = tiny("gpt2"), CASES["route"][1][0]["matrix"]
    with hw.intervene(model, hw.RouteHeads(matrix)), hw.intervene(model, hw.LowRankOV(2)):
        logits = model(IDS).logits
    assert_close(
        logits[0], edited_run(model, INPUTS[0], [spec("route", matrix=matrix), spec("low_rank", rank=2)])[0]
    )


def test_ov_and_qk_convert_to_factored_matrices():
    hosted = bridge(tiny("gpt2"))
    with hw.capture(hosted) as run:
        hosted(IDS)
    for mine, theirs in ((run[1].ov, hosted.OV), (run[1].qk, hosted.QK)):
        assert isinstance(mine.to_transformer_lens(), FactoredMatrix)
        assert_close(mine.to_transformer_lens().AB, theirs[1].AB)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", ["gpt2", "opt", "bert", "llama", "neox"])
def test_qk_gives_the_scores_or_refuses(family, host):
    model = tiny(family)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    hosted = in_host(model, host)
    with hw.capture(hosted) as run:
        logits_of(hosted, padded(INPUTS[:1]))
    if family in ("llama", "neox"):
        with pytest.raises(hw.NotApplicableError, match="rotation"):
            _ = run[0].qk.AB
        return
    x = run[0].x[0]
    assert_close((x[-1] @ run[0].qk.AB @ x.T * 8**-0.5).softmax(-1), run[0].pattern()[0, :, -1])
