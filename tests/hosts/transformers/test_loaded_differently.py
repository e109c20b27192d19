"""Adapted, quantised and offloaded models, and other attention kernels."""

import pytest
import reference
import torch
from edit_cases import CASES, assert_edits_match
from models import padded, tiny, token_lists
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import headwalk as hw

INPUTS = token_lists(12, 10)
WIDE = dict(hidden_size=64, head_dim=16, intermediate_size=64)


def with_lora(model, *targets, **options):
    return get_peft_model(
        model, LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)
    ).eval()


@pytest.mark.parametrize(("family", "target"), [("llama", "v_proj"), ("llama", "o_proj"), ("gpt2", "c_attn")])
def test_lora_is_added_to_the_weights_while_it_is_on(family, target):
    model = with_lora(tiny(family), target, use_rslora=True)
    adapted = hw.profile(model, INPUTS, progress=False)
    with model.disable_adapter():
        reference.assert_matches(
            hw.profile(model, INPUTS, progress=False), reference.statistics(tiny(family), INPUTS)
        )
    reference.assert_matches(adapted, reference.statistics(model.merge_and_unload(), INPUTS))


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["v_proj"], use_dora=True),
        IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
    ],
)
def test_other_adapters_keep_sinks_and_refuse_transports(config):
    model = get_peft_model(tiny("llama"), config).eval()
    with pytest.warns(hw.HeadwalkWarning, match="PEFT adapter"):
        report = hw.profile(model, INPUTS, progress=False)
    reference.assert_matches(report, reference.statistics(model.merge_and_unload(), INPUTS), reference.SINKS)


def quantised(folder, **options):
    pytest.importorskip("bitsandbytes")
    tiny("llama", **WIDE).save_pretrained(folder)
    config = BitsAndBytesConfig(**options)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, attn_implementation="eager", device_map="cpu"
    )


@pytest.mark.parametrize("adapted", [False, True])
def test_4_bit_transports_use_the_dequantised_weights(tmp_path, adapted):
    model, twin = quantised(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4"), tiny("llama", **WIDE)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    model = with_lora(model, "v_proj") if adapted else model
    layers = model.get_base_model().model.layers if adapted else model.model.layers
    for name, linear in twin.model.layers.named_modules():
        if isinstance(linear, torch.nn.Linear):
            linear.weight.data = layers.get_submodule(name)(torch.eye(linear.in_features)).T.detach()
    reference.assert_matches(hw.profile(model, INPUTS, progress=False), reference.statistics(twin, INPUTS))


def test_8_bit_keeps_sinks_and_refuses_transports(tmp_path):
    model = quantised(tmp_path, load_in_8bit=True)
    with pytest.warns(hw.HeadwalkWarning, match="8-bit"), hw.watch(model) as probe:
        attentions = model(torch.tensor(INPUTS[:1]), output_attentions=True).attentions
    scores = torch.cat(attentions)[..., 0].mean(-1)
    torch.testing.assert_close(torch.tensor(probe.report()["first_token_score"].values).float(), scores)


def test_a_layer_offloaded_to_disk_gives_the_same_results(tmp_path):
    plain = tiny("qwen2")
    plain.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"), "cpu"
    )
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map={**places, "model.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    assert model.model.layers[1].self_attn.v_proj.weight.is_meta
    reference.assert_matches(hw.profile(model, INPUTS, progress=False), reference.statistics(plain, INPUTS))
    assert_edits_match(plain, model, *CASES["stacked against the order of sites"])


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def test_flex_attention_is_watched_and_edited():
    plain, model = tiny("mistral", head_dim=16), tiny("mistral", "flex_attention", head_dim=16)
    with hw.watch(model) as probe:
        model(**padded(INPUTS, "left"))
    reference.assert_matches(probe.report(), reference.statistics(plain, INPUTS))
    assert_edits_match(plain, model, *CASES["stacked against the order of sites"])
