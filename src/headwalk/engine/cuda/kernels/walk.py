# mypy: ignore-errors
"""The sums that need all of an edge's heads at once: the walk's products, the gain and the spread."""

import triton
import triton.language as tl

from headwalk.engine.cuda.kernels.common import (
    KEYS,
    PARTS,
    ROWS,
    TINY,
    block_rows,
    dot,
    in_band,
    k_at,
    kernel,
    key_span,
    pattern,
    products,
    q_at,
    share_of,
    slots_of,
)

# How the previous layer's walk is had. 0 is not at all.
KEPT, RECOMPUTED = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _planes(scratch, heads):
    """A tile's places in this program's scratch, which is `[key, head + 1, row]`."""
    own = scratch + tl.program_id(0).to(tl.int64) * (heads + 1) * KEYS * ROWS
    return own, tl.arange(0, KEYS)[None, :] * (heads + 1) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _head_sum(layer, block, columns, queries, keys, scratch, SIZE: tl.constexpr):
    b, rows = block_rows(block, queries)
    key_ids = tl.load(layer.key_ids + b * keys + columns, (columns >= 0) & (columns < keys), -1)
    visible = in_band(layer, (tl.arange(0, ROWS) + block * ROWS)[:, None], key_ids[None, :])
    rows, columns = tl.minimum(rows, queries - 1), tl.minimum(tl.maximum(columns, 0), keys - 1)
    total = tl.zeros([ROWS, KEYS], tl.float32)
    for h in range(layer.heads):
        raw = products(q_at(layer, b, h, rows), k_at(layer, b, h, columns), SIZE)
        row_at = (b * layer.heads + h) * queries + rows
        tile = pattern(layer, row_at[:, None], (b * keys + columns)[None, :], raw, visible)
        total += tile
        if scratch is not None:
            own, places = _planes(scratch, layer.heads)
            tl.store(own + h * ROWS + places, tile)
    return total


@triton.jit
def _gain(scratch, total, grams, count, HEADS: tl.constexpr):
    """Over `count` keys, the sum of p G p / sum(p), where p holds an edge's heads and G is its key's Gram matrix."""
    STEP: tl.constexpr = 16 if HEADS <= 16 else 32
    own, places = _planes(scratch, HEADS)
    tl.store(own + HEADS * ROWS + places, 1 / tl.maximum(total, TINY))
    # Threads read what others wrote.
    tl.debug_barrier()
    lanes, terms = tl.arange(0, ROWS)[:, None], tl.zeros([ROWS, STEP], tl.float32)
    for top in range(0, HEADS, STEP):
        for left in range(top, HEADS, STEP):
            a, c = top + tl.arange(0, STEP), left + tl.arange(0, STEP)
            for key in range(count):
                planes = own + key * (HEADS + 1) * ROWS + lanes
                at = grams + (key * HEADS + c[None, :]) * HEADS + a[:, None]
                gram = tl.load(at, (a[:, None] < HEADS) & (c[None, :] < HEADS), 0.0)
                mixed = dot(
                    tl.load(planes + a[None, :] * ROWS, a[None, :] < HEADS, 0.0), gram, tl.zeros_like(terms)
                )
                shares = tl.load(planes + c[None, :] * ROWS, c[None, :] < HEADS, 0.0) * tl.load(
                    planes + HEADS * ROWS
                )
                # G is symmetric, so a block off its diagonal stands for two.
                terms += mixed * shares * tl.where(left == top, 1.0, 2.0)
    tl.debug_barrier()
    return tl.sum(terms, 1) / HEADS


@triton.jit
def _distances(x, norms, own, columns, WIDTH: tl.constexpr):
    raw = products(x + own.to(tl.int64) * WIDTH, x + columns.to(tl.int64) * WIDTH, WIDTH)
    left, right = tl.load(norms + own)[:, None], tl.load(norms + columns)[None, :]
    distances = tl.maximum(left * left + right * right - 2 * raw, 0.0, tl.PropagateNan.ALL)
    # A token often attends most to itself, where the difference would be all rounding.
    return tl.where(own[:, None] == columns[None, :], 0.0, distances)


