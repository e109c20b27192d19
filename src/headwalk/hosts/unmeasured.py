"""Names the parts of a model that attend, or stand in for attention, but are not among its layers."""

import re
from collections.abc import Iterator

from torch import nn

from headwalk.hosts.projections import unwrapped
from headwalk.hosts.recognising import attends, calls_of, sums_over_edges
from headwalk.hosts.transformers.function_layers import calls_attention_function
from headwalk.tap import Sublayer
from headwalk.tap.introspection import is_a, named_parts

_PASS_IT = "pass that part itself to measure it"
NO_SOFTMAX = "it has no softmax attention that headwalk can see"
_KERNEL = re.compile("^flash_attn_.*func$|^(flex|memory_efficient)_attention$|^multi_head_attention_forward$")


def _reason(module: nn.Module) -> str | None:
    if sums_over_edges(module):
        return "headwalk does not know this kind of graph layer; write it with hw.EdgeAttention to measure it"
    if isinstance(module, nn.MultiheadAttention) or calls_attention_function(module) or attends(module):
        return f"it attends, but is not one of this model's own layers; {_PASS_IT}"
    kind: type = type(module)
    if kernels := sorted(filter(_KERNEL.search, calls_of(kind).names)):
        return f"it attends through {kernels[0]}, which headwalk cannot follow"
    return (
        NO_SOFTMAX
        if kind.__name__.endswith("Attention") and not any(map(_reason, module.children()))
        else None
    )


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


def unmeasured_parts(root: nn.Module, sublayers: list[Sublayer]) -> dict[str, str]:
    known, blocks = (
        {sublayer.module for sublayer in sublayers},
        {s.block for s in sublayers if s.block is not s.module},
    )
    names, seen = named_parts(root), set()
    paths = [names[module].split(".") for module in known if module in names]
    holders = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}

    def left_out(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
        if module in known or module in seen:
            return
        seen.add(module)
        if names[module] not in holders and (reason := _reason(unwrapped(module))):
            yield module, reason
            return
        children = [child for child in module._modules.values() if child is not None]
        is_stack = isinstance(module, nn.ModuleList) and not blocks.isdisjoint(children)
        for child in children:
            found = list(left_out(child))
            is_apart = names[child] not in holders
            if found and is_apart and is_a(child, "transformers", "PreTrainedModel"):
                yield child, f"it is a model of its own, with other tokens; {_PASS_IT}"
            elif not found and is_apart and is_stack:
                yield child, NO_SOFTMAX
            else:
                yield from found

    return {re.sub(r"\._original_component", "", names[part]): reason for part, reason in left_out(root)}
