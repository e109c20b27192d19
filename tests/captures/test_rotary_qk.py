import pytest
import torch
from edit_reference import assert_close
from models import HOSTS, build, in_host, padded, tiny
from score_cases import INPUTS, assert_qk_gives_products, captured, without_biases

import headwalk as hw


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", ["gpt2", "neox", "llama", "gemma2"])
def test_an_offset_gives_the_product_of_any_two_tokens_that_far_apart(family, host):
    assert_qk_gives_products(captured(in_host(without_biases(tiny(family)), host))[1])


@pytest.mark.parametrize("family", ["gptj", "phi3", "gpt_oss", "falcon", "falcon_grouped"])
def test_other_rotations_and_layouts(family):
    assert_qk_gives_products(captured(without_biases(tiny(family)))[1])


def test_an_encoder_with_no_head_and_no_token_at_position_zero():
    sizes = dict(
        vocab_size=61, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=40
    )
    model = build("ModernBertModel", "sdpa", **sizes, pad_token_id=0)
    with torch.no_grad(), hw.capture(model) as run:
        model(torch.tensor(INPUTS[:1]), position_ids=torch.arange(5, 14)[None])
    assert_qk_gives_products(run[1])


def test_biases_are_left_out_and_half_precision_is_near():
    model = tiny("neox")
    expected = captured(without_biases(tiny("neox")))[1].qk(3).AB
    assert_close(captured(model)[1].qk(3).AB, expected)
    assert_close(captured(model.bfloat16())[1].qk(3).AB, expected, rtol=0.02)


def test_a_rotary_layer_asks_for_the_offset():
    layer = captured(tiny("llama"))[0]
    qk, x = layer.qk, layer.x[0]
    uses = [lambda: qk[0], lambda: qk.AB, lambda: x @ qk, lambda: qk @ x.T, lambda: layer.ov @ qk]
    for use in (*uses, qk.to_transformer_lens):
        with pytest.raises(hw.NotApplicableError, match=r"offset: qk\(1\)"):
            use()
    with pytest.raises(hw.InputError, match="no two are 9 apart"):
        qk(9)


@pytest.mark.parametrize("family", ["qwen3", "olmo2", "gemma3"])
def test_a_norm_on_q_or_k_leaves_no_matrix(family):
    with pytest.raises(hw.NotApplicableError, match=r"a norm in it.*no fixed QK matrix"):
        captured(tiny(family))[0].qk(1)


def test_gaps_in_the_positions_are_refused():
    batch = padded(INPUTS[:1])
    batch["position_ids"][:, 4:] += 3
    with pytest.raises(hw.NotApplicableError, match="depends on more than"):
        captured(tiny("llama"), batch)[0].qk(1)


def test_a_loaded_rotary_layer_needs_its_model_unchanged(tmp_path):
    model = tiny("llama")
    layer = captured(model)[1]
    layer.save(tmp_path / "layer")
    assert_qk_gives_products(hw.load_capture(tmp_path / "layer", model))
    with pytest.raises(hw.NotApplicableError, match="pass the model"):
        hw.load_capture(tmp_path / "layer").qk(1)
    model.model.layers[1].self_attn.k_proj.weight.data *= 2
    with pytest.raises(hw.InputError, match="weights have changed"):
        layer.qk(1)


def test_large_unrotated_features_do_not_hide_a_rotation_in_half_precision():
    """As in Pythia's late layers."""
    model = tiny("neox")
    expected = captured(model)[1].qk(3).AB
    model.gpt_neox.layers[1].attention.query_key_value.bias.data.view(4, 3, 8)[0, :2, 4:] += 400
    assert_close(captured(model.bfloat16())[1].qk(3).AB, expected, rtol=0.02)
