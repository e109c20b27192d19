"""Tables with one number for each edge, worked out for more rows at once than a tile has.

A long input's tiles have few rows, since they hold every head. A product for so few rows spends its time reading the
keys. A table that has no heads can afford more, so it is made for a block of rows, and each tile takes its own.
"""

from collections.abc import Callable

from jaxtyping import Float
from torch import Tensor

from headwalk.engine.tiles import Tile, head_groups, tile_slices, with_k_converted
from headwalk.record import Attention

BLOCK_ROWS = 128


class Blocks:
    """Holds one block of the table that `make` gives for a tile of `attention`. The last rows come first."""

    def __init__(self, attention: Attention, make: Callable[[Tile], Tensor], rows: int = BLOCK_ROWS) -> None:
        self._attention = attention
        self._make = make
        self._rows = rows
        self._held: tuple[Tile, Tensor] | None = None

    def _holds(self, tile: Tile) -> bool:
        if self._held is None:
            return False
        block = self._held[0]
        return (
            block.batch == tile.batch
            and block.rows.start <= tile.rows.start < tile.rows.stop <= block.rows.stop
        )

    def rows_of(self, tile: Tile) -> tuple[Float[Tensor, "b r c"], slice]:
        """The table for the tile's rows, and the keys that it covers."""
        stop, count = tile.rows.stop, tile.rows.stop - tile.rows.start
        if not self._holds(tile):
            self._held = None
            first = max(0, stop - max(1, self._rows // count) * count)
            block = Tile(self._attention, tile.batch, slice(first, stop))
            self._held = block, self._make(block)
        assert self._held is not None
        block, table = self._held
        return table.narrow(1, tile.rows.start - block.rows.start, count), block.keys


def recomputed_walk(attention: Attention) -> Blocks:
    groups = [with_k_converted(part) for _, part in head_groups(attention)]

    def walk(block: Tile) -> Tensor:
        total = Tile(groups[0], block.batch, block.rows).pattern.sum(1)
        for group in groups[1:]:
            total += Tile(group, block.batch, block.rows).pattern.sum(1)
        return total.div_(attention.shape[1])

    _, rows = next(tile_slices(groups[0]))
    return Blocks(attention, walk, rows.stop)
