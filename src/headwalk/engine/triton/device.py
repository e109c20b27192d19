"""Launches kernels, and puts their arguments in one form, so that Triton compiles each only once for a model."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from headwalk.record import upload

# Triton compiles anew for an address or a stride that is not a multiple of this.
ALIGNMENT = 16
# Given no limit, ptxas sets a lower one of its own, and will spill a little to meet it.
ALL_REGISTERS = 255


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: int | None) -> None:
    if all(grid):
        kernel[grid](*arguments, enable_fp_fusion=True, **constants)


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def processors(device: torch.device) -> int:
    """The interpreter counts as two."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def multipliable(tensor: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    # Triton's interpreter cannot multiply bf16.
    is_interpreted = tensor.is_cpu and triton.knobs.runtime.interpret
    return tensor.float() if is_interpreted and tensor.dtype == torch.bfloat16 else tensor


def dense(tensor: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def strides(tensor: Float[Tensor, "batch head token d"]) -> list[int]:
    """The first three. That of a dimension of one entry is arbitrary, and is given as 0."""
    return [stride * (size > 1) for size, stride in zip(tensor.shape[:3], tensor.stride()[:3], strict=True)]


def by_head(tensor: Float[Tensor, "batch head token d"]) -> Float[Tensor, "batch head token padded"]:
    """With every vector contiguous and aligned. It is copied only if it is not so already."""
    tensor = multipliable(tensor)
    if spare := -tensor.shape[3] % ALIGNMENT:
        tensor = torch.nn.functional.pad(tensor, (0, spare))
    is_aligned = not any(number % ALIGNMENT for number in (tensor.data_ptr(), *strides(tensor)))
    return tensor if is_aligned and tensor.stride(3) == 1 else dense(tensor)


def by_key(table: Float[Tensor, "batch key *entry"]) -> tuple[Float[Tensor, "batch key *entry"], int]:
    """The table, and the entries from one input to the next. A slice of a longer history is not copied."""
    entry = table[0, 0].numel()
    if not table[0].is_contiguous() or table.stride(0) % entry or table.data_ptr() % ALIGNMENT:
        table = dense(table)
    return table, table.stride(0) // entry


def upload_together(device: torch.device, dtype: type, *tables: Int[np.ndarray, "..."]) -> list[Tensor]:
    """Each table flat and aligned, in one transfer."""
    starts = np.cumsum([0, *(cdiv(table.size, ALIGNMENT) * ALIGNMENT for table in tables)]).tolist()
    whole: np.ndarray = np.zeros(starts[-1], dtype)
    for start, table in zip(starts, tables, strict=False):
        whole[start : start + table.size] = table.ravel()
    sent = upload(torch.from_numpy(whole), device)
    return [sent[start : start + table.size] for start, table in zip(starts, tables, strict=False)]
