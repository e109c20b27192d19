import itertools
from importlib import import_module

import numpy as np
import pytest
import reference
import torch
from edit_cases import spec
from edit_reference import assert_close, edited_run
from folders import FIXTURES
from graph_models import Net, dense_run, random_graphs
from hypothesis import given
from hypothesis import strategies as st
from models import HOSTS, in_host, logits_of, packed, padded, tiny, token_lists
from scipy.special import expit, logit
from torch_geometric.data import Batch

import headwalk as hw
from headwalk.studies.graphons import matrices as symmetric

FIXTURE = FIXTURES / "graphon-v1.json"
pytestmark = pytest.mark.filterwarnings("ignore:.*(no variance|slope needs)")


def enumerated(matrix):
    rows, columns = (np.array(list(itertools.product((0, 1), repeat=side))) for side in matrix.shape)
    return np.abs(rows @ matrix @ columns.T).max() / matrix.size


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1e-12, 1e-3, 1, 1e9]), st.integers(0, 99))
def test_cut_norm_equals_enumeration(rows, columns, scale, seed):
    matrix = np.random.default_rng(seed).standard_normal((rows, columns)) * scale
    assert hw.cut_norm(matrix) == pytest.approx(enumerated(matrix), rel=1e-12, abs=0)


def test_cut_norm_at_and_beyond_the_exact_size():
    matrix = np.random.default_rng(0).standard_normal((12, 12)) * 1e-3
    assert hw.cut_norm(torch.tensor(matrix)) == pytest.approx(enumerated(matrix), rel=1e-12)
    # Repeating rows and columns leaves a step function, and so its cut norm, as it was.
    assert hw.cut_norm(np.kron(matrix, np.ones((5, 5)))) == pytest.approx(enumerated(matrix), rel=1e-9)
    for bad in ([1, 2], [[np.nan]], np.zeros((0, 3)), "text"):
        with pytest.raises(hw.InputError, match="matrix"):
            hw.cut_norm(bad)


def plain_kernel(matrices, blocks):
    """By blowing each matrix up to a size that the blocks divide."""
    centre, means = np.concatenate([m.ravel() for m in matrices]).mean(), []
    for matrix in matrices:
        weights, n = expit((matrix + matrix.T) / 2 - centre), len(matrix)
        order = weights.sum(1).argsort()
        means.append(
            np.kron(weights[order][:, order], np.ones((blocks, blocks)))
            .reshape(blocks, n, blocks, n)
            .mean((1, 3))
        )
    return np.mean(means, 0), means


def test_the_estimator_follows_its_definition():
    random = np.random.default_rng(0)
    matrices = [random.standard_normal((n, n)) + 3 for n in (1, 3, 5, 7, 11, 12)]
    graphon, (kernel, means) = (
        hw.estimate_graphon(iter(matrices), resolution=5, bins=[6]),
        plain_kernel(matrices, 5),
    )
    residuals = np.array([enumerated(mean - kernel) for mean in means])
    np.testing.assert_allclose(graphon.kernel, kernel)
    np.testing.assert_allclose(graphon.per_input("residual"), residuals)
    variances = [residuals[:3].var(ddof=1), residuals[3:].var(ddof=1)]
    np.testing.assert_allclose(graphon["variance"], variances)
    assert graphon["slope"].item() == pytest.approx(np.log(variances[1] / variances[0]) / np.log(10 / 3))
    sigma = np.linalg.svd(kernel)[1]
    assert graphon["effective_rank"].item() == pytest.approx(
        np.exp(-(sigma / sigma.sum() * np.log(sigma / sigma.sum())).sum())
    )
    assert graphon["spectral_gap"].item() == pytest.approx(np.diff(np.linalg.eigvalsh(kernel)[-2:])[0] / 5)
    assert hw.estimate_graphon(matrices).kernel.shape == (12, 12)


def sampled(kernel, n, count, random, noise=0.3):
    points = random.random((count, n))
    return list(kernel(points[:, :, None], points[:, None]) + noise * random.standard_normal((count, n, n)))


def tilted(x, y):
    return 3 * (x + y - 1)


@pytest.mark.parametrize("order", ["degree", "spectral"])
def test_a_known_kernel_is_recovered_with_error_falling_in_n(order):
    random, grid = np.random.default_rng(0), (np.arange(160) + 0.5) / 160
    # Degrees are nearly flat in the banded kernel, so only the spectrum can order it.
    kernel, mean = (tilted, 0) if order == "degree" else (lambda x, y: -6 * abs(x - y), -2)
    truth = expit(kernel(grid[:, None], grid) - mean).reshape(8, 20, 8, 20).mean((1, 3))
    errors = [
        np.abs(
            hw.estimate_graphon(sampled(kernel, n, 20, random, 0.1), resolution=8, order=order).kernel - truth
        ).mean()
        for n in (8, 64, 512)
    ]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 0.01


