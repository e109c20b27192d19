"""`retain_grad()` on what a `Connection` rebuilds gives the model's gradient, or says how to get it."""

import pytest
import torch
from models import bridge, logits_of, packed, padded, tiny, token_lists

import headwalk as hw

BATCH = padded(token_lists(9, 6))


def loss_of(logits):
    return (logits.log_softmax(-1)[..., 5] * BATCH["attention_mask"]).sum()


@pytest.mark.parametrize(
    ("family", "host"),
    [("gpt2", "sdpa"), ("llama", "sdpa"), ("llama", "eager"), ("llama", "bridge"), ("gptj", "eager")],
)
def test_the_pattern_gets_the_gradient_that_the_models_own_has(family, host):
    result = tiny(family, "eager")(**BATCH, output_attentions=True)
    (expected,) = torch.autograd.grad(loss_of(result.logits), result.attentions[0])
    model = bridge(tiny(family)) if host == "bridge" else tiny(family, host)
    with hw.capture(model, grad=True) as run:
        logits = logits_of(model, BATCH)
    run[0].pattern().retain_grad()
    pattern = run[0].pattern()
    (loss_of(logits) + 0.5 * (pattern.sum() - pattern.sum().detach())).backward()
    real = BATCH["attention_mask"].bool()
    pairs = (real[:, :, None] & real[:, None])[:, None].expand_as(expected)
    torch.testing.assert_close(pattern.grad[pairs], expected[pairs] + 0.5, rtol=1e-3, atol=1e-4)


def test_where_it_cannot_arrive_an_error_says_what_to_do():
    model = tiny("llama")
    with hw.capture(model, grad=True) as run:
        model(**BATCH)
    with hw.intervene(model, hw.AblateHeads([0], queries=3)), hw.capture(model, grad=True) as edited:
        model(**BATCH)
    with hw.capture(model, grad=True) as documents:
        model(**packed([token_lists(4, 5)])[0])
    for rebuilt in (run[0].walk, run[0].output, run[0].head_outputs, edited[0].pattern, documents[0].pattern):
        with pytest.raises(hw.HeadwalkError, match=r"retain_grad\(\) on q, k, v or x"):
            rebuilt().retain_grad()
