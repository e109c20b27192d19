import random

import pytest
import torch
from edit_reference import assert_close
from models import HOSTS, bridge, build, in_host, packed, padded, tiny, token_lists
from score_cases import INPUTS, assert_scores_match, assert_sums_to_score, assert_table, captured
from score_reference import scores_of

import headwalk as hw
from headwalk.captures.scores import ScoreParts

FAMILIES = ["gpt2", "neox", "llama", "qwen3", "gemma2", "bloom"]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_part_matches_the_reference(family, host):
    model = tiny(family)
    assert_scores_match(model, captured(in_host(model, host)))


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("family", ["neox", "gemma2"])
def test_the_first_layer_and_a_deeper_one(family, layer):
    kinds = {"layer_types": ["full_attention"] * 3} if family == "gemma2" else {}
    model = tiny(family, num_hidden_layers=3, **kinds)
    assert_scores_match(model, captured(model, padded(INPUTS)), layer, "right")


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama", "qwen3"])
def test_packed_rows(family):
    model = tiny(family)
    batch = packed([INPUTS], "positions" if family != "gpt2" else "mask")[0]
    assert_scores_match(model, captured(model, batch), side="right")


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama", "qwen3", "gemma2"])
def test_processed_weights_move_only_the_value_biases(family):
    model = tiny(family)
    assert_scores_match(model, captured(bridge(model, True, fold_value_biases=False)))
    run = captured(bridge(model, True))
    assert_sums_to_score(run, 1, 3, 8, 6, 1, getattr(model.config, "attn_logit_softcapping", None))
    names, table = scores_of(model, INPUTS[0], 1).table(3)
    unmoved = [names.index("embed"), names.index("mlp 0")]
    found = torch.tensor(run.explain_score(1, 3, 8, 6).values)
    assert_close(found[unmoved][:, unmoved], table[8, 6][unmoved][:, unmoved])


@pytest.mark.parametrize("family", ["opt", "olmo2", "gemma3", "phi3", "gpt_oss", "gptj", "falcon_alibi"])
def test_any_edge_sums_to_its_score(family):
    run, draw = captured(tiny(family)), random.Random(0)
    for layer in run:
        edges = run[layer].scores().isfinite().nonzero().tolist()
        for row, head, query, key in draw.sample(edges, 4):
            assert_sums_to_score(run, layer, head, query, key, row)


def test_layers_that_work_out_their_own_scores():
    sizes = dict(vocab_size=61, hidden_size=32, num_layers=2, num_heads=4, max_position_embeddings=64)
    unscaled = captured(build("GPTNeoForCausalLM", "eager", **sizes, attention_types=[[["global"], 2]]))
    assert_sums_to_score(unscaled, 1, 2, 8, 4)
    assert "position bias" not in unscaled.explain_score(1, 2, 8, 4).key_part
    # Twelve heads have slopes that bf16 rounds.
    run = captured(tiny("falcon_alibi", "eager", hidden_size=48, num_attention_heads=12))
    assert_sums_to_score(run, 1, 9, 8, 4)
    assert run.explain_score(1, 9, 8, 4).loc["position bias", "position bias"] > 0


@pytest.mark.parametrize("family", ["gpt2", "mistral", "bloom"])
def test_against_the_mean_of_the_keys_that_the_query_sees(family):
    model, (ids,) = tiny(family), token_lists(21)
    run = captured(model, padded([token_lists(23)[0], ids], "left"))
    names, table = scores_of(model, ids, 1).table(2)
    seen = slice(16, 20) if family == "mistral" else slice(0, 20)
    found = run.explain_score(1, 2, 21, 19, batch=1, against="mean")
    assert_table(found, names, table[19, 17] - table[19, seen].mean(0))


