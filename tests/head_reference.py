"""The per-head and per-span statistics in dense float64, on one unpadded input. Imports nothing from headwalk."""

import numpy as np
import torch
from edit_reference import edited_run


def messages(layer):
    """[head, key, d], value bias included."""
    return (layer.x @ layer.V + layer.b_V[:, None]) @ layer.U


def span_rows(layer, spans):
    """[head, span, query] for each key. `spans` is a list of lists of positions."""
    A, m = layer.A, messages(layer)
    inside = [torch.isin(torch.arange(A.shape[2]), torch.tensor(span, dtype=torch.long)) for span in spans]
    rows = {
        "attention_to": torch.stack([(A * keys).sum(-1) for keys in inside], 1),
        "write_from": torch.stack([((A * keys) @ m).norm(dim=-1) for keys in inside], 1),
        "top_key_in": torch.stack([keys[A.argmax(-1)] & (A.sum(-1) > 0) for keys in inside], 1).double(),
    }
    is_absent = ~torch.stack(inside).any(-1, keepdim=True)
    return {key: part.masked_fill(is_absent, torch.nan) for key, part in rows.items()}


def writes(layer, rows, has_first=True):
    layer = (layer.dense() if hasattr(layer, "dense") else layer).in_basis()
    scale = 1 if layer.scale is None else layer.scale[rows, None]
    A, m = layer.A[:, rows] * scale, messages(layer)
    values = {"head_write": (A @ m).norm(dim=-1).mean(-1)}
    if has_first:
        sizes, from_first = A * m.norm(dim=-1)[:, None], A[:, :, :1] * m[:, :1]
        values["head_first_token_share"] = sizes[:, :, 0].sum(1) / sizes.sum((1, 2))
        values["first_token_cancellation"] = 1 - from_first.sum(0).norm(dim=-1).sum() / sizes[:, :, 0].sum()
    if getattr(layer, "is_cross", False):
        return values
    A, own, moved = layer.A[:, rows], layer.x[rows, None], (layer.x @ layer.V @ layer.U)[:, None]
    moved = moved if layer.scale is None else moved * scale[..., None]
    total = own.square().sum()
    values["head_gain"] = (A * moved.square().sum(-1)).sum((1, 2)) / total
    if own.shape[-1] == moved.shape[-1]:
        values["head_alignment"] = (A * (own * moved).sum(-1)).sum((1, 2)) / total
        values["head_energy"] = (A * (own - moved).square().sum(-1)).sum((1, 2)) / (2 * total)
    return values


def received(A, visible, rows):
    columns = A[:, rows].sum(1)
    return {"received": columns / len(rows), "received_per_query": columns / visible[:, rows].sum(1)}


def of_input(model, ids, spans, rows=None, edits=()):
    """Arrays [layer, ...] by key."""
    rows = list(range(len(ids))) if rows is None else rows
    with torch.no_grad():
        layers, plain = (edited_run(model, ids, specs)[1] for specs in (edits, []))
        table = [
            {key: part[..., rows].mean(-1) for key, part in span_rows(layer, spans).items()}
            | writes(layer, rows)
            | received(layer.A, unedited.scores.isfinite(), rows)
            | {"max_logit": layer.scores[:, rows].amax((1, 2))}
            for layer, unedited in zip(layers, plain, strict=True)
        ]
    return {key: np.array([values[key].numpy() for values in table]) for key in table[0]}


def padded_stack(arrays):
    width = max(array.shape[-1] for array in arrays)
    margins = [[(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])] for array in arrays]
    return np.stack(
        [np.pad(a, margin, constant_values=np.nan) for a, margin in zip(arrays, margins, strict=True)]
    )


def assert_matches(report, by_input, rtol=1e-4, keys=None):
    for key in keys or by_input[0]:
        each = padded_stack([values[key] for values in by_input])
        whole = (
            np.ma.masked_invalid(each).max(0) if key == "max_logit" else np.ma.masked_invalid(each).mean(0)
        )
        slack = dict(rtol=rtol, atol=rtol * np.nanmax(np.abs(each)) / 10, err_msg=key)
        np.testing.assert_allclose(report[key], whole.filled(np.nan), **slack)
        np.testing.assert_array_equal(report.count(key), (~np.isnan(each)).sum(0), key)
        if "input" in report.data.dims:
            np.testing.assert_allclose(report.per_input(key), each, **slack)
