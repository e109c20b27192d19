import copy

import numpy as np
import pytest
import torch
from circuit_cases import (
    INPUTS,
    RIGHT,
    SOURCES,
    WRONG,
    assert_copying_scores_match,
    assert_readouts_match,
    captured,
    dense_direct_effect,
)
from circuit_reference import SITES, assert_near
from edit_cases import Boost, Flatten, random_routing
from edit_reference import assert_close
from folders import FIXTURES
from graph_models import Net, random_graphs
from models import (
    _GROUPED,
    HOSTS,
    attachments,
    bridge,
    build,
    in_host,
    logits_of,
    packed,
    padded,
    tiny,
    tiny_tokenizer,
    traced,
)
from torch_geometric.data import Batch

import headwalk as hw

pytestmark = pytest.mark.filterwarnings("ignore:This model soft-caps")
BATCH = padded(INPUTS)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_readouts_match_in_every_host(family, host):
    model = tiny(family)
    hosted = in_host(model, host)
    assert_readouts_match(model, hosted)
    assert_copying_scores_match(model, hosted)


@pytest.mark.parametrize("family", ["neox", "olmo2", "opt", "gemma3", "gpt_oss", "mistral"])
def test_readouts_match_in_other_families(family):
    assert_readouts_match(tiny(family), tiny(family))


def test_a_decoder_whose_cross_attention_never_runs_has_readouts():
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    model, seen = build("WhisperForCausalLM", "sdpa", vocab_size=64, **sizes, **special), []
    norm = model.model.decoder.layer_norm
    norm.register_forward_hook(lambda module, args, output: seen.append(args[0]))
    with torch.no_grad(), hw.capture(model) as run:
        logits = model(torch.arange(1, 8)[None]).logits
    offset = model.proj_out(norm.bias).detach()
    assert_close(run.unembed(seen[0][0, 2], position=2) + offset, logits[0, 2])
    assert np.isfinite(run.logit_attribution(3)).all()


def test_multipliers_are_applied_and_need_the_layer():
    model = build("GraniteForCausalLM", "sdpa", **_GROUPED, residual_multiplier=0.22, logits_scaling=8.0)
    assert_readouts_match(model, model)
    run = captured(model, BATCH)
    with pytest.raises(hw.InputError, match=r"norm or a multiplier.*Pass layer="):
        run.unembed(vector := run[0].write(8))
    assert_close(run.unembed(vector, layer=0), 0.22 * run.unembed(vector, layer="stream"))
    half = captured(copy.deepcopy(model).bfloat16(), BATCH)
    assert_near(half.logit_attribution(RIGHT, WRONG), run.logit_attribution(RIGHT, WRONG), rtol=0.1, floor=0)


@pytest.mark.parametrize("family", ["llama", "bloom", "falcon", "gptj", "deepseek"])
def test_the_final_stream_unembeds_to_the_logits(family):
    model, seen = tiny(family), []
    norm = [module for module in model.modules() if "Norm" in type(module).__name__][-1]
    norm = getattr(model.base_model, "ln_f", norm)
    norm.register_forward_hook(lambda module, args, output: seen.append(args[0]))
    run, before = captured(model, BATCH), attachments(model)
    with torch.no_grad():
        offset = model.get_output_embeddings()(norm(torch.zeros(32)))
    assert_close(run.unembed(seen[0][1, 2], position=2, batch=1) + offset, logits_of(model, BATCH)[1, 2])
    assert attachments(model) == before


def test_a_write_is_unembedded_at_its_own_token():
    model = tiny("llama")
    run = captured(model, padded(INPUTS, "left"))
    # The second input's token 2 is at index 6 of its row. Later tokens do not change it.
    written = run[0].write(6, 4, batch=1)
    expected = dense_direct_effect(model, INPUTS[1][:3], written[None].double(), 0)[0]
    assert_close(run.unembed(written), expected)
    assert_close(run.select(batch=1).unembed(written), expected)
    assert_close(run.unembed(run.select(batch=1)[0].write(6, 4)), expected)
    assert_close(run.unembed(2 * written, position=2, batch=1), 2 * expected)
    for options, missing in (({}, "batch="), ({"batch": 1}, "position=")):
        with pytest.raises(hw.InputError, match=f"Pass {missing}"):
            run.unembed(2 * written, **options)
    with pytest.raises(hw.InputError, match="Pass position="):
        run.unembed(written, batch=0)


def test_processed_weights_give_the_same_attributions():
    model = tiny("gpt2")
    processed = bridge(model, compatibility=True, fold_value_biases=False, fold_ln=False)
    assert_near(*(captured(m, BATCH).logit_attribution(RIGHT, WRONG) for m in (processed, model)), floor=0)


def with_bent_z():
    model = tiny("llama")
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda module, args: args[0].sin())
    return model


