"""What a further layer of a short prompt would make a GPU launch, counted on the simulated device."""

from contextlib import nullcontext

import pytest
import torch
from devices import fake_device
from devices.counting import put
from models import padded, tiny, token_lists

import headwalk as hw

BATCHES = {"one prompt": {"input_ids": torch.tensor(token_lists(48))}, "padded": padded(token_lists(48, 30))}


@torch.no_grad()
def added(family, layers, batch, **options):
    """With the report, and once the model has been seen."""
    depth = {"n_layer": layers} if family == "gpt2" else {"num_hidden_layers": layers}
    model, launches = fake_device.move(tiny(family, **depth), "gpu:0"), []
    for is_watched in (True, False, True):
        start = fake_device.COUNTS["launches"]
        with hw.watch(model, **options) if is_watched else nullcontext() as probe:
            model(**put(batch))
        if is_watched:
            probe.report()
        launches.append(fake_device.COUNTS["launches"] - start)
    return launches[2] - launches[1]


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize(("stats", "most"), [(None, 40), (hw.Sinks(), 5)], ids=["defaults", "Sinks"])
def test_a_further_layer_adds_few_launches(family, batch, stats, most):
    shallow, deep = (added(family, layers, BATCHES[batch], stats=stats) for layers in (3, 7))
    each = (deep - shallow) / 4
    print(f"{each:.1f} launches for each further layer; {shallow} for three")
    assert 0 < each <= most
