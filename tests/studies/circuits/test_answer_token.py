"""A metric reads the token, and gets the labels, that the user means."""

from functools import partial

import datasets
import pytest
import torch
from circuit_cases import INPUTS, QUIET, SOURCES
from circuit_reference import assert_near
from models import TEMPLATE, bridge, padded, tiny, tiny_tokenizer, words
from reference import in_float64
from torch.nn.functional import cross_entropy

import headwalk as hw

MASK = 60
MASKED = [[1, 5, MASK, 9, 8, 2], [1, 9, 8, 7, 6, 5, MASK, 4, 2]]


def logits_alone(model, ids):
    with torch.no_grad():
        return in_float64(model)(torch.tensor([ids])).logits[0]


def read_at(model, inputs, positions):
    rows = [logits_alone(model, ids)[position] for ids, position in zip(inputs, positions, strict=True)]
    return [float(row[7] - row[11]) for row in rows]


def baseline(model, inputs, position=None, **options):
    options.setdefault("metric", hw.logit_diff(7, 11, position=position))
    return hw.edge_effects(model, inputs, top=1, **options, **QUIET).per_input("baseline")


def masking_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.mask_token, tokenizer.sep_token = f"w{MASK}", "</s>"
    return tokenizer


def test_a_masked_language_model_is_read_at_its_mask_token():
    model, tokenizer, metric = tiny("bert"), masking_tokenizer(), hw.logit_diff(7, 11)
    expected = read_at(model, MASKED, [2, 6])
    assert_near(baseline(model, MASKED, tokenizer=tokenizer), expected)
    assert_near(baseline(model, MASKED, hw.matching(MASK)), expected)
    assert_near(baseline(model, MASKED, tokenizer=tokenizer, metric=lambda *both: metric(*both)), expected)
    assert_near(
        hw.sink_ablation(model, MASKED, metric=metric, tokenizer=tokenizer, **QUIET).per_input("clean"),
        expected,
    )
    batch = padded(MASKED)
    assert_near(hw.logit_diff(7, 11, tokenizer=tokenizer)(model(**batch).logits, batch).detach(), expected)
    for inputs, options, cause in (
        (MASKED, {}, "no tokenizer"),
        ([MASKED[0], INPUTS[1]], {"tokenizer": tokenizer}, "input 1 has 0 of them"),
        ([MASKED[0] * 2], {"tokenizer": tokenizer}, "input 0 has 2 of them"),
        (MASKED, {"tokenizer": tokenizer, "max_length": 5}, "input 1 has 0 of them"),
    ):
        with pytest.raises(hw.InputError, match=cause):
            baseline(model, inputs, **options)


def test_a_causal_model_is_read_at_its_last_token_whatever_it_holds():
    model = tiny("llama")
    assert_near(baseline(model, MASKED, tokenizer=masking_tokenizer()), read_at(model, MASKED, [-1, -1]))


@pytest.mark.parametrize(
    ("position", "meant"), [(3, [3, 3]), (-2, [-2, -2]), ("first", [0, 0]), (hw.each([7, 1]), [7, 1])]
)
def test_position_takes_any_selector_of_one_token(position, meant):
    model = tiny("llama")
    expected, metric = read_at(model, INPUTS, meant), hw.logit_diff(7, 11, position=position)
    assert_near(baseline(model, padded(INPUTS, "left"), position), expected)
    assert_near(baseline(bridge(model), iter(INPUTS), position, batch_size=1), expected)
    patched = hw.patch_heads(model, SOURCES, INPUTS, metric=metric, heads=[(0, 0)], **QUIET)
    assert_near(patched.per_input("source"), expected)
    batch = padded(INPUTS, "left")
    assert_near(metric(model(**batch).logits, batch).detach(), expected)


@pytest.mark.parametrize(("position", "cause"), [(6, "picks 0 in input 1"), ([1, 2], "picks 2 in input 0")])
def test_a_position_that_is_not_one_token_is_refused(position, cause):
    with pytest.raises(hw.InputError, match=cause):
        baseline(tiny("llama"), INPUTS, position)


def test_a_closed_conversation_is_refused_and_both_ways_out_work():
    model, tokenizer = tiny("llama"), tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE + "{{ 'w5' if add_generation_prompt }}"
    talk = [{"role": "user", "content": "w8 w9"}]
    for run in (baseline, partial(hw.sink_ablation, metric=hw.logit_diff(7, 11), **QUIET)):
        with pytest.raises(hw.InputError, match="Input 0 is a conversation whose last turn is closed"):
            run(model, [talk], tokenizer=tokenizer)
    opened = tokenizer.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
    assert_near(baseline(model, [opened]), read_at(model, [[1, 4, 8, 9, 2, 5]], [-1]))
    assert_near(baseline(model, [talk], -2, tokenizer=tokenizer), read_at(model, [[1, 4, 8, 9]], [-1]))


@pytest.mark.parametrize("form", [list, padded, lambda inputs: list(map(words, inputs))])
def test_an_input_whose_end_was_cut_is_refused(form):
    model = tiny("llama")
    run = partial(baseline, model, form(INPUTS), tokenizer=tiny_tokenizer())
    for position in (None, -2):
        with pytest.raises(hw.InputError, match="max_length cut the end off input 0"):
            run(position, max_length=8)
    assert_near(run(max_length=9), read_at(model, INPUTS, [-1, -1]))
    assert_near(run(3, max_length=5), read_at(model, INPUTS, [3, 3]))


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
def test_labels_in_rows_reach_the_loss_and_the_metric(form):
    model = tiny("llama")
    labels = [[-100] * (len(ids) - 2) + ids[-2:] for ids in INPUTS]
    rows = form([{"input_ids": ids, "labels": own} for ids, own in zip(INPUTS, labels, strict=True)])
    expected = [
        float(cross_entropy(logits_alone(model, ids)[-3:-1], torch.tensor(ids[-2:]))) for ids in INPUTS
    ]
    assert_near(hw.sink_ablation(model, rows, **QUIET).per_input("clean"), expected)

    def loss(logits, batch):
        return cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none").sum(1) / 2

    assert_near(baseline(model, rows, metric=loss), expected)
