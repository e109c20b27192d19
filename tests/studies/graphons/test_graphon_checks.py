"""What a graphon's figures say about a kernel and a task, and what they do not."""

import re
import runpy

import numpy as np
import pytest
import torch
from folders import ROOT
from scipy.interpolate import RegularGridInterpolator
from scipy.special import logit

import headwalk as hw

PAGE = ROOT / "docs" / "graphons.md"
pytestmark = pytest.mark.filterwarnings("ignore:.*(no variance|slope needs)")


@pytest.mark.parametrize("blocks", [16, 64])
def test_the_largest_gradient_is_a_lipschitz_constant_on_the_unit_square(blocks):
    points = np.linspace(0, 1, blocks)
    plane = 0.5 + 0.3 * (points[:, None] + points - 1)
    graphon = hw.estimate_graphon([logit(plane)], resolution=blocks)
    assert graphon["largest_gradient"].item() == pytest.approx(np.hypot(0.3, 0.3))

    rough = hw.estimate_graphon([np.random.default_rng(0).standard_normal((90, 90))], resolution=blocks)
    fine = np.linspace(0, 1, 200)
    grid = RegularGridInterpolator((points, points), rough.kernel.values)(tuple(np.meshgrid(fine, fine)))
    assert rough["largest_gradient"].item() == pytest.approx(np.hypot(*np.gradient(grid, fine, fine)).max())


def dense_hits(model, graph, scores_of):
    """A one-head `GPSConv` with no message passing, in float64."""
    x, attention = graph.x.double(), model.attn
    q, k, v = (x @ attention.in_proj_weight.T + attention.in_proj_bias).chunk(3, -1)
    pattern = scores_of(q @ k.T / q.shape[1] ** 0.5, graph).softmax(-1)
    x = model.norm2(x + attention.out_proj(pattern @ v))
    return model.norm3(x + model.mlp(x))[:, :2].argmax(1) == graph.y


def test_the_manual_shows_a_kernel_that_passes_the_variance_test_and_fails_the_task(tmp_path):
    (tmp_path / "page.py").write_text(
        "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"))),
        encoding="utf-8",
    )
    page = runpy.run_path(str(tmp_path / "page.py"))
    graphon, accuracy, model = page["graphon"], page["accuracy"], page["model"].double()
    assert (graphon["rejected"] == 0).all()
    assert accuracy["own"] > 0.95 and accuracy["kernel"] < 0.9

    kernel = torch.tensor(graphon.kernel.values[0, 0]).logit()

    def from_the_kernel(scores, graph):
        degree = graph.edge_index[0].bincount(minlength=graph.num_nodes)
        middle = (degree < degree[:, None]).sum(1) + (degree <= degree[:, None]).sum(1)
        block = middle * len(kernel) // (2 * graph.num_nodes)
        return kernel[block][:, block]

    ways = {
        "own": lambda scores, _: scores,
        "kernel": from_the_kernel,
        "uniform": lambda scores, _: 0 * scores,
    }
    for name, scores_of in ways.items():
        hits = torch.cat([dense_hits(model, graph, scores_of) for graph in page["graphs"][100:]])
        assert accuracy[name] == pytest.approx(hits.double().mean().item(), abs=1.5 / len(hits)), name
