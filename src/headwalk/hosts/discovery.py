"""Walks a model to find its attention layers, and numbers them as the model does."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from headwalk.tap import AllLayers, Sublayer

Path = list[tuple[str, nn.Module]]


def _walk(
    path: Path, classify: Callable[[nn.Module], type[Sublayer] | None], seen: set[int]
) -> Iterator[Path]:
    module = path[-1][1]
    if id(module) in seen:
        return
    seen.add(id(module))
    if classify(module) is not None:
        yield path
        return
    for name, child in module.named_children():
        yield from _walk([*path, (name, child)], classify, seen)


def paths_to(root: nn.Module, classify: Callable[[nn.Module], type[Sublayer] | None]) -> Iterator[Path]:
    return _walk([("", root)], classify, set())


def number_sublayers(sublayers: list[Sublayer]) -> list[Sublayer]:
    """Where the model's own layer numbers collide, as in an encoder-decoder, sublayers are numbered in order."""
    collide = len({sublayer.layer for sublayer in sublayers}) < len(sublayers)
    latest: dict[Any, int] = {}
    for number, sublayer in enumerate(sublayers):
        sublayer.layer = number if collide else sublayer.layer
        # A walk is compared with the last one over the same queries and keys.
        role = re.sub(r"\.\d+\.", ".", sublayer.name, count=1) if collide else None
        sublayer.role, sublayer.previous, latest[role] = role, latest.get(role), sublayer.layer
    return sublayers


def all_layers(sublayers: list[Sublayer], runs: int = 1) -> AllLayers:
    """For a model that might run its modules again, and is known to run them all so many times."""
    for sublayer in sublayers:
        sublayer.stride = max(other.layer for other in sublayers) + 1
    return AllLayers(sublayer.in_run(run) for run in range(runs) for sublayer in sublayers)
