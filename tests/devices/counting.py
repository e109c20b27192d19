"""Counts what a block of code adds to a model's launches and waits on the simulated device."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from devices import fake_device

# The depth of every tiny model.
LAYERS = 2


def put(batch):
    return {name: part.to("gpu:0") if torch.is_tensor(part) else part for name, part in batch.items()}


def blocks_of(model):
    lists = (
        part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == LAYERS
    )
    return max(lists, key=lambda part: len(list(part.parameters())))


@contextmanager
def counting(model):
    """The counts for everything, and for what happens while a block runs."""
    whole, inside, start = Counter(), Counter(), fake_device.COUNTS.copy()

    def counted(forward, *args, **kwargs):
        inside.subtract(fake_device.COUNTS)
        output = forward(*args, **kwargs)
        inside.update(fake_device.COUNTS)
        return output

    with pytest.MonkeyPatch.context() as patch:
        for block in blocks_of(model):
            patch.setitem(vars(block), "forward", partial(counted, block.forward))
        yield whole, inside
    whole.update(fake_device.COUNTS - start)


@torch.no_grad()
def added(model, run, attach):
    """What `attach()` adds to `run()`, once the model has been seen."""
    counts = []
    for block in (attach, nullcontext, attach):
        with counting(model) as counted, block():
            run()
        counts.append(counted)
    return [watched - plain for plain, watched in zip(counts[1], counts[2], strict=True)]


def waits(counts):
    return counts["reads"], counts["blocking uploads"]
