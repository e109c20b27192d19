"""Means over a reference: by position, and worked out once."""

from contextlib import contextmanager

import torch
from edit_cases import INPUTS, assert_edits_match, spec
from edit_reference import assert_close, edited_run
from models import logits_of, padded, tiny, token_lists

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
