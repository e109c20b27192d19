"""`hw.recent` against the dense reference, in which a choice of keys is a function of the two positions."""

import random

import pytest
import torch
from edit_cases import INPUTS, assert_edits_match, spec
from edit_reference import assert_close, edited_run
from models import HOSTS, in_host, packed, padded, tiny

import headwalk as hw

STREAMING = ~(hw.recent(3) | slice(0, 1))


def last(n):
    return lambda i, j: (i - j >= 0) & (i - j < n)


def streaming(i, j):
    return (i - j >= 3) & (j >= 1)


def drawn_keys(draw, depth=2):
    """A random expression that uses `recent`, and the same as a function."""
    if depth == 0:
        n = draw.randint(1, 6)
        return hw.recent(n), last(n)
    left, is_left = drawn_keys(draw, draw.randrange(depth))
    start, step = draw.randint(0, 4), draw.randint(1, 3)
    right, is_right = draw.choice(
        [
            drawn_keys(draw, depth - 1),
            (slice(start, None, step), lambda i, j: (j >= start) & ((j - start) % step == 0)),
            ([start, step], lambda i, j: (j == start) | (j == step)),
        ]
    )
    return draw.choice(
        [
            (left & right, lambda i, j: is_left(i, j) & is_right(i, j)),
            (right | left, lambda i, j: is_left(i, j) | is_right(i, j)),
            (right & ~left, lambda i, j: ~is_left(i, j) & is_right(i, j)),
            (~(left | right), lambda i, j: ~(is_left(i, j) | is_right(i, j))),
        ]
    )


def drawn_edit(draw):
    keys, is_key = drawn_keys(draw) if draw.random() < 0.8 else (slice(0, 2), slice(0, 2))
    where = {}
    if draw.random() < 0.4:
        where["heads"] = draw.sample(range(4), 2)
    if draw.random() < 0.4:
        where["queries"] = slice(draw.randint(0, 4), None, draw.randint(1, 2))
    kind = draw.choice(["renormalize", "renormalize", "renormalize", "drop", "scale"])
    if kind == "scale":
        return hw.ScaleAttention(3.0, keys, **where), spec(kind, factor=3.0, keys=is_key, **where)
    edit = hw.Knockout(where.get("queries"), keys, mode=kind, heads=where.get("heads"))
    return edit, spec(kind, keys=is_key, **where)


@pytest.mark.parametrize("seed", range(30))
@torch.no_grad()
def test_random_expressions_in_random_edits(seed):
    draw = random.Random(seed)
    model = tiny(draw.choice(["llama", "gpt2", "mistral", "gemma3", "bert"]), draw.choice(["eager", "sdpa"]))
    edits, specs = zip(*(drawn_edit(draw) for _ in range(draw.randint(1, 3))), strict=True)
    layout = draw.choice(["left", "right", "packed", "alone"])
    is_bidirectional = model.config.model_type == "bert"
    if layout == "packed" and not is_bidirectional:
        batch, places = packed([INPUTS])
    else:
        batch = padded(INPUTS[:1] if layout == "alone" else INPUTS, "left" if layout == "left" else "right")
        places = list(enumerate(batch["attention_mask"] == 1))
    try:
        with hw.intervene(model, *edits):
            logits = model(**batch).logits
    except hw.InputError as error:
        idle = next(
            own for edit, own in zip(edits, specs, strict=True) if f"{edit} selected nothing" in str(error)
        )
        assert_close(*(edited_run(model, INPUTS[0], own)[0] for own in ([idle], [])), rtol=1e-12)
    for place, ids in zip(places, INPUTS, strict=False):
        assert_close(logits[place], edited_run(model, ids, specs)[0])


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("mode", ["renormalize", "drop"])
def test_every_host(host, mode):
    model = tiny("llama")
    edits = [hw.Knockout(None, STREAMING, mode=mode)]
    assert_edits_match(model, in_host(model, host), edits, [spec(mode, keys=streaming)])
