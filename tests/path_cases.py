"""`KeepOnly` on a padded batch, beside the dense reference on each input alone."""

import random

import torch
from edit_reference import assert_close
from models import logits_of, padded, token_lists
from path_reference import Split

import headwalk as hw

FAMILIES = ["gpt2", "neox", "llama", "mistral", "qwen3", "gemma2"]
INPUTS, SOURCES = token_lists(9, 5), token_lists(9, 5, seed=1)


def some_paths(split, share, seed=0):
    draw = random.Random(seed)
    return [path for path in split.paths(INPUTS[0]) if draw.random() < share]


@torch.no_grad()
def captured(hosted, side="right"):
    with hw.capture(hosted) as source:
        logits_of(hosted, padded(SOURCES, side))
    return source


@torch.no_grad()
def assert_circuits_match(model, hosted, shares=(0.2, 0.8), seed=0):
    split, batch, source = Split(model), padded(INPUTS, "left"), captured(hosted)
    for share in shares:
        kept = some_paths(split, share, seed)
        with hw.intervene(hosted, hw.KeepOnly(kept, source)):
            logits = logits_of(hosted, batch)
        for row, pair in enumerate(zip(INPUTS, SOURCES, strict=True)):
            assert_close(logits[row, batch["attention_mask"][row] == 1], split.keeping(*pair, kept))


def lead(logits):
    """`hw.logit_diff(5, 6)`, of one input's logits."""
    return logits[-1, 5] - logits[-1, 6]


def patched_paths(model, inputs=INPUTS, sources=SOURCES, **options):
    usual = {"metric": hw.logit_diff(5, 6), "verify": 0, "progress": False}
    return hw.patch_paths(model, inputs, sources, **usual | options)


def assert_effects_are(result, wanted):
    """`wanted` has each input's effects, by path."""
    for found, by_path in zip(result.per_input("path_effect"), wanted, strict=True):
        found = found.to_series().dropna()
        assert set(found.index) == set(by_path)
        assert_close(
            torch.tensor(found.values), torch.tensor([by_path[path] for path in found.index]).double()
        )


def assert_paths_match(model, hosted, steps, inputs=INPUTS, sources=SOURCES, verify=4):
    """Without `steps`, by gradient."""
    split, pairs = Split(model), list(zip(INPUTS, SOURCES, strict=True))
    options = {"method": "gradient"} if steps is None else {"steps": steps}
    result = patched_paths(hosted, inputs, sources, per_input=True, verify=verify, **options)
    assert_effects_are(result, [split.estimates(*pair, lead, steps) for pair in pairs])
    if verify:
        paths = list(zip(result["path_sender"].values, result["path_receiver"].values, strict=True))
        patched = torch.tensor([[lead(split.patching(*pair, path)) for path in paths] for pair in pairs])
        unpatched = torch.tensor([lead(split.run(ids).logits) for ids in INPUTS])
        assert_close(torch.tensor(result.per_input("exact").values), patched - unpatched[:, None])
