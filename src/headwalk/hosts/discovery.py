"""Walks a model to find its attention layers, and numbers them as the model does."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from headwalk.hosts.linear_site import LinearSite
from headwalk.hosts.site import Site

Path = list[tuple[str, nn.Module]]


def _walk(path: Path, classify: Callable[[nn.Module], type[Site] | None], seen: set[int]) -> Iterator[Path]:
    module = path[-1][1]
    if id(module) in seen:
        return
    seen.add(id(module))
    if classify(module) is not None:
        yield path
        return
    for name, child in module.named_children():
        yield from _walk([*path, (name, child)], classify, seen)


def paths_to(root: nn.Module, classify: Callable[[nn.Module], type[Site] | None]) -> Iterator[Path]:
    return _walk([("", root)], classify, set())


def find_sites(
    root: nn.Module,
    classify: Callable[[nn.Module], type[Site] | None],
    is_stack: Callable[[nn.Module], bool],
) -> list[Site]:
    """A site's stack is the innermost whole model round it, and its block the innermost list entry."""
    sites = []
    for path in paths_to(root, classify):
        modules = [module for _, module in path]
        top = max((depth for depth, module in enumerate(modules[:-1]) if is_stack(module)), default=0)
        entries = [
            d for d in range(top + 1, len(path)) if isinstance(modules[d - 1], nn.ModuleList | nn.Sequential)
        ]
        if not entries or modules[entries[-1]] is modules[-1]:
            continue
        index = path[entries[0]][0]
        kind = classify(modules[-1])
        assert kind is not None
        name = ".".join(name for name, _ in path[1:] if name != "_original_component")
        site = kind(
            int(index) if index.isdigit() else 0, name, modules[-1], modules[entries[-1]], modules[top]
        )
        if isinstance(site, LinearSite):
            site.parent = modules[-2]
        sites.append(site)
    return sites


def number_sites(sites: list[Site]) -> list[Site]:
    """Where the model's own layer numbers collide, as in an encoder-decoder, sites are numbered in order."""
    collide = len({site.layer for site in sites}) < len(sites)
    latest: dict[Any, int] = {}
    for number, site in enumerate(sites):
        site.layer = number if collide else site.layer
        # A walk is compared with the last one over the same queries and keys.
        role = re.sub(r"\.\d+\.", ".", site.name, count=1) if collide else None
        site.previous, latest[role] = latest.get(role), site.layer
    return sites


def with_loop_ends(sites: list[Site]) -> list[Site]:
    for site in {site.stack: site for site in sites}.values():
        site.may_loop_back = True
    return sites
