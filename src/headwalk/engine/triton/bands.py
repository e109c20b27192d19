"""A call's visibility as the tables that the kernels read. They are built on the CPU, and sent once for all layers.

Each input's rows are padded to whole blocks, and the inputs laid end to end. A row's place there is its line.
"""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from headwalk.engine.triton.device import cdiv, upload_together
from headwalk.engine.triton.kernels import columns, common
from headwalk.record import Visibility

ROWS: int = common.ROWS.value
KEYS: int = common.KEYS.value
COLUMNS: int = columns.COLUMNS.value


class Blocks(NamedTuple):
    """For each block of rows: its first tile along the keys, and the number of tiles in all the blocks before it."""

    first_tile: Int[Tensor, "block"]
    tiles: Int[Tensor, "block_and_end"]


@dataclass(frozen=True, eq=False)
class Bands:
    # A row sees the keys whose id lies from its first to its last. A key's id is its index, or -1 for padding.
    first: Int[Tensor, "line"]
    last: Int[Tensor, "line"]
    key_ids: Int[Tensor, "batch_key"]
    blocks: Blocks
    own_keys: Int[Tensor, "line"]
    # For each input and each COLUMNS keys, the first block that sees any and the end of those that do.
    row_spans: Int[Tensor, "ends"]
    # The CPU's copies, from which launches are sized.
    tiles: Int[np.ndarray, "block_and_end"]
    widths: Int[np.ndarray, "batch padded_query"]

    @property
    def count(self) -> int:
        return len(self.tiles) - 1

    def split(self, low: int, high: int, most: int, least_share: int = 1) -> tuple[int, int]:
        """Share the tiles of blocks [low, high) evenly. Returns the number of parts, and the tiles in each."""
        tiles = int(self.tiles[high] - self.tiles[low])
        share = max(least_share, cdiv(tiles, most))
        return cdiv(tiles, share), share


_BUILT: WeakKeyDictionary[Visibility, dict[torch.device, Bands]] = WeakKeyDictionary()


def bands_of(visibility: Visibility, device: torch.device) -> Bands:
    built = _BUILT.setdefault(visibility, {})
    if device not in built:
        built[device] = _build(visibility, device)
    return built[device]


def _build(visibility: Visibility, device: torch.device) -> Bands:
    key_real = visibility.key_real.numpy()
    batch, keys = key_real.shape
    margins = (0, 0), (0, -visibility.query_real.shape[1] % ROWS)
    own, real = (np.pad(table.numpy(), margins) for table in (visibility.own, visibility.query_real))
    key_ids = np.where(key_real, np.arange(keys), -1)
    first, last = key_real.argmax(1)[:, None], key_ids.max(1)[:, None]
    if visibility.before is not None:
        first = np.maximum(first, own - visibility.before)
    if visibility.after is not None:
        last = np.minimum(last, own + visibility.after)
    real = real & (first <= last)
    starts = np.where(real, first, keys).reshape(batch, -1, ROWS).min(2)
    first, last = np.where(real, first, 0), np.where(real, last, -1)
    ends = last.reshape(batch, -1, ROWS).max(2)
    tiles = np.concatenate([[0], np.maximum(ends // KEYS + 1 - starts // KEYS, 0).cumsum()])

    column_blocks = np.arange(cdiv(keys, COLUMNS))[:, None]
    seen = (starts[:, None] // COLUMNS <= column_blocks) & (column_blocks <= ends[:, None] // COLUMNS)
    row_spans = np.stack([seen.argmax(2), (seen.shape[2] - seen[..., ::-1].argmax(2)) * seen.any(2)], 2)
    sent = upload_together(
        device, np.int32, first, last, key_ids, starts // KEYS, tiles, own.clip(0, keys - 1), row_spans
    )
    return Bands(sent[0], sent[1], sent[2], Blocks(*sent[3:5]), sent[5], sent[6], tiles, last - first + 1)