def test_what_all_keys_share_drops_out_against_another():
    model = tiny("gpt2")
    model.transformer.h[1].attn.c_attn.bias.data[32:64] += 50
    run, plain = captured(model), captured(tiny("gpt2"))
    assert abs(run.explain_score(1, 0, 8, 3)).sum("query_part").idxmax() == "bias"
    lead, plain_lead = (torch.tensor(r.explain_score(1, 0, 8, 3, against=5).values) for r in (run, plain))
    assert_close(lead, plain_lead)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_all_heads_parts_at_once_are_the_same(family):
    run = captured(tiny(family))
    found = ScoreParts(run.calls[0], 1, 1).of_tokens(torch.arange(3, 9))
    assert found.q_holds.all() and found.k_holds.all()
    for head in range(4):
        table = found.q[5, head] @ found.k[1, head // 2].T
        assert_table(run.explain_score(1, head, 8, 4, batch=1), found.names, table)


@pytest.mark.parametrize("family", ["neox", "qwen3", "gemma2", "bloom"])
def test_half_precision(family):
    model = tiny(family)
    exact = captured(model).explain_score(1, 2, 8, 4)
    found = captured(model.bfloat16()).explain_score(1, 2, 8, 4)
    assert_close(torch.tensor(found.values), exact.values, rtol=0.05)


def test_rounding_that_moves_a_score_warns():
    model = tiny("llama")
    model.model.layers[1].self_attn.q_proj.weight.data *= 4096
    run = captured(model.bfloat16())
    with pytest.warns(hw.HeadwalkWarning, match="rounding, in torch.bfloat16"):
        run.explain_score(1, 2, 8, 4)


def test_a_rotation_is_found_beside_much_larger_features_that_have_none():
    """As in Pythia's late layers."""
    model = tiny("neox")
    model.gpt_neox.layers[1].attention.query_key_value.bias.data.view(4, 3, 8)[0, :2, 4:] += 100
    exact = captured(model).explain_score(1, 2, 8, 4)
    found = captured(model.bfloat16()).explain_score(1, 2, 8, 4)
    assert_close(torch.tensor(found.values), exact.values, rtol=0.05)


def test_a_loaded_capture_needs_its_model_unchanged(tmp_path):
    model = tiny("llama")
    run = captured(model)
    run.save(tmp_path / "run")
    assert_scores_match(model, hw.load_capture(tmp_path / "run", model))
    with pytest.raises(hw.InputError, match="Pass the model"):
        hw.load_capture(tmp_path / "run").explain_score(1, 0, 8, 3)
    model.model.layers[1].self_attn.q_proj.weight.data *= 2
    with pytest.raises(hw.InputError, match="weights have changed"):
        run.explain_score(1, 0, 8, 3)
    assert_scores_match(model, captured(model))


def test_a_capture_with_gradients():
    model = tiny("llama")
    with hw.capture(model, grad=True) as run:
        model(**padded(INPUTS, "left"))
    assert_scores_match(model, run)


def test_a_decoding_step_is_refused_and_its_prompt_is_not():
    model = tiny("llama")
    with hw.capture(model) as run:
        model.generate(torch.tensor(INPUTS[:1]), max_new_tokens=2, do_sample=False)
    assert_sums_to_score(run.calls[0], 1, 0, 8, 3)
    with pytest.raises(hw.NotApplicableError, match=r"decoding step.*finished text"):
        run.calls[1].explain_score(1, 0, 0, 3)
    with pytest.raises(hw.InputError, match=r"run.calls\[i\].explain_score"):
        run.explain_score(1, 0, 8, 3)


def test_what_has_no_score_is_refused_by_name():
    model = tiny("mistral")
    run = captured(model)
    for query, key, options in [(3, 5, {}), (8, 1, {}), (4, 2, {"batch": 1}), (8, 7, {"against": 0})]:
        with pytest.raises(hw.InputError, match="cannot see key"):
            run.explain_score(1, 0, query, key, **options)
    with pytest.raises(hw.InputError, match="head 4 is out of range"):
        run.explain_score(1, 4, 8, 7)
    with pytest.raises(hw.InputError, match="or 'mean'"):
        run.explain_score(1, 0, 8, 7, against="max")
    with pytest.raises(hw.InputError, match=r"lacks layers \[0\]"):
        captured(model, layers=[1]).explain_score(1, 0, 8, 7)
    with pytest.raises(hw.NotApplicableError, match="not a sum of its heads and MLPs"):
        captured(tiny("bert")).explain_score(1, 0, 8, 7)
    with pytest.raises(hw.NotApplicableError, match="dropout"):
        captured(tiny("gpt2").train()).explain_score(1, 0, 8, 7)


class Sharpen(hw.Edit):
    def scores(self, scores, tile):
        return scores * 2


def edited(model, edit):
    with hw.intervene(model, edit):
        return captured(model)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_edits_that_the_parts_do_not_add_up_to_are_refused(family):
    model = tiny(family)
    refusals = {
        "more than q.k": Sharpen(layers=[1]),
        "q at token 8": hw.ScaleToken(-1, 3.0, site="attention_input", dims=[0, 1], layers=[1]),
        "k at token 4": hw.ScaleToken(4, 3.0, site="attention_input", dims=[0, 1], layers=[1]),
        "layer 0's output": hw.Steer(torch.ones(32), layers=[0]),
        "stream at layer 1": hw.ScaleToken(4, 3.0, layers=[1]),
    }
    for message, edit in refusals.items():
        with pytest.raises(hw.NotApplicableError, match=message):
            edited(model, edit).explain_score(1, 0, 8, 4)


@pytest.mark.parametrize("site", ["q", "k"])
def test_a_patched_head_is_refused_and_its_neighbour_is_not(site):
    model = tiny("llama")
    source = captured(model, padded(token_lists(9, 6, seed=1), "left"))
    run = edited(model, hw.Patch(source, site=site, layers=[1], heads=[0]))
    with pytest.raises(hw.NotApplicableError, match=r"changed head 1.0's [qk]"):
        run.explain_score(1, 0, 8, 4)
    plain = captured(model).explain_score(1, 1, 8, 4)
    assert_table(run.explain_score(1, 1, 8, 4), list(plain.key_part.values), plain.values)


def test_an_ablated_head_has_no_part():
    run = edited(tiny("llama"), hw.AblateHeads(layers=[0], heads=[2], mode="zero"))
    assert_sums_to_score(run, 1, 0, 8, 4)
    found = run.explain_score(1, 0, 8, 4)
    assert not found.loc["0.2"].any() and not found.loc[:, "0.2"].any() and found.loc["0.1"].any()


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
@pytest.mark.parametrize("point", ["hook_q", "hook_attn_scores"])
def test_a_hook_is_not_taken_for_a_part(family, point):
    hosted = bridge(tiny(family))
    with hosted.hooks([(f"blocks.1.attn.{point}", lambda value, hook: value * 1.1)]):
        run = captured(hosted, padded(INPUTS[:1]))
    with pytest.raises(hw.NotApplicableError, match="hook"):
        run.explain_score(1, 0, 8, 4)
