"""`KeepOnly`, and the senders and receivers that it rests on."""

import copy
import gc
import weakref
from functools import partial

import pandas as pd
import pytest
import torch
from edit_reference import assert_close
from models import (
    HOSTS,
    OTHERS,
    TEXT_FAMILIES,
    VOCAB,
    attachments,
    bridge,
    build,
    in_host,
    logits_of,
    packed,
    padded,
    tiny,
)
from path_cases import FAMILIES, INPUTS, SOURCES, assert_circuits_match, captured, some_paths
from path_reference import Split
from work import Work

import headwalk as hw
from headwalk.captures.stream import stream_of
from headwalk.edits import rewiring
from headwalk.edits.flow_trace import FlowTrace
from headwalk.hosts import find_host

BATCH = padded(INPUTS)
REAL = BATCH["attention_mask"] == 1
METRIC = hw.logit_diff(5, 6)
REFUSED = {
    "bert": "not a sum of its heads",
    "deepseek": "not each a projection",
    "qwen3_5": "a gate or a norm",
}


def all_paths(model):
    names = stream_of(find_host(model)).names
    return [(names.senders[s], names.receivers[r]) for s, r in names.is_path.nonzero().tolist()]


@torch.no_grad()
def kept_logits(model, paths, source, *others, batch=BATCH):
    with hw.intervene(model, *others, hw.KeepOnly(paths, source)):
        return logits_of(model, batch)[batch["attention_mask"] == 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_is_the_model(family):
    model = tiny(family)
    split = Split(model)
    assert_close(split.run(INPUTS[0]).logits, model(torch.tensor(INPUTS[:1])).logits[0], 1e-5)
    assert sorted(split.paths(INPUTS[0])) == sorted(all_paths(model))


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_circuits_match_the_dense_reference(family, host):
    model = tiny(family)
    assert_circuits_match(model, in_host(model, host))


@pytest.mark.parametrize("seed", range(4))
def test_drawn_circuits_in_three_layers_and_in_chunks(seed, monkeypatch):
    monkeypatch.setattr(rewiring, "_CPU_ENTRIES", 2**12)
    model = tiny(["llama", "neox"][seed % 2], "eager" if seed > 1 else None, seed, num_hidden_layers=3)
    assert_circuits_match(model, model, (0.05, 0.5, 0.97), seed)


@pytest.mark.parametrize(
    "family", [*TEXT_FAMILIES, *(name for name in OTHERS if name not in ("t5", "whisper"))]
)
def test_all_paths_give_the_input_and_none_the_source(family):
    model = tiny(family)
    source, before = captured(model, "left"), attachments(model)
    if family in REFUSED:
        with pytest.raises(hw.NotApplicableError, match=REFUSED[family]):
            kept_logits(model, [], source)
        return
    every = all_paths(model)
    own, theirs = (logits_of(model, padded(ids))[REAL] for ids in (INPUTS, SOURCES))
    assert torch.equal(kept_logits(model, every, source), own)
    assert_close(kept_logits(model, [], source), theirs)
    # Every receiver then works out what it gave in the source.
    assert_close(kept_logits(model, [path for path in every if path[0] != "embed"], source), theirs)
    assert attachments(model) == before


def test_processed_weights_give_the_same_circuit():
    model = tiny("gpt2")
    hosted, kept = bridge(model, compatibility=True), some_paths(Split(model), 0.5)
    found, wanted = (kept_logits(own, kept, captured(own)).log_softmax(-1) for own in (hosted, model))
    assert_close(found, wanted)


def test_packed_rows():
    model = tiny("llama")
    kept, source = some_paths(Split(model), 0.5), captured(model)
    with torch.no_grad(), hw.intervene(model, hw.KeepOnly(kept, source)):
        found = model(**packed([INPUTS])[0]).logits[0]
    assert_close(found, kept_logits(model, kept, source))


@pytest.mark.parametrize("host", HOSTS)
def test_evaluate_takes_each_inputs_twin_or_a_capture_of_them_all(host):
    model = tiny("llama")
    hosted, split = in_host(model, host), Split(model)
    kept = some_paths(split, 0.5)
    table = pd.DataFrame(kept, columns=["sender", "receiver"]).assign(effect=1.0)
    edits = {
        "twin": hw.KeepOnly(table),
        "given": hw.KeepOnly(kept, captured(hosted)),
        "z": hw.Patch(layers=0),
    }
    result = hw.evaluate(hosted, INPUTS, edits, metric=METRIC, sources=SOURCES, batch_size=1, progress=False)
    last = torch.stack([split.keeping(*pair, kept)[-1] for pair in zip(INPUTS, SOURCES, strict=True)])
    for name in ("twin", "given"):
        assert_close(
            torch.tensor(result.per_input("value").sel(condition=name).values), last[:, 5] - last[:, 6]
        )
    assert result.protocol["conditions"]["twin"].startswith(f"KeepOnly(<{len(kept)} paths ")


def test_an_appended_answer_is_rewired_too():
    model, answer = tiny("gpt2"), [7, 8, 9]
    split = Split(model)
    kept = some_paths(split, 0.5)
    edits = {"circuit": hw.KeepOnly(kept)}
    found = hw.evaluate(model, INPUTS, edits, metric=hw.log_prob(answer), sources=SOURCES, progress=False)
    for value, own, source in zip(found.per_input("value").values, INPUTS, SOURCES, strict=True):
        logits = split.keeping(own + answer[:-1], source + answer[:-1], kept)[-3:]
        assert value[0] == pytest.approx(float(logits.log_softmax(-1)[range(3), answer].sum()), abs=1e-4)


def test_edits_that_go_with_it_and_statistics_under_it():
    model = tiny("llama")
    source, every = captured(model), all_paths(model)
    others = hw.AblateSink(), hw.AblateHeads([(0, 1)])
    with torch.no_grad(), hw.intervene(model, *others):
        wanted = logits_of(model, BATCH)[REAL]
    assert_close(kept_logits(model, every, source, *others), wanted)
    with hw.intervene(model, hw.KeepOnly([], source)):
        report = hw.profile(model, INPUTS, stats=hw.Sinks(), progress=False)
    of_sources = hw.profile(model, SOURCES, stats=hw.Sinks(), progress=False)
    assert_close(torch.tensor(report["entropy"].values), of_sources["entropy"].values)


def test_half_precision():
    model = tiny("llama")
    kept = some_paths(Split(model), 0.5)
    wanted = kept_logits(model, kept, captured(model))
    with torch.autocast("cpu"):
        assert_close(kept_logits(model, kept, captured(model)), wanted, 0.05)
    assert_close(kept_logits(model.bfloat16(), kept, captured(model)), wanted, 0.05)


def test_it_keeps_no_tensor_for_each_sender_and_token(monkeypatch):
    monkeypatch.setattr(rewiring, "_CPU_ENTRIES", 2**13)
    model, ids = tiny("gpt2", n_layer=4), torch.arange(1, 61).view(2, 30)
    with torch.no_grad(), hw.capture(model) as source:
        model(ids.flip(1))
    with torch.no_grad(), hw.intervene(model, hw.KeepOnly(all_paths(model)[::2], source)), Work() as work:
        model(ids)
    assert work.largest <= 4 * 2**13


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([("1.0", "0.1 q")], "runs backwards"),
        ([("1.0", "1.1 v")], "runs backwards"),
        ([("mlp 1", "mlp 1")], "runs backwards"),
        ([("9.9", "logits")], "no sender '9.9'"),
        ([("embed", "1.1")], "no receiver '1.1'.*'1.3 q'"),
        (("embed", "logits"), "A path is a sender's name and a receiver's"),
        (pd.DataFrame({"from": ["embed"]}), "columns sender and receiver"),
        ("embed", "not a str"),
    ],
)
def test_paths_that_are_none(paths, message):
    model = tiny("gpt2")
    with pytest.raises(hw.InputError, match=message):
        kept_logits(model, paths, captured(model))