def test_a_model_of_images_that_has_a_vocabulary_is_refused():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
    model = build("BeitForMaskedImageModeling", image_size=8, patch_size=4, vocab_size=64, **sizes)
    with hw.capture(model) as run:
        model(torch.ones(1, 3, 8, 8))
    with pytest.raises(hw.NotApplicableError, match=r"logit_attribution does not apply.*reads pixel_values"):
        run.logit_attribution(5)
    with pytest.raises(hw.NotApplicableError, match=r"copying_scores does not apply.*reads pixel_values"):
        hw.copying_scores(model)


def test_models_with_no_direct_path_are_refused():
    post_norm = tiny("opt", do_layer_norm_before=False)
    for model, reason in (
        (tiny("bert"), "final norm"),
        (post_norm, "final norm"),
        (with_bent_z(), "layer"),
    ):
        with pytest.raises(hw.NotApplicableError, match=f"logit_attribution does not apply.*{reason}"):
            captured(model, BATCH).logit_attribution(5)
    model = tiny("llama")
    with hw.capture(model.model) as run:
        model.model(**BATCH)
    with pytest.raises(hw.NotApplicableError, match="AutoModelForCausalLM"):
        run.logit_attribution(5)
    run = captured(model, BATCH)
    model.model.layers[1].register_forward_hook(lambda module, args, output: output * 2)
    with pytest.raises(hw.NotApplicableError, match="layer 1's block does not just add"):
        run[:1].logit_attribution(5)
    model.lm_head.weight.data += 1
    with pytest.raises(hw.InputError, match="weights have changed"):
        run.logit_attribution(5)
    with pytest.warns(hw.HeadwalkWarning, match="before the cap"):
        captured(tiny("gemma2"), BATCH).logit_attribution(5)


def test_positions_answers_and_top_tokens():
    hosted = traced(tiny("llama"), tiny_tokenizer())
    run = captured(hosted, BATCH)
    expected = run.logit_attribution(RIGHT, WRONG)
    assert_near(run.logit_attribution(["w7", "w20"], "w11", position=hw.each([8, 4])), expected)
    assert_near(captured(tiny("llama"), packed([INPUTS])[0]).logit_attribution(RIGHT, WRONG), expected)
    assert_near(run.logit_attribution(RIGHT) - run.logit_attribution(WRONG), expected)
    assert_near(
        run.select(batch=[1]).logit_attribution(20, WRONG, position=hw.matching(f"w{INPUTS[1][-1]}"))[0],
        expected[1],
    )
    table, logits = run.unembed(run[1].write(8), top=3), run.unembed(run[1].write(8))
    assert table["token"].tolist() == [f"w{token}" for token in logits.topk(3).indices]
    with pytest.raises(hw.InputError, match="picks 0 in input 1"):
        run.logit_attribution(RIGHT, position=7)
    with pytest.raises(hw.InputError, match=r"Query 8 of row 1 is padding\. That row's tokens are 0 to 4"):
        run[0].write(-1, batch=1)


def test_a_decoding_step_reads_out_as_the_finished_text_does():
    model = tiny("mistral")
    with hw.capture(model) as run:
        ids = model.generate(BATCH["input_ids"][:1], max_new_tokens=3, do_sample=False)
    whole = captured(model, {"input_ids": ids[:, :-1]}).logit_attribution(7, WRONG, by_key=True)
    assert_near(run.calls[-1].logit_attribution(7, WRONG, by_key=True), whole, floor=0)


def test_writes_add_up_to_the_output_and_follow_edits():
    model = tiny("gpt2")
    layer, b_O = captured(model, BATCH)[1], model.transformer.h[1].attn.c_proj.bias
    assert_close(
        sum(layer.write(3, j, head=h, batch=1) for j in range(9) for h in range(4)) + b_O,
        layer.output()[1, 3],
    )
    source = captured(model, padded(SOURCES))
    with hw.intervene(model, hw.Patch(source, heads=[2], queries=3)):
        layer = captured(model, BATCH)[1]
    assert_close(layer.write(3, head=2), source[1].write(3, head=2))
    assert_close(sum(layer.write(4, j) for j in range(9)), layer.write(4))
    with pytest.raises(hw.NotApplicableError, match="not a sum over its edges"):
        layer.write(3, 0)
    with pytest.raises(hw.NotApplicableError, match="a gate"):
        captured(with_bent_z(), BATCH)[1].write(3)


