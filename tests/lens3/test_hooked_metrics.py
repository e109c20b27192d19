"""The built-in metrics on a HookedTransformer, whose logits are a bare tensor."""

import pytest
from circuit_cases import QUIET
from circuit_reference import assert_near
from models import hooked, tiny, token_lists

import headwalk as hw


@pytest.mark.parametrize(
    "metric", ["kl", hw.prob_diff({7, 8}, 9, position=-2), hw.log_prob([[7], [20, 21, 22], [9, 10]])], ids=str
)
def test_a_metric_is_the_same_as_in_transformers(metric):
    model, edits = tiny("llama"), {"heads": hw.AblateHeads([0, 2], queries=slice(-2, None))}
    own, expected = (
        hw.evaluate(hosted, token_lists(8, 5, 6), edits, metric=metric, **QUIET)
        for hosted in (hooked(model), model)
    )
    for key in ("baseline", "effect"):
        assert_near(own.per_input(key), expected.per_input(key))
