import copy
import threading

import numpy as np
import pytest
import reference
import torch
import transformers
from models import attachments, bridge, build, padded, tiny, token_lists
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import headwalk as hw

IDS = torch.tensor(token_lists(10, 10))


def watched(model, *args, **kwargs):
    with hw.watch(model) as probe:
        model(*args, **kwargs)
    return probe.report()


def test_sdpa_gives_eager_statistics_and_keeps_its_setting():
    model = tiny("llama", "sdpa")
    with hw.watch(model) as probe:
        model(IDS)
        assert model.config._attn_implementation == "sdpa"
    reference.assert_same(probe.report(), watched(tiny("llama", "eager"), IDS))
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_prompts_agree_alone_and_padded_on_either_side(family):
    model, prompts = tiny(family), token_lists(3, 9)
    with hw.watch(model, per_input=True) as probe:
        for prompt in prompts:
            model(torch.tensor([prompt]))
        model(**padded(prompts, "left"))
        model(**padded(prompts, "right"))
    reference.assert_matches(probe.report(), reference.statistics(model, prompts * 3))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_custom_mask_with_holes_and_a_bias(implementation):
    model, ids = tiny("llama", implementation), IDS[:1]
    mask = torch.randn(1, 4, 10, 10).masked_fill(
        torch.ones(10, 10).triu(1).bool(), torch.finfo(torch.float32).min
    )
    mask[0, 2, 6, 1] = mask[0, :, 8, 3] = -torch.inf
    with hw.capture(model) as run:
        model(ids, attention_mask=mask)
    attentions = tiny("llama", "eager")(ids, attention_mask=mask, output_attentions=True).attentions
    torch.testing.assert_close(run[1].pattern(), attentions[1])


def test_only_headwalks_hooks_go_after_nesting_and_an_exception():
    model, calls = tiny("gpt2"), []
    model.transformer.h[0].attn.register_forward_hook(lambda *args: calls.append(1))
    before, logits = attachments(model), model(IDS).logits
    with pytest.raises(ZeroDivisionError), hw.watch(model, layers=[0]) as outer:
        inside_outer = attachments(model)
        with hw.capture(model) as inner:
            model(IDS)
        assert attachments(model) == inside_outer
        model(IDS)
        raise ZeroDivisionError
    assert attachments(model) == before
    assert torch.equal(model(IDS).logits, logits)
    assert (len(calls), outer.report().protocol["inputs"], len(inner.calls)) == (4, 4, 1)


