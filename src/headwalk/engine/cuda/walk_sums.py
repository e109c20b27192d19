"""Fills the reductions that need the walk, and draws edges from it."""

from typing import Any

import torch
from torch import Tensor

from headwalk.engine.cuda.bands import KEYS, ROWS
from headwalk.engine.cuda.device import by_key, cdiv, dense, launch, multipliable, processors
from headwalk.engine.cuda.edge_means import EdgeList
from headwalk.engine.cuda.kernels.walk import KEPT, RECOMPUTED, walk_products, walk_tiles, walk_totals
from headwalk.engine.cuda.layers import Prepared, prepared
from headwalk.engine.reductions import MessageGain, Spread, WalkProducts
from headwalk.record import Attention

# The entries of the walk that are held at once. A longer call takes several passes.
STORED_ELEMENTS = 2**24
# As many as fit on a processor at once. More would only add scratch buffers, which compete for the L2 cache.
_PROGRAMS_EACH = 2


def _products(call: Prepared, walks: WalkProducts | None) -> tuple[tuple[Any, ...], int]:
    """The arguments, and the previous layer's head size. Length decides which are used, so all have a stand-in."""
    if walks is None:
        return (None, 0, None, None, 0, 0), 0
    kept, previous, spare = walks.walk_to_keep(), walks.previous, walks.square
    keeping = (spare, 0) if kept is None else (kept, 1)
    if isinstance(previous, Attention):
        earlier = prepared(previous)
        return (*keeping, earlier.layer, spare, RECOMPUTED.value, earlier.lengths[1]), earlier.size
    if isinstance(previous, Tensor):
        return (*keeping, call.layer, dense(previous), KEPT.value, previous.shape[2]), call.size
    return (*keeping, call.layer, spare, 0, 0), call.size


def _states(call: Prepared, spread: Spread | None) -> tuple[Any, ...]:
    if spread is None:
        return None, 0, None, None
    # Products of halves are exact in fp32, and centring would round them.
    x = spread.centred[0] if spread.x.dtype not in (torch.float16, torch.bfloat16) else multipliable(spread.x)
    x = x.float() if x.dtype == torch.float64 else x
    return *by_key(x), dense(torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)), call.bands.own_keys


def fill_walk_sums(
    call: Prepared,
    walks: WalkProducts | None,
    gain: MessageGain | None,
    spread: Spread | None,
    sample: EdgeList | None,
) -> None:
    layer, bands, (queries, keys) = call.layer, call.bands, call.lengths
    most, stride = _PROGRAMS_EACH * processors(layer.q.device), cdiv(keys, KEYS) * KEYS
    step = min(bands.count, max(1, STORED_ELEMENTS // (ROWS * stride)))
    parts, stored = call.empty(most + step, 4, ROWS), call.empty(step * ROWS, stride)
    (products, previous_size), states = _products(call, walks), _states(call, spread)
    grams: tuple[Any, ...] = None, None, 0
    if gain:
        scratch = call.empty(min(most, max(1, int(bands.tiles[-1]))), KEYS, layer.heads + 1, ROWS)
        grams = scratch, *by_key(gain.grams.float())
    outputs = walks and walks.square, walks and walks.overlap, gain and gain.gain, spread and spread.spread
    for low in range(0, bands.count, step):
        high = min(low + step, bands.count)
        count, share = bands.split(low, high, most)
        common = bands.blocks, parts, stored, queries, keys, low, high, share
        launch(walk_tiles, (count,), layer, *common, *grams, SIZE=call.size, HEADS=layer.heads)
        if walks or spread:
            width = spread.x.shape[2] if spread else 0
            launch(
                walk_products, (count,), *common, *products, *states, PREVIOUS_SIZE=previous_size, WIDTH=width
            )
        if walks or gain or spread:
            launch(walk_totals, (high - low,), bands.blocks, parts, *outputs, queries, low, share)
        if sample:
            sample.draw(stored, low, high)
