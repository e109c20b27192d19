"""`.first` and `.last`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import logits_of, packed, padded, tiny, tiny_tokenizer

import headwalk as hw

MODEL = tiny("llama", num_hidden_layers=1)
SEVENS = hw.matching(7)


@torch.no_grad()
def chosen(queries, run):
    """For each call and input, the positions whose rows an edit with these queries changes."""
    with hw.intervene(MODEL, hw.AblateHeads(None, queries=queries)), hw.capture(MODEL) as calls:
        run()
    found = []
    for layer in (call[0] for call in calls.calls):
        rows = layer.query_mask & ~layer.z.flatten(2).any(2)
        positions = layer.key_positions[:, -rows.shape[1] :]
        found.append([own[row].tolist() for own, row in zip(positions, rows, strict=True)])
    return found


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from([7, 8]), min_size=1, max_size=5), min_size=1, max_size=3))
def test_each_input_has_its_own_ends_however_it_is_laid_out(inputs):
    inputs = [[8, 7, 7, 8], *inputs]
    sevens = [[at for at, token in enumerate(ids) if token == 7] for ids in inputs]
    others = [[at for at, token in enumerate(ids) if token != 7] for ids in inputs]
    cases = [
        (SEVENS.last, [own[-1:] for own in sevens]),
        (SEVENS & ~SEVENS.first, [own[1:] for own in sevens]),
        (
            SEVENS.first | (~SEVENS).last,
            [sorted(a[:1] + b[-1:]) for a, b in zip(sevens, others, strict=True)],
        ),
        (hw.each([SEVENS.last if own else None for own in sevens]), [own[-1:] for own in sevens]),
        (hw.each(sevens).first, [own[:1] for own in sevens]),
    ]
    for batch in (padded(inputs, "left"), packed([inputs])[0]):
        for queries, expected in cases:
            assert chosen(queries, lambda batch=batch: logits_of(MODEL, batch)) == [expected]


def decode(prompt, rest, **options):
    def forced(row, ids):
        return [rest[len(ids) - len(prompt)]]

    ids = torch.tensor([prompt])
    return lambda: MODEL.generate(ids, max_new_tokens=len(rest), prefix_allowed_tokens_fn=forced, **options)


def test_while_decoding_the_last_is_the_prompts_and_the_first_may_be_generated():
    run = decode([7, 8, 7, 9], [7, 8, 7, 9])
    assert chosen(SEVENS.last, run) == [[[2]], [[]], [[]], [[]]]
    assert chosen((SEVENS & "generated").first, run) == [[[]], [[4]], [[]], [[]]]
    assert chosen(SEVENS.last, decode([7, 8, 7, 9], [7, 8], use_cache=False)) == [[[2]], [[2]]]
    phrase = hw.matching("w7 w8", tokenizer=tiny_tokenizer())
    assert chosen(phrase.last, run) == [[[1]], [[]], [[]], [[]]]
    with hw.intervene(MODEL, hw.AblateHeads(None, queries=phrase.last)):
        by_phrase = MODEL.generate(torch.tensor([[7, 8, 9]]), max_new_tokens=4, num_beams=2)
    with hw.intervene(MODEL, hw.AblateHeads(None, queries=1)):
        assert torch.equal(
            by_phrase, MODEL.generate(torch.tensor([[7, 8, 9]]), max_new_tokens=4, num_beams=2)
        )
    with pytest.raises(hw.InputError, match="some rows ran before it was known"):
        chosen(phrase.first, decode([9, 9], [7, 8, 9]))
    with pytest.raises(hw.InputError, match="not known until decoding has ended"):
        _ = (SEVENS & "generated").last


def test_ends_are_values_that_print_as_they_are_written():
    assert SEVENS.last == hw.matching(7).last != SEVENS.first
    assert repr((~SEVENS).first | SEVENS.last) == "(~matching(7)).first | matching(7).last"
    with pytest.raises(hw.InputError, match=r"another hw\.each"):
        hw.each([hw.each([1]).last])
    with pytest.raises(hw.InputError, match=r"chosen by matching\(7\)"):
        chosen(SEVENS.last, lambda: MODEL(torch.tensor([[8, 9]])))
