"""Where a cache's positions cannot be known, what needs them is refused with the reason, and the rest works."""

import copy
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import reference
import torch
from cache_histories import keep
from edit_reference import assert_close
from models import tiny, token_lists
from transformers import DynamicCache

import headwalk as hw

IDS, NEXT = torch.tensor(token_lists(14)), torch.tensor([[5]])
REPEATS = torch.tensor([[9, 8, 9, 9, 8, 9, 8, 8, 9, 9, 8, 9, 9, 7]])
UNKNOWN = "unknown which token each key in its cache is"
BLOCKS = {
    "watch": hw.watch,
    "capture": hw.capture,
    "intervene": lambda model: hw.intervene(model, hw.Knockout(None, 3)),
}
# For each layer and KV head.
KEPT = torch.tensor(
    [[[0, 2, 5, 6, 11, 13], [1, 3, 4, 8, 12, 13]], [[1, 2, 3, 7, 9, 13], [0, 4, 6, 8, 10, 13]]]
)


def evicted(cache, rotates=False):
    for layer, kept in zip(cache.layers, KEPT, strict=True):
        keep(layer, kept[None], rotates)
    return cache


def merged(cache):
    """Each pair of neighbours becomes its mean."""
    for layer in cache.layers:
        layer.keys, layer.values = (part.unflatten(2, (-1, 2)).mean(3) for part in (layer.keys, layer.values))
    return cache


# The prompt, whether a block sees it, what is done to its cache, and the next token's position_ids.
CASES = {
    "evicted outside any block": (IDS, False, evicted, torch.tensor([[14]])),
    "merged": (IDS, True, merged, torch.tensor([[14]])),
    "merged, with no position_ids": (IDS, True, merged, None),
    "rotated again, with repeated tokens": (REPEATS, True, partial(evicted, rotates=True), None),
}


@pytest.fixture(params=CASES)
def case(request):
    """A model, and a function that runs one step on the cache. Any other model gets a copy in its own dtype."""
    ids, is_seen, change, positions = CASES[request.param]
    model = tiny("llama")

    def step(own, **options):
        copied = DynamicCache([(k.to(own.dtype), v.to(own.dtype)) for k, v in tensors])
        return own(NEXT, past_key_values=cache if own is model else copied, position_ids=positions, **options)

    with torch.no_grad():
        with hw.watch(model, stats=hw.Sinks()) if is_seen else nullcontext():
            cache = model(ids).past_key_values
        tensors = [(layer.keys, layer.values) for layer in change(cache).layers]
        yield model, step


def patterns(model, step):
    """[layer, head, key], in the cache's order."""
    return torch.cat(step(reference.in_float64(model), output_attentions=True).attentions)[:, :, 0]


@pytest.mark.parametrize(
    "edit",
    [
        hw.Knockout(None, 2),
        hw.AblateSink(),
        hw.Knockout(None, ~hw.recent(4)),
        hw.ScaleAttention(2, slice(3, 9)),
    ],
    ids=repr,
)
def test_an_edit_that_names_keys_is_refused(case, edit):
    model, step = case
    with pytest.raises(hw.UnsupportedModelError, match=UNKNOWN), hw.intervene(model, edit):
        step(model)


@pytest.mark.parametrize("statistic", [hw.Received(), hw.AttentionTo({"early": slice(3)})], ids=repr)
def test_a_statistic_by_position_is_refused(case, statistic):
    model, step = case
    with pytest.raises(hw.UnsupportedModelError, match=UNKNOWN):
        with hw.watch(model, stats=statistic) as probe:
            step(model)
        probe.report()


def test_an_edit_of_whole_rows_works(case):
    model, step = case
    cooled = copy.deepcopy(model)
    for layer in cooled.model.layers:
        layer.self_attn.scaling /= 2
    with hw.intervene(model, hw.Temperature(2)):
        assert_close(step(model).logits, step(cooled).logits)


def test_a_statistic_of_whole_rows_works(case):
    model, step = case

    class Largest(hw.Statistic):
        def plan_sums(self, at):
            by_row = at.row_sums(lambda tile: tile.pattern.amax(-1))
            return lambda: {"largest": at.total(by_row())}

    with hw.watch(model, stats=Largest()) as probe:
        step(model)
    np.testing.assert_allclose(probe.report()["largest"], patterns(model, step).amax(-1), rtol=1e-4)


def test_a_capture_has_its_pattern_but_no_positions(case, tmp_path):
    model, step = case
    with hw.capture(model) as run:
        step(model)
    run.save(tmp_path / "step.safetensors")
    for layer in (run[0], hw.load_capture(tmp_path / "step.safetensors")[0]):
        assert_close(layer.pattern()[0, :, 0], patterns(model, step)[0])
        with pytest.raises(hw.UnsupportedModelError, match=UNKNOWN):
            _ = layer.key_positions


@torch.no_grad()
def test_evicted_caches_that_are_joined_into_one_batch_are_not_taken_for_whole():
    model, texts = tiny("llama"), torch.tensor(token_lists(14, 14))
    with pytest.raises(hw.UnsupportedModelError, match=UNKNOWN), hw.intervene(model, hw.Knockout(None, 3)):
        one, other = (evicted(model(ids[None]).past_key_values).layers for ids in texts)
        pairs = zip(one, other, strict=True)
        cache = DynamicCache(
            [(torch.cat([a.keys, b.keys]), torch.cat([a.values, b.values])) for a, b in pairs]
        )
        model(NEXT.expand(2, 1), past_key_values=cache)


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@torch.no_grad()
def test_copies_of_one_kv_head_that_are_evicted_apart_are_refused(block):
    model = tiny("falcon_grouped")
    with pytest.raises(hw.UnsupportedModelError, match="Evict alike"), block(model):
        cache = model(IDS).past_key_values
        for layer in cache.layers:
            keep(layer, KEPT.flatten(0, 1)[None])
        model(NEXT, past_key_values=cache, position_ids=torch.tensor([[14]]))


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_prefix_tuning_is_refused(block):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        tiny("gpt2"), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    )
    with pytest.raises(hw.UnsupportedModelError, match="4 virtual tokens"), block(model):
        model(IDS)
    with hw.capture(model.get_base_model()) as run:
        model(IDS)
    assert run[0].key_positions.tolist() == [list(range(4 + 14))]