def test_the_variance_curve_falls_for_a_common_kernel():
    random = np.random.default_rng(0)
    graphon = hw.estimate_graphon(
        [m for n in (10, 40, 160) for m in sampled(tilted, n, 30, random)], resolution=8, bins=3
    )
    assert not graphon["rejected"].any() and graphon["slope"] < -0.6 and graphon["slope_p_value"] < 0.01
    assert (
        (graphon["variance_low"] < graphon["variance"]) & (graphon["variance"] < graphon["variance_high"])
    ).all()
    assert (graphon["null_variance"] > 0).all() and graphon["null_variance"][0] > graphon["null_variance"][2]


def mixture(share, height):
    random = np.random.default_rng(0)
    return hw.estimate_graphon(
        [height * (i < 20 * share) + 0.01 * random.standard_normal((100, 100)) for i in range(20)],
        resolution=4,
    )


def test_the_variance_test_rejects_an_uneven_mix_and_has_its_blind_spots():
    assert mixture(0.2, 10)["rejected"].item() == 1
    even, near_uniform = mixture(0.5, 10), mixture(0.2, 0.2)
    assert even["rejected"].item() == 0 and even["squared_residual"] > 0.2
    assert near_uniform["rejected"].item() == 0
    sparse = hw.estimate_graphon(
        [np.where(np.arange(100) < 1 + i % 5, 40.0, 0) * np.eye(100) for i in range(20)], resolution=4
    )
    assert sparse["rejected"].item() == 0


def test_a_bin_of_one_input_says_so():
    with pytest.warns(hw.HeadwalkWarning, match="no variance"):
        graphon = hw.estimate_graphon([np.eye(n) for n in (3, 3, 9)], bins=[5])
    assert np.isnan(graphon["rejected"].sel(size_bin="9")) and "no variance" in " ".join(str(graphon).split())
    for bad, message in (
        ([], "no score"),
        ([np.ones((2, 3))], "square"),
        ([np.full((2, 2), -np.inf)], "finite"),
    ):
        with pytest.raises(hw.InputError, match=message):
            hw.estimate_graphon(bad)


GRAPHS = random_graphs(9, 6, 12, 7)


def test_a_graph_models_graphons_their_distances_and_their_file(tmp_path):
    net = Net("gps")
    graphon = hw.graphons(net, iter(GRAPHS), resolution=5, bins=2, batch_size=3, progress=False)
    kernels = [
        plain_kernel([dense_run(net, graph)[1][1].scores[head].numpy() for graph in GRAPHS], 5)[0]
        for head in (0, 3)
    ]
    np.testing.assert_allclose(graphon.kernel[1, [0, 3]], kernels, rtol=1e-4)
    assert graphon.distances().sel(layer=1, head=3, other_layer=1, other_head=0) == pytest.approx(
        enumerated(kernels[0] - kernels[1]), rel=1e-3
    )
    graphon.save(tmp_path / "graphon.json")
    assert hw.Result.load(tmp_path / "graphon.json").data.identical(graphon.data)
    np.testing.assert_allclose(hw.Result.load(FIXTURE).kernel, graphon.kernel, rtol=1e-4)
    with pytest.raises(hw.NotApplicableError, match="sparse"):
        hw.graphons(Net("gat"), GRAPHS, progress=False)


@pytest.mark.parametrize("host", HOSTS)
def test_a_causal_models_visible_half_is_mirrored(host):
    model, inputs = tiny("gpt2"), token_lists(9, 6, 4)
    with hw.capture(model) as run:
        for ids in inputs:
            model(torch.tensor([ids]))
    scores = [(call[1].q @ call[1].k.mT)[0, 2].numpy() / 8**0.5 for call in run.calls]
    kernel = plain_kernel([np.tril(s) + np.tril(s, -1).T for s in scores], 4)[0]
    np.testing.assert_allclose(
        hw.graphons(in_host(model, host), inputs, resolution=4, progress=False).kernel[1, 2],
        kernel,
        rtol=1e-4,
    )


def kernel_scores(kernel, key):
    blocks = [
        int(
            (sum(other < own for other in key) + sum(other <= own for other in key))
            / 2
            / len(key)
            * kernel.shape[-1]
        )
        for own in key
    ]
    return torch.tensor(logit(kernel)[..., blocks, :][..., blocks])


