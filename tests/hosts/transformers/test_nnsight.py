import nnsight
import pytest
import reference
import torch
from models import tiny, tiny_tokenizer, token_lists, traced, words

import headwalk as hw


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_several_invokes_are_several_inputs(family):
    model, prompts = tiny(family), token_lists(3, 9)
    wrapped = traced(model)
    with hw.watch(wrapped, per_input=True) as probe, wrapped.trace() as tracer:
        with tracer.invoke(words(prompts[0])):
            pass
        with tracer.invoke(words(prompts[1])):
            pass
    reference.assert_matches(probe.report(), reference.statistics(model, prompts))
    assert probe.report().protocol["host"] == "nnsight"


def test_generate():
    model = tiny("llama")
    wrapped = traced(model)
    with hw.watch(wrapped) as probe, wrapped.generate(words(token_lists(6)[0]), max_new_tokens=4) as tracer:
        output = tracer.result.save()
    reference.assert_matches(probe.report(), reference.statistics(model, output[:, :-1].tolist()))


def test_a_lazy_model_is_dispatched_first(tmp_path):
    model, prompts = tiny("llama"), token_lists(10)
    model.save_pretrained(tmp_path)
    lazy = nnsight.TransformersModel(str(tmp_path), tokenizer=tiny_tokenizer(), task="text-generation")
    assert not lazy.dispatched
    with hw.watch(lazy) as probe, lazy.trace(words(prompts[0])):
        pass
    reference.assert_matches(probe.report(), reference.statistics(model, prompts))


def test_an_edit_to_the_attention_input_is_described():
    model, prompts = tiny("gpt2"), token_lists(10)
    wrapped = traced(model)
    with hw.watch(wrapped) as probe, wrapped.trace(words(prompts[0])):
        wrapped.transformer.h[0].attn.input = wrapped.transformer.h[0].attn.input * 0.5
    model.transformer.h[0].attn.register_forward_pre_hook(lambda module, args: (args[0] * 0.5,))
    reference.assert_matches(probe.report(), reference.statistics(model, prompts))


def test_an_edit_to_z_stops_transports_in_that_layer_only():
    wrapped = traced(tiny("gpt2"))
    with (
        pytest.warns(hw.HeadwalkWarning, match=r"layers \[1\]"),
        hw.watch(wrapped) as probe,
        wrapped.trace(words(range(3, 13))),
    ):
        wrapped.transformer.h[1].attn.c_proj.input[:, 2, :8] = 0
    assert probe.report()["connection_energy"].isnull().values.tolist() == [False, True]


def test_stop_counts_only_if_the_chosen_layers_ran():
    wrapped = traced(tiny("gpt2"))
    with (
        hw.watch(wrapped) as every,
        hw.watch(wrapped, layers=[0]) as first,
        wrapped.trace(words(range(3, 13))) as tracer,
    ):
        wrapped.transformer.h[0].output.save()
        tracer.stop()
    assert first.report().protocol["inputs"] == 1
    with pytest.raises(hw.InputError, match=r"reached layers \[1\]"):
        every.report()


def test_a_skipped_layer_is_refused():
    wrapped = traced(tiny("llama"))
    with (
        pytest.raises(hw.UnsupportedModelError, match="skipped"),
        hw.watch(wrapped),
        wrapped.trace(words(range(3, 13))),
    ):
        wrapped.model.layers[1].skip(wrapped.model.layers[0].output)


def test_scan_is_not_an_input_and_remote_is_refused():
    wrapped = traced(tiny("gpt2"))
    with hw.watch(wrapped) as probe:
        with wrapped.scan(words(range(3, 13))):
            pass
        with pytest.raises(hw.UnsupportedModelError, match="remote"):
            wrapped.trace("w3", remote="local")
    with pytest.raises(hw.InputError, match="never ran"):
        probe.report()


def test_source_access_below_the_attention_call_still_works():
    wrapped = traced(tiny("llama", "eager"))
    attention = wrapped.model.layers[0].self_attn
    call = next(name for name in reversed(attention.source.names) if name.startswith("attention_interface"))
    with hw.capture(wrapped) as run, wrapped.trace(words(range(3, 13))):
        pattern = getattr(attention.source, call).source.nn_functional_softmax_0.output.save()
    torch.testing.assert_close(run[0].pattern(), pattern)
