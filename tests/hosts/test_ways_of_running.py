"""Ways of running a model that hooks might miss: each is followed rightly, or refused with a way out that works."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch
import transformers as tf
from models import tiny, token_lists, traced

import headwalk as hw
from headwalk.tap import verifying

INPUTS = token_lists(12, 12)
IDS = torch.tensor(INPUTS)


def with_lora(family):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    return peft.get_peft_model(tiny(family), adapters).train()


def gradients(model):
    model.zero_grad()
    model(input_ids=IDS, labels=IDS).loss.backward()
    return [parameter.grad.clone() for parameter in model.parameters() if parameter.grad is not None]


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5"])
def test_observing_lora_under_checkpointing_leaves_its_gradients(family):
    model = with_lora(family)
    plain = gradients(model)
    with hw.watch(model) as whole:
        gradients(model)
    with hw.intervene(model, hw.Temperature(2.0)):
        edited = gradients(model)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    for block in (hw.capture(model), hw.capture(model, grad=True), probe := hw.watch(model)):
        with block:
            torch.testing.assert_close(gradients(model), plain)
    reference.assert_same(probe.report(), whole.report())
    with hw.intervene(model, hw.Temperature(2.0)), hw.watch(model):
        torch.testing.assert_close(gradients(model), edited)


def test_a_compiled_forward_is_refused_until_the_plain_one_is_back():
    model = tiny("llama")
    model.forward = torch.compile(model.forward, backend="eager")
    with pytest.raises(hw.UnsupportedModelError, match=r"torch\.compile.*__wrapped__"):
        hw.watch(model)
    model.forward = model.forward.__wrapped__
    reference.assert_matches(hw.profile(model, INPUTS, progress=False), reference.statistics(model, INPUTS))


def test_a_call_through_a_compiled_wrapper_is_refused():
    model = tiny("llama")
    compiled = torch.compile(model, backend="eager")
    with (
        pytest.raises(hw.UnsupportedModelError, match=r"torch\.compile"),
        hw.intervene(model, hw.AblateSink()),
    ):
        compiled(IDS)


@pytest.mark.skipif(not hasattr(tf.LlamaForCausalLM, "generate_batch"), reason="needs continuous batching")
@pytest.mark.parametrize("block", [hw.watch, lambda model: hw.intervene(model, hw.AblateSink())])
def test_generate_batch_is_refused_even_after_a_plain_call(block):
    model = tiny("llama")
    with pytest.raises(hw.UnsupportedModelError, match="generate_batch"), block(model):
        model(IDS)
        model.generate_batch(INPUTS, max_new_tokens=2)
    assert "init_continuous_batching" not in vars(model)


def test_an_edit_that_misses_one_threads_call_is_an_error():
    model = tiny("llama")

    def logits():
        return model(IDS).logits

    def under_own_edit():
        with hw.intervene(model, hw.Temperature(2.0)):
            return logits()

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(hw.InputError, match="another thread"), hw.intervene(model, hw.AblateSink()):
            logits()
            pool.submit(logits).result()
        with hw.intervene(model, hw.AblateSink()):
            ablated, other = logits(), pool.submit(under_own_edit).result()
        assert torch.equal(other, under_own_edit())
        with hw.attach(model, hw.AblateSink()):
            assert torch.equal(pool.submit(logits).result(), ablated)


def test_nnsights_stored_edits_are_kept_or_refused():
    pytest.importorskip("nnsight")
    model = tiny("gpt2")
    wrapped, halved = traced(model), copy.deepcopy(model)
    halved.transformer.h[0].register_forward_pre_hook(lambda module, args: (args[0] * 0.5, *args[1:]))
    with wrapped.edit(inplace=True):
        wrapped.transformer.h[0].input = wrapped.transformer.h[0].input * 0.5
    for run in (hw.profile, hw.sink_ablation):
        with pytest.raises(hw.UnsupportedModelError, match="only in a trace"):
            run(wrapped, INPUTS, progress=False)

    options = {"forward": lambda model, batch: model.trace(**batch, trace=False), "progress": False}
    reference.assert_matches(hw.profile(wrapped, INPUTS, **options), reference.statistics(halved, INPUTS))
    found = hw.sink_ablation(wrapped, INPUTS, target="first", **options)
    expected = hw.sink_ablation(halved, INPUTS, target="first", progress=False)
    torch.testing.assert_close(found["excess"].values, expected["excess"].values, rtol=1e-4, atol=1e-6)
    wrapped.clear_edits()
    reference.assert_matches(hw.profile(wrapped, INPUTS, progress=False), reference.statistics(model, INPUTS))


@pytest.mark.parametrize("method", ["encode", "__call__"])
def test_a_method_that_passes_its_arguments_on(method):
    layers = pytest.importorskip("torch_geometric.nn")
    torch.manual_seed(0)
    model = layers.GAE(layers.GATConv(4, 4, heads=2))
    x, edges = torch.randn(5, 4), torch.tensor([[0, 1, 2, 3, 0], [1, 2, 3, 4, 3]])
    with hw.watch(model) as whole:
        getattr(model, method)(x, edges)
    with hw.watch(model.encoder) as alone:
        model.encoder(x, edges)
    reference.assert_same(whole.report(), alone.report())


def test_the_trainers_count_of_items_does_not_make_every_row_be_checked(monkeypatch):
    model, checked = tiny("llama"), []

    def differs_from_z(*arguments, real=verifying.differs_from_z):
        checked.append(arguments[4])
        return real(*arguments)

    monkeypatch.setattr(verifying, "differs_from_z", differs_from_z)
    with hw.watch(model):
        for _ in range(2):
            model(IDS, labels=IDS, num_items_in_batch=torch.tensor(22))
    # In the second call the two layers are checked together.
    assert checked == ["first use"] * 2 + ["few"]


def flex_with_sinks(module, q, k, v, mask, scaling, s_aux, sink_shift=0.0, **kwargs):
    """The arithmetic of flex attention, which applies learned sinks only on a GPU."""
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1).float() for part in (k, v))
    scores = q.float() @ k.mT * scaling + mask.float()
    z, total = (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1, keepdim=True).to(q.dtype)
    scale = (total - torch.logaddexp(total, s_aux[:, None, None] + sink_shift)).exp()
    return (z * scale).transpose(1, 2).contiguous(), None


@pytest.mark.parametrize("sink_shift", [0.0, 2.0])
def test_flex_attention_may_round_its_total_but_not_change_its_sinks(sink_shift):
    def flex_attention(*arguments, **keywords):
        return flex_with_sinks(*arguments, sink_shift=sink_shift, **keywords)

    tf.AttentionInterface.register("rounds_its_total", flex_attention)
    tf.AttentionMaskInterface.register("rounds_its_total", tf.masking_utils.eager_mask)
    model = tiny("gpt_oss")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight *= 8
            layer.self_attn.sinks.fill_(20)
    model = model.bfloat16()
    model.config._attn_implementation = "rounds_its_total"
    inputs, options = token_lists(60, 60), {"stats": hw.Sinks(), "progress": False}
    if sink_shift:
        with pytest.raises(hw.UnsupportedModelError, match="does not compute softmax attention"):
            hw.profile(model, inputs, **options)
    else:
        assert hw.profile(model, inputs, **options).protocol["skipped"] == {}
