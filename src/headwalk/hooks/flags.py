"""The results of a forward call's checks, which stay on the device until all of them can be read at once."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Bool
from torch import Tensor


def read_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Flat copies on the CPU, with one wait for each device and dtype among them."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    copies: dict[int, Tensor] = {}
    for indices in groups.values():
        parts = [tensors[index].flatten() for index in indices]
        copies.update(zip(indices, torch.cat(parts).cpu().split([len(part) for part in parts]), strict=True))
    return [copies[index] for index in range(len(tensors))]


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
        for failed, (_, react) in zip(read_together([flag for flag, _ in unread]), unread, strict=True):
            if failed.any():
                react()
        for note in notes:
            note()
