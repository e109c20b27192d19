"""Fills the reductions that need the walk, and draws edges from it."""

from typing import Any

import torch
from torch import Tensor

from headwalk.engine.reductions import MessageGain, Spread, WalkProducts
from headwalk.engine.triton.bands import KEYS, ROWS
from headwalk.engine.triton.device import ALL_REGISTERS, by_key, cdiv, dense, launch, multipliable, processors
from headwalk.engine.triton.edge_means import PlannedEdges
from headwalk.engine.triton.kernels.walk import (
    KEPT,
    RECOMPUTED,
    walk_products,
    walk_spread,
    walk_tiles,
    walk_totals,
)
from headwalk.engine.triton.layers import Prepared, prepared
from headwalk.record import Attention

# The entries of the walk that are held at once. A longer call takes several passes.
STORED_ELEMENTS = 2**24
# As many as fit on a processor at once. More would only add scratch buffers, which compete for the L2 cache.
_PROGRAMS_EACH = 2


def _products(call: Prepared, walks: WalkProducts) -> tuple[Any, ...]:
    """The last arguments of `walk_products`. Length decides which are used, so each has a stand-in."""
    kept, previous, spare = walks.walk_to_keep(), walks.previous, walks.square
    keeping = (spare, 0) if kept is None else (kept, 1)
    if isinstance(previous, Attention):
        earlier = prepared(previous)
        return *keeping, earlier.layer, spare, RECOMPUTED.value, earlier.lengths[1], earlier.size
    if isinstance(previous, Tensor):
        return *keeping, call.layer, dense(previous), KEPT.value, previous.shape[2], call.size
    return *keeping, call.layer, spare, 0, 0, call.size


def _states(call: Prepared, spread: Spread) -> tuple[Any, ...]:
    """The last arguments of `walk_spread`."""
    # Products of halves are exact in fp32, and centring would round them.
    x = multipliable(spread.x) if spread.x.element_size() == 2 else spread.centred[0].float()
    norms = dense(torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32))
    return *by_key(x), norms, call.bands.own_keys, x.shape[2], x.shape[2]


def fill_walk_sums(
    call: Prepared,
    walks: WalkProducts | None,
    gain: MessageGain | None,
    spread: Spread | None,
    sample: PlannedEdges | None,
) -> None:
    layer, bands, (queries, keys) = call.layer, call.bands, call.lengths
    most, stride = _PROGRAMS_EACH * processors(layer.q.device), cdiv(keys, KEYS) * KEYS
    step = min(bands.count, max(1, STORED_ELEMENTS // (ROWS * stride)))
    parts, stored = call.empty(most + step, 4, ROWS), call.empty(step * ROWS, stride)
    products, states = _products(call, walks) if walks else (), _states(call, spread) if spread else ()
    grams: tuple[Any, ...] = None, None, 0
    if gain:
        scratch = call.empty(min(most, max(1, int(bands.tiles[-1]))), KEYS, layer.heads + 1, ROWS)
        grams = scratch, *by_key(gain.grams.float())
    outputs = walks and walks.square, walks and walks.overlap, gain and gain.gain, spread and spread.spread
    options = {"maxnreg": ALL_REGISTERS, "num_stages": 3 if call.is_half else 2}
    for low in range(0, bands.count, step):
        high = min(low + step, bands.count)
        count, share = bands.split(low, high, most)
        common = bands.blocks, parts, stored, queries, keys, low, high, share
        launch(walk_tiles, (count,), layer, *common, *grams, SIZE=call.size, HEADS=layer.heads, **options)
        if walks:
            launch(walk_products, (count,), *common, *products, **options)
        if spread:
            launch(walk_spread, (count,), *common, *states, **options)
        if walks or gain or spread:
            launch(walk_totals, (high - low,), bands.blocks, parts, *outputs, queries, low, share)
        if sample:
            sample.draw(stored, low, high)
