"""Which dtypes headwalk computes in.

Products accumulate in at least fp32, whatever the model's dtype. Three things can lower that unseen: autocast, a device
with no float64, and torch's TF32 and bf16 modes, in which a product rounds its operands without changing their dtype.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

_ROUNDED = {"tf32": 2.0**-10, "high": 2.0**-10, "bf16": 2.0**-7, "medium": 2.0**-7}
# Before torch 2.9 there is one setting for all devices.
_HAS_MODE_BY_DEVICE = hasattr(torch._C, "_get_fp32_precision_getter")


def at_least_fp32(tensor: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    if tensor.dtype is torch.float32:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def above_zero(total: Tensor) -> Tensor:
    """To divide by, so that 0 / 0 is 0."""
    return total.clamp(min=torch.finfo(total.dtype).tiny)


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


def _library(device_type: str) -> str:
    return "cuda" if device_type == "cuda" else "mkldnn"


def _mode(device_type: str, operations: str = "matmul") -> str:
    if _HAS_MODE_BY_DEVICE:
        return torch._C._get_fp32_precision_getter(_library(device_type), operations)
    return torch.get_float32_matmul_precision()


def matmul_eps(device_type: str) -> float:
    return _ROUNDED.get(_mode(device_type), 2.0**-23)


def has_exact_convolutions(device_type: str) -> bool:
    return _mode(device_type, "conv") not in _ROUNDED


@contextmanager
def exact_products(device_type: str) -> Iterator[None]:
    """fp32 products keep all their digits. The mode is the whole process's, so this is only for brief work."""
    mode = _mode(device_type)
    with ExitStack() as undo:
        if mode in _ROUNDED and _HAS_MODE_BY_DEVICE:
            settings = getattr(torch.backends, _library(device_type)).matmul
            # An inherited mode must go on following the one that it came from.
            is_inherited = mode == _mode(device_type, "all")
            undo.callback(setattr, settings, "fp32_precision", "none" if is_inherited else mode)
            settings.fp32_precision = "ieee"
        elif mode in _ROUNDED:
            undo.callback(torch.set_float32_matmul_precision, mode)
            torch.set_float32_matmul_precision("highest")
        yield
