"""A `Past` as the cache of a `HookedTransformer`, with just what that model asks of one."""

from dataclasses import dataclass

import torch
from jaxtyping import Shaped
from torch import Tensor

from headwalk.hosts.past import Past


@dataclass(frozen=True, eq=False)
class _Entry:
    past: Past
    layer: int
    # The model reads only its shape, for the batch's size and the number of earlier tokens.
    past_keys: Tensor

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.past.joined(self.layer, keys, values, dim=1)


@dataclass(frozen=True, eq=False)
class HookedPastCache:
    past: Past
    # Of the earlier tokens and the call's own.
    mask: Shaped[Tensor, "batch slot"]
    heads: int
    d_head: int

    def append_attention_mask(self, own: Tensor) -> Tensor:
        return self.mask.to(own.device)

    def __getitem__(self, layer: int) -> _Entry:
        shape = len(self.mask), self.past.length, self.heads, self.d_head
        return _Entry(self.past, layer, torch.empty((), device="cpu").expand(shape))
