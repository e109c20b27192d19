"""Runs in the environment that has TransformerLens 3."""

import circuit_cases
import evaluation_cases
import head_reference
import numpy as np
import path_cases
import pytest
import shortcut_cases
import torch
import transformer_lens
from edit_cases import CASES, INPUTS, assert_edits_match, random_routing, spec, steers
from edit_reference import assert_close, edited_run
from models import attachments, hooked, padded, tiny, tiny_tokenizer, token_lists, words
from reference import SINKS, WALK, assert_matches, assert_same, statistics

import headwalk as hw

FAMILIES = ["gpt2", "neox", "llama", "mistral"]
IDS = torch.tensor(INPUTS[:1])


@pytest.mark.parametrize("family", FAMILIES)
def test_statistics_match_and_watching_leaves_no_trace(family):
    model = tiny(family)
    hosted, expected, batch = hooked(model), statistics(model, INPUTS), padded(INPUTS, "left")
    assert_matches(hw.profile(hosted, INPUTS, per_input=True, progress=False), expected)
    before, logits = attachments(hosted), hosted(batch["input_ids"], attention_mask=batch["attention_mask"])
    with hw.watch(hosted) as probe:
        watched, _ = hosted.run_with_cache(batch["input_ids"], attention_mask=batch["attention_mask"])
    assert_matches(probe.report(), expected)
    assert torch.equal(watched, logits) and attachments(hosted) == before


@pytest.mark.parametrize("family", FAMILIES)
def test_heads_and_spans_match_while_generating(family):
    model, prompt = tiny(family), INPUTS[0]
    hosted, text = hooked(model, tokenizer=tiny_tokenizer()), hw.matching(words(prompt[2:5])) & "prompt"
    stats = [
        hw.AttentionTo({"text": text, "new": "generated"}),
        hw.HeadWrites(),
        hw.Received(),
        hw.MaxLogit(),
    ]
    with hw.watch(hosted, stats=stats) as probe:
        tokens = hosted.generate(IDS, max_new_tokens=4, do_sample=False, stop_at_eos=False, verbose=False)
    expected = head_reference.of_input(model, tokens[0, :-1].tolist(), [[2, 3, 4], [9, 10, 11]])
    head_reference.assert_matches(probe.report(), [expected])


@pytest.mark.parametrize("side", ["left", "right"])
def test_strings_are_padded_by_the_model(side):
    model = tiny("gpt2")
    hosted = hooked(model, tokenizer=tiny_tokenizer())
    with hw.watch(hosted) as probe:
        hosted.run_with_hooks([words(ids) for ids in INPUTS], padding_side=side, fwd_hooks=[])
    assert_matches(probe.report(), statistics(model, [[1, *ids] for ids in INPUTS]))


@pytest.mark.parametrize("flag", ["use_attn_result", "use_split_qkv_input", "use_attn_in"])
def test_circuit_analysis_flags(flag):
    model = tiny("gpt2")
    hosted = hooked(model)
    getattr(hosted, f"set_{flag}")(True)
    assert_matches(hw.profile(hosted, INPUTS, progress=False), statistics(model, INPUTS))


def test_processed_weights_are_labelled_and_refuse_a_drop():
    model = tiny("gpt2")
    hosted = hooked(model)
    hosted.process_weights_()
    report = hw.profile(hosted, INPUTS, progress=False)
    assert report.protocol["convention"] == "norms folded, outputs centred, value biases folded"
    assert_matches(report, statistics(model, INPUTS), SINKS + WALK)
    with pytest.raises(hw.NotApplicableError, match="fold_value_biases=False"):
        hw.intervene(hosted, hw.AblateSink())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_edit_matches_and_shows_in_the_cache(family):
    model = tiny(family)
    hosted = hooked(model)
    routing, routed = random_routing(hosted)
    window = [hw.Knockout(None, ~hw.recent(3))], [{"kind": "renormalize", "keys": lambda i, j: i - j >= 3}]
    for edits, specs in [*CASES.values(), ([routing], routed), window]:
        assert_edits_match(model, hosted, edits, specs)
        with hw.intervene(hosted, *edits), hw.capture(hosted) as run:
            _, cache = hosted.run_with_cache(IDS)
        dense = edited_run(model, INPUTS[0], specs)[1][1]
        assert_close(cache["pattern", 1][0], dense.A)
        assert_close(run[1].pattern()[0], dense.A)
        assert_close(cache["z", 1][0], dense.z.transpose(0, 1))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_steering_and_moved_rows(family):
    model = tiny(family)
    hosted = hooked(model)
    assert_edits_match(model, hosted, *steers(32, hosted.cfg.d_head))
    with hw.capture(hosted) as run:
        _, cache = hosted.run_with_cache(IDS)
    assert_close(run[1].z, cache["z", 1])
    torch.testing.assert_close(run[1].scores(), cache["attn_scores", 1], atol=1e-4, rtol=1e-4)
    moving = hw.intervene(hosted, hw.Patch(run, "q", layers=1, queries=2, source_queries=-1))
    if family == "llama":
        with pytest.raises(hw.NotApplicableError, match="q may depend on position"), moving:
            hosted(IDS[:, :4])
        return
    with moving:
        assert_close(hosted.run_with_cache(IDS[:, :4])[1]["q", 1][:, 2], cache["q", 1][:, -1])


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_generation_is_counted_once_and_edited(family):
    model, prompt = tiny(family), torch.tensor(token_lists(6))
    # Without a tokenizer, TransformerLens itself misplaces GPT-2's positions when it decodes.
    hosted = hooked(model, tiny_tokenizer())
    options = dict(max_new_tokens=4, do_sample=False, stop_at_eos=False, verbose=False)
    edits = [hw.Knockout(7, 5, heads=[2]), hw.AblateSink("random")]
    with hw.watch(hosted) as probe:
        tokens = hosted.generate(prompt, **options)
    assert_matches(probe.report(), statistics(model, [tokens[0, :-1].tolist()]))
    with hw.intervene(hosted, *edits):
        cached, uncached = (
            hosted.generate(prompt, use_past_kv_cache=use, output_logits=True, **options)
            for use in (True, False)
        )
    assert_close(torch.cat(cached.logits), torch.cat(uncached.logits))
    with hw.intervene(hosted, edits[0]):
        result = hosted.generate(prompt, output_logits=True, **options)
    expected = edited_run(
        model, result.sequences[0, :-1].tolist(), [spec("renormalize", queries=[7], keys=[5], heads=[2])]
    )[0]
    assert_close(torch.cat(result.logits), expected[-4:])


