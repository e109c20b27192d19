import copy

import numpy as np
import pytest
import reference
import torch
from edit_cases import CASES
from edit_reference import edited_run
from folders import FIXTURES
from models import HOSTS, bridge, in_host, tiny, token_lists

import headwalk as hw

INPUTS = token_lists(9, 12, 5)


def assert_distances(result, first, second, basis="residual"):
    for row, runs in enumerate(zip(first, second, strict=True)):
        for number, (a, b) in enumerate(zip(*runs, strict=True)):
            a, b = a.in_basis(basis), b.in_basis(basis)
            A, B = a.A.mean(0), b.A.mean(0)
            weight = (A + B) / 2 * (A > 0) * (B > 0)
            apart, size = (
                (weight * part.square().sum((-1, -2))).sum()
                for part in (a.O - b.O, torch.cat([a.O, b.O], -1))
            )
            for key, value in (
                ("walk_distance", (A - B).abs().sum() / 2 / len(A)),
                ("transport_distance", (2 * apart / size).sqrt()),
            ):
                assert result.per_input(key)[row, number].item() == pytest.approx(
                    value.item(), rel=1e-4, abs=1e-6
                ), key


@pytest.mark.parametrize(
    ("host", "basis"), [*((host, "residual") for host in HOSTS), ("transformers", "stored")]
)
def test_two_checkpoints_with_different_heads_and_windows(host, basis):
    a, b = tiny("llama"), tiny("mistral", seed=1, num_attention_heads=2)
    result = hw.compare(in_host(a, host), b, INPUTS, basis=basis, progress=False)
    assert result.protocol["basis"] == basis
    assert_distances(
        result, *([reference.dense_layers(model, ids) for ids in INPUTS] for model in (a, b)), basis
    )


@pytest.mark.parametrize("name", ["low rank", "drop first", "temperature"])
@torch.no_grad()
def test_one_model_with_and_without_edits(name):
    model, (edits, specs) = tiny("gpt2"), CASES[name]
    result = hw.compare(model, edits, INPUTS, progress=False)
    assert_distances(
        result,
        *([[layer.dense() for layer in edited_run(model, ids, s)[1]] for ids in INPUTS] for s in ([], specs)),
    )
    assert repr(edits[0]) in " ".join(str(result).split())


def test_permuted_ov_maps_show_in_the_transports_alone():
    a = tiny("gpt2", n_layer=3)
    b = copy.deepcopy(a)
    attention = b.transformer.h[2].attn
    attention.c_attn.weight.data[:, 64:] = attention.c_attn.weight.data[:, 64:].roll(8, 1)
    attention.c_proj.weight.data = attention.c_proj.weight.data.roll(8, 0)
    result = hw.compare(a, b, INPUTS, progress=False)
    assert not result["walk_distance"].any()
    assert (result["transport_distance"][:2] < 1e-6).all() and result.interval("transport_distance")[
        2, 0
    ] > 0.3
    assert result.ranked().index[0] == 2


def test_unlike_models_are_refused_or_compared_in_part():
    model = tiny("gpt2")
    for other, message in (
        (bridge(model, compatibility=True), "conventions differ"),
        (tiny("gpt2", n_layer=3), "layers differ"),
        (tiny("gpt2", vocab_size=9), "vocabulary"),
    ):
        with pytest.raises(hw.InputError, match=message):
            hw.compare(model, other, INPUTS, basis="stored", progress=False)
    with pytest.warns(hw.HeadwalkWarning, match="different shapes"):
        result = hw.compare(model, tiny("gpt2", n_embd=16), INPUTS, progress=False)
    assert np.isnan(result["transport_distance"]).all() and (result["walk_distance"] > 0).all()


def test_a_length_sweep_uses_the_same_inputs_throughout():
    model = tiny("llama")
    with pytest.warns(hw.HeadwalkWarning, match="left out at every length"):
        result = hw.length_sweep(model, INPUTS, lengths=[9, 4], per_input=True, progress=False)
    for length in (4, 9):
        for key, expected in reference.statistics(model, [ids[:length] for ids in INPUTS[:2]]).items():
            np.testing.assert_allclose(
                result.per_input(key).sel(length=length), expected, rtol=1e-4, atol=1e-6
            )
    with pytest.raises(hw.InputError, match="longest has 12"):
        hw.length_sweep(model, INPUTS, lengths=[13])


def saved_kinds():
    model = tiny("gpt2")
    return hw.compare(model, hw.LowRankOV(2), INPUTS, basis="stored", progress=False), hw.length_sweep(
        model, INPUTS, lengths=[4, 5], stats=hw.Walk(), progress=False
    )


def test_results_save_and_old_files_open(tmp_path):
    for result in saved_kinds():
        result.save(tmp_path / "result.json")
        assert hw.Result.load(tmp_path / "result.json").data.identical(result.data)
        reference.assert_same(hw.Result.load(FIXTURES / f"{result.kind}-v1.json"), result)
