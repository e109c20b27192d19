"""Checks `evaluate` against plain runs under `intervene`, in any host. The TransformerLens 3 tests use it too."""

from contextlib import nullcontext

import numpy as np
import torch
from circuit_cases import captured
from edit_cases import CASES, INPUTS
from models import logits_of, padded, token_lists
from torch.nn.functional import cross_entropy

import headwalk as hw

SOURCES = token_lists(*map(len, INPUTS), seed=1)
QUIET = {"progress": False}


def conditions(source):
    """Every kind of edit, users' own among them, in no order of layers. The patches take this source."""
    return {name: edits for name, (edits, _) in CASES.items()} | {
        "control": [],
        "steer": hw.Steer(torch.linspace(-1, 1, 32), layers=0, queries=slice(2, None)),
        "mean": hw.AblateHeads([(1, 0), (0, 2)], mode="mean", reference=SOURCES),
        "by position": hw.AblateHeads([(1, 3)], mode="position_mean", reference=SOURCES),
        "last z": hw.Patch(source, "z", heads=[(1, 1)], queries=-2),
        "k and v": [hw.Patch(source, "k", heads=[(0, 1)]), hw.Patch(source, "v", layers=1, heads=[2])],
        "every pattern": [hw.Patch(source, "pattern"), hw.Temperature(2.0, layers=0)],
    }


def plain_values(model, by_name, measure):
    """`[input, condition]`, from `measure()` under each condition's edits."""
    columns = []
    for edits in by_name.values():
        with torch.no_grad(), nullcontext() if edits == [] else hw.intervene(model, edits):
            columns.append(measure())
    return torch.stack(columns, 1).numpy()


def assert_values(result, by_name, expected, baseline):
    assert result["value"]["condition"].values.tolist() == list(by_name)
    near = {"rtol": 1e-4, "atol": 2e-5}
    np.testing.assert_allclose(result.per_input("value"), expected, **near)
    np.testing.assert_allclose(result.per_input("baseline"), baseline, **near)
    np.testing.assert_allclose(result.per_input("effect"), expected - np.asarray(baseline)[:, None], **near)
    # Otherwise an edit that was never applied would pass.
    assert (abs(result.per_input("effect")).max("input") > 1e-4).sum() >= 0.8 * len(by_name) - 1


def assert_conditions_match(hosted):
    batch = padded(INPUTS)

    @torch.no_grad()
    def losses():
        pairs = zip(logits_of(hosted, batch), map(torch.tensor, INPUTS), strict=True)
        return torch.stack([cross_entropy(logits[: len(ids) - 1], ids[1:]) for logits, ids in pairs])

    by_name = conditions(captured(hosted, padded(SOURCES)))
    result = hw.evaluate(hosted, INPUTS, conditions(None), sources=SOURCES, **QUIET)
    assert_values(result, by_name, plain_values(hosted, by_name, losses), losses())
