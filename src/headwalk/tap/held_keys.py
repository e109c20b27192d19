"""Lays an evicted cache out so that each key of the record is one token.

After eviction, each row and KV head may hold other tokens, in any order. The record has the union of them, in the
tokens' order, and its mask hides from each head those that it lacks. So nothing that reads a record knows of eviction.
Where all heads hold the same tokens in order, the record keeps the model's own tensors.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from headwalk.record import Attention, Visibility, upload
from headwalk.tap.masks import read_pairwise
from headwalk.transport.ov import per_head


@dataclass(frozen=True, eq=False)
class Held:
    """The oldest keys of one layer's cache. Its later keys are the newest slots. All on the CPU."""

    # Those that any row or head holds, in order.
    slots: Int[Tensor, "held"]
    # Each cached key's place among them. None if every head has them all, in that order.
    places: Int[Tensor, "batch group cached"] | None = None

    @classmethod
    def of(cls, slots: Int[Tensor, "batch group cached"], past: int) -> "Held | None":
        """From the slot of each key that came before a call. None if they are just the newest."""
        union, places = slots.unique(return_inverse=True)
        if len(union) != slots.shape[2] or (slots != union).any():
            return cls(union, places)
        return cls(union) if len(union) and union[0] != past - len(union) else None

    @property
    def count(self) -> int:
        return len(self.slots) if self.places is None else self.places.shape[2]

    def of_rows(self, rows: Int[Tensor, "batch"]) -> "Held":
        return self if self.places is None else replace(self, places=self.places[rows])


def slots_of(held: Held | None, shape: torch.Size, stop: int) -> Int[Tensor, "batch group cached"]:
    """The slot of each key in a cache of this shape, whose newest is the one before `stop`."""
    slots = torch.arange(stop - shape[2], stop, device="cpu").repeat(*shape[:2], 1)
    if held is not None:
        slots[..., : held.count] = held.slots if held.places is None else held.slots[held.places]
    return slots


class KeyOrder:
    """Moves one call's tensors between the cache's order of keys and the record's."""

    def __init__(self, held: Held, keys: int, device: torch.device) -> None:
        assert held.places is not None
        self.width = len(held.slots) + keys - held.count
        newest = torch.arange(len(held.slots), self.width, device="cpu").expand(*held.places.shape[:2], -1)
        self._on_cpu = torch.cat([held.places, newest], 2)
        self._places = upload(self._on_cpu, device)

    def _for(self, table: Tensor, dim: int, keys: int) -> Tensor:
        places = per_head(self._on_cpu if table.is_cpu else self._places, table.shape[1], 1)
        if dim == 2:
            return places[..., None].expand(-1, -1, keys, table.shape[3])
        return places[:, :, None].expand(-1, -1, table.shape[2], keys)

    def spread(self, table: Shaped[Tensor, "batch _head _a _b"], dim: int = 3, fill: float = 0) -> Tensor:
        """In the record's order, with `fill` where a head lacks the key. The keys run along `dim`."""
        shape = list(table.shape)
        shape[dim] = self.width
        return table.new_full(shape, fill).scatter(dim, self._for(table, dim, table.shape[dim]), table)

    def gathered(self, table: Shaped[Tensor, "batch head query key"]) -> Shaped[Tensor, "batch head query _"]:
        """Back in the cache's order."""
        return table.gather(3, self._for(table, 3, self._places.shape[2]))

    def scores(self, scores: Float[Tensor, "batch head query _"]) -> Float[Tensor, "batch head query key"]:
        return self.spread(scores, fill=torch.finfo(scores.dtype).min)


def visibility_over(
    cached: Visibility, key_real: Bool[Tensor, "batch key"], order: KeyOrder | None, heads: int
) -> Visibility:
    """For the record's keys. `cached` is the layer's mask as it was read, for the cache's keys."""
    batch, queries = cached.query_real.shape
    keys = cached.key_real.shape[1]
    if order is None and torch.equal(cached.key_real, key_real):
        return cached
    if order is not None and cached.irregular is None and cached.before is None and key_real.all():
        # Only the band is left to apply, so one row of the mask serves every query.
        holds = order.spread(cached.key_real[:, None, None].expand(-1, heads, -1, -1))
        counts = replace(cached, key_real=holds.any(1)[:, 0]).edge_counts
        irregular = holds.expand(-1, -1, queries, -1)
        return replace(cached, key_real=key_real, irregular=irregular, irregular_counts=counts)
    allowed = cached.allowed(slice(0, batch), slice(0, queries), slice(0, keys), torch.device("cpu"))
    if order is not None:
        allowed = order.spread(allowed.expand(-1, heads, -1, -1))
    return read_pairwise(allowed, cached.query_real, key_real)[0]


def with_scores_in_order(attention: Attention, order: KeyOrder) -> Attention:
    bias, scores = attention.bias, attention.given_scores
    return replace(
        attention,
        bias=None if bias is None else order.spread(bias),
        given_scores=None if scores is None else order.scores(scores),
    )
