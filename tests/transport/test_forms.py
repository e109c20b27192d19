import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headwalk.transport import forms, ov
from headwalk.transport.ov import OVWeights


def random_weights(groups, repeat, d_in, d_head, d_out, seed=0):
    torch.manual_seed(seed)
    shapes = [(groups, d_in, d_head), (groups, d_head), (groups * repeat, d_head, d_out), (d_out,)]
    weights = OVWeights(*(torch.randn(shape, dtype=torch.float64) for shape in shapes))
    return weights, weights.W_V.repeat_interleave(repeat, 0) @ weights.W_O


def brute_force(M, mixing):
    transport = torch.einsum("he,hij->eij", mixing, M)
    G, d = transport.mT @ transport, M.shape[-1]
    c, eye = G.diagonal(dim1=1, dim2=2).mean(-1), torch.eye(d)
    off_diagonal = ((G * (1 - eye)).square().sum((1, 2)) / (d * (d - 1))).sqrt()
    return torch.stack([torch.linalg.matrix_norm(G / c[:, None, None] - eye) / d, c, off_diagonal])


@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(2, 9),
    st.integers(1, 5),
    st.integers(2, 9),
    st.integers(0, 99),
)
def test_forms_equal_explicit_transports(groups, repeat, d_in, d_head, d_out, seed):
    weights, M = random_weights(groups, repeat, d_in, d_head, d_out, seed)
    mixing = (3 * torch.randn(len(M), 6, dtype=torch.float64)).softmax(0)
    torch.testing.assert_close(forms.transport_forms(weights).evaluate(mixing)[:3], brute_force(M, mixing))


def test_slices_change_nothing(monkeypatch):
    weights, _ = random_weights(3, 2, 7, 3, 7)
    whole = forms.transport_forms(weights)
    monkeypatch.setattr(forms, "_SLICE_ELEMENTS", 1)
    torch.testing.assert_close(forms.transport_forms(weights).residuals, whole.residuals)


def test_a_rotation_has_no_deviation_in_fp32():
    rotation = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(0)))[0]
    weights = OVWeights(
        torch.eye(8).expand(2, 8, 8), torch.zeros(2, 8), torch.stack([rotation, 3 * rotation]), torch.zeros(8)
    )
    deviation, diagonal, off_diagonal, _, _ = forms.transport_forms(weights).evaluate(
        torch.tensor([[0.5], [0.5]])
    )
    assert deviation < 1e-6 and off_diagonal < 1e-5
    assert diagonal.item() == pytest.approx(4)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_deviation_ignores_scale_and_dead_heads_in_fp32(scale):
    weights, M = random_weights(2, 1, 6, 3, 6)
    W_O = weights.W_O * torch.tensor([scale, 0])[:, None, None]
    scaled = OVWeights(weights.W_V.float(), weights.b_V.float(), W_O.float(), weights.b_O.float())
    values = forms.transport_forms(scaled).evaluate(torch.tensor([[1e-15, 0.0], [1.0, 1.0]]))
    assert values[0, 0].item() == pytest.approx(
        brute_force(M[:1], torch.ones(1, 1).double())[0].item(), rel=1e-5
    )
    assert values[3].tolist() == [1, 0]


@pytest.mark.parametrize("kept_width", [0, 1024])
def test_message_grams(monkeypatch, kept_width):
    monkeypatch.setattr(ov, "MAX_KEPT_GRAM_WIDTH", kept_width)
    weights, M = random_weights(2, 3, 7, 4, 5)
    x = torch.randn(2, 9, 7, dtype=torch.float64)
    sent = torch.einsum("bnd,hde->bnhe", x, M)
    grams = ov.message_grams(torch.einsum("bnd,gdk->bgnk", x, weights.W_V), weights)
    torch.testing.assert_close(grams, sent @ sent.mT)
