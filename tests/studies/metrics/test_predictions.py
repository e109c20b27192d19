"""The metrics "loss", "kl" and `prob_diff` in every experiment, against dense float64 runs of each input alone."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from circuit_cases import INPUTS, QUIET, SOURCES
from circuit_reference import assert_near, estimated_patches, exact_patches
from edit_cases import spec
from edit_reference import edited_run
from models import FAMILIES, VOCAB, bridge, build, padded, tiny, tiny_tokenizer, words
from reference import in_float64
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import headwalk as hw
from headwalk.studies.metrics.loss import _divergences

LATER = [{7, 8, 9}, {20}]
EARLIER = [{11}, {21, 22, 7}]


def kl(before, after):
    before, after = before.double().log_softmax(-1), after.double().log_softmax(-1)
    return (before.exp() * (before - after)).sum(-1)


def dense(name, model, number):
    """The metric of one input, as a function of its logits."""
    ids = INPUTS[number]
    clean = edited_run(model, ids, [])[0].detach()

    def probabilities(logits):
        last = logits[-1].softmax(-1)
        return last[list(LATER[number])].sum() - last[list(EARLIER[number])].sum()

    return {
        "loss": lambda logits: cross_entropy(logits[:-1], torch.tensor(ids[1:])),
        "kl": lambda logits: kl(clean, logits).mean(),
        "prob_diff": probabilities,
    }[name]


def given(name):
    return hw.prob_diff(LATER, EARLIER) if name == "prob_diff" else name


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("loss", "exact"),
        ("loss", "gradient"),
        ("kl", "exact"),
        ("prob_diff", "exact"),
        ("prob_diff", "gradient"),
    ],
)
def test_patches_and_the_sources_value(name, method):
    model = tiny("llama")
    run, find = partial(edited_run, model), exact_patches if method == "exact" else estimated_patches
    metrics = [dense(name, model, number) for number in range(2)]
    result = hw.patch_heads(
        model, padded(INPUTS, "left"), padded(SOURCES), metric=given(name), method=method, **QUIET
    )
    expected = [find(run, *own, sites=["z"]) for own in zip(INPUTS, SOURCES, metrics, strict=True)]
    assert_near(result.per_input("effect"), np.array(expected), floor=0)
    for key, side in (("baseline", INPUTS), ("source", SOURCES)):
        values = [metric(run(ids, [])[0]).item() for metric, ids in zip(metrics, side, strict=True)]
        assert_near(result.per_input(key), values)


@pytest.mark.parametrize("name", ["loss", "kl", "prob_diff"])
@pytest.mark.parametrize("host", [lambda model: model, bridge])
def test_sink_ablation(name, host):
    model = tiny("gpt2")
    result = hw.sink_ablation(host(model), INPUTS, metric=given(name), target="first", modes="drop", **QUIET)
    logits = [edited_run(model, ids, [spec("drop", keys=[0])])[0] for ids in INPUTS]
    assert_near(
        result.per_input("sink")[:, 0], [dense(name, model, n)(own).item() for n, own in enumerate(logits)]
    )


def test_loss_is_the_default_of_sink_ablation_to_a_checkpoint_too(tmp_path):
    run = partial(hw.sink_ablation, tiny("llama"), INPUTS, checkpoint=tmp_path / "run", **QUIET)
    default, named = run(), run(metric="loss")
    assert default.protocol["metric"] == named.protocol["metric"] == "next-token loss"
    assert default.per_input("sink").equals(named.per_input("sink"))


def test_edge_effects_takes_the_loss_and_no_gradient_method_takes_kl():
    model = tiny("llama")
    result = hw.edge_effects(model, INPUTS, metric="loss", top=1, **QUIET)
    for edge in result.edges.itertuples():
        drop = spec("drop", layers=[edge.layer], heads=[edge.head], queries=[edge.query], keys=[edge.key])
        loss = dense("loss", model, edge.input)
        after, before = (
            loss(edited_run(model, INPUTS[edge.input], edits)[0]).item() for edits in ([drop], [])
        )
        assert_near(edge.exact, after - before)
    with pytest.raises(hw.InputError, match="gradient vanishes"):
        hw.edge_effects(model, INPUTS, metric="kl", **QUIET)
    with pytest.raises(hw.InputError, match="gradient vanishes"):
        hw.patch_heads(model, INPUTS, SOURCES, metric="kl", method="gradient", **QUIET)


@pytest.mark.parametrize(("family", "predicting"), [("llama", [1, 6]), ("bert", [2, 7])])
def test_kl_is_over_the_labelled_positions_and_leaves_out_an_input_with_none(family, predicting):
    model, batch = tiny(family), padded(INPUTS)
    batch["labels"] = torch.full_like(batch["input_ids"], -100)
    run = partial(hw.patch_heads, model, batch, padded(SOURCES), metric="kl", heads=[(0, 1)], **QUIET)
    with pytest.raises(hw.InputError, match="No input has a token to score"):
        run()
    batch["labels"][0, [2, 7]] = 5
    with pytest.warns(hw.HeadwalkWarning, match="1 inputs have no token to score"):
        result = run()
    clean, source = (edited_run(model, side[0], [])[0].detach() for side in (INPUTS, SOURCES))
    assert_near(result.per_input("source")[0], kl(clean, source)[predicting].mean())
    assert result.per_input("baseline")[0] == 0 and result.per_input("effect")[1].isnull().all()


def test_kl_and_prob_diff_of_a_classifier():
    model = build("BertForSequenceClassification", "sdpa", **FAMILIES["bert"][1], num_labels=3)
    with torch.no_grad():
        clean, source = (in_float64(model)(**padded(side)).logits for side in (INPUTS, SOURCES))
    run = partial(hw.patch_heads, model, INPUTS, SOURCES, heads=[(0, 0)], **QUIET)
    assert_near(run(metric="kl").per_input("source"), kl(clean, source))
    expected = clean.softmax(-1) @ torch.tensor([1.0, -1, 1]).double()
    assert_near(run(metric=hw.prob_diff({0, 2}, 1)).per_input("baseline"), expected)


def test_a_source_with_a_target_of_another_length_has_no_loss():
    inputs, sources = ([{"input_ids": INPUTS[0], "labels": labels}] for labels in ([5, 6], [5, 6, 7]))
    with pytest.raises(hw.InputError, match="the same labels as its inputs"):
        hw.patch_heads(tiny("t5"), inputs, sources, metric="loss", heads=[(0, 0)], **QUIET)


def test_kl_refuses_states():
    model = tiny("llama").model
    for options in ({}, {"forward": lambda model, batch: model(**batch).last_hidden_state}):
        with pytest.raises(hw.InputError, match="'kl' compares predictions"):
            hw.sink_ablation(model, INPUTS, metric="kl", **options, **QUIET)


@pytest.mark.parametrize("size", [1e-4, 1e-2, 1, 60])
def test_kl_is_accurate_in_float32_at_any_size(size):
    generator = torch.Generator().manual_seed(0)
    before = 4 * torch.randn(8, 5000, generator=generator)
    after = before + size * torch.randn(8, 5000, generator=generator)
    expected = kl(before, after)
    # Some models rule tokens out.
    before, after = (torch.cat([own, torch.full((8, 1), -torch.inf)], 1) for own in (before, after))
    np.testing.assert_allclose(
        _divergences(after, before.log_softmax(-1)), expected, rtol=1e-2 if size < 1 else 1e-5
    )
    assert not _divergences(before, before.log_softmax(-1)).any()


@pytest.mark.parametrize("name", ["loss", "kl"])
def test_a_condition_makes_no_copy_of_all_the_logits(name):
    vocabulary, length = 40_000, 60
    model = tiny("llama", vocab_size=vocabulary)

    class Large(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.made = []

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.shape[-1:] == (vocabulary,) and not function.is_view:
                self.made += [function] * (
                    result.numel() > vocabulary * length // 2 and "view" not in str(function)
                )
            return result

    def large_tensors(modes):
        with Large() as large:
            hw.sink_ablation(model, [list(range(3, 3 + length))], metric=name, modes=modes, **QUIET)
        return len(large.made)

    # Each further mode adds two conditions, and each of those the model's own logits.
    assert large_tensors(["drop", "renormalize"]) - large_tensors("drop") == 2


def test_the_forms_of_prob_diffs_sets():
    batch = padded([*INPUTS, INPUTS[0]], "left")
    with torch.no_grad():
        logits = tiny("llama")(**batch).logits
    last = logits[:, -1].double().softmax(-1)
    for shared in ({7, 8}, [7, 8], range(7, 9), torch.tensor([7, 8]), [[7, 8]] * 3, {"w7", " w7", 8}):
        found = hw.prob_diff(shared, 9, tokenizer=tiny_tokenizer())(logits, batch)
        assert_near(found, last[:, 7] + last[:, 8] - last[:, 9], floor=0)
    assert_near(hw.prob_diff([[7], [], 8])(logits, batch), [last[0, 7], 0, last[2, 8]], floor=0)
    assert_near(hw.prob_diff(range(VOCAB), position=-2)(logits, batch), [1, 1, 1])
    subjects = hw.each(
        [hw.matching(words(ids[1:3]), tokenizer=tiny_tokenizer()).last for ids in [*INPUTS, INPUTS[0]]]
    )
    expected = logits[range(3), [2, 6, 2]].softmax(-1)[:, 7]
    assert_near(hw.prob_diff(7, position=subjects)(logits, batch), expected, floor=0)
    with pytest.raises(hw.InputError, match="could be one for each input"):
        hw.prob_diff([7, 8, 9])(logits, batch)


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hw.prob_diff([7, 8], [9, 10]), "right lists 2 tokens, which could be one for each input"),
        (lambda: hw.prob_diff([7, 8, 7]), "could be one for each input"),
        (lambda: hw.prob_diff([{7}, {8}, {9}]), "right has 3 answers, but there are 2 inputs"),
        (lambda: hw.prob_diff(7, [{8}, {9, VOCAB}]), "The wrong answer for input 1 has id 61"),
        (
            lambda: hw.prob_diff([{"w7"}, {"w8", "nine"}]),
            "input 1, 'nine', is not in the tokenizer's vocabulary",
        ),
        (lambda: hw.prob_diff(7, position=6), "prob_diff reads one token .* picks 0 in input 1"),
        (lambda: hw.prob_diff, "Call prob_diff with the answers"),
        (lambda: lambda logits, batch: logits[:, 0, :3], r"not shape \[2, 3\]. That batch starts at input 0"),
    ],
)
def test_what_is_wrong_is_named(make, message, form):
    tokenizer = tiny_tokenizer()
    tokenizer.unk_token = "w3"
    with pytest.raises(hw.InputError, match=message):
        hw.sink_ablation(tiny("llama"), form(map(words, INPUTS)), metric=make(), tokenizer=tokenizer, **QUIET)


def test_gpt2_prefers_a_later_year(gpt2, gpt2_tokenizer, data_folder):
    """EAP-IG's notebook has 0.8143 over all the pairs. One pair's value has a standard deviation of about 0.2."""
    pairs = pd.read_csv(data_folder / "greater-than" / "pairs.csv").head(16)
    years = [f"{year:02}" for year in range(100)]
    metric = hw.prob_diff([years[y + 1 :] for y in pairs["label"]], [years[: y + 1] for y in pairs["label"]])
    options = dict(metric=metric, heads=[(9, 1)], tokenizer=gpt2_tokenizer, bos=True, **QUIET)
    result = hw.patch_heads(gpt2, list(pairs["clean"]), list(pairs["corrupted"]), **options)
    assert abs(result["baseline"] - 0.8143) < 0.1 and result["source"] < 0
