"""Each input's sums, and how a decoding step's join those so far."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# A last dimension that runs over slots may grow.
Sums = dict[str, Tensor]
# Sums add up, unless their name ends in one of these: rows that are laid end to end, and a maximum.
JOINED, HIGHEST = "\0joined", "\0highest"


def padded_to(old: Tensor, width: int) -> Tensor:
    return old if old.shape[-1] == width else pad(old, (0, width - old.shape[-1]))


def _combined(name: str, old: Tensor, new: Tensor) -> Tensor:
    if name.endswith(JOINED):
        return torch.cat([old, new], -1)
    return torch.maximum(old, new) if name.endswith(HIGHEST) else padded_to(old, new.shape[-1]) + new


def add_sums(earlier: Sums, later: Sums) -> Sums:
    return earlier | {
        name: _combined(name, earlier[name], new) if name in earlier else new for name, new in later.items()
    }
