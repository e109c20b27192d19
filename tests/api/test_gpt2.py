"""The real GPT-2 against published and brute-force values."""

from itertools import islice

import numpy as np
import pytest
import torch

import headwalk as hw


@pytest.mark.parametrize("host", ["transformers", "nnsight", "bridge"])
def test_brute_force_values(gpt2, gpt2_tokenizer, expected, host):
    values = expected("gpt2-brute-force.json")
    model = gpt2
    if host == "nnsight":
        from nnsight import TransformersModel

        model = TransformersModel(values["model"], tokenizer=gpt2_tokenizer)
    elif host == "bridge":
        from transformer_lens.model_bridge import TransformerBridge

        model = TransformerBridge.boot_transformers(values["model"], device="cpu")
    stats = [hw.Sinks(threshold=0.3), hw.Walk(), hw.Transport(basis="stored"), hw.Energy(basis="stored")]
    report = hw.profile(model, values["texts"], stats=stats, bos=False, progress=False)
    keys = values.keys() & report.keys()
    assert len(keys) == 16
    for key in keys:
        np.testing.assert_allclose(
            report[key], np.array(values[key], dtype=float), rtol=1e-4, atol=1e-7, err_msg=key
        )


@pytest.mark.parametrize("length", [23, pytest.param(269, marks=pytest.mark.slow)])
def test_published_sink_rates(gpt2, gpt2_tokenizer, expected, data_folder, length):
    published = expected("gpt2-published-sinks.json")[str(length)]
    with (data_folder / "wikitext-2-raw" / "wiki.test.raw").open(encoding="utf-8") as lines:
        text = "\n".join(line if line.strip() else "" for line in lines)
    windows = torch.tensor(gpt2_tokenizer(text, verbose=False)["input_ids"][: 200 * length]).view(200, length)
    report = hw.profile(gpt2, windows, stats=[hw.Sinks()], progress=False)
    np.testing.assert_allclose(report["sink_rate"], published["sink_rate"], atol=0.002)
    assert float(report["peak_share"].max()) == pytest.approx(published["largest_peak_share"], abs=0.01)


def test_the_stored_basis_gives_the_deviations_beside_the_papers(gpt2, gpt2_tokenizer, data_folder):
    """Lin et al. have 0.152 and 0.096 for the first 20% and the middle 60% of the layers."""
    with (data_folder / "wikitext-2-raw" / "wiki.test.raw").open(encoding="utf-8") as lines:
        text = "".join(islice(lines, 60))
    windows = torch.tensor(gpt2_tokenizer(text, verbose=False)["input_ids"][: 8 * 64]).view(8, 64)
    report = hw.profile(gpt2, windows, stats=hw.Transport(basis="stored"), progress=False)
    first, middle, _ = np.split(report["isometry_deviation"].values, [2, 10])
    np.testing.assert_allclose([first.mean(), middle.mean()], [0.152, 0.096], atol=0.005)


def test_the_published_massive_activation(gpt2, gpt2_tokenizer):
    text = "The night bus stopped outside the bakery, where the ovens were already lit."
    table = hw.massive_activations(
        gpt2, [text], tokenizer=gpt2_tokenizer, bos=True, min_ratio=500, progress=False
    )
    sizes = table.query("dim == 447 and position == 0").set_index("layer")["value"]
    # After blocks 2 and 9, published to three digits.
    np.testing.assert_allclose(sizes[[3, 10]], [2480, 3040], rtol=0.005)
    assert set(table["token"]) == {"<|endoftext|>"}
