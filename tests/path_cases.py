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