def test_a_row_stops_counting_at_its_eos():
    hosted, prompts = hooked(tiny("gpt2")), torch.tensor(token_lists(6, 6))
    options = dict(max_new_tokens=4, do_sample=False, verbose=False)
    eos = int(hosted.generate(prompts, stop_at_eos=False, **options)[0, 6])
    with hw.watch(hosted) as probe:
        hosted.generate(prompts, eos_token_id=eos, **options)
    assert probe.report().protocol["lengths"]["min"] == 6


def test_patching_factored_matrices_and_experiments():
    model, corrupted = tiny("gpt2"), IDS.clone()
    hosted, corrupted[0, 3] = hooked(model), 9
    with hw.intervene(hosted, hw.AblateSink()):
        with hw.capture(hosted) as run:
            _, cache = hosted.run_with_cache(IDS)
        effects = transformer_lens.patching.get_act_patch_resid_pre(
            hosted, corrupted, cache, lambda logits: logits[0, -1, 5]
        )
    assert_close(effects[0, 3], edited_run(model, INPUTS[0], [spec("drop", keys=[0])])[0][-1, 5])
    assert_close(run[1].ov.to_transformer_lens().AB, hosted.OV[1].AB)
    assert_close(run[1].qk.to_transformer_lens().AB, hosted.QK[1].AB)
    assert_same(*(hw.norm_sweep(m, INPUTS, progress=False) for m in (model, hosted)))
    np.testing.assert_allclose(
        *(hw.sink_ablation(m, INPUTS, progress=False)["random"] for m in (model, hosted)), rtol=1e-4
    )


@pytest.mark.filterwarnings("ignore:.*NaN defect")
def test_further_statistics_and_comparison_equal_those_in_transformers():
    model, stats = tiny("llama"), [hw.Contribution(), hw.Norms(), hw.HeadRoles(), hw.Bounds(), hw.Laplacian()]
    assert_same(*(hw.profile(m, INPUTS, stats=stats, progress=False) for m in (model, hooked(model))))
    result = hw.compare(model, hooked(model), INPUTS, progress=False)
    assert all((result[key] < 1e-4).all() for key in result)


def test_errors_leave_the_model_clean():
    hosted = hooked(tiny("gpt2"))
    before = attachments(hosted)
    with pytest.raises(hw.InputError, match="context"), hw.watch(hosted):
        hosted(torch.ones(1, 65, dtype=torch.long))
    with pytest.raises(hw.UnsupportedModelError, match=r"layers \[1\]"), hw.watch(hosted):
        hosted(IDS, stop_at_layer=1)
    assert attachments(hosted) == before


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_every_evaluated_condition_equals_a_plain_run(family):
    evaluation_cases.assert_conditions_match(hooked(tiny(family)))


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_the_circuit_tools_match(family):
    model = tiny(family)
    hosted = hooked(model)
    for case in circuit_cases.PATCHES:
        circuit_cases.assert_patches_match(model, hosted, case)
    for method in ("exact", "gradient"):
        circuit_cases.assert_patch_heads_matches(family, hosted, method)
    for mode in ("zero", "position_mean"):
        circuit_cases.assert_ablations_match(family, hosted, mode)
    for mode in ("renormalize", "drop"):
        circuit_cases.assert_edge_effects_match(model, hosted, mode)
    circuit_cases.assert_readouts_match(model, hosted)
    circuit_cases.assert_copying_scores_match(model, hosted)


@pytest.mark.parametrize("metric", ["own", "built in"])
@pytest.mark.parametrize("family", FAMILIES)
def test_conditions_take_every_shortcut(family, metric):
    shortcut_cases.assert_as_plain_runs(
        hooked(tiny(family)), shortcut_cases.conditions(2), metric, "EARLIER_TOKENS"
    )


def test_conditions_run_whole_under_the_users_hooks():
    hosted = hooked(tiny("gpt2"))
    with hosted.hooks([("blocks.0.hook_mlp_out", lambda tensor, hook: tensor.roll(1, 1))]):
        shortcut_cases.assert_as_plain_runs(
            hosted, shortcut_cases.conditions(2), "own", "hooks of the user's"
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_circuits_match_the_dense_reference(family):
    model = tiny(family)
    path_cases.assert_circuits_match(model, hooked(model))
