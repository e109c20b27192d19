"""Adapted, quantised and offloaded models."""

import pytest
import reference
import torch
from models import tiny, token_lists
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import headwalk as hw

INPUTS = token_lists(12, 10)


def with_lora(target):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(
        tiny("llama"), LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
    ).eval()


@pytest.mark.parametrize("target", ["v_proj", "o_proj"])
def test_lora(target):
    model = with_lora(target)
    with pytest.warns(hw.HeadwalkWarning, match="PEFT adapter"):
        report = hw.profile(model, INPUTS, progress=False)
    reference.assert_matches(report, reference.statistics(model.merge_and_unload(), INPUTS), reference.SINKS)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_quantised(tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    tiny("llama", hidden_size=64, head_dim=16, intermediate_size=64).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(**{f"load_in_{bits}": True})
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, attn_implementation="eager"
    )
    with pytest.warns(hw.HeadwalkWarning, match="quantised"), hw.watch(model) as probe:
        attentions = model(torch.tensor(INPUTS[:1]), output_attentions=True).attentions
    scores = torch.cat(attentions)[..., 0].mean(-1)
    torch.testing.assert_close(torch.tensor(probe.report()["first_token_score"].values).float(), scores)


def test_offloaded(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    places = {
        "model.embed_tokens": "cpu",
        "model.rotary_emb": "cpu",
        "model.layers.0": "cpu",
        "model.layers.1": "disk",
        "model.norm": "cpu",
        "lm_head": "cpu",
    }
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    with pytest.warns(hw.HeadwalkWarning, match="offloaded"):
        report = hw.profile(model, INPUTS, progress=False)
    reference.assert_matches(report, reference.statistics(tiny("llama"), INPUTS), reference.SINKS)
