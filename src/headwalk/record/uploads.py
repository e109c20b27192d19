"""Sends the tables that headwalk keeps on the CPU to the model's device, without waiting for it."""

import torch
from jaxtyping import Shaped
from torch import Tensor


def upload(table: Shaped[Tensor, "*shape"], device: torch.device) -> Shaped[Tensor, "*shape"]:
    if not table.is_cpu or device.type == "cpu":
        return table.to(device)
    # CUDA waits for its queue to empty unless the memory is pinned. Apple's GPUs may read it after it is freed.
    source = table.contiguous().pin_memory() if device.type == "cuda" else table
    return source.to(device, non_blocking=device.type != "mps")
