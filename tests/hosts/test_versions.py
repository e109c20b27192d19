"""The host libraries' versions, and the private names of theirs that headwalk relies on."""

import tomllib

import pytest
import torch
from folders import ROOT
from models import bridge, tiny, traced
from packaging.requirements import Requirement

import headwalk as hw
from headwalk.hosts import refusals

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
IDS = torch.tensor([[5, 6, 7]])


@pytest.mark.parametrize(
    "package, version, make",
    [
        ("transformers", "4.57.6", lambda: tiny("llama")),
        ("transformers", "5.8.1", lambda: "distilbert/distilgpt2"),
        *(
            ("transformer-lens", version, lambda: bridge(tiny("llama")))
            for version in ("3.9.0", "4.0.0", "4.3.0")
        ),
        ("nnsight", "0.7.0", lambda: traced(tiny("llama"))),
    ],
)
def test_a_release_that_cannot_work_is_refused_by_name(package, version, make, monkeypatch):
    model = make()
    monkeypatch.setattr(refusals, "_installed", lambda name: version if name == package else None)
    with pytest.raises(hw.UnsupportedModelError, match=f"this is {package} {version}"):
        hw.profile(model, IDS)


def test_the_declared_ranges_admit_no_release_that_is_refused():
    extras = [line for lines in PROJECT["optional-dependencies"].values() for line in lines]
    ranges = {(need := Requirement(line)).name: need.specifier for line in PROJECT["dependencies"] + extras}
    assert "5.9.0" in ranges["transformers"] and "5.8.1" not in ranges["transformers"]
    assert "0.7.0" not in ranges["nnsight"]
    assert list(ranges["transformer-lens"].filter(["3.9.0", "4.0.0", "4.3.0", "4.5.0"])) == ["3.9.0", "4.5.0"]


def test_the_private_names_that_would_fail_silently_are_still_there():
    model, seen = bridge(tiny("llama")), {}
    assert model.adapter.supports_causal_loss is True

    def look(module, args):
        seen.update(
            vars(model.blocks[1]), hooks=list(model.blocks[1].attn.hook_pattern._forward_hooks.values())
        )

    model.blocks[0].register_forward_pre_hook(look)
    model.run_with_cache(IDS)
    assert seen["hooks"] and all(hook._is_caching_hook for hook in seen["hooks"])
    model(torch.zeros(1, 3, 32), start_at_layer=1)
    assert seen["_start_at_layer_idx"] == 1 and seen["_start_residual"].shape == (1, 3, 32)

    assert callable(type(traced(tiny("llama")))._remote_backend)
    plain = torch.nn.Linear(2, 2)
    assert torch.compile(plain)._modules["_orig_mod"] is plain
    plain.compile()
    assert plain._compiled_call_impl is not None
