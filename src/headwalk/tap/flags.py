"""The results of a forward call's checks, which stay on the device until all of them can be read at once."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Bool
from torch import Tensor
from torch._utils import _flatten_dense_tensors


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Flattened and laid end to end, in one call."""
    return _flatten_dense_tensors(tensors)


def _on_cpu(tensors: Sequence[Tensor]) -> list[tuple[list[int], Tensor]]:
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    return [(group, joined([tensors[index] for index in group]).cpu()) for group in groups.values()]


def _apart(tensors: Sequence[Tensor], copies: list[tuple[list[int], Tensor]]) -> list[Tensor]:
    parts: dict[int, Tensor] = {}
    for group, whole in copies:
        parts.update(zip(group, whole.split([tensors[index].numel() for index in group]), strict=True))
    return [parts[index] for index in range(len(tensors))]


def read_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Flat copies on the CPU, with one wait for each device and dtype among them."""
    return _apart(tensors, _on_cpu(tensors))


class Flags:
    """A check adds its flag with what to do if it is set. `read` does that, in the order of the checks."""

    def __init__(self) -> None:
        self._unread: list[tuple[Tensor, Callable[[], object]]] = []
        self._notes: list[Callable[[], None]] = []

    def add(self, failed: Bool[Tensor, "..."], react: Callable[[], object]) -> None:
        """The check has failed if any entry is true."""
        self._unread.append((failed, react))

    def when_passed(self, note: Callable[[], None]) -> None:
        """Call `note` once the flags so far have been read, unless one of them raises."""
        self._notes.append(note)

    def read(self) -> None:
        unread, self._unread, notes, self._notes = self._unread, [], self._notes, []
        copies = _on_cpu(flags := [flag for flag, _ in unread])
        if any(whole.any() for _, whole in copies):
            for failed, (_, react) in zip(_apart(flags, copies), unread, strict=True):
                if failed.any():
                    react()
        for note in notes:
            note()
