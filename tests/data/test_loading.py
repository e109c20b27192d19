"""A model that does not load is refused in one line, which names the true cause."""

import json

import huggingface_hub
import pytest
import safetensors.torch
from models import tiny

import headwalk as hw


def cause(source):
    with pytest.raises(hw.FileError) as caught:
        hw.profile(source, [[5, 6, 7]], progress=False)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_offline_is_not_blamed_on_the_name(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in cause("headwalk-tests/never-cached")
    assert "no such folder" in cause(tmp_path / "absent")
    assert "no config.json" in cause(tmp_path)


def test_a_model_that_does_not_fit_says_so(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    # More bytes than any address space has, so the allocator refuses at once.
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_positions": 10**16}))
    saved = safetensors.torch.load(weights.read_bytes())
    del saved["transformer.wpe.weight"]
    safetensors.torch.save_file(saved, weights, {"format": "pt"})
    assert "not enough memory for it on" in cause(tmp_path)
