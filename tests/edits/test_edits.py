import copy
import pickle
from functools import partial

import pytest
import torch
from edit_cases import CASES, INPUTS, MATRIX, assert_edits_match, random_routing, spec
from edit_reference import assert_close, edited_run
from hypothesis import given
from hypothesis import strategies as st
from models import HOSTS, TEXT_FAMILIES, attachments, in_host, logits_of, padded, tiny, token_lists
from reference import SINKS, WALK, assert_matches, stack_statistics
from torch.utils.checkpoint import checkpoint

import headwalk as hw

IDS = torch.tensor(INPUTS[:1])


@pytest.mark.parametrize("family", TEXT_FAMILIES)
@pytest.mark.parametrize("host", HOSTS)
def test_every_edit_matches_the_dense_reference(family, host):
    model = tiny(family)
    hosted, (routing, routed) = in_host(model, host), random_routing(model)
    for name, (edits, specs) in {**CASES, "routing": ([routing], routed)}.items():
        try:
            assert_edits_match(model, hosted, edits, specs)
        except Exception as error:
            error.add_note(name)
            raise


@pytest.mark.parametrize("name", CASES)
def test_an_unpadded_call_is_edited_alike_and_the_edit_is_not_idle(name):
    edits, specs = CASES[name]
    for attention in ("sdpa", "eager"):
        model = tiny("llama", attention)
        with hw.intervene(model, *edits):
            logits = model(IDS).logits
        assert_close(logits[0], edited_run(model, INPUTS[0], specs)[0])
        assert (logits - model(IDS).logits).abs().max() > 0.01


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
@pytest.mark.parametrize("host", HOSTS)
def test_a_neutral_edit_keeps_the_logits(family, host):
    model, batch = in_host(tiny(family), host), padded(INPUTS)
    neutral = [
        hw.Temperature(1),
        hw.ScaleToken("first", 1),
        hw.LowRankOV(64),
        hw.RouteHeads(torch.eye(4)),
        hw.CrossHeadRouting(model),
    ]
    clean = logits_of(model, batch)
    for edit in neutral:
        with hw.intervene(model, edit):
            assert torch.equal(logits_of(model, batch), clean), edit


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("host", ["transformers", "bridge"])
def test_statistics_describe_the_edited_attention_in_either_order(name, host):
    model, (edits, specs) = tiny("qwen2"), CASES[name]
    hosted = in_host(model, host)
    with torch.no_grad():
        expected = stack_statistics(
            [[layer.dense() for layer in edited_run(model, ids, specs)[1]] for ids in INPUTS]
        )
    refuses = name == "zero heads for a query"
    stats = [hw.Sinks(), hw.Walk()] if refuses else None
    with (
        hw.watch(hosted, stats=stats) as outer,
        hw.intervene(hosted, *edits),
        hw.watch(hosted, stats=stats) as inner,
    ):
        logits_of(hosted, padded(INPUTS))
    for probe in (outer, inner):
        assert_matches(probe.report(), expected, SINKS + WALK if refuses else None)
        assert repr(edits[0]) in probe.report().protocol["edits"][0]
    if refuses:
        with pytest.raises(hw.NotApplicableError, match="no OV map"), hw.intervene(hosted, *edits):
            hw.profile(hosted, INPUTS, stats=[hw.Energy()], progress=False)


@pytest.mark.parametrize("name", [name for name in CASES if "low" not in name and "stacked" not in name])
def test_gradients_match_and_weights_stay(name):
    model, (edits, specs) = tiny("llama"), CASES[name]
    before = copy.deepcopy(model.state_dict())
    with hw.intervene(model, *edits):
        model(IDS).logits.square().mean().backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    twin = tiny("llama")
    with torch.no_grad():
        direction = torch.randn_like(twin.model.embed_tokens.weight).double()
        losses = []
        for step in (1e-3, -1e-3):
            twin.double().model.embed_tokens.weight.copy_(
                before["model.embed_tokens.weight"] + step * direction / 30
            )
            losses.append(edited_run(twin, INPUTS[0], specs)[0].square().mean())
    slope = (model.model.embed_tokens.weight.grad * direction).sum()
    assert slope == pytest.approx(float(losses[0] - losses[1]) * 30 / 2e-3, rel=0.01, abs=0.01)


