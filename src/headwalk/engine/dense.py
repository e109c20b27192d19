"""Whole results assembled from tiles, for callers that ask for them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.sparse import pair_weights
from headwalk.engine.tiles import Tile, mix_values, tile_slices, tiles
from headwalk.record import Attention, AttentionCall
from headwalk.transport.precision import no_autocast


def assemble(
    attention: Attention, part: Callable[[Tile], Tensor], *lead: int, row: int | None = None
) -> Float[Tensor, "..."]:
    """A `[batch, *lead, query, key]` tensor from each tile's `part`, zero where no tile reaches.

    With `row`, a batch of that input alone.
    """
    batch, _, queries, keys = attention.shape
    alone = row is not None and attention.edges is None
    whole = torch.zeros(
        1 if alone else batch, *lead, queries, keys, dtype=attention.dtype, device=attention.device
    )
    with no_autocast(attention.device):
        for tile in _tiles_of(attention, row):
            if alone:
                whole[..., tile.rows, tile.keys] = part(tile)
            else:
                tile.put(whole, part(tile))
    return whole if alone or row is None else whole[row : row + 1]


def full_pattern(attention: Attention) -> Float[Tensor, "batch head query key"]:
    return assemble(attention, lambda tile: tile.pattern, attention.shape[1])


def written_out(call: AttentionCall) -> AttentionCall:
    """The call with its whole pattern in place of any edit that is not a plain table, so that it can be kept."""
    attention = call.attention
    if not attention.rewrites and attention.block_scores is None:
        return call
    tables = replace(attention, score_rewrites=(), pattern_rewrites=(), block_scores=None)
    return replace(call, attention=replace(tables, given_pattern=full_pattern(attention)))


def row_pattern(attention: Attention, row: int, query: int) -> Float[Tensor, "head key"]:
    """One query's attention, with zeros at the keys that it cannot see."""
    _, heads, _, keys = attention.shape
    if attention.edges is None:
        tile = Tile(attention, slice(row, row + 1), slice(query, query + 1))
        return pad(tile.pattern[0, :, 0], (tile.keys.start, keys - tile.keys.stop))
    inputs, receivers, senders = attention.edges.pairs.triples
    weights = pair_weights(attention).pattern
    own = (inputs == row) & (receivers == query)
    return weights.new_zeros(keys, heads).index_put((senders[own],), weights[own]).T


def pattern_pieces(attention: Attention) -> Iterator[tuple[slice, slice, slice, Float[Tensor, "b head r c"]]]:
    """The inputs, rows and keys of each piece, and its pattern, which the caller may change."""
    if attention.edges is None:
        for tile in tiles(attention):
            with no_autocast(attention.device):
                pattern = tile.pattern.clone() if attention.is_given else tile.pattern
            yield tile.batch, tile.rows, tile.keys, pattern
        return
    inputs, receivers, senders = attention.edges.pairs.triples
    weights = pair_weights(attention).pattern
    for batch, rows in tile_slices(attention):
        own = (
            (batch.start <= inputs)
            & (inputs < batch.stop)
            & (rows.start <= receivers)
            & (receivers < rows.stop)
        )
        empty = weights.new_zeros(
            batch.stop - batch.start, rows.stop - rows.start, attention.shape[3], weights.shape[1]
        )
        places = inputs[own] - batch.start, receivers[own] - rows.start, senders[own]
        yield batch, rows, slice(0, attention.shape[3]), empty.index_put(places, weights[own]).movedim(-1, 1)


def _tiles_of(attention: Attention, row: int | None) -> Iterator[Tile]:
    for tile in tiles(attention):
        if row is None or attention.edges is not None:
            yield tile
        elif tile.batch.start <= row < tile.batch.stop:
            yield Tile(tile.attention, slice(row, row + 1), tile.rows)


def attend(
    attention: Attention, values: Float[Tensor, "batch group key d"], row: int | None = None
) -> Float[Tensor, "batch query head d"]:
    """z = pattern @ values, without holding the pattern. With `row`, other inputs may be left at zero."""
    batch, heads, queries, _ = attention.shape
    values = (
        real_values(attention, values).to(torch.promote_types(attention.dtype, values.dtype)).transpose(1, 2)
    )
    z = values.new_zeros(batch, queries, heads, values.shape[-1])
    for tile in _tiles_of(attention, row):
        tile.add_to_rows(
            z, mix_values(tile.pattern.to(z.dtype), tile.of_keys(values).transpose(1, 2)).transpose(1, 2)
        )
    return z


def attend_back(
    attention: Attention, fields: Float[Tensor, "batch query head d"], row: int | None = None
) -> Float[Tensor, "batch head key d"]:
    """The adjoint of `attend`: pattern.T @ fields."""
    batch, heads, _, keys = attention.shape
    sent = fields.new_zeros(batch, keys, heads, fields.shape[-1])
    for tile in _tiles_of(attention, row):
        tile.add_to_keys(
            sent, (tile.pattern.to(sent.dtype).mT @ tile.of_rows(fields).transpose(1, 2)).transpose(1, 2)
        )
    return sent.transpose(1, 2)


def real_values(
    attention: Attention, values: Float[Tensor, "batch group key d"]
) -> Float[Tensor, "batch group key d"]:
    """Zero at padding, which may hold NaN that a zero weight would not cancel."""
    if not attention.visibility.padded:
        return values
    return torch.where(attention.visibility.real_on(values.device)[1][:, None, :, None], values, 0)
