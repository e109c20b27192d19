"""Whole results assembled from tiles, for callers that ask for them."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.tiles import Tile, tiles
from headwalk.record import Attention


def assemble(attention: Attention, part: Callable[[Tile], Tensor], *lead: int) -> Float[Tensor, "..."]:
    """A `[batch, *lead, query, key]` tensor from each tile's `part`, zero where no tile reaches."""
    batch, _, queries, keys = attention.shape
    whole = torch.zeros(batch, *lead, queries, keys, dtype=attention.dtype, device=attention.device)
    for tile in tiles(attention):
        whole[tile.batch, ..., tile.rows, tile.keys] = part(tile)
    return whole


def full_pattern(attention: Attention) -> Float[Tensor, "batch head query key"]:
    return assemble(attention, lambda tile: tile.pattern, attention.shape[1])


def attend(
    attention: Attention, values: Float[Tensor, "batch group key d"]
) -> Float[Tensor, "batch query head d"]:
    """z = pattern @ values, without holding the pattern."""
    batch, heads, queries, _ = attention.shape
    values = real_values(attention, values).to(attention.dtype)
    z = values.new_zeros(batch, queries, heads, values.shape[-1])
    for tile in tiles(attention):
        z[tile.batch, tile.rows] = tile.mix(values).transpose(1, 2)
    return z


def real_values(
    attention: Attention, values: Float[Tensor, "batch group key d"]
) -> Float[Tensor, "batch group key d"]:
    """Zero at padding, which may hold NaN that a zero weight would not cancel."""
    if not attention.visibility.padded:
        return values
    return torch.where(attention.visibility.real_on(values.device)[1][:, None, :, None], values, 0)
