"""Finds a module's linear layers, and reads the weights that they really compute with.

A linear layer may be quantised, offloaded, sharded or wrapped in an adapter, so `affine_weights` is the one way to its
weights. One layer's output may hold q, k and v together, and a `Layout` says which of its columns are wanted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.sharding import as_it_runs
from headwalk.transport.ov import OVWeights, no_bias
from headwalk.transport.precision import at_least_fp32, no_autocast

# Where v sits in a projection's output: at its end (separate, GPT-2, Phi-3), or at the end of each KV group's share
# (NeoX). Otherwise the output is so many shards, and in each, so many pieces of v's size follow v's own (CodeGen).
Layout = Literal["last", "interleaved"] | tuple[int, int]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside a TransformerLens bridge component."""
    return module._modules.get("_original_component") or module


def input_width(linear: nn.Module) -> int:
    return int(
        getattr(linear, "in_features", None)
        or getattr(linear, "nx", None)
        or getattr(linear, "in_channels", 0)
    )


def linears(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost linear layers within a module, in order. An adapter counts as one, with its base."""
    module = unwrapped(module)
    is_pointwise = isinstance(module, nn.Conv1d) and module.kernel_size == module.stride == (1,)
    # transformers' Conv1D calls its width `nf`.
    if (
        (hasattr(module, "in_features") and hasattr(module, "out_features"))
        or is_pointwise
        or hasattr(module, "nf")
    ):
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
    if isinstance(layout, str):
        layout = (1 if layout == "last" else groups), 0
    shards, following = layout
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


Affine = tuple[Float[Tensor, "d_in d_out"], Float[Tensor, "d_out"]]


def affine_weights(linear: nn.Module) -> Affine:
    """W and b such that the layer computes x W + b. Never packed integers or an adapter's bare base."""
    if hasattr(linear, "base_layer"):
        return _with_adapters(linear)
    name = type(linear).__name__
    weight, bias = fetched(linear, "weight"), fetched(linear, "bias")
    if type(weight).__name__ == "Params4bit":
        weight = _dequantised(linear)
    elif name == "Linear8bitLt":
        raise NotApplicableError(
            "8-bit bitsandbytes layers quantise their input too, so they are not linear maps"
        )
    elif isinstance(linear, nn.Conv1d) and weight is not None:
        weight = torch.block_diag(*weight[..., 0].chunk(linear.groups))
    # Quantised tensors report a float dtype, but are made of other tensors.
    is_plain = not hasattr(weight, "__tensor_flatten__") and (
        isinstance(linear, nn.Linear | nn.Conv1d)
        or name == "Conv1D"
        or getattr(linear, "quant_mode", None) is False
    )
    if weight is None or not is_plain or not weight.is_floating_point() or weight.element_size() < 2:
        raise NotApplicableError(f"a projection is quantised or of an unknown kind ({name})")
    weight = weight if name == "Conv1D" else weight.T
    return weight, no_bias(weight.shape[1], weight.dtype, weight.device) if bias is None else bias


def fetched(linear: nn.Module, name: str) -> Any:
    """A module's parameter, also if it is offloaded or sharded. None if it has no such parameter."""
    parameter = getattr(linear, name, None)
    if parameter is None:
        return None
    if not parameter.is_meta:
        return as_it_runs(linear, parameter)
    outer = getattr(linear, "_hf_hook", None)
    for hook in getattr(outer, "hooks", [outer]):
        if getattr(hook, "weights_map", None) is not None:
            return hook.weights_map[name].to(hook.execution_device, parameter.dtype)
    raise NotApplicableError("its weights are offloaded in a way that headwalk cannot read")


def _dequantised(linear: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    state = linear.weight.quant_state
    if state is None or getattr(state, "packing_format_for_cpu", False):
        raise NotApplicableError("bitsandbytes has repacked its 4-bit weights for this processor")
    return dequantize_4bit(linear.weight.data, state).to(linear.compute_dtype or state.dtype)


def _with_adapters(layer: Any) -> Affine:
    weight, bias = affine_weights(layer.base_layer)
    if layer.disable_adapters or layer.merged:
        return weight, bias
    if not hasattr(layer, "lora_A") or any(
        name in getattr(layer, "lora_variant", {}) for name in layer.active_adapters
    ):
        raise NotApplicableError(
            f"a projection carries a PEFT adapter that is not plain LoRA ({type(layer).__module__}); merge it with "
            "merge_and_unload()"
        )
    with no_autocast(weight.device):
        for name in (name for name in layer.active_adapters if name in layer.lora_A):
            if getattr(layer.lora_dropout[name], "p", 0) and layer.lora_dropout[name].training:
                raise NotApplicableError("its LoRA adapter has dropout on; call model.eval()")
            (down, _), (up, shift) = affine_weights(layer.lora_A[name]), affine_weights(layer.lora_B[name])
            weight = torch.addmm(
                at_least_fp32(weight), at_least_fp32(down), at_least_fp32(up), alpha=layer.scaling[name]
            )
            bias = at_least_fp32(bias) + shift * layer.scaling[name]
    return weight, bias
