import numpy as np
import pytest
import reference
import torch
from models import attachments, bridge, tiny, tiny_tokenizer, token_lists, traced, words

import headwalk as hw

PROMPTS = token_lists(10, 10)
IDS = torch.tensor(PROMPTS)


def test_a_batch_of_strings_is_padded_without_a_mask():
    model, prompts = tiny("gpt2"), token_lists(3, 9)
    lens = bridge(model, tokenizer=tiny_tokenizer())
    lens.tokenizer.padding_side = "right"
    with hw.watch(lens, per_input=True) as probe:
        lens([words(prompt) for prompt in prompts])
        lens.run_with_cache([words(prompt) for prompt in prompts])
    reference.assert_matches(
        probe.report(), reference.statistics(model, [[1, *prompt] for prompt in prompts] * 2)
    )


def test_the_bos_rule_is_an_option_and_never_gives_two():
    model, prompt = tiny("gpt2"), token_lists(10)[0]
    hosts = {
        "transformers": model,
        "nnsight": traced(model),
        "bridge": bridge(model, tokenizer=tiny_tokenizer()),
    }
    expected = {
        True: reference.statistics(model, [[1, *prompt]]),
        False: reference.statistics(model, [prompt]),
    }
    for name, host in hosts.items():
        tokenizer = tiny_tokenizer() if name == "transformers" else None
        for bos in (None, True, False):
            report = hw.profile(host, [words(prompt)], tokenizer=tokenizer, bos=bos, progress=False)
            assert report.protocol["bos"] is (name == "bridge" if bos is None else bos)
            reference.assert_matches(report, expected[report.protocol["bos"]])
        twice = hw.profile(
            host, ["<s> " + words(prompt)], tokenizer=tiny_tokenizer(adds_bos=True), bos=True, progress=False
        )
        reference.assert_matches(twice, expected[True])


def test_conventions_are_labelled_and_merge_only_where_they_change_nothing():
    model = tiny("gpt2")
    lenses = {
        "raw": bridge(model, compatibility=True, no_processing=True),
        "norms folded, outputs centred, value biases folded": bridge(model, compatibility=True),
        "norms folded, outputs centred": bridge(model, compatibility=True, fold_value_biases=False),
    }
    reports = {name: hw.profile(lens, PROMPTS, progress=False) for name, lens in lenses.items()}
    assert [report.protocol["convention"] for report in reports.values()] == list(lenses)
    raw, folded, _ = reports.values()
    merged = raw.merge(hw.profile(model, PROMPTS, progress=False), folded, allow_shared_inputs=True)
    assert merged.protocol["host"] == "transformer_lens, transformers"
    reference.assert_same(merged, raw)
    stored = [
        hw.profile(lens, PROMPTS, stats=hw.Energy(basis="stored"), progress=False) for lens in lenses.values()
    ]
    with pytest.raises(hw.InputError, match="convention"):
        stored[0].merge(stored[1])


def test_watching_survives_reset_hooks_and_leaves_nothing():
    lens = bridge(tiny("llama"))
    lens.run_with_cache(IDS)
    lens.reset_hooks()
    lens(IDS)
    before = attachments(lens)
    with hw.watch(lens) as probe:
        lens.run_with_cache(IDS)
        lens.reset_hooks()
        lens(IDS)
    assert probe.report().protocol["inputs"] == 4
    assert attachments(lens) == before


