import importlib
import time

import pytest
from folders import ROOT

import headwalk as hw


@pytest.fixture(scope="module")
def census():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks" / "census")
        running = importlib.import_module("running")
        running.warm_up()
        yield running


def test_the_census_sorts_families_and_writes_its_summary(census, tmp_path):
    results = [
        census.examine("text", "llama", "LlamaForCausalLM"),
        census.examine("text", "fnet", "FNetForMaskedLM"),
        census.examine("vision", "vit", "ViTModel"),
    ]
    assert [result["outcome"] for result in results] == [census.EVERY, census.NO_ATTENTION, census.EVERY]
    for result in results[::2]:
        assert result["patterns_compared"] == result["transports_compared"] == result["layers"] == 4

    summary, page = importlib.import_module("summary"), tmp_path / "models.md"
    page.write_text("Before\n<!-- census -->\nstale\n<!-- /census -->\nAfter\n")
    summary.write(page, summary.summary(results))
    text = page.read_text()
    assert "| Text | 1 | 1 | 0 | 0 | 0 | 0 | 1 | 0 |" in text and "stale" not in text
    assert text.startswith("Before\n") and text.endswith("<!-- /census -->\nAfter\n")


@pytest.mark.parametrize(
    ("owner", "method", "fault", "named"),
    [
        (hw.Sinks, "finish_sums", lambda values: values | {"entropy": values["entropy"] * 1.001}, "entropy"),
        (hw.Connection, "mixing_weights", lambda weights: weights * 1.001, "Connection.transport"),
    ],
)
def test_the_census_tells_a_wrong_number(census, monkeypatch, owner, method, fault, named):
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **options: fault(right(*args, **options)))
    result = census.examine("text", "gpt2", "GPT2LMHeadModel")
    assert result["outcome"] == census.WRONG and named in result["reasons"][0]


def test_a_family_that_hangs_is_given_up(census, monkeypatch):
    monkeypatch.setattr(census, "build", lambda *_: time.sleep(60))
    assert census.examine("text", "gpt2", "GPT2LMHeadModel", timeout=0.1)["reasons"] == [
        "It took over 0.1 s."
    ]


@pytest.mark.parametrize(
    "family, class_name",
    [
        ("codegen", "CodeGenForCausalLM"),
        ("deberta", "DebertaForMaskedLM"),
        ("xlm", "XLMWithLMHeadModel"),
        ("flaubert", "FlaubertWithLMHeadModel"),
        ("xlnet", "XLNetLMHeadModel"),
        ("trocr", "TrOCRForCausalLM"),
        ("ibert", "IBertForMaskedLM"),
        ("granite_swa", "GraniteSWAForCausalLM"),
        ("cpmant", "CpmAntForCausalLM"),
        ("squeezebert", "SqueezeBertForMaskedLM"),
        ("doge", "DogeForCausalLM"),
        ("gpt_neox_japanese", "GPTNeoXJapaneseForCausalLM"),
    ],
)
def test_unusual_families_get_every_default_statistic(census, family, class_name):
    result = census.examine("text", family, class_name)
    assert (result["outcome"], result["reasons"]) == (census.EVERY, [])
    assert result["patterns_compared"] == result["transports_compared"] == result["layers"] > 0


def test_a_decoders_mask_is_not_taken_for_a_vision_towers(census):
    result = census.examine("composite", "t5gemma2", "T5Gemma2ForConditionalGeneration")
    assert result["outcome"] == census.SOME and result["patterns_compared"] == result["layers"]
