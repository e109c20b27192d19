"""An ablation that could change nothing is refused, and so is a mistyped one. Each error's way out works."""

from functools import partial

import pytest
import torch
from circuit_cases import QUIET
from models import tiny, tiny_tokenizer, token_lists, words

import headwalk as hw

PROMPTS, OTHERS = token_lists(8, 5, 6), token_lists(8, 8, 8, seed=1)
OWN_MEAN = r"only the very row that it replaces.* reference="


@pytest.mark.parametrize("method", ["exact", "gradient"])
@pytest.mark.parametrize(
    ("inputs", "mode", "rows"),
    [
        (PROMPTS[:1], "mean", {"queries": -1}),
        (PROMPTS[:1] * 2, "mean", {"queries": -1}),
        (PROMPTS[:1], "position_mean", {}),
        (PROMPTS, "position_mean", {"queries": -1, "reference_queries": -1}),
    ],
)
def test_a_mean_over_only_the_row_itself_is_refused(inputs, mode, rows, method):
    options = {"method": method, "verify": 0, "layers": 0, "batch_size": 2, **QUIET}
    run = partial(hw.patch_heads, tiny("llama"), inputs, mode, metric=hw.log_prob([7, 8, 9, 10]), **options)
    for reference in (None, inputs):
        if reference is None or "queries" in rows:
            with pytest.raises(hw.InputError, match=OWN_MEAN):
                run(reference=reference, **rows)
    assert abs(run(reference=OTHERS, queries=-1)["effect"]).min() > 1e-4


def test_so_it_is_under_evaluate_and_intervene():
    model = tiny("llama")
    edit = hw.AblateHeads([0], mode="mean", reference=PROMPTS[:1], queries=-1)
    with pytest.raises(hw.InputError, match=OWN_MEAN):
        hw.evaluate(model, PROMPTS[:1], {"mean": edit}, metric=hw.logit_diff(7, 8), **QUIET)
    with pytest.raises(hw.InputError, match=OWN_MEAN), hw.intervene(model, edit):
        model(torch.tensor(PROMPTS[:1]))
    # One input of several may be the whole reference, in whichever batch.
    result = hw.evaluate(model, PROMPTS, {"mean": edit}, metric=hw.logit_diff(7, 8), batch_size=1, **QUIET)
    assert (abs(result.per_input("effect")[:, 0]) > 1e-4).values.tolist() == [False, True, True]


def test_equal_ids_in_a_decoder_are_not_the_same_input():
    own, other = ([{"input_ids": ids[0], "labels": [5, 6]}] for ids in (PROMPTS, OTHERS))
    run = partial(hw.patch_heads, tiny("t5"), own, "position_mean", layers=-1, **QUIET)
    with pytest.raises(hw.InputError, match=OWN_MEAN):
        run()
    assert abs(run(reference=other)["effect"]).max() > 1e-4


@pytest.mark.parametrize("count", [1, 3])
def test_a_mistyped_ablation_is_told_the_words(count):
    texts = list(map(words, PROMPTS[:count]))
    with pytest.raises(hw.InputError, match=r"'zeros' was taken .* 'zero' or 'mean' or 'position_mean'"):
        hw.patch_heads(tiny("llama"), texts, "zeros", tokenizer=tiny_tokenizer(), **QUIET)


def test_only_evaluate_offers_source_queries_for_other_lengths():
    model = tiny("llama")
    run = partial(hw.evaluate, model, PROMPTS, metric=hw.logit_diff(7, 8), sources=OTHERS, **QUIET)
    with pytest.raises(hw.InputError, match=r"Input 1 has 5 tokens.* source_queries="):
        run({"patch": hw.Patch(layers=0)})
    assert abs(run({"patch": hw.Patch(layers=0, queries=-1, source_queries=-1)})["effect"]) > 1e-4
    with pytest.raises(hw.InputError, match="Input 1 has 5 tokens") as caught:
        hw.patch_heads(model, PROMPTS, OTHERS, **QUIET)
    assert "source_queries" not in str(caught.value)