@pytest.mark.parametrize("host", HOSTS)
def test_mean_ablation_uses_the_real_tokens_of_the_reference(host):
    model, reference = tiny("llama"), token_lists(4, 11, seed=3)
    with torch.no_grad():
        mean = torch.cat([edited_run(model, ids, [])[1][1].z for ids in reference], 1).mean(1)
    edit, hosted = hw.AblateHeads([(1, 2)], mode="mean", reference=reference), in_host(model, host)
    assert_edits_match(model, hosted, [edit], [spec("heads", layers=[1], heads=[2], mean=mean)])
    with hw.watch(hosted) as probe, hw.intervene(hosted, edit):
        logits_of(hosted, padded(INPUTS))
    assert probe.report().protocol["inputs"] == 2


def dropped_keys(model, batch, edit):
    with hw.intervene(model, edit), hw.capture(model) as run:
        model(**batch)
    columns = [(run[n].pattern().sum((1, 2)) == 0) & run[n].key_mask for n in run]
    return [run[0].key_positions[chosen].tolist() for chosen in columns]


@given(
    st.lists(st.integers(2, 12), min_size=1, max_size=3),
    st.integers(0, 99),
    st.sampled_from(["left", "right"]),
)
def test_the_random_target_ignores_batching_and_layer(lengths, seed, side):
    model, inputs, edit = tiny("llama"), token_lists(*lengths), hw.AblateSink("random", seed=seed)
    first, second = dropped_keys(model, padded(inputs, side), edit)
    assert first == second == [dropped_keys(model, padded([ids]), edit)[0][0] for ids in inputs]
    assert min(first) > 0


def test_a_mask_picks_its_own_token_in_each_row():
    mask = torch.zeros(2, 9, dtype=torch.bool)
    mask[0, 3] = mask[1, 6] = True
    assert dropped_keys(tiny("gpt2"), padded(INPUTS, "left"), hw.AblateSink(mask)) == [[3, 2]] * 2


def test_renormalising_a_sink_that_takes_nearly_everything():
    model = tiny("gpt2")
    edits = [hw.Temperature(0.005), hw.AblateSink(mode="renormalize")]
    assert_edits_match(
        model, model, edits, [spec("temperature", t=0.005), spec("renormalize", keys=[0])], "right"
    )


