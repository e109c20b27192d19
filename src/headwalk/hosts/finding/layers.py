"""Walks a model to find its attention layers, and names the parts that seem to attend but were left out.

A host passes `locate` a function that picks the kind of `Sublayer` for a module. From where each such module lies, the
host then works out its number, its block and its stack.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from torch import nn

from headwalk.hosts.finding.linears import unwrapped
from headwalk.hosts.finding.recognising import attends, calls_attention_function, calls_of, sums_over_edges
from headwalk.tap import AllLayers, Sublayer
from headwalk.tap.introspection import is_a, named_parts

_PASS_IT = "pass that part itself to measure it"
NO_SOFTMAX = "it has no softmax attention that headwalk can see"
_KERNEL = re.compile("^flash_attn_.*func$|^(flex|memory_efficient)_attention$|^multi_head_attention_forward$")


class Location(NamedTuple):
    """An attention module, and the way down to it."""

    kind: type[Sublayer]
    name: str
    module: nn.Module
    parent: nn.Module | None
    # The root comes first, and has no name.
    names: tuple[str, ...]
    modules: tuple[nn.Module, ...]


def locate(root: nn.Module, classify: Callable[[nn.Module], type[Sublayer] | None]) -> list[Location]:
    """The outermost modules that `classify` knows, in order. A shared one counts once."""
    found = []
    seen = set()
    waiting: list[tuple[tuple[str, ...], tuple[nn.Module, ...]]] = [(("",), (root,))]
    while waiting:
        names, modules = waiting.pop()
        module = modules[-1]
        if module in seen:
            continue
        seen.add(module)
        if (kind := classify(module)) is not None:
            name = ".".join(name for name in names[1:] if name != "_original_component")
            found.append(
                Location(kind, name, module, None if module is root else modules[-2], names, modules)
            )
            continue
        for name, child in reversed(module._modules.items()):
            if child is not None:
                waiting.append(((*names, name), (*modules, child)))
    return found


def link_by_role(sublayers: list[Sublayer]) -> list[Sublayer]:
    """A layer's walk is compared with that of the last layer in the same role, which is its `previous`."""
    latest: dict[Hashable, int] = {}
    for sublayer in sublayers:
        sublayer.previous = latest.get(sublayer.role)
        latest[sublayer.role] = sublayer.layer
    return sublayers


def all_layers(sublayers: list[Sublayer], runs: int = 1) -> AllLayers:
    """For a model that might run its modules again, and is known to run them all so many times."""
    stride = max((sublayer.layer for sublayer in sublayers), default=0) + 1
    for sublayer in link_by_role(sublayers):
        sublayer.stride = stride
    return AllLayers(sublayer.in_run(run) for run in range(runs) for sublayer in sublayers)


def _reason(module: nn.Module) -> str | None:
    if sums_over_edges(module):
        return "headwalk does not know this kind of graph layer; write it with hw.EdgeAttention to measure it"
    if isinstance(module, nn.MultiheadAttention) or calls_attention_function(module) or attends(module):
        return f"it attends, but is not one of this model's own layers; {_PASS_IT}"
    kind: type = type(module)
    if kernels := sorted(filter(_KERNEL.search, calls_of(kind).names)):
        return f"it attends through {kernels[0]}, which headwalk cannot follow"
    if kind.__name__.endswith("Attention") and not any(map(_reason, module.children())):
        return NO_SOFTMAX
    return None


def why_no_layers(root: nn.Module) -> str:
    own = next((part for part in named_parts(root) if sums_over_edges(part)), None)
    if own is None:
        return (
            f"{type(root).__name__} is not supported: no softmax attention layer was found in it, which is a module "
            "that calls scaled_dot_product_attention, or a softmax between two matrix products. See docs/models.md "
            "for the models that work, and for hw.EdgeAttention, which measures a softmax over a graph's edges."
        )
    return (
        f"{type(own).__name__} takes its own softmax over edges, which headwalk cannot follow. Let hw.EdgeAttention "
        "take the softmax and the sum. It has no parameters, so your checkpoints still load:\n"
        "    self.attend = hw.EdgeAttention(heads, d_head)  # in __init__\n"
        "    z = self.attend(scores, values, edge_index)  # in forward\n"
        "Scores are [edge, head], and values and z are [node, head, d_head]. See docs/models.md."
    )


# T5 lists a block's sublayers as another model lists its blocks.
_FEED_FORWARD = re.compile("FF$|FeedForward")


def unmeasured_parts(root: nn.Module, sublayers: list[Sublayer]) -> dict[str, str]:
    """By name, the outermost parts that attend but hold none of these layers, and why each is left out."""
    known = {sublayer.module for sublayer in sublayers}
    blocks = {sublayer.block for sublayer in sublayers if sublayer.block is not sublayer.module}
    names = named_parts(root)
    paths = [names[module].split(".") for module in known if module in names]
    ancestors = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}
    seen = set()
    by_code: dict[Hashable, str | None] = {}

    def reason_for(module: nn.Module) -> str | None:
        """Most modules have no parts, and then their class and any functions that they hold decide."""
        if module._modules:
            return _reason(module)
        code = type(module), *map(id, filter(callable, vars(module).values()))
        if code not in by_code:
            by_code[code] = _reason(module)
        return by_code[code]

    def left_out(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
        if module in known or module in seen:
            return
        seen.add(module)
        if names[module] not in ancestors and (reason := reason_for(unwrapped(module))):
            yield module, reason
            return
        children = [child for child in module._modules.values() if child is not None]
        is_stack = isinstance(module, nn.ModuleList) and not blocks.isdisjoint(children)
        for child in children:
            found = list(left_out(child))
            is_apart = names[child] not in ancestors
            if found and is_apart and is_a(child, "transformers", "PreTrainedModel"):
                yield child, f"it is a model of its own, with other tokens; {_PASS_IT}"
            elif not found and is_apart and is_stack and not _FEED_FORWARD.search(type(child).__name__):
                yield child, NO_SOFTMAX
            else:
                yield from found

    return {names[part].replace("._original_component", ""): reason for part, reason in left_out(root)}
