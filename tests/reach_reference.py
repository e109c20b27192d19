"""`Distance` and `Coverage` from a dense float64 pattern, one row at a time. Imports nothing from headwalk."""

from itertools import pairwise

import numpy as np

BINS = [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]


def uniform(mask):
    mask = np.asarray(mask, float)
    return mask / np.maximum(mask.sum(-1, keepdims=True), 1)


def text_distances(tokens):
    return np.abs(np.arange(tokens)[:, None] - np.arange(tokens)).astype(float)


@np.errstate(invalid="ignore")
def distance(A, mask, distances=None, rows=None, keys=None):
    """`A` and `mask` are [head, query, key]. `distances` is NaN where a pair has none; by default it is text's."""
    A, is_text = np.asarray(A), distances is None
    distances = text_distances(A.shape[2]) if is_text else distances
    counted = ~np.isnan(distances)
    rows = list(range(A.shape[1])) if rows is None else rows
    counted[[row for row in range(A.shape[1]) if row not in rows]] = False
    if keys is not None:
        counted[:, [key for key in range(A.shape[2]) if key not in keys]] = False

    def mean(pattern, pairs):
        return pattern[:, pairs] @ distances[pairs] / pattern[:, pairs].sum(-1)

    even, total = uniform(np.broadcast_to(mask, A.shape)), A[:, counted].sum(-1)
    in_bins = [
        A[:, counted & (distances >= low) & (distances < high)].sum(-1) / total
        for low, high in pairwise(BINS)
    ]
    values = {
        "mean_distance": mean(A, counted),
        "distance_chance": mean(even, counted),
        "attention_by_distance": np.stack(in_bins, -1),
        "counted_attention": total / len(rows),
    }
    later = counted & (np.arange(A.shape[2]) > 0)
    of_text = {"distance_without_first": mean(A, later), "chance_without_first": mean(even, later)}
    return values | of_text if is_text else values


def coverage(A, mask, budgets, sinks, rows=None):
    A = np.asarray(A)
    mask = np.broadcast_to(mask, A.shape)
    by_row = []
    for row in range(A.shape[1]) if rows is None else rows:
        last = np.flatnonzero(mask[:, row].any(0))[-1]
        by_budget = []
        for budget in budgets:
            window = np.array([key < sinks or key > last - (budget - sinks) for key in range(A.shape[2])])
            own, even = A[:, row], uniform(mask[:, row])
            parts = own[:, window], np.sort(own)[:, -budget:], own[:, ~window], even[:, ~window]
            by_budget.append([part.sum(-1) for part in parts])
        by_row.append(by_budget)
    means = np.mean(by_row, 0).transpose(1, 2, 0)
    return dict(zip(("window_mass", "top_mass", "far_mass", "far_chance"), means, strict=True))


def assert_matches(report, by_input, rtol=1e-4):
    """`by_input` holds a dict for each layer of each input."""
    for key in by_input[0][0]:
        each = np.array([[layer[key] for layer in layers] for layers in by_input])
        if key == "attention_by_distance":
            bins = report["distance"].values.tolist()
            assert bins == BINS[: len(bins)] and not np.nan_to_num(each[..., len(bins) :]).any()
            each = each[..., : len(bins)]
        slack = dict(rtol=rtol, atol=1e-6, err_msg=key)
        np.testing.assert_allclose(report.per_input(key), each, **slack)
        np.testing.assert_allclose(report[key], np.ma.masked_invalid(each).mean(0).filled(np.nan), **slack)
        np.testing.assert_array_equal(report.count(key), (~np.isnan(each)).sum(0), key)
