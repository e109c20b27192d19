import pytest
import torch
from circuit_reference import assert_near
from models import build

import headwalk as hw


def test_a_decoder_whose_cross_attention_never_runs_has_scores_for_its_self_attention():
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    model = build("WhisperForCausalLM", "sdpa", vocab_size=64, **sizes, **special).requires_grad_(False)
    W_E = model.get_input_embeddings().weight.double()
    W_U = model.get_output_embeddings().weight.double().T
    expected = []
    for layer in model.model.decoder.layers:
        W_V = layer.self_attn.v_proj.weight.double().view(4, 8, 32).mT
        W_O = layer.self_attn.out_proj.weight.double().T.reshape(4, 8, 32)
        values = torch.linalg.eigvals(W_E @ W_V @ W_O @ W_U)
        expected.append(values.sum(-1).real / values.abs().sum(-1))

    scores = hw.copying_scores(model)
    assert scores["layer"].values.tolist() == [0, 2]
    assert_near(scores, torch.stack(expected))
    with pytest.raises(hw.InputError, match=r"Layers \[1\] did not run"):
        hw.copying_scores(model, layers=[0, 1])
