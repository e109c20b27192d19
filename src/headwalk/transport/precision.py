"""Which dtypes headwalk computes in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor


def at_least_fp32(tensor: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    if tensor.dtype is torch.float32:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def fp64(tensor: Shaped[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """In float64 on the same device; on the CPU where the device lacks it, as Apple's GPUs do."""
    return tensor.to(float64_device(tensor.device)).double()


def widest(tensor: Float[Tensor, "*shape"], device: torch.device) -> Float[Tensor, "*shape"]:
    """On `device`, and as precise as it was, unless that takes a float64 which the device lacks."""
    lacks_it = tensor.dtype == torch.float64 and float64_device(device) != device
    return (tensor.float() if lacks_it else tensor).to(device)


def float64_device(device: torch.device) -> torch.device:
    if device.type in ("cpu", "cuda"):
        return device
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return torch.device("cpu")
    return device


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Keeps a training step's autocast from lowering headwalk's products."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()
