"""Constructed layers. Each head attends along one direction of a ring, so each edge has one head's transport."""

import math

import numpy as np
import operator_reference as dense
import pytest
import reference
import torch
from edit_reference import assert_close
from models import bridge, padded, tiny, token_lists

import headwalk as hw

N, ANGLE = 5, 0.7
ROTATION = torch.tensor([[math.cos(ANGLE), math.sin(ANGLE)], [-math.sin(ANGLE), math.cos(ANGLE)]])


def ring(maps, directions):
    """Head h has OV map maps[h] and looks directions[h] ahead."""
    heads = len(maps)
    model = tiny(
        "llama",
        hidden_size=heads * 2,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=heads * 2,
        num_hidden_layers=1,
    )
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data = torch.eye(heads * 2).repeat(heads, 1)
    attention.o_proj.weight.data = torch.cat([torch.block_diag(*[m] * heads) for m in maps]).T.contiguous()
    hosted, pattern = bridge(model), torch.stack([torch.eye(N).roll(step, 1) for step in directions])[None]
    hosted.add_hook("blocks.0.attn.hook_pattern", lambda p, hook: pattern)
    with (
        hw.watch(hosted, stats=[hw.Laplacian(), hw.Energy(basis="stored")]) as probe,
        hw.capture(hosted) as run,
    ):
        hosted(torch.tensor(token_lists(N)))
    return probe.report(), run[0]


def test_a_true_connection_laplacian_passes_with_non_negative_energy():
    report, layer = ring([ROTATION, ROTATION.T], [1, -1])
    assert report["laplacian_verdict"].item() == "a connection Laplacian" and report["is_laplacian"] == 1
    assert "a connection Laplacian" in str(report)
    x = layer.x
    assert report["connection_energy"].item() == pytest.approx(
        ((x * layer.generator(x)).sum() / x.square().sum()).item(), rel=1e-4
    )
    assert layer.generator.symmetric.eigenvalues(which="smallest")[0] >= 0


SHEAR = torch.tensor([[1.0, 1], [0, 1]])


@pytest.mark.parametrize(
    ("maps", "directions", "fault"),
    [
        ([ROTATION, ROTATION, ROTATION.T], [1, 1, -1], "the walk is not reversible"),
        ([SHEAR, SHEAR.inverse()], [1, -1], "O_ji is not O_ij transposed"),
        ([5 * torch.eye(2)] * 2, [1, -1], "O_ji is not O_ij inverted"),
        ([torch.eye(2)] * 2, [1, 1], "the walk is not reversible, and has no reverse edges"),
    ],
)
def test_each_broken_condition_gives_its_verdict(maps, directions, fault):
    assert ring(maps, directions)[0]["laplacian_verdict"].item() == f"not a Laplacian: {fault}"


@pytest.mark.parametrize("length", [1, 2, 12])
def test_a_causal_model_is_never_reversible(length):
    with pytest.warns(hw.HeadwalkWarning, match="causal"):
        report = hw.profile(tiny("gpt2"), token_lists(length), stats=[hw.Laplacian(tol=1e9)], progress=False)
    assert np.isnan(report["reversibility_defect"]).all() and not report["is_reversible"].any()
    assert np.isfinite(report["skew_share"]).all()


@pytest.mark.parametrize(
    ("mode", "reason"), [("drop", "do not sum to 1"), ("renormalize", "cannot be reached")]
)
def test_a_walk_with_no_positive_measure_says_why(mode, reason):
    model = tiny("bert")
    with pytest.warns(hw.HeadwalkWarning, match=reason), hw.intervene(model, hw.AblateSink(mode=mode)):
        report = hw.profile(model, token_lists(8), stats=[hw.Laplacian()], progress=False)
    assert np.isnan(report["reversibility_defect"]).all() and np.isfinite(report["inverse_defect"]).all()


@pytest.mark.parametrize("family", ["bert", "gpt_oss"])
def test_operators_equal_their_dense_matrices(family):
    model, inputs = tiny(family), token_lists(8, 5)
    with hw.capture(model) as run:
        model(**padded(inputs, "left"))
    layer, T = run[1], dense.propagator(reference.dense_layers(model, inputs[1])[1])
    L, field = torch.eye(len(T)) - T, torch.randn(2, 8, 32)
    pairs = [
        (layer.propagator, T),
        (layer.generator, L),
        (layer.generator.T, L.T),
        (layer.generator.symmetric, (L + L.T) / 2),
        (layer.propagator.skew, (T - T.T) / 2),
    ]
    for operator, matrix in pairs:
        assert_close(operator(field)[1, 3:].flatten(), matrix @ field[1, 3:].flatten().double())
        assert not operator(field)[1, :3].any()
        assert_close(torch.tensor(operator.linear_operator(batch=1).T @ np.eye(160)[7]), matrix[7])
        radius = torch.linalg.eigvals(matrix).abs().max().item()
        assert abs(operator.eigenvalues(batch=1)[0]) == pytest.approx(radius, rel=1e-4)
    spectrum = torch.linalg.eigvalsh((L + L.T) / 2)
    np.testing.assert_allclose(
        layer.generator.symmetric.eigenvalues(3, which="smallest", batch=1), spectrum[:3], rtol=1e-4
    )
    np.testing.assert_allclose(
        layer.generator.symmetric.eigenvalues(2, which="largest", batch=1), spectrum[-2:].flip(0), rtol=1e-4
    )
    with pytest.raises(hw.InputError, match="shape"):
        layer.propagator(field[0])
