"""GPT-2's indirect-object circuit, against the values that TransformerLens's demos publish."""

from functools import partial

import numpy as np
import pytest
import torch

import headwalk as hw

# A duplicate-token, an induction, an S-inhibition and two name-mover heads.
HEADS = [(3, 0), (5, 5), (8, 6), (9, 9), (10, 7)]


@pytest.fixture(scope="module")
def published(expected):
    return expected("gpt2-ioi.json")


@pytest.fixture(scope="module")
def patch(published, gpt2, gpt2_tokenizer):
    clean, metric = published["prompts"], hw.logit_diff(*zip(*published["answers_right_wrong"], strict=True))
    twins = [clean[number ^ 1] for number in range(len(clean))]
    return partial(
        hw.patch_heads, gpt2, twins, clean, metric=metric, tokenizer=gpt2_tokenizer, bos=True, progress=False
    )


def test_the_gradient_estimate_of_every_head(patch, published):
    result = patch(method="gradient", verify=0)
    np.testing.assert_allclose(result["restored"][0], published["gradient_z"], atol=1e-3)
    np.testing.assert_allclose(
        [result["source"], result["baseline"]],
        [published["clean_metric"], published["corrupted_metric"]],
        atol=1e-3,
    )


@pytest.mark.parametrize("heads", [HEADS, pytest.param(None, marks=pytest.mark.slow)])
def test_exact_patches(patch, published, heads):
    found, chosen = patch(sites=("z", "pattern"), heads=heads)["restored"], heads or np.ndindex(12, 12)
    gaps = [
        abs(found.sel(site=site, layer=layer, head=head).item() - published[f"exact_{site}"][layer][head])
        for layer, head in chosen
        for site in ("z", "pattern")
    ]
    print(f"largest gap {max(gaps):.1e}")
    assert all(gap < 1e-3 for gap in gaps)


@pytest.mark.slow
def test_the_estimates_for_q_and_k_are_near_exact_patching(patch):
    estimate, exact = (
        patch(sites=("q", "k"), method=method)["effect"].values for method in ("gradient", "exact")
    )
    errors = np.linalg.norm(estimate - exact, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
    print(f"relative errors {errors}")
    assert (errors < 0.25).all()


def test_logit_attributions(published, gpt2, gpt2_tokenizer):
    ids = gpt2_tokenizer([gpt2_tokenizer.bos_token + prompt for prompt in published["prompts"]])["input_ids"]
    with torch.no_grad(), hw.capture(gpt2) as run:
        gpt2(torch.tensor(ids))
    found = run.logit_attribution(*zip(*published["answers_right_wrong"], strict=True)).mean("input")
    for head, value in published["logit_attribution"].items():
        assert found[tuple(map(int, head.split(".")))].item() == pytest.approx(value, abs=2e-3)
