"""z for an edit that the model's own kernel cannot express. Backward recomputes each tile."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from headwalk.engine.dense import real_values
from headwalk.engine.reductions import zeros
from headwalk.engine.rewrites import changed_before_backward
from headwalk.engine.tiles import Tile, mix_values, tile_slices, tiles, with_k_converted
from headwalk.record import Attention
from headwalk.record.autograd import transforms
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast

# Block scores replace all of these, and with nothing else z needs no tiles.
_BY_BLOCKS = {"block_scores", "q", "k", "scale", "softcap", "bias", "given_scores"}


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


def recomputed_z(
    attention: Attention, v: Float[Tensor, "batch group key d"], dropout_rate: float
) -> Float[Tensor, "batch query head d"]:
    values = real_values(attention, v).to(attention.dtype)
    blocks = attention.block_scores
    if blocks is not None and blocks.heads.all() and not dropout_rate and attention.features <= _BY_BLOCKS:
        real = attention.visibility.real_on(v.device)[1]
        values = per_head(values, len(blocks.heads), dim=1)
        return _attend_by_blocks(blocks.logits.to(values), blocks.block_of, real, values).transpose(1, 2)

    def part(tile: Tile) -> Tensor:
        return mix_values(dropout(tile.pattern, dropout_rate), values[tile.batch, :, tile.keys])

    return by_tiles(attention, part, v.shape[3], random=dropout_rate > 0)
