"""torch's TF32 and bf16 modes, in which a product rounds its fp32 operands without changing their dtype."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_ROUNDED = {"tf32": 2.0**-10, "high": 2.0**-10, "bf16": 2.0**-7, "medium": 2.0**-7}
# Before torch 2.9 there is one setting for all devices.
_HAS_MODE_BY_DEVICE = hasattr(torch._C, "_get_fp32_precision_getter")


def _library(device_type: str) -> str:
    return "cuda" if device_type == "cuda" else "mkldnn"


def _mode(device_type: str, operations: str = "matmul") -> str:
    if _HAS_MODE_BY_DEVICE:
        return torch._C._get_fp32_precision_getter(_library(device_type), operations)
    return torch.get_float32_matmul_precision()


def matmul_eps(device_type: str) -> float:
    return _ROUNDED.get(_mode(device_type), 2.0**-23)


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
