"""Whether a row has any key left to read, which decides whether an edit may mask its edges.

Edits remove keys from rows one after another. Going through all the earlier removals for each new one would be
quadratic in their number. So `KeysLeft` keeps their outcome: the rows fall into groups that have lost the same keys.
All of it is on the CPU.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.reductions import zeros
from headwalk.engine.tiles import tiles
from headwalk.record import Attention

Rows = Bool[Tensor, "batch _row_head query"]
Keys = Bool[Tensor, "batch key"]


class KeysLeft(NamedTuple):
    """Each group is some rows of one input."""

    inputs: Int[Tensor, "group"]
    keys: Bool[Tensor, "group key"]
    group_of: Int[Tensor, "batch #row_head #query"]

    @classmethod
    def of(cls, keys: Keys) -> "KeysLeft":
        """The same keys for all of an input's rows."""
        inputs = torch.arange(len(keys), device="cpu")
        return cls(inputs, keys, inputs[:, None, None])

    def without(self, rows: Rows, keys: Keys) -> "KeysLeft":
        """Once these rows have lost these keys. That splits each group in two at most."""
        halves, group_of = _renumbered(2 * self.group_of + rows)
        whole = halves // 2
        inputs, left = self.inputs[whole], self.keys[whole]
        losing = (halves % 2).nonzero()[:, 0]
        left[losing] &= ~keys[inputs[losing]]
        return KeysLeft(inputs, left, group_of)

    def for_rows(self, rows: Rows) -> "KeysLeft":
        """With only the groups that these rows are in. What it says of other rows means nothing."""
        groups, group_of = _renumbered(self.group_of * rows)
        return KeysLeft(self.inputs[groups], self.keys[groups], group_of)

    def are_seen(self, attention: Attention) -> Rows:
        """The rows whose softmax takes in at least one of their keys."""
        visibility = attention.visibility
        if not attention.features & {"irregular_counts", "masked", "score_rewrites"}:
            running = pad((self.keys & visibility.key_real[self.inputs]).cumsum(-1), (1, 0))
            before, through = (running[self.group_of, end[:, None]] for end in visibility.key_ranges)
            return (through > before) & visibility.query_real[:, None]
        batch, heads, queries, keys = attention.shape
        left = self.keys.to(attention.device)
        group_of = self.group_of.to(attention.device).expand(-1, -1, queries).mT
        slots = torch.arange(keys, device=attention.device).expand(batch, -1)
        counts = zeros(attention, batch, queries, heads)
        for tile in tiles(attention):
            wanted = left[tile.of_rows(group_of).mT[..., None], tile.of_keys(slots)[:, None, None]]
            hits = (tile.allowed & wanted).sum(-1)
            tile.add_to_rows(counts, hits.mT.to(counts).expand(-1, -1, heads))
        seen = counts.mT.cpu() > 0
        return seen[:, :1] if (seen == seen[:, :1]).all() else seen


def _renumbered(numbers: Int[Tensor, "*shape"]) -> tuple[Int[Tensor, "distinct"], Int[Tensor, "*shape"]]:
    """As `unique` with its inverse, but with no sort."""
    is_used = numbers.flatten().bincount() > 0
    return is_used.nonzero()[:, 0], (is_used.cumsum(0) - 1)[numbers]


def sees_any(attention: Attention, keys: Keys) -> Rows:
    """The rows whose softmax takes in at least one of these keys."""
    return KeysLeft.of(keys).are_seen(attention)
