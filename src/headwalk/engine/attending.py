"""Works out from a recipe what attention gives: the whole pattern, or each head's result z.

The whole pattern is assembled only for callers that ask for it. z is needed when an edit is beyond the model's own
kernel. It comes from one fused call where the recipe is plain enough, and otherwise from tiles, which the backward
pass computes again rather than keeps.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import dropout, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from headwalk.engine.reductions import zeros
from headwalk.engine.rewrites import changed_before_backward
from headwalk.engine.sparse import edge_weights, gathered, pair_weights, sent_values
from headwalk.engine.tiles import Tile, mix_values, tile_slices, tiles, whole_tile, with_k_converted
from headwalk.record import Attention, AttentionCall, Visibility, upload
from headwalk.record.autograd import transforms
from headwalk.record.axes import take
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast

# Block scores replace all of these, and with nothing else z needs no tiles.
_BY_BLOCKS = {"block_scores", "q", "k", "scale", "softcap", "bias", "given_scores"}
HeadResults = Float[Tensor, "batch query head d"]
ValueVectors = Float[Tensor, "batch group key d"]


def assemble(
    attention: Attention, part: Callable[[Tile], Tensor], *lead: int, row: int | None = None
) -> Float[Tensor, "..."]:
    """A `[batch, *lead, query, key]` tensor from each tile's `part`, zero where no tile reaches.

    With `row`, a batch of that input alone.
    """
    batch, _, queries, keys = attention.shape
    alone = row is not None and attention.edges is None
    whole = zeros(attention, 1 if alone else batch, *lead, queries, keys)
    with no_autocast(attention.device):
        for tile in tiles(attention, row=row):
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


def attend(attention: Attention, values: ValueVectors, row: int | None = None) -> HeadResults:
    """z = pattern @ values, without holding the pattern. With `row`, other inputs may be left at zero."""
    batch, heads, queries, _ = attention.shape
    values = (
        real_values(attention, values).to(torch.promote_types(attention.dtype, values.dtype)).transpose(1, 2)
    )
    z = values.new_zeros(batch, queries, heads, values.shape[-1])
    for tile in tiles(attention, row=row):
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
    for tile in tiles(attention, row=row):
        tile.add_to_keys(
            sent, (tile.pattern.to(sent.dtype).mT @ tile.of_rows(fields).transpose(1, 2)).transpose(1, 2)
        )
    return sent.transpose(1, 2)


def real_values(attention: Attention, values: ValueVectors) -> ValueVectors:
    """Those of the newest keys or of all, with zeros at padding. A zero weight would not cancel a NaN there."""
    if not attention.visibility.padded:
        return values
    return attention.visibility.without_padding(values.transpose(1, 2), "key_real").transpose(1, 2)


def recomputed(function: Callable[..., Tensor], *arguments: Any, random: bool = False) -> Tensor:
    """Backward runs `function` again, rather than keeping what it built."""
    if not torch.is_grad_enabled() or transforms():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=random)


def by_tiles(
    attention: Attention, part: Callable[[Tile], Tensor], size: int, random: bool, cost: int = 1
) -> Float[Tensor, "batch query head d"]:
    """Join each tile's `[b, head, r, size]` sums over its keys. Neither pass holds more than one dense tile."""
    # Made first: small results kept between the large tiles would stop the heap from reusing those tiles' memory.
    inputs, heads, queries, _ = attention.shape
    whole = zeros(attention, inputs, queries, heads, size)
    if attention.edges is not None:
        for tile in tiles(attention):
            tile.add_to_rows(whole, part(tile).transpose(1, 2))
        return whole
    attention = with_k_converted(attention)
    random = random or bool(attention.rewrites)
    first_pass: Tensor | None = None

    # `source` tells checkpoint which device's random state to replay.
    def run(source: Tensor, batch: slice, rows: slice) -> Tensor:
        with no_autocast(source.device):
            sums = part(Tile(attention, batch, rows)).transpose(1, 2)
        if first_pass is not None and not torch.allclose(
            sums.detach(), first_pass[batch, rows], rtol=1e-4, atol=1e-6, equal_nan=True
        ):
            raise changed_before_backward(" or ".join(r.name for r in attention.rewrites), "what it returns")
        return sums

    # Backward would otherwise stop `run` short of its comparison.
    with set_checkpoint_early_stop(False) if attention.rewrites else nullcontext():
        for batch, rows in tile_slices(attention, cost):
            whole[batch, rows] = recomputed(run, attention.source, batch, rows, random=random)
    if attention.rewrites and whole.requires_grad:
        first_pass = whole.detach().clone()
    return whole