@pytest.mark.parametrize(
    "edit",
    [hw.AblateSink(), hw.AblateSink(mode="renormalize", heads=[1]), hw.Temperature(2), hw.RouteHeads(MATRIX)],
)
def test_a_change_to_q_v_or_the_mask_keeps_the_fused_kernel(edit):
    model = tiny("llama")
    with hw.intervene(model, edit):
        nodes, seen = [model(IDS).logits.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    names = [node.name() for node in seen]
    assert sum("FlashAttention" in name for name in names) == 2
    assert not any("Softmax" in name for name in names)


def test_output_attentions_shows_the_edit():
    model = tiny("llama", "eager")
    for edits, specs in CASES.values():
        with hw.intervene(model, *edits):
            patterns = model(IDS, output_attentions=True).attentions
        assert_close(patterns[1][0], edited_run(model, INPUTS[0], specs)[1][1].A)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_training_gives_the_same_gradients(reentrant):
    gradients = []
    edits = [
        hw.AblateSink("sink"),
        hw.ScaleToken("random", 2),
        hw.Knockout(-1, 2, mode="drop"),
        hw.LowRankOV(3),
    ]
    for checkpointing in (False, True):
        model = tiny("llama").train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with hw.intervene(model, *edits), hw.watch(model) as probe:
            torch.autograd.backward(sum(model(ids, labels=ids).loss for ids in (IDS, IDS[:, 2:])))
        assert probe.report().protocol["inputs"] == 2
        gradients.append(model.model.embed_tokens.weight.grad)
    assert_close(*gradients)
    with hw.intervene(model, hw.AblateSink()):
        loss = model(IDS, labels=IDS).loss
    with pytest.raises(hw.UnsupportedModelError, match="backward"):
        torch.autograd.backward(loss)


def test_the_users_own_checkpoint_round_the_model_is_edited_too():
    model, gradients = tiny("llama"), []
    for run in (model, partial(checkpoint, model, use_reentrant=False)):
        with hw.intervene(model, hw.Temperature(0.5)):
            gradients += torch.autograd.grad(
                run(IDS, use_cache=False).logits.sum(), model.model.embed_tokens.weight
            )
    assert_close(*gradients)


def test_a_recomputed_z_gets_attention_dropout():
    model = tiny("llama", attention_dropout=0.5).train()
    with hw.intervene(model, hw.Knockout(-1, 2, mode="drop")):
        assert not torch.equal(model(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(dtype):
    model = tiny("llama").to(dtype)
    for edits, specs in CASES.values():
        with hw.intervene(model, *edits), hw.watch(model, stats=[hw.Sinks()]):
            logits = model(IDS).logits
        assert_close(logits[0], edited_run(model, INPUTS[0], specs)[0], rtol=25 * torch.finfo(dtype).eps)


def test_edits_are_values():
    edit = hw.AblateSink(3, layers=[1], heads=[0, 2])
    assert edit == hw.AblateSink(3, layers=1, heads=torch.tensor([0, 2])) == pickle.loads(pickle.dumps(edit))
    assert len({edit, copy.deepcopy(edit), hw.AblateSink(2)}) == 2
    assert repr(edit) == "AblateSink(3, mode='drop', layers=[1], heads=[0, 2])"
    with pytest.raises(AttributeError, match="cannot assign"):
        edit.mode = "renormalize"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hw.AblateSink(9), "Position 9 in target is out of range"),
        (lambda: hw.AblateSink("last"), "target is"),
        (lambda: hw.AblateSink(mode="zero"), "mode is"),
        (lambda: hw.AblateSink(layers=[]), "selects nothing"),
        (lambda: hw.AblateSink(layers=2), "Layer 2 is out of range"),
        (lambda: hw.AblateSink(heads=4), "Head 4 is out of range"),
        (lambda: hw.AblateSink(heads=(0, 1)), "could be one"),
        (lambda: hw.AblateSink(heads=[(0, 1)], layers=1), "selects nothing"),
        (lambda: hw.AblateSink(torch.ones(1, 4, dtype=torch.bool)), r"shape \[1, 4\]"),
        (lambda: hw.AblateSink(torch.zeros(1, 9, dtype=torch.bool)), "all False"),
        (lambda: hw.Knockout(2, 5), "selected nothing"),
        (lambda: hw.Knockout(2, None), "no other key"),
        (lambda: hw.Temperature(0), "temperature"),
        (lambda: hw.Temperature(2, queries=slice(20, None)), "selected nothing"),
        (lambda: hw.ScaleToken("sink", 2), "clean run"),
        (lambda: hw.AblateHeads([0], mode="mean"), "needs reference"),
        (lambda: hw.RouteHeads(torch.ones(3, 3)), "has 4 heads"),
        (lambda: [hw.AblateSink], "takes edits"),
    ],
)
def test_a_bad_edit_is_named_and_leaves_the_model_as_it_was(make, message):
    model = tiny("llama")
    before, logits = attachments(model), model(IDS).logits
    with pytest.raises(hw.InputError, match=message), hw.intervene(model, make()):
        model(IDS)
    assert attachments(model) == before
    assert torch.equal(model(IDS).logits, logits)
