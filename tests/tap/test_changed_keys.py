"""A hook that zeroes some channels of the cached keys in place, as kvpress's ThinK does, moves no key."""

import cache_reference as dense
import numpy as np
import pytest
import torch
from edit_cases import spec
from edit_reference import assert_close
from models import tiny
from transformers import DynamicCache

import headwalk as hw

IDS = [9, 8, 9, 21, 30, 8, 44, 12, 9, 17, 25, 8]
CALLS = [IDS[:8], IDS[8:9], IDS[9:10], IDS[10:]]
KNOCKOUT = hw.Knockout(None, [2, 5]), spec("renormalize", edges=lambda text: text.at(2, 5))


def prune(layer):
    layer.keys[..., ::2] = 0


def expected(model, edits):
    twin, held, logits = dense.Twin(model), dense.Held(DynamicCache(), DynamicCache(), [[]]), []
    for ids in CALLS:
        logits.append(twin.run(held, [[dense.Token(token) for token in ids]], edits=edits))
        for layer in held.cache.layers if ids is CALLS[0] else ():
            prune(layer)
    text = dense.Text(held.rows[0])
    return torch.cat(logits, 1), dense.measured(dense.sinks, twin.dense_layers(text), text, text.positions)


def hooked(model):
    """Adds the hooks, and gives a function that decodes."""
    cache = DynamicCache()

    def after_attention(module, arguments, output):
        if output[0].shape[1] == len(CALLS[0]):
            prune(cache.layers[module.layer_idx])

    for block in model.model.layers:
        block.self_attn.register_forward_hook(after_attention)
    return lambda: torch.cat([model(torch.tensor([ids]), past_key_values=cache).logits for ids in CALLS], 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_watch_measures_the_keys_as_each_call_read_them(attention, mode):
    model = tiny("llama", attention)
    with mode():
        _, values = expected(model, [])
        run = hooked(model)
        with hw.watch(model) as probe:
            run()
    for key in values:
        np.testing.assert_allclose(probe.report()[key], values[key], rtol=1e-4, err_msg=key)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_edit_finds_its_keys(attention, mode):
    model = tiny("llama", attention)
    with mode():
        logits, _ = expected(model, [dict(KNOCKOUT[1])])
        run = hooked(model)
        with hw.intervene(model, KNOCKOUT[0]):
            assert_close(run(), logits)
