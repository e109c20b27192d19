"""Checks of the circuit tools against the dense reference, for any host. The TransformerLens 3 tests use them too."""

from functools import cache, partial

import numpy as np
import torch
from circuit_reference import (
    SITES,
    assert_edges_match,
    assert_near,
    edge_estimates,
    estimated_patches,
    exact_patches,
    with_gradients,
)
from edit_cases import spec
from edit_reference import assert_close, edited_run
from models import logits_of, padded, tiny, token_lists
from reference import in_float64, projections
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

import headwalk as hw

INPUTS, SOURCES = token_lists(9, 5), token_lists(9, 5, seed=1)
RIGHT, WRONG = [7, 20], 11
METRIC, QUIET = hw.logit_diff(RIGHT, WRONG), {"progress": False}


# BERT has no last token to predict, so the checks for any family say where to read.
AT_THE_END = hw.logit_diff(RIGHT, WRONG, position=-1)


def dense_metric(number):
    return lambda logits: logits[-1, RIGHT[number]] - logits[-1, WRONG]


def patch(site, **where):
    return lambda source: hw.Patch(source, site, **where), lambda layers: spec(
        "patch", site=site, source=layers, **where
    )


def other(edit, kind, **settings):
    return lambda source: edit, lambda layers: spec(kind, **settings)


PATCHES = {
    **{f"{site} of one head": [patch(site, layers=[0], heads=[1])] for site in SITES},
    **{f"{site} of some rows": [patch(site, heads=[0, 3], queries=[2, -1])] for site in SITES},
    "sites that overlap": [
        patch("k", heads=[0, 1], queries=slice(2, None)),
        patch("v", heads=[1, 2], queries=[-1]),
        patch("q", heads=[1], queries=slice(3, None)),
        patch("k", heads=[1, 2]),
        patch("pattern", heads=[2], queries=[1, -1]),
        patch("v", heads=[2]),
        patch("z", heads=[3], queries=[3]),
    ],
    "q and k under other edits": [
        other(hw.Temperature(0.5), "temperature", t=0.5),
        other(hw.Knockout(None, 1), "renormalize", keys=[1]),
        patch("q", heads=[0, 1]),
        patch("k", heads=[1, 2]),
        other(hw.AblateSink(), "drop", keys=[0]),
    ],
    "k of some rows under a drop": [patch("k", queries=[-1]), other(hw.AblateSink(), "drop", keys=[0])],
    "a pattern between other edits": [
        other(hw.Knockout(None, 1), "renormalize", keys=[1]),
        other(hw.AblateSink(), "drop", keys=[0]),
        patch("pattern", heads=[1, 2], queries=slice(2, None)),
        other(hw.Knockout(-1, 1, mode="drop", heads=[2]), "drop", keys=[1], queries=[-1], heads=[2]),
        other(hw.AblateHeads([0]), "heads", heads=[0]),
    ],
    "a pattern after a knockout": [
        other(hw.Knockout(None, 1), "renormalize", keys=[1]),
        patch("pattern", heads=[1]),
    ],
}


def captured(hosted, batch):
    with torch.no_grad(), hw.capture(hosted) as source:
        logits_of(hosted, batch)
    return source


def assert_patches_match(model, hosted, case):
    """The source is padded on the other side."""
    source, batch = captured(hosted, padded(SOURCES, "right")), padded(INPUTS, "left")
    with torch.no_grad():
        with hw.intervene(hosted, [edit(source) for edit, _ in PATCHES[case]]), hw.capture(hosted) as run:
            logits = logits_of(hosted, batch)
        for row, (ids, theirs) in enumerate(zip(INPUTS, SOURCES, strict=True)):
            layers, real = edited_run(model, theirs, [])[1], batch["attention_mask"][row] == 1
            expected, dense = edited_run(model, ids, [described(layers) for _, described in PATCHES[case]])
            assert_close(logits[row, real], expected)
            assert_close(run[0].pattern()[row][:, real][:, :, real], dense[0].A)


