"""Finds an attention module's value and output projections by what they do, and reads their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.geometry.ov import OVWeights
from headwalk.hosts.weights import affine_weights

# Where v sits in a projection's output: at its end (separate, GPT-2, Phi-3), or at the end of each KV
# group's share (NeoX).
Layout = Literal["last", "interleaved"]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside a TransformerLens bridge component."""
    return module._modules.get("_original_component") or module


def _is_linear(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Linear)
        or hasattr(module, "nf")
        or (hasattr(module, "in_features") and hasattr(module, "out_features"))
    )


def input_width(linear: nn.Module) -> int:
    return int(getattr(linear, "in_features", None) or getattr(linear, "nx", 0))


def linears(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost linear layers within a module, in order. An adapter counts as one, with its base."""
    module = unwrapped(module)
    if _is_linear(module):
        yield module
    else:
        for child in module.children():
            yield from linears(child)


def _value_columns(
    columns: Shaped[Tensor, "*lead out"], layout: Layout, groups: int, size: int
) -> Tensor | None:
    width = columns.shape[-1]
    if width < groups * size or (layout == "interleaved" and width % groups):
        return None
    if layout == "last":
        return columns[..., -groups * size :].unflatten(-1, (groups, size))
    return columns.unflatten(-1, (groups, -1))[..., -size:]


@dataclass(frozen=True)
class Projections:
    value: nn.Module
    layout: Layout
    output: nn.Module

    def read(self, groups: int, heads: int, size: int) -> OVWeights:
        W_V, b_V = affine_weights(self.value)
        W_O, b_O = affine_weights(self.output)
        weight, bias = (_value_columns(part, self.layout, groups, size) for part in (W_V, b_V))
        if weight is None or bias is None or len(W_O) != heads * size:
            raise NotApplicableError("its projections do not split into heads")
        return OVWeights(weight.transpose(0, 1), bias, W_O.unflatten(0, (heads, size)), b_O)


@torch.no_grad()
def find_projections(
    outputs: dict[nn.Module, Tensor],
    candidates: list[nn.Module],
    v: Float[Tensor, "batch group key d_head"],
    heads: int,
) -> Projections:
    """V is the linear layer whose output holds v; O is the first that has yet to run and could take z."""
    _, groups, _, size = v.shape
    waiting = [
        linear for linear in candidates if linear not in outputs and input_width(linear) == heads * size
    ]
    if not waiting:
        raise NotApplicableError("its output projection was not found")
    layouts: tuple[Layout, ...] = ("last", "interleaved")
    for linear, output in reversed(outputs.items()):
        for layout in layouts:
            columns = _value_columns(output, layout, groups, size)
            columns = None if columns is None or columns.ndim < 4 else columns.flatten(1, -3)
            if columns is not None and _same(columns, v.transpose(1, 2)[:, -columns.shape[1] :]):
                return Projections(linear, layout, waiting[0])
    raise NotApplicableError(
        "its values are not the output of a linear layer: a hook, a norm or a clamp changes them on the way"
    )


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.to(b).nan_to_num(), b.nan_to_num())
