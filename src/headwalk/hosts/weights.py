"""A linear layer's effective weights: dequantised, fetched from offload, and with its adapters added."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.tap.introspection import named_parts
from headwalk.transport.ov import no_bias
from headwalk.transport.precision import at_least_fp32, no_autocast

Affine = tuple[Float[Tensor, "d_in d_out"], Float[Tensor, "d_out"]]


def affine_weights(linear: nn.Module) -> Affine:
    """W and b such that the layer computes x W + b. Never packed integers or an adapter's bare base."""
    if hasattr(linear, "base_layer"):
        return _with_adapters(linear)
    name, weight, bias = type(linear).__name__, fetched(linear, "weight"), fetched(linear, "bias")
    if type(weight).__name__ == "Params4bit":
        weight = _dequantised(linear)
    elif name == "Linear8bitLt":
        raise NotApplicableError(
            "8-bit bitsandbytes layers quantise their input too, so they are not linear maps"
        )
    elif isinstance(linear, nn.Conv1d) and weight is not None:
        weight = torch.block_diag(*weight[..., 0].chunk(linear.groups))
    # Quantised and sharded tensors report a float dtype, but are made of other tensors.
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
    """A module's parameter, also if it is offloaded. None if it has no such parameter."""
    parameter = getattr(linear, name, None)
    if parameter is None or not parameter.is_meta:
        return parameter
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


def adapter_states(model: nn.Module) -> list[Any]:
    """For each PEFT layer, what switches or scales its adapters without changing a parameter."""
    names = ("disable_adapters", "active_adapters", "merged", "scaling")
    layers = (module for module in named_parts(model) if "base_layer" in module._modules)
    return [[getattr(layer, name, None) for name in names] for layer in layers]
