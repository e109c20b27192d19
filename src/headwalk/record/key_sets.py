"""A choice of keys for each row, in memory that is linear in the tokens.

Most choices are the same for all rows, and are one mask over the keys. One that uses `hw.recent` also depends on how
far back a key is. Its lengths cut the distances into a few zones, and within a zone it is one mask again. So
`recent(60) | slice(0, 4)` is every key in the first zone, and the first four keys in the other.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.record.axes import map_tensors
from headwalk.record.tables import upload


@dataclass(frozen=True, eq=False)
class Zones:
    """A key is in the zone of the first length that makes it recent. The last zone has the rest, and the keys ahead."""

    lengths: tuple[int, ...]
    # The real tokens up to and including each one. They differ as positions do, but never fall along a packed row.
    query_counts: Int[Tensor, "batch query"]
    key_counts: Int[Tensor, "batch key"]

    def pick(self, by_zone: Bool[Tensor, "zone ..."], queries: Tensor, keys: Tensor) -> Bool[Tensor, "..."]:
        """Each edge's entry for its own zone. `queries` and `keys` are the counts at its ends. They all broadcast."""
        picked, is_behind = by_zone[-1], keys <= queries
        for zone in reversed(range(len(self.lengths))):
            is_recent = is_behind & (keys > queries - self.lengths[zone])
            picked = torch.where(is_recent, by_zone[zone], picked)
        return picked

    def pick_in_tile(
        self, by_zone: Bool[Tensor, "zone b h _r c"], batch: slice, rows: slice, keys: slice
    ) -> Bool[Tensor, "b h r c"]:
        ends = self.query_counts[batch, None, rows, None], self.key_counts[batch, None, None, keys]
        return self.pick(by_zone, *(upload(counts, by_zone.device) for counts in ends))

    def starts(self) -> list[Int[Tensor, "batch query"]]:
        """Each row's first key in each zone of recent keys, the farthest first; and then its first key ahead."""
        counts = self.key_counts.contiguous()
        return [
            torch.searchsorted(counts, self.query_counts - n, right=True) for n in (*self.lengths[::-1], 0)
        ]


@dataclass(frozen=True, eq=False)
class ZonedKeys:
    """A choice that depends on the row."""

    zones: Zones
    chosen: Bool[Tensor, "batch zone key"]

    def __invert__(self) -> "ZonedKeys":
        return replace(self, chosen=~self.chosen)

    def holds(self, keys: Int[Tensor, "batch query n"]) -> Bool[Tensor, "batch query n"]:
        """Whether each of these keys is chosen for its row."""
        index = keys.flatten(1)
        by_zone = torch.stack([own.gather(1, index).view_as(keys) for own in self.chosen.unbind(1)])
        counts = self.zones.key_counts.gather(1, index).view_as(keys)
        return self.zones.pick(by_zone, self.zones.query_counts[..., None], counts)


KeySet = Bool[Tensor, "batch key"] | ZonedKeys


def zones_of(keys: KeySet) -> Zones | None:
    return keys.zones if isinstance(keys, ZonedKeys) else None


def lengths_of(zones: Zones | None) -> tuple[int, ...]:
    return () if zones is None else zones.lengths


def by_zone(keys: KeySet) -> Bool[Tensor, "batch zone key"]:
    """A choice that is the same for all rows has one zone."""
    return keys.chosen if isinstance(keys, ZonedKeys) else keys[:, None]


def in_finer_zones(
    chosen: Bool[Tensor, "batch zone key"], old: Zones | None, new: Zones | None
) -> Bool[Tensor, "batch finer_zone key"]:
    """The same choice, where `new` has all the lengths of `old`."""
    lengths = lengths_of(old)
    if lengths == lengths_of(new):
        return chosen
    return chosen[:, [*(bisect_left(lengths, length) for length in lengths_of(new)), len(lengths)]]


def keys_on(keys: KeySet, device: torch.device) -> KeySet:
    if isinstance(keys, ZonedKeys):
        return map_tensors(keys, lambda table, *_: upload(table, device))
    return upload(keys, device)


def keys_in_tile(
    chosen: KeySet, batch: slice, rows: slice, keys: slice, device: torch.device
) -> Bool[Tensor, "b 1 _r c"]:
    if not isinstance(chosen, ZonedKeys):
        return upload(chosen[batch, None, None, keys], device)
    table = upload(chosen.chosen[batch, :, None, None, keys], device)
    return chosen.zones.pick_in_tile(table.transpose(0, 1), batch, rows, keys)


def are_same_keys(a: KeySet, b: KeySet) -> bool:
    if not (isinstance(a, ZonedKeys) and isinstance(b, ZonedKeys)):
        return torch.equal(by_zone(a), by_zone(b))
    return (
        a.zones.lengths == b.zones.lengths
        and torch.equal(a.chosen, b.chosen)
        and torch.equal(a.zones.query_counts, b.zones.query_counts)
        and torch.equal(a.zones.key_counts, b.zones.key_counts)
    )
