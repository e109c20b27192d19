"""Gated and normed layers give the CPU's numbers on a second device."""

import copy

import pytest
import reference
from devices import fake_device
from devices.counting import added, put, waits
from models import padded, token_lists
from stats.test_gates import every_statistic, model_of, watched

import headwalk as hw


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "bitnet"])
def test_scaled_statistics_on_a_device(family):
    model, batch = model_of(family), padded(token_lists(9, 6), "left")
    moved, there = fake_device.move(copy.deepcopy(model), "gpu:0"), put(batch)
    reference.assert_same(watched(model, batch, every_statistic()), watched(moved, there, every_statistic()))


def test_sampling_edges_under_a_vector_gate_never_waits_inside_a_layer():
    moved = fake_device.move(copy.deepcopy(model_of("qwen3_5")), "gpu:0")
    there = put(padded(token_lists(9, 6), "left"))
    _, inside = added(moved, lambda: moved(**there), lambda: hw.watch(moved, stats=every_statistic()))
    assert waits(inside) == (0, 0)