@pytest.mark.parametrize("heads", [None, [1, 2]])
def test_the_kernel_replaces_a_graph_models_attention_at_a_new_size(heads):
    net, graphs = Net("gps"), random_graphs(23, 5)
    graphon = hw.graphons(net, GRAPHS, resolution=5, order="graph_degree", progress=False)
    batch = Batch.from_data_list(graphs)
    with (
        hw.intervene(net, hw.GraphonAttention(graphon, heads=heads)),
        hw.watch(net, stats=hw.Walk()) as probe,
    ):
        output = net(batch.x, batch.edge_index, batch.edge_attr, batch.batch)
    runs = [
        dense_run(
            net,
            graph,
            [
                spec(
                    "kernel",
                    layers=[n],
                    heads=heads or range(4),
                    scores=kernel_scores(graphon.kernel.values[n], graph.edge_index[1].bincount().tolist()),
                )
                for n in (0, 1)
            ],
        )
        for graph in graphs
    ]
    assert_close(output, torch.cat([expected for expected, _ in runs]))
    reference.assert_matches(
        probe.report(),
        reference.stack_statistics([[layer.dense() for layer in layers] for _, layers in runs]),
        reference.WALK,
    )


@pytest.mark.parametrize("host", HOSTS)
def test_the_kernel_replaces_a_language_models_attention(host):
    model, ids = tiny("llama"), token_lists(11)[0]
    graphon, hosted = (
        hw.estimate_graphon(sampled(tilted, 9, 3, np.random.default_rng(0)), resolution=4),
        in_host(model, host),
    )
    with hw.intervene(hosted, hw.GraphonAttention(graphon, order="position", heads=[0]), hw.Temperature(0.5)):
        logits = logits_of(hosted, padded([ids, ids * 2], "left"))
    specs = [
        spec("kernel", heads=[0], scores=kernel_scores(graphon.kernel.values, range(11))),
        spec("temperature", t=0.5),
    ]
    assert_close(logits[0, 11:], edited_run(model, ids, specs)[0])


def in_degree_order(graphon, layer, dense, causal):
    """Each head's scores by its kernel, with the tokens sorted by that head's own degrees."""
    scores = dense.final_scores.detach().numpy()
    lower = np.tril(scores)
    both = lower + np.tril(scores, -1).swapaxes(1, 2) if causal else (scores + scores.swapaxes(1, 2)) / 2
    degrees = expit(both - graphon["centre"].values[layer, :, None, None]).sum(-1)
    return torch.stack(list(map(kernel_scores, graphon.kernel.values[layer], degrees)))


@pytest.mark.parametrize(
    ("family", "host"), [("llama", "transformers"), ("llama", "bridge"), ("bert", "transformers")]
)
def test_the_default_kernel_replaces_its_heads_as_the_findings_advise(family, host):
    model, inputs = tiny(family), token_lists(11, 7, seed=1)
    hosted = in_host(model, host)
    graphon = hw.graphons(hosted, token_lists(5, 5, 6, 6), bins=2, progress=False)
    assert any("hw.GraphonAttention" in line for line in graphon.findings())
    edits = hw.GraphonAttention(graphon, heads=[0, 2, 3]), hw.Knockout(None, 1)
    with torch.no_grad(), hw.intervene(hosted, *edits):
        logits = logits_of(hosted, padded(inputs))
        in_one_row = (
            logits_of(hosted, packed([inputs])[0]) if (family, host) == ("llama", "transformers") else None
        )
    for row, ids in enumerate(inputs):
        specs = []
        for layer in (0, 1):
            scores = in_degree_order(
                graphon, layer, edited_run(model, ids, specs)[1][layer], family != "bert"
            )
            specs.append(spec("kernel", layers=[layer], heads=[0, 2, 3], scores=scores))
            specs.append(spec("renormalize", layers=[layer], keys=[1]))
        assert_close(logits[row, : len(ids)], edited_run(model, ids, specs)[0])
    if in_one_row is not None:
        assert_close(in_one_row[0, 11:], logits[1, :7])


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("order", ["degree", "spectral", "position"])
def test_a_long_input_in_blocks_gives_the_kernel_of_its_dense_scores(family, order, monkeypatch):
    model, inputs = tiny(family), token_lists(60, 37)
    whole = hw.graphons(model, inputs, order=order, resolution=5, progress=False)
    monkeypatch.setattr(import_module("headwalk.studies.graphons.matrices"), "_BLOCK_SIDE", 16)
    monkeypatch.setattr(symmetric, "DIRECT_ELEMENTS", 0)
    in_blocks = hw.graphons(model, inputs, order=order, resolution=5, progress=False)
    for key in ("kernel", "centre", "residual"):
        np.testing.assert_allclose(in_blocks[key], whole[key], rtol=1e-4, atol=1e-6)
