"""Vectors, moved rows and ends of selectors under `evaluate`, which batches inputs and skips what it can."""

import pytest
import torch
from models import padded, tiny, token_lists

import headwalk as hw

INPUTS, SOURCES = token_lists(9, 5, 7), token_lists(4, 12, 6, seed=7)
ANSWERS = [[5, 6], [7], [8, 9, 10]]
VECTORS = torch.randn(3, 1, 32, generator=torch.Generator().manual_seed(0))


def conditions(source, rows):
    """For the inputs with these numbers."""
    ends = hw.each([slice(1, 3 + row) for row in rows]).last
    edits = {
        "steer": hw.Steer(VECTORS[rows], layers=0, queries=ends),
        "steer late": hw.Steer(VECTORS[0], layers=1, queries=-1),
        "z": hw.Patch(source, layers=0, queries=[-2, -1], source_queries=ends),
        "q": hw.Patch(source, "q", layers=1, queries=-1, source_queries=-1),
    }
    reference = token_lists(12, 13, seed=2)
    return edits | {"mean": hw.AblateHeads([(0, 1)], mode="position_mean", reference=reference)}


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@torch.no_grad()
def test_each_condition_equals_a_plain_run_of_each_input(family):
    model = tiny(family)
    metric = hw.logit_diff(5, 6, position=hw.each([slice(2, None)] * 3).last)
    result = hw.evaluate(
        model,
        INPUTS,
        conditions(None, [0, 1, 2]),
        metric=metric,
        sources=SOURCES,
        batch_size=2,
        progress=False,
    )
    for row, (ids, theirs) in enumerate(zip(INPUTS, SOURCES, strict=True)):
        with hw.capture(model) as source:
            model(**padded([theirs]))
        for name, edit in conditions(source, [row]).items():
            with hw.intervene(model, edit):
                logits = model(**padded([ids])).logits[0, -1]
            found = result.per_input("value").sel(condition=name, input=row)
            assert float(found) == pytest.approx(float(logits[5] - logits[6]), abs=1e-4), name


@torch.no_grad()
def test_an_appended_answer_counts_as_generated():
    model = tiny("gpt2")
    result = hw.evaluate(
        model,
        INPUTS,
        conditions(None, [0, 1, 2]),
        metric=hw.log_prob(ANSWERS),
        sources=SOURCES,
        progress=False,
    )
    for row, (ids, theirs, answer) in enumerate(zip(INPUTS, SOURCES, ANSWERS, strict=True)):
        with hw.capture(model) as source:
            model(**padded([theirs]))
        for name, edit in conditions(source, [row]).items():
            with hw.intervene(model, edit):
                made = model.generate(
                    torch.tensor([ids]),
                    max_new_tokens=len(answer),
                    prefix_allowed_tokens_fn=lambda _, done, text=ids + answer: [text[len(done)]],
                    output_logits=True,
                    return_dict_in_generate=True,
                )
            expected = torch.cat(made.logits).log_softmax(-1)[range(len(answer)), answer].sum()
            found = result.per_input("value").sel(condition=name, input=row)
            assert float(found) == pytest.approx(float(expected), abs=1e-4), name