@cache
def dense_patches(family, method):
    find, run = exact_patches if method == "exact" else estimated_patches, partial(edited_run, tiny(family))
    return np.array(
        [find(run, *pair, dense_metric(n)) for n, pair in enumerate(zip(INPUTS, SOURCES, strict=True))]
    )


def assert_patch_heads_matches(family, hosted, method):
    result = hw.patch_heads(
        hosted, INPUTS, SOURCES, metric=AT_THE_END, sites=SITES, method=method, verify=0, **QUIET
    )
    assert_near(result.per_input("effect"), dense_patches(family, method))
    for key, side in (("baseline", INPUTS), ("source", SOURCES)):
        expected = [
            dense_metric(n)(edited_run(tiny(family), ids, [])[0]).item() for n, ids in enumerate(side)
        ]
        assert_near(result.per_input(key), expected)


def dense_constants(model, mode, reference):
    """By layer, what takes the place of z, as `[head, position, d_head]`."""
    with torch.no_grad():
        runs = [edited_run(model, ids, [])[1] for ids in reference]
    constants = []
    for layers in zip(*runs, strict=True):
        z = pad_sequence([layer.z.transpose(0, 1) for layer in layers], padding_value=torch.nan)
        mean = z.nanmean(1) if mode == "position_mean" else z.nanmean((0, 1)).expand_as(z[:, 0])
        constants.append(mean.transpose(0, 1) * (mode != "zero"))
    return constants


def dense_ablated(model, number, constants, heads, **where):
    """An input's metric with these (layer, head) pairs ablated."""
    ids = INPUTS[number]
    edits = [
        spec("z", layers=[n], heads=[h], function=lambda z, n=n: constants[n][:, : len(ids)], **where)
        for n, h in heads
    ]
    with torch.no_grad():
        return dense_metric(number)(edited_run(model, ids, edits)[0]).item()


@cache
def dense_ablations(family, mode):
    """The constants, and by input, layer and head the exact effects and their estimates."""
    model = tiny(family)
    constants, exact, estimates = dense_constants(model, mode, INPUTS), [], []
    for number, ids in enumerate(INPUTS):
        before, layers, gradients = with_gradients(partial(edited_run, model), ids, dense_metric(number))
        after = [dense_ablated(model, number, constants, [head]) for head in np.ndindex(len(layers), 4)]
        exact.append(np.reshape(after, (-1, 4)) - before)
        estimates.append(
            [
                (gradient * (constant[:, : len(ids)] - layer.z)).sum((1, 2)).detach()
                for layer, gradient, constant in zip(layers, gradients, constants, strict=True)
            ]
        )
    return constants, np.array(exact), np.array(estimates)


def assert_ablations_match(family, hosted, mode):
    constants, exact, estimates = dense_ablations(family, mode)
    run = partial(hw.patch_heads, hosted, INPUTS, mode, metric=AT_THE_END, **QUIET)
    assert_near(run().per_input("effect")[:, 0], exact)
    result = run(method="gradient", prune=[3, 8], random_orders=1)
    assert_near(result.per_input("effect")[:, 0], estimates)
    assert_near(result.per_input("exact")[:, 0], exact)
    curve = result.per_input("pruned").dropna("input")
    held_out = curve["input"].item()
    # The order is the other input's, by its exact effects and not by their estimates.
    sizes = [abs(exact[1 - held_out][head]) for head in result.order]
    assert_near(sizes, sorted(sizes))
    expected = [dense_ablated(tiny(family), held_out, constants, result.order[:n]) for n in (0, 3, 8)]
    assert_near(curve[0], expected)


