import numpy as np
import pytest
import reference
import torch
from models import padded, tiny, token_lists
from synthetic import LargestTensor

import headwalk as hw
from headwalk.transport import forms, probes
from headwalk.transport.ov import OVWeights


def many(heads, groups):
    return tiny("llama", num_attention_heads=heads, num_key_value_heads=groups, head_dim=2, hidden_size=heads)


def dense_transport(model, ids, uniform):
    """Row by row, since every edge's d x d transport at once would be large."""
    values = []
    for layer in reference.dense_layers(model, ids):
        layer = layer.in_basis()
        width, totals = layer.x.shape[1], 0
        for row in range(len(ids)):
            A = layer.A[:, row, : row + 1]
            O = torch.einsum("hj,hde->jde", A / A.sum(0), layer.M) * layer.scale[row]  # noqa: E741
            G, eye = O.mT @ O, torch.eye(width)
            c = G.diagonal(0, 1, 2).mean(-1)
            deviation = torch.linalg.matrix_norm(G / c[:, None, None] - eye) / width
            off_diagonal = torch.linalg.matrix_norm(G * (1 - eye)) / (width * (width - 1)) ** 0.5
            weight = torch.ones_like(c) if uniform else A.mean(0)
            chance = reference.chance(A / A.sum(0) * torch.linalg.matrix_norm(layer.M)[:, None], layer.V)
            totals = totals + torch.stack([deviation, c, off_diagonal, chance, torch.ones_like(c)]) @ weight
        values.append(totals[:4] / totals[4])
    return torch.stack(values).T.numpy()


@pytest.mark.parametrize(("heads", "groups", "edges"), [(128, 8, "attention"), (72, 72, "uniform")])
def test_probes_match_the_dense_transports_within_their_error(heads, groups, edges):
    model, inputs = many(heads, groups), token_lists(24, 9)
    with LargestTensor() as largest:
        report = hw.profile(model, inputs, stats=hw.Transport(edges=edges), progress=False)
    assert report.protocol["edges"] == "sampled" and largest.size <= 2**24
    expected = np.mean([dense_transport(model, ids, edges == "uniform") for ids in inputs], 0)
    for key, values in zip(reference.TRANSPORT, expected, strict=True):
        error = report.sampling_error(key).values
        assert (abs(report[key].values - values) <= 4 * error).all() and (error < 0.05 * values).all(), key
    with hw.watch(model, stats=hw.Transport(edges=edges)) as probe:
        model(**padded(inputs[::-1], "left"))
    reference.assert_same(report, probe.report())


def test_a_long_input_is_probed_at_a_bounded_number_of_edges(monkeypatch):
    model, counted = many(72, 8), []
    model.config.max_position_embeddings = 512
    monkeypatch.setattr(
        "headwalk.engine.edge_means.probed",
        lambda *given: counted.append(len(given[2])) or probes.probed(*given),
    )
    report = hw.profile(model, token_lists(400), stats=hw.Transport(), layers=0, progress=False)
    assert sum(counted) == 256 and report.protocol["rows"] == "sampled"
    assert 0 < report.sampling_error("gram_diagonal") < 0.1 * report["gram_diagonal"]


@pytest.mark.parametrize("groups", [6, 2])
def test_forms_built_in_small_slices_and_fp32_match_the_dense_transport(groups, monkeypatch):
    monkeypatch.setattr(forms, "_SLICE_ELEMENTS", 130)
    monkeypatch.setattr(forms, "_MOST_DOUBLES", 0)
    torch.manual_seed(0)
    V, U, mixing = torch.randn(groups, 11, 3), torch.randn(6, 3, 10), torch.rand(6, 5).softmax(0)
    M = V.repeat_interleave(6 // groups, 0).double() @ U.double()
    O = torch.einsum("he,hdf->edf", mixing.double(), M)  # noqa: E741
    G, eye = O.mT @ O, torch.eye(10)
    c = G.diagonal(0, 1, 2).mean(-1)
    expected = [
        (G / c[:, None, None] - eye).norm(dim=(1, 2)) / 10,
        c,
        (G * (1 - eye)).norm(dim=(1, 2)) / 90**0.5,
    ]
    found = forms.transport_forms(OVWeights(V, torch.zeros(groups, 3), U, torch.zeros(10))).evaluate(mixing)
    torch.testing.assert_close(found[:3].double(), torch.stack(expected), rtol=1e-5, atol=0)