def test_a_parallel_blocks_mlp_cannot_read_its_own_heads():
    model = tiny("neox")
    with pytest.raises(hw.InputError, match=r"In condition 'c'.*runs backwards.*beside its own layer"):
        hw.evaluate(model, INPUTS, {"c": hw.KeepOnly([("0.1", "mlp 0")])}, sources=SOURCES)


def test_sources_that_do_not_fit():
    model = tiny("gpt2")
    with torch.no_grad(), hw.capture(model, layers=0) as partial_source:
        model(**padded(SOURCES))
    with pytest.raises(hw.InputError, match="holds every layer"):
        kept_logits(model, [], partial_source)
    with pytest.raises(hw.InputError, match="has no source"):
        kept_logits(model, [], None)
    with pytest.raises(hw.InputError, match="Input 1 has 4 tokens, but its source has 5"):
        kept_logits(model, [], captured(model), batch=padded([INPUTS[0], INPUTS[1][:4]]))
    with pytest.raises(hw.InputError):
        kept_logits(model, [], captured(tiny("gpt2", seed=1)))


def test_what_would_belong_to_no_path_is_refused():
    model = tiny("gpt2")
    source, kept = captured(model), all_paths(model)[::2]
    for rival in (hw.ScaleToken(1, 2.0), hw.Steer(torch.ones(32)), hw.LowRankOV(2), hw.Patch(source, "q")):
        with pytest.raises(hw.InputError, match="would belong to no path"):
            kept_logits(model, kept, source, rival)
    with (
        pytest.raises(hw.InputError, match="given first"),
        hw.intervene(model, hw.KeepOnly(kept, source), hw.AblateHeads([1])),
    ):
        model(**BATCH)
    keeping = partial(hw.intervene, model, hw.KeepOnly(kept, source))
    with pytest.raises(hw.UnsupportedModelError, match="cannot go on from a cache"), keeping():
        model.generate(**padded(INPUTS, "left"), max_new_tokens=2, do_sample=False)
    attention = model.transformer.h[1].attn
    for module in (attention.c_attn, attention.c_proj):
        with (
            pytest.raises(hw.UnsupportedModelError, match="A hook may have changed it"),
            keeping(),
            module.register_forward_hook(lambda module, args, output: output * 1.5),
        ):
            model(**BATCH)


