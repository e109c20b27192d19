"""An attention module's linear layers, and the value and output weights among them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

from jaxtyping import Shaped
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.weights import affine_weights
from headwalk.transport.ov import OVWeights

# Where v sits in a projection's output: at its end (separate, GPT-2, Phi-3), or at the end of each KV group's share
# (NeoX). Otherwise the output is so many shards, and in each, so many pieces of v's size follow v's own (CodeGen).
Layout = Literal["last", "interleaved"] | tuple[int, int]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside a TransformerLens bridge component."""
    return module._modules.get("_original_component") or module


def _is_linear(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Linear)
        or (isinstance(module, nn.Conv1d) and module.kernel_size == module.stride == (1,))
        or hasattr(module, "nf")
        or (hasattr(module, "in_features") and hasattr(module, "out_features"))
    )


def input_width(linear: nn.Module) -> int:
    return int(
        getattr(linear, "in_features", None)
        or getattr(linear, "nx", None)
        or getattr(linear, "in_channels", 0)
    )


def linears(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost linear layers within a module, in order. An adapter counts as one, with its base."""
    module = unwrapped(module)
    if _is_linear(module):
        yield module
    else:
        for child in module.children():
            yield from linears(child)


def output_width(linear: nn.Module) -> int:
    return int(getattr(linear, "out_features", None) or getattr(linear, "nf", 0))


def layouts(groups: int) -> Iterator[Layout]:
    yield from ("last", "interleaved")
    yield from product((shards for shards in range(1, groups + 1) if groups % shards == 0), range(3))


def columns_of(
    columns: Shaped[Tensor, "*lead out"], layout: Layout, groups: int, size: int
) -> Shaped[Tensor, "*lead group size"] | None:
    shards, following = (1 if layout == "last" else groups, 0) if isinstance(layout, str) else layout
    piece = groups * size // shards
    stop = columns.shape[-1] // shards - following * piece
    if stop < piece or columns.shape[-1] % shards:
        return None
    own = columns.unflatten(-1, (shards, -1))[..., stop - piece : stop]
    return own.reshape(*columns.shape[:-1], groups, size)


@dataclass(frozen=True)
class Projections:
    value: nn.Module
    layout: Layout
    output: nn.Module

    def read(self, groups: int, heads: int, size: int) -> OVWeights:
        W_V, b_V = affine_weights(self.value)
        W_O, b_O = affine_weights(self.output)
        weight, bias = (columns_of(part, self.layout, groups, size) for part in (W_V, b_V))
        if weight is None or bias is None or len(W_O) != heads * size:
            raise NotApplicableError("its projections do not split into heads")
        return OVWeights(weight.transpose(0, 1), bias, W_O.unflatten(0, (heads, size)), b_O)
