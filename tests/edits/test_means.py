"""Means over a reference: by position, and worked out once."""

from contextlib import contextmanager

import pytest
import torch
from edit_cases import INPUTS, assert_edits_match, spec
from edit_reference import assert_close, edited_run
from models import HOSTS, in_host, logits_of, packed, padded, tiny, token_lists
from torch.nn.functional import pad

import headwalk as hw
from headwalk.data.batches import Batcher
from headwalk.edits import fitted
from headwalk.hosts import find_host

MODEL = tiny("llama")
REFERENCE = token_lists(4, 11, 7, seed=3)
BATCH = padded(INPUTS)


@contextmanager
def counting_calls(model):
    calls = []
    with model.model.embed_tokens.register_forward_hook(lambda *_: calls.append(1)):
        yield calls


@torch.no_grad()
def logits_under(*edits):
    with hw.intervene(MODEL, *edits):
        return logits_of(MODEL, BATCH)


def test_equal_references_run_once_and_a_fitted_edit_never_again():
    host = find_host(MODEL)
    edits = [
        hw.AblateHeads([(layer, head)], mode=mode, reference=[list(ids) for ids in REFERENCE], queries=rows)
        for layer in (0, 1)
        for head in range(4)
        for mode, rows in [("mean", None), ("mean", -1), ("position_mean", None)]
    ]
    other = hw.AblateHeads([0], mode="mean", reference=[[*ids[:-1], 5] for ids in REFERENCE])
    with counting_calls(MODEL) as calls:
        ready = fitted(host, [*edits, hw.Temperature(2.0), other])
        assert len(calls) == 2
        assert all(a is b for a, b in zip(fitted(host, ready), ready, strict=True))
        hw.intervene(MODEL, ready)
        assert len(calls) == 2
        hw.intervene(MODEL, edits)
        assert len(calls) == 3
    for number in (0, 1, 2, 21, 22, 23):
        assert torch.equal(logits_under(ready[number]), logits_under(edits[number]))
    assert torch.equal(logits_under(ready[-1]), logits_under(other))


def test_a_fitted_edit_is_narrowed_without_running_the_reference():
    (ready,) = fitted(find_host(MODEL), [hw.AblateHeads(None, mode="mean", reference=REFERENCE)])
    with counting_calls(MODEL) as calls:
        logits = logits_under(ready._narrowed([(1, 2)]))
    assert len(calls) == 1
    assert torch.equal(logits, logits_under(hw.AblateHeads([(1, 2)], mode="mean", reference=REFERENCE)))


def test_a_mean_follows_the_weights():
    model, edit = tiny("llama"), hw.AblateHeads([1], mode="mean", reference=REFERENCE)
    hw.intervene(model, edit)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(3)
        mean = torch.cat([edited_run(model, ids, [])[1][0].z for ids in REFERENCE], 1).mean(1)
        later = torch.cat([edited_run(model, ids, [])[1][1].z for ids in REFERENCE], 1).mean(1)
    specs = [spec("heads", layers=[n], heads=[1], mean=m) for n, m in enumerate([mean, later])]
    assert_edits_match(model, model, [edit], specs)


def test_an_experiment_prepares_and_runs_the_reference_in_its_own_way():
    host, seen = find_host(MODEL), []

    def forward(model, batch):
        seen.append(batch["input_ids"].shape)
        return model(**batch)

    def batches(inputs, tokenizer):
        return Batcher(host, inputs, tokenizer, batch_size=2, max_length=5).batches()

    (ready,) = fitted(host, [hw.AblateHeads([1], mode="mean", reference=REFERENCE)], batches, forward)
    assert seen == [(2, 5), (1, 5)]
    cut = hw.AblateHeads([1], mode="mean", reference=[ids[:5] for ids in REFERENCE])
    assert_close(logits_under(ready), logits_under(cut))


@torch.no_grad()
def by_position(reference, layer, rows=slice(None)):
    """[head, position, d_head], over the inputs that reach each position."""
    table = torch.full((len(reference), 4, max(map(len, reference)), 6), torch.nan).double()
    for row, ids in enumerate(reference):
        table[row, :, : len(ids)][:, rows] = edited_run(MODEL, ids, [])[1][layer].z[:, rows]
    return table.nanmean(0)


@pytest.mark.parametrize("host", HOSTS)
def test_the_mean_at_a_position_is_over_the_inputs_that_reach_it(host):
    # Batches of their own, so that a later one is both longer and shorter than those before it.
    reference = [padded(REFERENCE[:1]), padded(REFERENCE[1:], "left"), padded(REFERENCE[:1])]
    edit = hw.AblateHeads({0: [1], 1: [1, 2]}, mode="position_mean", reference=reference)
    means = [by_position(REFERENCE + REFERENCE[:1], layer) for layer in (0, 1)]
    specs = [spec("heads", layers=[n], heads=[1, 2][: n + 1], mean=means[n]) for n in (0, 1)]
    assert_edits_match(MODEL, in_host(MODEL, host), [edit], specs)


@torch.no_grad()
def test_a_mean_by_position_on_packed_rows_and_while_decoding():
    edit = hw.AblateHeads([(0, 3)], mode="position_mean", reference=REFERENCE, queries=slice(2, None))
    specs = [spec("heads", layers=[0], heads=[3], queries=slice(2, None), mean=by_position(REFERENCE, 0))]
    batch, places = packed([INPUTS])
    options = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
    with hw.intervene(MODEL, edit):
        logits = logits_of(MODEL, batch)
        made = MODEL.generate(torch.tensor(INPUTS[:1]), max_new_tokens=3, **options)
    for ids, place in zip(INPUTS, places, strict=True):
        assert_close(logits[place], edited_run(MODEL, ids, specs)[0])
    assert_close(torch.cat(made.logits), edited_run(MODEL, made.sequences[0, :-1].tolist(), specs)[0][-3:])
    refusal = r"Position 11 of input 0 has no mean in layer 0.*has 11 tokens.*queries='prompt'"
    with pytest.raises(hw.InputError, match=refusal), hw.intervene(MODEL, edit):
        MODEL.generate(torch.tensor(INPUTS[:1]), max_new_tokens=4, **options)


def test_only_a_chosen_row_needs_a_mean():
    short = token_lists(6, 4, seed=5)
    with pytest.raises(hw.InputError, match="Position 6 of input 0 has no mean in layer 1"):
        logits_under(hw.AblateHeads([(1, 0)], mode="position_mean", reference=short))
    edit = hw.AblateHeads([(1, 0)], mode="position_mean", reference=short, queries=slice(6))
    specs = [
        spec("heads", layers=[1], heads=[0], queries=slice(6), mean=pad(by_position(short, 1), (0, 0, 0, 3)))
    ]
    assert_edits_match(MODEL, MODEL, [edit], specs)


def test_reference_queries_keep_a_mean_by_position_to_inputs_of_one_length():
    reference = token_lists(9, 5, 9, 5, 7, seed=6)
    edit = hw.AblateHeads(
        [(1, 0)], mode="position_mean", reference=reference, queries=-1, reference_queries=-1
    )
    mean = by_position(reference, 1, [-1])
    assert_edits_match(MODEL, MODEL, [edit], [spec("heads", layers=[1], heads=[0], queries=[-1], mean=mean)])
    with (
        pytest.raises(hw.InputError, match=r"Position 5 of input 0.*reference_queries=-1 chooses no token"),
        hw.intervene(MODEL, edit),
    ):
        MODEL(torch.tensor(token_lists(6)))
