"""Runs in the environment that has TransformerLens 3."""

import pytest
from models import hooked, tiny
from score_cases import (
    assert_qk_gives_products,
    assert_scores_match,
    assert_sums_to_score,
    captured,
    without_biases,
)


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
def test_a_scores_parts_match(family):
    model = tiny(family)
    hosted = hooked(model)
    assert_scores_match(model, captured(hosted))
    hosted.process_weights_(center_writing_weights=family != "llama")
    assert_sums_to_score(captured(hosted), 1, 2, 8, 5, 1)


@pytest.mark.parametrize("family", ["neox", "llama"])
def test_qk_takes_an_offset(family):
    assert_qk_gives_products(captured(hooked(without_biases(tiny(family))))[1])
