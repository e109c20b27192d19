"""Patching, its gradient estimate and edge effects in dense float64. Imports nothing from headwalk.

`run(input, edits)` gives an input's output and its layers, as `edit_reference.edited_run` does.
"""

from itertools import product

import numpy as np
import torch

SITES = ("z", "pattern", "v", "q", "k")


def softmax(scores, sinks):
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else torch.logaddexp(total, sinks[:, None, None])
    return (scores - total).exp().nan_to_num()


def mixed(A, sent):
    return (A[..., None] * sent).sum(2)


def with_gradients(run, given, metric, edits=()):
    """The metric, the layers, and its gradient at each layer's z before any edit of z."""
    output, layers = run(given, list(edits))
    value = metric(output)
    return value.item(), layers, torch.autograd.grad(value, [layer.unedited_z for layer in layers])


def exact_patches(run, given, source, metric, sites=SITES, **where):
    """[site, layer, head]"""
    with torch.no_grad():
        baseline, theirs = metric(run(given, [])[0]), run(source, [])[1]
        shape = len(sites), len(theirs), len(theirs[0].A)
        patches = (
            dict(kind="patch", site=site, source=theirs, layers=[layer], heads=[head], **where)
            for site, layer, head in product(sites, range(shape[1]), range(shape[2]))
        )
        return np.reshape([float(metric(run(given, [patch])[0]) - baseline) for patch in patches], shape)


def estimated_patches(run, given, source, metric, sites=SITES, queries=slice(None)):
    (_, layers, gradients), theirs = with_gradients(run, given, metric), run(source, [])[1]
    patched = {
        "z": lambda own, other: other.z,
        "pattern": lambda own, other: mixed(other.A, own.sent),
        "v": lambda own, other: mixed(own.A, own.sent + (other.v - own.v)[:, None]),
        "q": lambda own, other: mixed(softmax(own.score(other.q, own.k), own.sinks), own.sent),
        "k": lambda own, other: mixed(softmax(own.score(own.q, other.k), own.sinks), own.sent),
    }
    return np.array(
        [
            [
                (g * (patched[site](own, other) - own.z))[:, queries].sum((1, 2)).detach()
                for own, other, g in zip(layers, theirs, gradients, strict=True)
            ]
            for site in sites
        ]
    )


@torch.no_grad()
def change_without(layer, g, keys, mode):
    """[head, query]: <g, z without these keys - z>."""
    removed = torch.zeros(layer.A.shape[2], dtype=torch.bool)
    removed[keys] = True
    if mode == "drop":
        A = layer.A.masked_fill(removed, 0)
    else:
        scores = layer.final_scores.masked_fill(removed, -torch.inf)
        A = torch.where(scores.isfinite().any(-1, keepdim=True), softmax(scores, layer.sinks), layer.A)
    return (g * (mixed(A, layer.sent) - layer.unedited_z)).sum(-1)


def edge_estimates(run, given, metric, mode, spans=(), edits=()):
    """[layer, head, query, key], and [layer, head, query, span]."""
    _, layers, gradients = with_gradients(run, given, metric, edits)
    singles = [[key] for key in range(layers[0].A.shape[2])]
    whole = np.array(
        [
            torch.stack([change_without(layer, g, keys, mode) for keys in (*singles, *spans)], -1)
            for layer, g in zip(layers, gradients, strict=True)
        ]
    )
    return whole[..., : len(singles)], whole[..., len(singles) :]


def assert_near(found, expected, rtol=1e-4, floor=1.0):
    """Relative to the largest value, or to the metric's own size, `floor`, for a difference of two metrics."""
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * max(np.abs(expected).max(), floor * 0.1))


def assert_edges_match(table, expected):
    """The table holds the edges of one input that have the largest estimates, with the right values."""
    table = table.sort_values("effect", key=abs, ascending=False)
    places = tuple(table[name].to_numpy() for name in ("layer", "head", "query", "key"))
    assert len(table) and not table.duplicated(["layer", "head", "query", "key"]).any()
    assert_near(table["effect"], expected[places], floor=0)
    assert_near(table["effect"].abs(), np.sort(np.abs(expected).ravel())[::-1][: len(table)], floor=0)
