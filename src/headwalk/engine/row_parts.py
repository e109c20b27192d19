"""Sums over parts of each row of a tile: its keys from some key on, or its few largest. Both are exact.

Each part differs from row to row. A mask for it would cost as much as the tile did, and a sort far more.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding, pad

from headwalk.engine.tiles import Tile
from headwalk.record import upload
from headwalk.transport.products import ROUND_SIZE, are_untracked

# The entries that numpy selects among at once, which stay in a core's own cache.
_CACHED_ENTRIES = 2**17


def keys_before(
    keys: Int[Tensor, "batch key"], positions: Int[Tensor, "batch query cut"]
) -> Int[Tensor, "batch query cut"]:
    """How many keys come before each of these positions. `keys` are the keys' own, on the CPU, with any gaps."""
    rising = upload(keys.cummax(1).values, positions.device)
    return torch.searchsorted(rising, positions.flatten(1).contiguous()).view(positions.shape)


def sums_from(
    tile: Tile, pattern: Float[Tensor, "b head r c"], cuts: Int[Tensor, "batch query cut"]
) -> Float[Tensor, "b head r cut"]:
    """Each row's attention on the keys from each of its cuts on: part of one block, and the whole ones after.

    They are added from the end, so that a first-token sink costs the others no digits.
    """
    keys, device = pattern.shape[3], pattern.device
    if keys % ROUND_SIZE:
        pattern = pad(pattern, (0, -keys % ROUND_SIZE))
    blocks = pattern.reshape(-1, ROUND_SIZE)
    by_block = blocks.sum(1).view(*pattern.shape[:3], -1)
    after_block = pad(by_block[..., 1:].flip(3).cumsum(3).flip(3), (0, 1))

    own = (tile.of_rows(cuts)[:, None] - tile.keys.start).clamp_(0, keys)
    block = (own // ROUND_SIZE).clamp_(max=by_block.shape[3] - 1)
    row_starts = torch.arange(0, len(blocks), by_block.shape[3], device=device).view(*pattern.shape[:3], 1)
    places = row_starts + block
    from_offset = blocks.new_ones(ROUND_SIZE + 1, ROUND_SIZE).triu()
    is_counted = embedding(own - block * ROUND_SIZE, from_offset)
    return embedding(places, blocks).mul_(is_counted).sum(4) + after_block.take(places)


def largest_sums(
    pattern: Float[Tensor, "b head r c"], counts: Sequence[int]
) -> Float[Tensor, "b head r count"]:
    """`counts` rise. An entry that an edit has made negative counts as 0."""
    if not (pattern.is_cpu and are_untracked(pattern)):
        largest = pattern.topk(min(counts[-1], pattern.shape[3])).values.clamp(min=0)
        return torch.stack([largest[..., :count].sum(3) for count in counts], 3)
    sums = _partitioned_sums(pattern.detach().flatten(0, 2).numpy(), counts)
    return torch.from_numpy(sums).view(*pattern.shape[:3], -1)


def _partitioned_sums(
    rows: Float[np.ndarray, "row c"], counts: Sequence[int]
) -> Float[np.ndarray, "row count"]:
    """numpy selects ten times as fast as torch. Each count looks only among the entries that the one above it kept."""
    keys = rows.shape[1]
    # It is slow among equal entries, as masked keys are. So each key has a tiny floor of its own.
    floors = np.arange(1, keys + 1, dtype=rows.dtype) * np.finfo(rows.dtype).tiny
    sums = np.empty((len(rows), len(counts)), rows.dtype)
    step = 1 + _CACHED_ENTRIES // keys
    # Positive floats are in the order of their bits, which compare faster. Negative ones fall below the floors.
    bits = f"i{rows.itemsize}"
    for start in range(0, len(rows), step):
        kept = np.maximum(rows[start : start + step].view(bits), floors.view(bits))
        for place in reversed(range(len(counts))):
            if counts[place] < kept.shape[1]:
                kept.partition(-counts[place])
                kept = kept[:, -counts[place] :]
            sums[start : start + step, place] = np.einsum("ij->i", kept.view(rows.dtype))
    return sums
