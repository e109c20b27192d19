"""What the findings say of transports: nothing of an untrained model, and the truth of a planted one."""

import numpy as np
import pytest
import torch
import transformers as tf
from models import FAMILIES, bridge, tiny, token_lists

import headwalk as hw

QUIET = {"progress": False}


def untrained(family, seed=0, **sizes):
    name, config = FAMILIES[family]
    torch.manual_seed(seed)
    kind = getattr(tf, name)
    return kind(kind.config_class(**{**config, **sizes})).eval()


def findings(model, inputs, **options):
    return " ".join(hw.profile(model, inputs, **QUIET, **options).findings())


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox", "gemma2", "bert"])
@pytest.mark.parametrize("length", [3, 40])
def test_an_untrained_models_transports_are_at_chance(family, length):
    found = findings(untrained(family), token_lists(*[length] * 8))
    assert "In layers 0 and 1 the transports are not clearly further from an isometry, or closer" in found
    assert "In no layer do the messages clearly point" in found and "stands out" not in found


@pytest.mark.parametrize(
    ("family", "sizes"), [("gpt2", {"n_embd": 256}), ("llama", {"hidden_size": 256, "head_dim": 64})]
)
def test_the_chance_level_is_that_of_wide_random_heads(family, sizes):
    report = hw.profile(untrained(family, **sizes), token_lists(20, 20), stats=hw.Transport(), **QUIET)
    np.testing.assert_allclose(report["isometry_deviation"], report["isometry_chance"], rtol=0.02)


def test_each_sentence_says_which_edges_it_covers():
    model, inputs = untrained("gpt2"), token_lists(12, 12)
    stats = [hw.Transport(keys=slice(1, None), edges="uniform"), hw.Energy(queries=-1), hw.Sinks(queries=-1)]
    for stat, options in zip(stats, ("keys=slice(1, None", "queries=-1", "queries=-1"), strict=True):
        lines = hw.profile(model, inputs, stats=stat, **QUIET).findings()
        claims = [line for line in lines if not line.startswith(("Brackets", type(stat).__name__))]
        assert claims and all(line.startswith(f"With {options}") for line in claims)
    assert "With " not in findings(model, inputs)


def test_a_last_row_that_reads_itself_is_not_called_a_sink():
    class ReadsItself(hw.Edit):
        def scores(self, scores, tile):
            return scores + 20 * (tile.query_positions[:, None, :, None] == tile.key_positions[:, None, None])

    model = untrained("gpt2")
    with hw.intervene(model, ReadsItself()):
        found = findings(model, token_lists(12, 14, 13), stats=hw.Sinks(queries=-1))
    assert "In 8 heads" in found and "so it shows no sink" in found and "is a sink" not in found


@torch.no_grad()
def test_a_rotation_is_below_chance_and_a_projection_above():
    model = untrained("llama", num_key_value_heads=4, head_dim=16, hidden_size=64)
    first, second = (layer.self_attn for layer in model.model.layers)
    # Uniform attention, and heads that together give the identity.
    first.q_proj.weight.zero_()
    for linear in (first.v_proj, first.o_proj):
        linear.weight.copy_(torch.eye(64) / 8)
    second.v_proj.weight.copy_(torch.outer(torch.randn(64), torch.randn(64)) / 50)
    found = findings(model, token_lists(*[12] * 6))
    assert "In layer 0 the transports are closer to an isometry than random heads" in found
    assert "In layer 1 the transports are further from an isometry than random heads" in found
    assert "runs from 1.0 of 64 in layer 1" in found and "to 64 of 64 in layer 0" in found
    assert "In layer 0 the messages point partly along the states" in found
    first.o_proj.weight.neg_()
    assert "In layer 0 the messages point partly against the states" in findings(
        model, token_lists(*[12] * 6)
    )


def test_findings_in_the_stored_basis_say_so():
    model, inputs = tiny("gpt2"), token_lists(9, 8)
    assert "as stored" in findings(model, inputs, stats=hw.Energy(basis="stored"))
    assert "as stored" not in findings(model, inputs)


@pytest.mark.parametrize("family", ["gpt2", "processed", "gemma2", "bert"])
@torch.no_grad()
def test_the_calls_that_they_recommend_run(family):
    sizes = {"n_layer": 3} if family in ("gpt2", "processed") else {"num_hidden_layers": 3}
    sizes |= {"layer_types": ["full_attention"] * 3} if family == "gemma2" else {}
    model, inputs = untrained("gpt2" if family == "processed" else family, **sizes), token_lists(7, 8, 7, 8)
    name = next(
        n for n, _ in model.named_modules() if ".2." in n and n.endswith(("c_proj", "o_proj", "output.dense"))
    )
    weight = model.get_submodule(name).weight
    weight.copy_(torch.outer(*map(torch.randn, weight.shape)) / 20)
    model = bridge(model, compatibility=True) if family == "processed" else model
    stats = [hw.Sinks(threshold=0.1), hw.Transport()]
    found = hw.profile(model, inputs, stats=stats, **QUIET).findings()
    calls = [
        line.partition(": hw.")[2]
        for line in found
        if line.startswith(("To see whether the sink's", "To test whether the model needs"))
    ]
    rerun, block = (eval(f"hw.{call}", {"hw": hw, "model": model, "inputs": inputs}) for call in calls)
    assert "Layer 2's transport stands out" in " ".join(rerun.findings())
    with block:
        (gain,) = hw.profile(model, inputs, stats=hw.Energy(), layers=[2], **QUIET)["transport_gain"]
    assert float(gain) == pytest.approx(0, abs=1e-9)
