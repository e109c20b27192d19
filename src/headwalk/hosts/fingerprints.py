"""Tells whether a model's weights are those that a saved file was made with.

There are three fingerprints, because files ask three questions, and no answer can be worked out from another. Saved
files hold each of them, so none may change.

- `weights_checksum`: is every bit the same? A checkpoint must notice an edit to a single weight.
- `weights_sample`: is every parameter nearly the same? A capture or a report may meet its model in another dtype.
- `signature`: is it the same base model? A routing's model may have gained adapters, or the routing itself.

All the processes of a sharded model must ask together, and each gets the whole model's answer.
"""

import zlib
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.hosts.sharding import every_nth, stored_parameters, whole
from headwalk.tap.introspection import named_parts
from headwalk.tap.verdicts import read_together

_SAMPLED_ENTRIES = 13


@torch.no_grad()
def signature(module: nn.Module) -> list[float]:
    """A sample of the tallest matrix, usually the embedding, to tell a model from another of its shape."""
    matrices = [
        p for p in stored_parameters(module) if p.ndim > 1 and p.is_floating_point() and not p.is_meta
    ]
    if not matrices:
        return []
    tallest = max(matrices, key=len)
    return every_nth(tallest, max(1, tallest.numel() // 127))[:127].tolist()


@torch.no_grad()
def weights_sample(model: nn.Module) -> Float[Tensor, "entry"]:
    """A few entries of every parameter: cheap, and changed by any training."""
    samples = []
    for parameter in stored_parameters(model):
        # Lazy and quantised parameters may not be readable. The rest still tell models apart.
        try:
            if parameter.is_floating_point() and not parameter.is_meta:
                samples.append(every_nth(parameter, parameter.numel() // _SAMPLED_ENTRIES | 1).float())
        except (RuntimeError, TypeError, ValueError):
            continue
    # Neighbours on one device are joined first, so that few tensors have to be read.
    runs = [torch.cat(list(run)) for _, run in groupby(samples, attrgetter("device"))]
    return torch.cat([torch.empty(0, dtype=torch.float32, device="cpu"), *read_together(runs)])


def weights_checksum(module: nn.Module) -> int:
    """Integer sums of the parameters' bits, which are the same on any device, and a few of their entries."""
    checksum = 0
    for parameter in (p for p in stored_parameters(module) if not p.is_meta and p.numel()):
        raw = whole(parameter.data).flatten().view(torch.uint8)
        words = raw if len(raw) % 4 or raw.storage_offset() % 4 else raw.view(torch.int32)
        sums = torch.stack([part.sum() for part in words.split(2**22)])
        checksum = zlib.crc32(
            repr((sums.tolist(), words[:: max(1, len(words) // 61)].tolist())).encode(), checksum
        )
    return checksum


def adapter_states(model: nn.Module) -> list[Any]:
    """For each PEFT layer, what switches or scales its adapters without changing a parameter."""
    names = ("disable_adapters", "active_adapters", "merged", "scaling")
    layers = (module for module in named_parts(model) if "base_layer" in module._modules)
    return [[getattr(layer, name, None) for name in names] for layer in layers]