def _attend_by_blocks(
    logits: Float[Tensor, "head r r"],
    block_of: Int[Tensor, "batch n"],
    real: Bool[Tensor, "batch n"],
    values: Float[Tensor, "batch head n d"],
) -> Float[Tensor, "batch head n d"]:
    """softmax(logits[block_i, block_j]) @ values, in O(n d + r^2 d)."""
    batch, heads, _, size = values.shape
    blocks = logits.shape[-1]
    places = block_of[:, None, :, None].expand_as(values)
    counts = values.new_zeros(batch, blocks).scatter_add(1, block_of, real.to(values))
    totals = values.new_zeros(batch, heads, blocks, size).scatter_add(
        2, places, values * real[:, None, :, None]
    )
    pattern = (logits + counts.log()[:, None, None]).softmax(-1)
    return (pattern @ (totals / counts.clamp(min=1)[:, None, :, None])).gather(2, places)


def _without_masked_keys(tile: Tile, values: ValueVectors) -> tuple[Tile, Float[Tensor, "b group c d"]]:
    """The tile and its values, less the keys that none of its rows reads. Under a window that is nearly all of them."""
    attention, own = tile.attention, values[tile.batch, :, tile.keys]
    # Finding those keys would wait for an accelerator, and an edit's method is promised whole rows.
    if not ("zones" in attention.features and own.is_cpu) or attention.rewrites:
        return tile, own
    columns = tile.allowed.flatten(0, 2).any(0).nonzero()[:, 0]
    if not 0 < 2 * len(columns) <= own.shape[2]:
        return tile, own
    keys, whole = columns + tile.keys.start, attention.visibility
    visibility = Visibility(
        tile.of_rows(whole.query_real), whole.key_real[tile.batch, keys], irregular=tile.allowed[..., columns]
    )
    indices: dict[str, Any] = {"batch": tile.batch, "query": tile.rows, "key": keys}
    return whole_tile(take(attention, indices, visibility=visibility, masked=())), own[:, :, columns]


def recomputed_z(attention: Attention, v: ValueVectors, dropout_rate: float) -> HeadResults:
    values = real_values(attention, v).to(attention.dtype)
    blocks = attention.block_scores
    if blocks is not None and blocks.heads.all() and not dropout_rate and attention.features <= _BY_BLOCKS:
        real = attention.visibility.on(v.device, "key_real")
        values = per_head(values, len(blocks.heads), dim=1)
        return _attend_by_blocks(blocks.logits.to(values), blocks.block_of, real, values).transpose(1, 2)

    def part(tile: Tile) -> Tensor:
        tile, own = _without_masked_keys(tile, values)
        return mix_values(dropout(tile.pattern, dropout_rate), own)

    return by_tiles(attention, part, v.shape[3], random=dropout_rate > 0)


def _can_be_fused(attention: Attention, v: ValueVectors) -> bool:
    visibility = attention.visibility
    if attention.k is None or attention.k.shape[3] != v.shape[3]:
        return False
    if attention.features == {"q", "k", "scale", "after"} and (visibility.after, visibility.offset) == (0, 0):
        # No real row sees padding on the right, so it needs no n x n mask.
        return not (visibility.key_real[:, 1:] > visibility.key_real[:, :-1]).any()
    return attention.features == {"q", "k", "scale"}


def attended(
    attention: Attention, v: ValueVectors, edge_values: Tensor | None = None, dropout_rate: float = 0.0
) -> HeadResults:
    """In at least fp32. Padding rows hold anything."""
    heads = attention.shape[1]
    visibility = attention.visibility
    with no_autocast(attention.device):
        if attention.edges is not None:
            pattern = dropout(edge_weights(attention).pattern, dropout_rate)
            return gathered(attention, pattern, sent_values(attention, v, edge_values))
        if dropout_rate or not _can_be_fused(attention, v):
            return recomputed_z(attention, v, dropout_rate)
        assert attention.q is not None and attention.k is not None
        k, v = (
            per_head(real_values(attention, t).to(attention.dtype), heads, dim=1) for t in (attention.k, v)
        )
        is_causal = visibility.after == 0
        mask = None if is_causal or not visibility.padded else visibility.real_on(v.device)[1][:, None, None]
        return scaled_dot_product_attention(
            attention.q.to(attention.dtype), k, v, mask, is_causal=is_causal, scale=attention.scale
        ).transpose(1, 2)


def change_from_values(call: AttentionCall, v: ValueVectors) -> HeadResults:
    """What z gains by reading `v` in place of the call's own: exactly nothing where they are equal."""
    heads = call.attention.shape[1]
    dtype = call.attention.dtype
    new, old = (per_head(part.to(dtype), heads, dim=1) for part in (v, call.v))
    return attended(call.attention, new - old)


def with_row_values(z: HeadResults, call: AttentionCall) -> HeadResults:
    """The z that the call's `row_values` ask for, given the one from its own v."""
    result = z
    for rows, v in call.row_values:
        if call.dropout:
            new = attended(call.attention, v, call.edge_values, call.dropout)
        else:
            new = z + change_from_values(call, v)
        result = torch.where(upload(rows, z.device).mT[..., None], new.to(z.dtype), result)
    return result
