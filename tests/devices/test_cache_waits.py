"""Following a cache on the simulated device. Only the call after a cache was changed may wait for the device."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import reference
import torch
from devices import fake_device
from devices.counting import added, waits
from models import tiny, token_lists
from transformers import DynamicCache

import headwalk as hw

IDS = torch.tensor(token_lists(22, 22))
# For each KV head.
KEPT = torch.tensor([[0, 2, 5, 6, 11], [11, 3, 4, 8, 1]])


def evicted(cache):
    for layer in cache.layers:
        kept = KEPT[None, :, :, None].expand(2, -1, -1, 6).to(layer.keys.device)
        layer.keys, layer.values = layer.keys.gather(2, kept), layer.values.gather(2, kept)
    return cache


def reordered(cache):
    cache.reorder_cache(torch.tensor([1, 0]))
    return cache


CHANGES = {
    "copied": copy.deepcopy,
    "wrapped": lambda cache: DynamicCache([(layer.keys, layer.values) for layer in cache.layers]),
    "reordered": reordered,
    "evicted": evicted,
}


@contextmanager
def edited_and_watched(model):
    with hw.intervene(model, hw.Knockout(None, [2, 4])), hw.watch(model, per_input=True) as probe:
        yield probe


def decode(model, change, steps):
    ids, positions = IDS.to(model.device), torch.arange(22)[None].to(model.device)
    cache = change(model(ids[:, :12]).past_key_values)
    for slot in range(12, 12 + steps):
        model(ids[:, slot : slot + 1], past_key_values=cache, position_ids=positions[:, slot : slot + 1])


def on_device():
    return fake_device.move(tiny("llama"), "gpu:0")


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_steps_after_a_change_add_no_waits(change):
    model = on_device()
    one, many = (
        added(model, lambda steps=steps: decode(model, change, steps), lambda: edited_and_watched(model))[1]
        for steps in (1, 10)
    )
    assert waits(many) == waits(one)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_a_changed_cache_gives_the_numbers_that_it_gives_on_the_cpu(change):
    reports = []
    for model in (on_device(), tiny("llama")):
        with edited_and_watched(model) as probe:
            decode(model, change, 4)
        reports.append(probe.report())
    reference.assert_same(*reports)


def test_beams_give_the_numbers_that_they_give_on_the_cpu():
    reports = []
    for model in (on_device(), tiny("llama")):
        with hw.watch(model) as probe:
            model.generate(IDS.to(model.device), num_beams=3, num_return_sequences=2, max_new_tokens=5)
        reports.append(probe.report())
    reference.assert_same(*reports)


@torch.no_grad()
def launches_for_each_layer_and_step():
    """What an edit with no observer adds, from the difference between two depths and two lengths."""

    def launches(layers, steps):
        model, counts = fake_device.move(tiny("llama", num_hidden_layers=layers), "gpu:0"), []
        for is_edited in (True, False, True):
            start = fake_device.COUNTS["launches"]
            with hw.intervene(model, hw.Knockout(None, [2, 4])) if is_edited else nullcontext():
                decode(model, lambda cache: cache, steps)
            counts.append(fake_device.COUNTS["launches"] - start)
        return counts[2] - counts[1]

    shallow, deep = (launches(layers, 3) - launches(layers, 1) for layers in (2, 4))
    return (deep - shallow) / 2 / 2


def test_an_edited_steps_layers_are_checked_as_one_stack(monkeypatch):
    stacked = launches_for_each_layer_and_step()
    monkeypatch.setattr("headwalk.tap.draft.share_of_budget", lambda call: 1)
    one_by_one = launches_for_each_layer_and_step()
    print(f"{stacked} launches a layer for each token, and {one_by_one} if each is checked alone")
    assert 0 < stacked <= one_by_one / 2
