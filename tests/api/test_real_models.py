"""Trained models, whose large scores and sinks the tiny random ones lack."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer, DataCollatorWithFlattening

import headwalk as hw
from headwalk.data.samples import SAMPLE_TEXTS


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"])
def test_packed_under_autocast_is_as_apart(name):
    model, tokenizer = (
        AutoModel.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    documents = [tokenizer(text).input_ids[:32] for text in SAMPLE_TEXTS[:3]]
    batch = DataCollatorWithFlattening()([{"input_ids": ids} for ids in documents])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        apart = hw.profile(model, documents, stats=hw.Sinks(), progress=False)
        with hw.watch(model, stats=hw.Sinks()) as probe:
            model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)
    assert probe.report().protocol["inputs"] == 3
    # Pythia's last layers have scores in the thousands, which bf16 rounds by more than 1.
    layers = slice(None) if "Smol" in name else slice(3)
    np.testing.assert_allclose(
        probe.report()["first_token_score"][layers], apart["first_token_score"][layers], atol=0.03
    )
    np.testing.assert_allclose(probe.report()["sink_rate"].mean(), apart["sink_rate"].mean(), atol=0.02)