def test_a_block_that_reads_the_stream_in_another_way_is_refused():
    model = tiny("gpt2")
    mlp, seen = model.transformer.h[0].mlp, []
    model.transformer.h[0].register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    plain = mlp.forward
    mlp.forward = lambda x: plain(x) * seen[-1].tanh()
    with pytest.raises(hw.NotApplicableError, match="reads it in more ways"):
        kept_logits(model, [], captured(model))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (
            "GPTNeoForCausalLM",
            {"hidden_size": 32, "num_heads": 4, "attention_types": [[["global", "local"], 1]]},
        ),
        ("XGLMForCausalLM", {"d_model": 32, "attention_heads": 4, "ffn_dim": 40}),
    ],
)
def test_scores_that_are_the_bare_product(kind, sizes):
    model = build(kind, "eager", **sizes, num_layers=2, vocab_size=VOCAB, bos_token_id=1, eos_token_id=None)
    source, theirs = captured(model), logits_of(model, padded(SOURCES))[REAL]
    assert_close(
        kept_logits(model, [path for path in all_paths(model) if path[0] != "embed"], source), theirs
    )
    found = []
    for sites in (("q", "k"), ("pattern",)):
        with torch.no_grad(), hw.intervene(model, *(hw.Patch(source, site) for site in sites)):
            found.append(logits_of(model, BATCH)[REAL])
    assert_close(*found)


def test_a_rotation_that_scales_some_of_the_features():
    """As in Phi-4-mini."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 3, "long_factor": [2.0] * 3, "original_max_position_embeddings": 16}
    model = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    assert model.model.rotary_emb.attention_scaling > 1.1
    without_embedding = [path for path in all_paths(model) if path[0] != "embed"]
    assert_close(
        kept_logits(model, without_embedding, captured(model)), logits_of(model, padded(SOURCES))[REAL]
    )


@pytest.mark.parametrize("family", ["neox", "qwen3", "gptj", "olmo2"])
def test_half_precision_finds_the_structure_that_float32_does(family):
    model = tiny(family)
    if family == "neox":
        # As in Pythia, whose large biases are in the features that it does not rotate.
        for layer in model.gpt_neox.layers:
            layer.attention.query_key_value.bias.data.view(4, 3, 8)[:, :2, -1] = 60
    wanted, found = (
        [own.readers for own in stream_of(find_host(each)).layers]
        for each in (model, copy.deepcopy(model).bfloat16())
    )
    for own, theirs in zip(found, wanted, strict=True):
        assert torch.equal(own.pairs, theirs.pairs)
        assert (own.q.norm is None, own.k.spans_heads) == (theirs.q.norm is None, theirs.k.spans_heads)


def test_a_runs_flow_is_freed_without_the_garbage_collector():
    model, flows = tiny("llama"), weakref.WeakSet()
    gc.disable()
    try:
        with torch.no_grad(), hw.intervene(model, FlowTrace(keep=flows.add)):
            model(**BATCH)
        assert not flows
    finally:
        gc.enable()


def test_faithfulness_is_measured_from_the_sources():
    model = tiny("gpt2")
    labels = [f"{sender} -> {receiver}" for sender, receiver in all_paths(model)]
    edits = {"all": hw.KeepOnly(labels), "none": hw.KeepOnly([])}
    result = hw.evaluate(model, INPUTS, edits, metric=METRIC, sources=SOURCES, progress=False)
    with pytest.raises(hw.InputError, match="comes from the sources"):
        result.share()
    assert result.share(above="none")["share"].tolist() == pytest.approx([1, 0])
