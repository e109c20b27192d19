"""A check does not ask the device for its answer, since that would make the layer wait. It gives a `Verdict`: a flag
that stays on the device, and what that flag means. All the verdicts of a forward call are then read together.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from headwalk.errors import HeadwalkError, UnsupportedModelError


class Verdict(NamedTuple):
    # The check has failed if any entry is true.
    failed: Bool[Tensor, "..."]
    # It may raise.
    if_failed: Callable[[], object] | None = None
    # A layer's key, and why that layer has no transport if the check has failed.
    no_transport: tuple[Hashable, str] | None = None
    # Called only once no verdict has raised.
    if_passed: Callable[[], object] | None = None


def raising(message: str, kind: type[HeadwalkError] = UnsupportedModelError) -> Callable[[], None]:
    def refuse() -> None:
        raise kind(message)

    return refuse


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Flattened and laid end to end, in one call."""
    return _flatten_dense_tensors(tensors)


def read_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Flat copies on the CPU, with one wait for each device and dtype among them."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    parts: dict[int, Tensor] = {}
    for group in groups.values():
        whole = joined([tensors[index] for index in group]).cpu()
        parts.update(zip(group, whole.split([tensors[index].numel() for index in group]), strict=True))
    return [parts[index] for index in range(len(tensors))]
