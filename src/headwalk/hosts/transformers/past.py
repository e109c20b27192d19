"""A `Past` as one of transformers' caches. Sliding layers get every key, and their masks keep the window."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

from headwalk.hosts.past import Past


class PastCache(DynamicCache):
    def __init__(self, past: Past) -> None:
        super().__init__()
        self._past = past

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._past.joined(layer_idx, keys, values, dim=2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._past.length + query_length, 0