@pytest.mark.parametrize("flag", ["use_attn_result", "use_split_qkv_input", "use_attn_in"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_flags_that_skip_the_projection_modules(family, flag):
    model = tiny(family)
    lens = bridge(model)
    getattr(lens, f"set_{flag}")(True)
    reference.assert_matches(hw.profile(lens, PROMPTS, progress=False), reference.statistics(model, PROMPTS))


def flatten_head(pattern, hook):
    pattern[:, 1] = 0.1
    return pattern


def hide_key(scores, hook):
    scores[:, :, 4:, 2] = -torch.inf
    return scores


@pytest.mark.parametrize(
    "edit",
    [("hook_pattern", flatten_head), ("hook_attn_scores", hide_key), ("hook_q", lambda q, hook: q * 2)],
)
@pytest.mark.parametrize("edges", ["attention", "uniform"])
def test_the_users_own_edits_are_described(edit, edges):
    model = tiny("gpt2")
    lens, seen = bridge(model), []
    hooks = [
        (f"blocks.0.attn.{edit[0]}", edit[1]),
        ("blocks.0.attn.hook_pattern", lambda p, hook: seen.append(p.detach())),
    ]
    # A hook that opens masked edges widens the mask, and so the chance level. The reference keeps the causal mask.
    stats = [hw.Sinks(threshold=0.3), hw.Walk(), hw.Transport(edges=edges), hw.Energy()]
    with hw.watch(lens, stats=stats, layers=[0]) as probe, hw.capture(lens) as run:
        lens.run_with_hooks(IDS[:1], fwd_hooks=hooks)
    dense = reference.dense_layers(model, PROMPTS[0])[0]
    assert not torch.allclose(dense.A, seen[0][0].double(), atol=1e-2)
    dense.A = seen[0][0].double()
    reference.assert_matches(
        probe.report(), reference.stack_statistics([[dense]], threshold=0.3, uniform=edges == "uniform")
    )
    torch.testing.assert_close(run[0].pattern(), seen[0])


@pytest.mark.parametrize("point", ["hook_v", "hook_z"])
def test_an_edit_to_the_values_refuses_transports(point):
    def ablate(activation, hook):
        activation[:, 3, 1] = 0

    lens = bridge(tiny("llama"))
    with pytest.raises(hw.NotApplicableError, match="hook"), hw.watch(lens, stats=[hw.Energy()]):
        lens.run_with_hooks(IDS, fwd_hooks=[(f"blocks.0.attn.{point}", ablate)])


def test_training_mode_is_described_before_dropout():
    model = tiny("gpt2", attn_pdrop=0.5, embd_pdrop=0.0)
    lens = bridge(model).train()
    with hw.watch(lens, layers=[0]) as probe:
        lens(IDS)
    reference.assert_matches(
        probe.report(), {k: v[:, :1] for k, v in reference.statistics(model, PROMPTS).items()}
    )


def test_layers_before_start_at_layer_are_not_measured():
    lens = bridge(tiny("gpt2"))
    residual = lens(IDS, stop_at_layer=1)
    with hw.watch(lens, layers=[1]) as probe:
        lens(residual, start_at_layer=1)
    reference.assert_same(probe.report(), hw.profile(lens, PROMPTS, layers=[1], progress=False))
    with pytest.raises(hw.UnsupportedModelError, match=r"layers \[0\]"), hw.watch(lens):
        lens(residual, start_at_layer=1)


@pytest.mark.parametrize("positions", ["standard", "rotary"])
def test_a_native_bridge(positions):
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    sizes = dict(d_model=32, d_head=8, n_heads=4, n_layers=2, n_ctx=32, d_vocab=61, d_mlp=32, act_fn="gelu")
    lens = TransformerBridge.boot_native(
        TransformerBridgeConfig(**sizes, positional_embedding_type=positions, initializer_range=0.3)
    )
    with hw.capture(lens) as run:
        _, cache = lens.run_with_cache(IDS)
    torch.testing.assert_close(run[1].pattern(), cache["blocks.1.attn.hook_pattern"])
    torch.testing.assert_close(run[1].output(), cache["blocks.1.attn.hook_out"], rtol=1e-4, atol=1e-4)
    report = hw.profile(lens, [PROMPTS[0], PROMPTS[1][:4]], per_input=True, progress=False)
    np.testing.assert_allclose(
        report.per_input("connection_energy")[0, 1], run[1].energy()[0].sum(), rtol=1e-4
    )


def test_the_rewritten_inner_model_is_refused():
    with pytest.raises(hw.UnsupportedModelError, match="Pass the bridge"):
        hw.watch(bridge(tiny("gpt2")).original_model)