@kernel(
    "queries", "keys", "low", "high", "share", "stores", "keeps", "previous_way", "previous_keys", "gram_batch", "x_batch"
)  # fmt: skip
def walk_parts(
    layer, blocks, parts, queries, keys, low, high, share,
    stored, stores,
    kept, keeps, previous, previous_walk, previous_way, previous_keys,
    scratch, grams, gram_batch,
    x, x_batch, norms, own_keys,
    SIZE: tl.constexpr, PREVIOUS_SIZE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`parts` is `[slot, 4, row]`: square, overlap, gain and spread. `stored` gets these blocks' walk, to draw from."""
    start, stop, first_block, end_block = share_of(blocks, low, high, share, tl.program_id(0))
    # Hoisting every part's addresses out of these two loops would spill registers.
    for block in tl.range(first_block, end_block, disable_licm=True):
        b, rows = block_rows(block, queries)
        lanes = tl.arange(0, ROWS)
        square, overlap = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        gain, spread = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        first, end = key_span(blocks, block, start, stop)
        for key in tl.range(first, end, KEYS, disable_licm=True):
            columns = key + tl.arange(0, KEYS)
            total = _head_sum(layer, block, columns, queries, keys, scratch, SIZE)
            walk = total / HEADS
            if stores != 0:
                stride = tl.cdiv(keys, KEYS) * KEYS
                origin = stored + tl.cast(block - low, tl.int64) * ROWS * stride
                tl.store(origin + (lanes[:, None] * stride + columns[None, :]), walk)
            if x is not None:
                own = tl.load(own_keys + block * ROWS + lanes)
                near = tl.minimum(columns, keys - 1)
                spread += tl.sum(
                    walk * _distances(x + b * x_batch * WIDTH, norms + b * keys, own, near, WIDTH), 1
                )
            if kept is not None:
                square += tl.sum(walk * walk, 1)
                # A kept walk is small, so its places fit in 32 bits.
                line, inside = (b.to(tl.int32) * queries + rows)[:, None], rows[:, None] < queries
                if keeps != 0:
                    tl.store(
                        kept + (line * keys + columns[None, :]), walk, inside & (columns[None, :] < keys)
                    )
                # Sliding and full layers hold different numbers of keys; both end at the newest token.
                theirs = columns + previous_keys - keys
                if previous_way == KEPT:
                    held = inside & ((theirs >= 0) & (theirs < previous_keys))[None, :]
                    other = tl.load(previous_walk + (line * previous_keys + theirs[None, :]), held, 0.0)
                    overlap += tl.sum(walk * other, 1)
                if previous_way == RECOMPUTED:
                    summed = _head_sum(previous, block, theirs, queries, previous_keys, None, PREVIOUS_SIZE)
                    overlap += tl.sum(walk * summed, 1) / previous.heads
            if grams is not None:
                own_grams = grams + (b * gram_batch + key) * HEADS * HEADS
                gain += _gain(scratch, total, own_grams, tl.minimum(keys - key, KEYS), HEADS)
        at = parts + tl.cast(tl.program_id(0) + block - low, tl.int64) * 4 * ROWS + lanes
        tl.store(at, square)
        tl.store(at + ROWS, overlap)
        tl.store(at + 2 * ROWS, gain)
        tl.store(at + 3 * ROWS, spread)


@triton.jit
def _total(out, parts, first, end, at, inside):
    if out is not None:
        total = tl.zeros([PARTS, ROWS], tl.float32)
        for slot in range(first, end, PARTS):
            slots = (slot + tl.arange(0, PARTS))[:, None]
            total += tl.load(
                parts + slots.to(tl.int64) * 4 * ROWS + tl.arange(0, ROWS)[None, :], slots < end, 0.0
            )
        tl.store(out + at, tl.sum(total, 0), inside)


@kernel("queries", "low", "share")
def walk_totals(blocks, parts, square, overlap, gain, spread, queries, low, share):
    block = low + tl.program_id(0)
    first, end = slots_of(blocks, low, share, block)
    b, rows = block_rows(block, queries)
    at, inside = b * queries + rows, rows < queries
    _total(square, parts, first, end, at, inside)
    _total(overlap, parts + ROWS, first, end, at, inside)
    _total(gain, parts + 2 * ROWS, first, end, at, inside)
    _total(spread, parts + 3 * ROWS, first, end, at, inside)