def assert_edge_effects_match(model, hosted, mode):
    spans, run = {"first": "first", "some": [0, 2, 3]}, partial(edited_run, model)
    result = hw.edge_effects(
        hosted, INPUTS, metric=AT_THE_END, mode=mode, top=40, spans=spans, verify=2, **QUIET
    )
    for number, ids in enumerate(INPUTS):
        edges, of_spans = edge_estimates(run, ids, dense_metric(number), mode, [[0], [0, 2, 3]])
        assert_edges_match(table := result.edges.query("input == @number"), edges)
        assert_near(result.per_input("span_effect")[number], of_spans.sum(2))
        table = table.sort_values("effect", key=abs, ascending=False)
        assert table["exact"].notna().tolist() == [True] * 2 + [False] * (len(table) - 2)
        for edge in table.head(2).itertuples():
            knockout = spec(
                mode, layers=[edge.layer], heads=[edge.head], queries=[edge.query], keys=[edge.key]
            )
            after, before = (dense_metric(number)(run(ids, edits)[0]).item() for edits in ([knockout], []))
            assert_near(edge.exact, after - before)


def dense_direct_effect(model, ids, vectors, layer):
    """By autograd through the model's own norms, whose scales are held by detaching them."""

    class HeldScales(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.layer_norm:
                named = dict(zip(("x", "shape", "weight", "bias", "eps"), args, strict=False)) | (
                    kwargs or {}
                )
                x = named["x"] - named["x"].mean(-1, keepdim=True)
                return (
                    x / (x.detach().square().mean(-1, keepdim=True) + named["eps"]).sqrt() * named["weight"]
                    + named["bias"]
                )
            result = function(*args, **(kwargs or {}))
            return result.detach() if function is torch.rsqrt else result

    model, nudge = in_float64(model), torch.zeros(len(vectors), dtype=torch.float64, requires_grad=True)
    model.config.final_logit_softcapping = None
    branches = [module for name, module in model.named_modules() if name.endswith((".mlp", ".fc2"))]
    for module in (*branches, *(out for _, _, out in projections(model))):
        module.register_forward_hook(
            lambda m, a, out: (out[0].detach(), *out[1:]) if isinstance(out, tuple) else out.detach()
        )
    is_last = (torch.arange(len(ids)) == len(ids) - 1)[:, None]
    projections(model)[layer][2].register_forward_hook(
        lambda m, a, out: out + is_last * (nudge @ vectors.detach())
    )
    with HeldScales():
        logits = model(torch.tensor([ids])).logits[0, -1]
    return torch.stack([torch.autograd.grad(logit, nudge, retain_graph=True)[0] for logit in logits], 1)


def assert_readouts_match(model, hosted):
    batch = padded(INPUTS, "left")
    run = captured(hosted, batch)
    heads, by_key = (run.logit_attribution(RIGHT, WRONG, by_key=by_key) for by_key in (False, True))
    assert by_key.dims == ("input", "layer", "head", "key") and by_key[1, :, :, 5:].isnull().all()
    for row, ids in enumerate(INPUTS):
        for number, dense in enumerate(edited_run(model, ids, [])[1]):
            written = (dense.A[:, -1, :, None] * dense.v) @ dense.U
            logits = dense_direct_effect(model, ids, written.flatten(0, 1), number).view(4, len(ids), -1)
            edge = run[number].write(-1, 9 - len(ids) + 2, head=1, batch=row)
            assert_close(edge, written[1, 2])
            assert_close(run[number].write(-1, batch=row), written.sum((0, 1)))
            assert_close(run.unembed(edge, layer=number), logits[1, 2])
            expected = logits[..., RIGHT[row]] - logits[..., WRONG]
            assert_near(by_key[row, number, :, : len(ids)], expected, floor=0)
            assert_near(heads[row, number], expected.sum(1), floor=0)


def assert_copying_scores_match(model, hosted):
    W_E, W_U = (
        part.weight.detach().double()
        for part in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    values = torch.stack(
        [torch.linalg.eigvals(W_E @ d.V @ d.U @ W_U.T) for d in edited_run(model, INPUTS[0], [])[1]]
    )
    assert_near(hw.copying_scores(hosted), values.sum(-1).real / values.abs().sum(-1))
