"""Whether a row has any key left to read, which decides whether an edit may mask its edges.

Edits remove keys from rows one after another. Going through all the earlier removals for each new one would be
quadratic in their number. So `KeysLeft` keeps their outcome: the rows fall into groups that have lost the same keys.
All of it is on the CPU.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.reductions import zeros
from headwalk.engine.tiles import tiles
from headwalk.record import Attention
from headwalk.record.key_sets import KeySet, Zones, by_zone, in_finer_zones, lengths_of, zones_of

Rows = Bool[Tensor, "batch _row_head query"]


class KeysLeft(NamedTuple):
    """Each group is some rows of one input."""

    inputs: Int[Tensor, "group"]
    keys: Bool[Tensor, "group zone key"]
    group_of: Int[Tensor, "batch #row_head #query"]
    zones: Zones | None

    @classmethod
    def of(cls, keys: KeySet) -> "KeysLeft":
        """The same choice for all of an input's rows."""
        chosen = by_zone(keys)
        inputs = torch.arange(len(chosen), device="cpu")
        return cls(inputs, chosen, inputs[:, None, None], zones_of(keys))

    def without(self, rows: Rows, keys: KeySet) -> "KeysLeft":
        """Once these rows have lost these keys. That splits each group in two at most."""
        halves, group_of = _renumbered(2 * self.group_of + rows)
        whole = halves // 2
        zones = _finer(self.zones, zones_of(keys))
        inputs, left = self.inputs[whole], in_finer_zones(self.keys[whole], self.zones, zones)
        losing = (halves % 2).nonzero()[:, 0]
        left[losing] &= ~in_finer_zones(by_zone(keys), zones_of(keys), zones)[inputs[losing]]
        return KeysLeft(inputs, left, group_of, zones)

    def for_rows(self, rows: Rows) -> "KeysLeft":
        """With only the groups that these rows are in. What it says of other rows means nothing."""
        groups, group_of = _renumbered(self.group_of * rows)
        return KeysLeft(self.inputs[groups], self.keys[groups], group_of, self.zones)

    def are_seen(self, attention: Attention) -> Rows:
        """The rows whose softmax takes in at least one of their keys."""
        visibility = attention.visibility
        if not attention.features & {"irregular_counts", "masked", "score_rewrites"}:
            running = pad((self.keys & visibility.key_real[self.inputs, None]).cumsum(-1), (1, 0))
            start, stop = visibility.key_ranges
            cuts = [] if self.zones is None else [cut.clamp(start, stop) for cut in self.zones.starts()]
            # Along a row the zones run from the last down to 0. The keys ahead are in the last again, which is -1.
            in_order = range(len(lengths_of(self.zones)), -2, -1)
            seen = torch.zeros_like(visibility.query_real[:, None])
            for zone, ends in zip(in_order, pairwise([start, *cuts, stop]), strict=False):
                before, through = (running[:, zone][self.group_of, end[:, None]] for end in ends)
                seen = seen | (through > before)
            return seen & visibility.query_real[:, None]
        is_on_cpu = visibility.irregular is not None and visibility.irregular.is_cpu
        if is_on_cpu and not attention.features & {"masked", "score_rewrites"}:
            # Only the mask is read, so the device need not be asked.
            attention = Attention(
                visibility, given_scores=torch.zeros((), device="cpu").expand(attention.shape)
            )
        batch, heads, queries, keys = attention.shape
        left = self.keys.to(attention.device).transpose(0, 1)
        group_of = self.group_of.to(attention.device).expand(-1, -1, queries).mT
        slots = torch.arange(keys, device=attention.device).expand(batch, -1)
        counts = zeros(attention, batch, queries, heads)
        for tile in tiles(attention):
            in_zones = left[:, tile.of_rows(group_of).mT[..., None], tile.of_keys(slots)[:, None, None]]
            wanted = in_zones[0]
            if self.zones is not None:
                wanted = self.zones.pick_in_tile(in_zones, tile.batch, tile.rows, tile.keys)
            hits = (tile.allowed & wanted).sum(-1)
            tile.add_to_rows(counts, hits.mT.to(counts).expand(-1, -1, heads))
        seen = counts.mT.cpu() > 0
        return seen[:, :1] if (seen == seen[:, :1]).all() else seen


def _finer(a: Zones | None, b: Zones | None) -> Zones | None:
    """With the lengths of both."""
    if a is None or b is None:
        return a or b
    return replace(a, lengths=tuple(sorted({*a.lengths, *b.lengths})))


def _renumbered(numbers: Int[Tensor, "*shape"]) -> tuple[Int[Tensor, "distinct"], Int[Tensor, "*shape"]]:
    """As `unique` with its inverse, but with no sort."""
    is_used = numbers.flatten().bincount() > 0
    return is_used.nonzero()[:, 0], (is_used.cumsum(0) - 1)[numbers]


def sees_any(attention: Attention, keys: KeySet) -> Rows:
    """The rows whose softmax takes in at least one of these keys."""
    return KeysLeft.of(keys).are_seen(attention)
