"""Tells an attention module by what its code calls, whatever its class is named.

`calls_of` reads the bytecode of a module's `forward`, and of the functions that it names. A module attends if that
code uses transformers' registry of attention functions, or calls sdpa, or has a softmax and two matrix products.
"""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from headwalk.hosts.finding.linears import linears
from headwalk.tap.introspection import is_a, parameter_names

FUSED = "scaled_dot_product_attention"
PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_GRAPH_STEPS = ("forward", "message", "edge_update", "aggregate")


class Calls(NamedTuple):
    names: frozenset[str]
    # How often it multiplies matrices.
    products: int


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


@cache
def calls_of(kind: type, start: Any = None) -> Calls:
    """What `forward` names, and the methods and functions that it names, short of torch's own."""
    names: set[str] = set()
    products = 0
    waiting = [start or kind.forward]  # type: ignore[attr-defined]
    seen = set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if not inspect.isfunction(function):
            continue
        if function in seen or str(function.__module__).partition(".")[0] == "torch":
            names.add(function.__name__)
            continue
        seen.add(function)
        for step in _instructions(function.__code__):
            if step.argrepr == "@":
                products += 1
            if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
                if step.opname == "LOAD_GLOBAL":
                    meant = [function.__globals__.get(step.argval)]
                else:
                    meant = [vars(base).get(step.argval) for base in kind.__mro__]
                routines = [part for part in meant if inspect.isroutine(part)]
                own = {step.argval, *(getattr(part, "__name__", "") for part in routines)}
                names |= own
                if own & PRODUCTS:
                    products += 1
                waiting += routines
            elif step.opname == "LOAD_SUPER_ATTR":
                waiting += filter(None, (vars(base).get(step.argval) for base in kind.__mro__))
    return Calls(frozenset(names), products)


def _attends_itself(module: nn.Module) -> bool:
    kind: type = type(module)
    names, products = calls_of(kind)
    for name in names & vars(module).keys():
        if inspect.isroutine(held := vars(module)[name]):
            calls = calls_of(kind, held)
            names = names | {held.__name__} | calls.names
            products += calls.products
    has_softmax = bool(names & {"softmax", "Softmax"}) or any(
        isinstance(child, nn.Softmax) for child in module._modules.values()
    )
    if has_softmax and products < 2:
        bare: list[type] = [
            type(child) for child in module.children() if next(child.parameters(), None) is None
        ]
        products += sum([calls_of(part).products for part in bare])
    return FUSED in names or (has_softmax and products > 1)


def attends(module: nn.Module) -> bool:
    """It calls sdpa, or takes a softmax and two matrix products; or it has the projections for a part that does."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return False
    if _attends_itself(module):
        return True
    bare = [
        child
        for child in module.children()
        if _attends_itself(child) and next(child.parameters(), None) is None
    ]
    return bool(bare) and any(next(linears(child), None) is child for child in module.children())


def sums_over_edges(module: nn.Module) -> bool:
    """Its own code takes a softmax over an edge list, as GRIT's does, or builds one from exp, as SAN's does."""
    kind: type = type(module)
    if is_a(module, "torch_geometric", "MessagePassing"):
        return any(
            "softmax" in calls_of(kind, inspect.getattr_static(kind, step)).names for step in _GRAPH_STEPS
        )
    names = " ".join([*calls_of(kind).names, *parameter_names(module)])
    return all(re.search(sign, names) for sign in ("edge_index", r"softmax|\bexp\b", "scatter|index_add"))


def computes_softmax(module: nn.Module) -> bool:
    """It writes dense attention out itself. A model that takes a softmax round layers that attend does not count."""
    if isinstance(module, nn.MultiheadAttention) or not attends(module):
        return False
    holds_a_layer = any(
        isinstance(part, nn.MultiheadAttention) or (attends(part) and next(linears(part), None) is not None)
        for part in module.modules()
        if part is not module
    )
    return not holds_a_layer and not sums_over_edges(module)


def calls_attention_function(module: nn.Module) -> bool:
    """It looks its kernel up in transformers' registry of attention functions."""
    kind: type = type(module)
    return registry_user(kind) is not None


@cache
def registry_user(kind: type) -> Any:
    """The `forward` that names the registry, or None."""
    for base in kind.__mro__:
        forward = inspect.unwrap(vars(base).get("forward", len))
        if hasattr(forward, "__code__") and REGISTRY in forward.__code__.co_names:
            return forward
    return None