def test_a_failed_call_is_left_out_whole():
    model = tiny("gpt2")
    with hw.watch(model) as probe:
        handle = model.transformer.h[1].register_forward_pre_hook(lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(IDS.flip(1))
        handle.remove()
        model(IDS)
    with pytest.warns(hw.HeadwalkWarning, match="left out"):
        reference.assert_same(probe.report(), watched(model, IDS))


def test_other_models_threads_and_copies_are_not_seen():
    model, other, reports = tiny("llama"), tiny("llama", seed=1), []
    with hw.watch(model) as probe:
        other(IDS)
        copy.deepcopy(model).generate(IDS, max_new_tokens=2, num_beams=2)
        thread = threading.Thread(target=lambda: reports.append(watched(model, IDS[:1, :5])))
        thread.start()
        thread.join()
        model(IDS)
    assert [report.protocol["lengths"]["total"] for report in (probe.report(), *reports)] == [20, 5]


def test_calling_the_inner_model_counts():
    model = tiny("gpt2")
    with hw.watch(model) as probe:
        model.transformer(inputs_embeds=model.transformer.wte(IDS))
    reference.assert_same(probe.report(), watched(model, IDS))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_training_step_is_unchanged_and_described_before_dropout(implementation, checkpointing):
    model = tiny("llama", implementation, attention_dropout=0.4).train()
    if checkpointing:
        model.gradient_checkpointing_enable()

    def gradients():
        model.zero_grad()
        torch.manual_seed(1)
        model(IDS, labels=IDS).loss.backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    plain = gradients()
    with hw.watch(model, layers=[0]) as probe:
        assert all(map(torch.equal, plain, gradients()))
    expected = {key: value[:, :1] for key, value in reference.statistics(model, IDS.tolist()).items()}
    reference.assert_matches(probe.report(), expected)
    assert probe.report().protocol["inputs"] == 2


def test_weights_changed_through_data_are_noticed():
    model = tiny("llama")
    watched(model, IDS)
    model.model.layers[1].self_attn.o_proj.weight.data[:, :6] *= 3
    model.model.layers[0].self_attn.v_proj.weight.data[2, 5] += 0.5
    reference.assert_matches(watched(model, IDS), reference.statistics(model, IDS.tolist()))


def test_results_cached_in_inference_mode_serve_later_runs():
    model = tiny("llama")
    with torch.inference_mode():
        first = watched(model, **padded(token_lists(10, 4)))
    reference.assert_same(first, watched(model, **padded(token_lists(10, 4))))


def test_fp16_scores_beyond_its_range_stay_finite():
    model = tiny("llama").half()
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 150
        layer.self_attn.k_proj.weight.data *= 150
    with hw.capture(model) as run:
        report = watched(model, IDS)
    assert (run[0].q.float()[:, ::2] @ run[0].k.float().mT).max() > 65504
    assert all(np.isfinite(report[key].sel(layer=1)).all() for key in report)
    assert report["entropy"].max() < 0.2


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_bf16_totals_do_not_stall(implementation):
    model, inputs = tiny("llama", implementation).bfloat16(), token_lists(10, 10)
    many = hw.profile(model, [inputs[0]] * 600 + [inputs[1]] * 600, batch_size=100, progress=False)
    reference.assert_same(many, hw.profile(model, inputs, progress=False))
    assert many.protocol["dtype"] == "bfloat16"


def test_autocast_does_not_lower_the_statistics():
    model = tiny("llama")
    with torch.autocast("cpu", dtype=torch.bfloat16):
        report = watched(model, IDS)
    np.testing.assert_allclose(report["row_mass"], 1, atol=1e-6)
    assert not report.protocol["skipped"]


def test_an_unknown_change_to_the_scores_is_refused():
    def sharpened(module, q, k, v, mask, sharpness=1.0, **kwargs):
        return sdpa_attention_forward(module, q * sharpness, k, v, mask, **kwargs)

    transformers.AttentionInterface.register("sharpened", sharpened)
    transformers.AttentionMaskInterface.register("sharpened", sdpa_mask)
    model = tiny("llama", "sharpened")
    reference.assert_same(watched(model, IDS, sharpness=1.0), watched(tiny("llama"), IDS))
    with pytest.raises(hw.UnsupportedModelError, match="sharpness"):
        watched(model, IDS, sharpness=1.05)


@pytest.mark.parametrize("projection", ["v_proj", "o_proj"])
def test_a_hook_added_later_on_one_token_is_caught(projection):
    def nudge(module, args, output):
        output[1, 4] += 0.05

    model = tiny("llama")
    with hw.watch(model) as probe:
        model(IDS)
        getattr(model.model.layers[1].self_attn, projection).register_forward_hook(nudge)
        with pytest.raises(hw.NotApplicableError, match="no longer applies to layer 1"):
            model(IDS)
    with pytest.warns(hw.HeadwalkWarning):
        assert probe.report().protocol["inputs"] == 2


@pytest.mark.parametrize("weight", ["q_proj", "v_proj", "o_proj"])
def test_a_non_finite_activation_is_named(weight):
    model = tiny("llama")
    getattr(model.model.layers[1].self_attn, weight).weight.data[0, 0] = torch.nan
    with pytest.raises(hw.InputError, match=r"[Ll]ayer 1 .*non-finite|non-finite.*layer 1"):
        watched(model, IDS)


def test_unsupported_models_are_refused_by_name():
    mamba = build("MambaForCausalLM", vocab_size=20, hidden_size=8, num_hidden_layers=1)
    with torch.device("meta"):
        hollow = transformers.LlamaForCausalLM(tiny("llama").config)
    cases = {
        "MambaForCausalLM": mamba,
        "Linear": torch.nn.Linear(2, 2),
        "dict": {},
        "meta": hollow,
        "compile": torch.compile(tiny("gpt2")),
    }
    for cause, model in cases.items():
        with pytest.raises(hw.UnsupportedModelError, match=cause):
            hw.watch(model)


def test_a_layer_that_bypasses_the_attention_function_is_refused():
    with pytest.raises(hw.UnsupportedModelError, match="fused path"):
        watched(tiny("gpt2", "eager", reorder_and_upcast_attn=True), IDS)


def test_bad_calls_name_their_cause():
    model = tiny("gpt2")
    with hw.watch(model) as probe, hw.capture(model) as run:
        pass
    for use in (probe.report, lambda: run[0]):
        with pytest.raises(hw.InputError, match="never ran"):
            use()
    with pytest.raises(hw.InputError, match="Layer 2 is out of range"):
        hw.watch(model, layers=[2])
    with pytest.raises(hw.InputError, match="context of 64"):
        watched(model, torch.ones(1, 65, dtype=torch.long))
    with pytest.raises(hw.InputError, match="all padding"):
        watched(model, IDS, attention_mask=torch.tensor([[1] * 10, [0] * 10]))


def with_huge_scores(attention):
    """As in Pythia's later layers, where large biases put every score near 1e5."""
    model = tiny("gpt2", attention)
    for block in model.transformer.h:
        block.attn.c_attn.bias.data[[0, 32]] = 500
        block.attn.c_attn.weight.data[:, [0, 32]] *= 0.01
    return model


@pytest.mark.parametrize("wrap", [lambda model: model, bridge])
def test_scores_that_the_host_rounds_away_are_described_as_it_left_them(wrap):
    model, ids = with_huge_scores("eager").bfloat16(), torch.tensor(token_lists(14))
    hosted = wrap(model)
    with hw.capture(hosted) as run:
        own = (
            model(ids, output_attentions=True).attentions[0]
            if hosted is model
            else hosted.run_with_cache(ids)[1]["blocks.0.attn.hook_pattern"]
        )
    torch.testing.assert_close(run[0].pattern(), own.float(), rtol=0, atol=0.01)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_dropping_a_sink_among_huge_scores_is_not_refused(attention):
    model, ids = with_huge_scores(attention), torch.tensor(token_lists(14, 14, 14))
    with (
        hw.intervene(model, hw.AblateSink("sink"), hw.Temperature(0.3)),
        hw.watch(model, stats=hw.Sinks()) as probe,
    ):
        model(ids)
    assert (probe.report()["row_mass"] < 1).all()
