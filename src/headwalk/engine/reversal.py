"""For each edge of a tile, the edge that runs the other way."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.reductions import zeros
from headwalk.engine.sparse import pair_weights
from headwalk.engine.tiles import EdgeTile, Tile, edge_tile, tiles, with_k_converted
from headwalk.record import Attention


class Reverse(NamedTuple):
    """Entry (i, j) describes the edge from query j to key i."""

    pattern: Float[Tensor, "b head r c"]
    shares: Float[Tensor, "b head r c"]
    is_edge: Bool[Tensor, "b r c"]


class _PartialRows(Tile):
    """A few keys of many rows, normalised by totals taken over the whole rows."""

    totals: Float[Tensor, "batch head query 2"]

    def _normalise(self, log: bool) -> Float[Tensor, "b head r c"]:
        highest, log_total = self.totals[self.batch, :, self.rows].split(1, -1)
        logs = (self.scores - highest - log_total).clamp(torch.finfo(highest.dtype).min, 0)
        return logs if log else logs.exp()


class Reversal:
    def __init__(self, attention: Attention) -> None:
        self._attention = with_k_converted(attention)
        self._totals = zeros(attention, *attention.shape[:3], 2)
        if attention.edges is not None:
            self._weights = pair_weights(attention)
        elif attention.given_pattern is None or attention.given_scores is not None:
            for tile in tiles(attention):
                ends = tile.scores.amax(-1), -tile._normalise(log=True).amax(-1)
                self._totals[tile.batch, :, tile.rows] = torch.stack(ends, -1)

    def of(self, tile: Tile) -> Reverse:
        other: Tile
        if isinstance(tile, EdgeTile):
            inputs, receivers, senders = tile.triples
            other = edge_tile(self._attention, self._weights, inputs, senders, receivers)
        else:
            other = _PartialRows(self._attention, tile.batch, tile.keys, tile.rows)
            other.totals = self._totals
        return Reverse(other.pattern.mT, other.shares.mT, other.is_edge.mT)