def test_factored_maps_multiply_on_either_side():
    layer = captured(tiny("gpt2"), BATCH)[1]
    ov, left, right = layer.ov, torch.randn(5, 32), torch.randn(32, 7)
    assert (left @ ov @ right).A.shape == (4, 5, 8)
    assert_close((left @ ov @ right)[2].AB, left @ ov.AB[2] @ right)
    assert_close((left.numpy() @ ov[1] @ right.bfloat16()).AB, left @ ov.AB[1] @ right.bfloat16().float())
    assert_close((ov[0] @ layer.qk)[3].AB, ov.AB[0] @ layer.qk.AB[3])
    assert_close((ov @ layer.qk[1].to_transformer_lens()).AB, ov.AB @ layer.qk.AB[1])
    assert_close(left[0] @ ov, left[0] @ ov.AB)
    assert_close(layer.transport(3, 1) @ right[:, 0], layer.transport(3, 1).AB @ right[:, 0])
    for wrong in (lambda: ov @ left, lambda: right @ ov, lambda: ov[0, 1]):
        with pytest.raises(hw.InputError, match=r"Factored\(shape"):
            wrong()


def assert_same_layer(a, b, rows=slice(None)):
    for name in ("pattern", "output", "entropy"):
        assert_close(getattr(a, name)(), getattr(b, name)()[rows], 1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "bloom"])
@pytest.mark.parametrize("edited", ["no", "in closed form", "by a method", "by routing"])
def test_a_run_slices_moves_and_saves(family, edited, tmp_path):
    model = tiny(family)
    edits = {
        "no": [hw.Temperature(1.0)],
        "in closed form": [hw.Knockout(None, 1, heads=[2]), hw.Temperature(0.5), hw.AblateSink()],
        "by a method": [Boost(2.0), Flatten()],
        "by routing": [random_routing(model)[0]],
    }[edited]
    with hw.intervene(model, edits):
        run = captured(model, BATCH)
    run.select(batch=[1, 0, 1]).to("cpu").save(tmp_path / "run.safetensors")
    loaded = hw.load_capture(tmp_path / "run.safetensors", model)
    assert list(loaded) == [0, 1] and list(run[1:]) == list(run[[-1]]) == [1]
    for layer in run:
        assert_same_layer(loaded[layer], run[layer], [1, 0, 1])
    assert_close(loaded.rollout(), run.rollout()[[1, 0, 1]])
    assert_near(loaded.logit_attribution(7, WRONG), run.logit_attribution(7, WRONG)[[1, 0, 1]])
    run[1].select(batch=slice(1, 2)).save(tmp_path / "layer.safetensors")
    assert_same_layer(hw.load_capture(tmp_path / "layer.safetensors"), run[1], [1])


def test_a_loaded_run_patches_and_knows_its_model(tmp_path):
    model, path = tiny("gpt2"), tmp_path / "run.safetensors"
    (source := captured(model, padded(SOURCES, "left"))).save(path)
    loaded = hw.load_capture(path)
    assert_close(loaded[0].qk.AB, source[0].qk.AB)
    for site in SITES:
        results = []
        for own in (loaded, source):
            with hw.intervene(model, hw.Patch(own, site, heads=[1])):
                results.append(logits_of(model, BATCH))
        assert torch.equal(*results)
    hw.intervene(copy.deepcopy(model).bfloat16(), hw.Patch(loaded))
    for use in (
        lambda other: hw.load_capture(path, other),
        lambda other: hw.intervene(other, hw.Patch(loaded)),
    ):
        with pytest.raises(hw.InputError, match="another model"):
            use(tiny("gpt2", seed=1))
    with pytest.raises(hw.InputError, match=r"load_capture\(path, model\)"):
        loaded.logit_attribution(7)
    whole = path.read_bytes()
    for content, message in (
        (whole[:-40] + bytes(40), "damaged"),
        (whole[:200], "damaged"),
        (whole.replace(b'"version":"2"', b'"version":"9"'), "newer headwalk"),
        ((FIXTURES / "routing-v1.safetensors").read_bytes(), "not a headwalk capture"),
    ):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(hw.FileError, match=message):
            hw.load_capture(tmp_path / "bad")


@pytest.mark.parametrize("kind", ["gat", "gps", "own_sparse"])
def test_graph_runs_slice_and_save(kind, tmp_path):
    net, batch = Net(kind), Batch.from_data_list(random_graphs(6, 8, 7))
    with torch.no_grad(), hw.capture(net) as run:
        net(batch.x, batch.edge_index, batch.edge_attr, batch.batch)
    run.select(batch=np.array([False, True, True])).save(tmp_path / "run")
    layer = hw.load_capture(tmp_path / "run")[1]
    assert_same_layer(layer, run[1], [1, 2])
    assert_close(sum(layer.write(2, key, batch=1) for key in range(8)), run[1].write(2, batch=2))


def test_the_first_capture_format_still_opens():
    model = tiny("llama")
    loaded, run = hw.load_capture(FIXTURES / "capture-v1.safetensors"), captured(model, BATCH)
    assert_same_layer(loaded[1], run[1])
