"""The sums that need all of an edge's heads at once: the walk's products, the gain and the spread."""

import triton
import triton.language as tl

from headwalk.engine.triton.kernels.common import (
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
FEW = tl.constexpr(16)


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
def _distances(x, norms, own, columns, width, WIDTH: tl.constexpr):
    raw = products(x + own.to(tl.int64) * WIDTH, x + columns.to(tl.int64) * WIDTH, WIDTH, width)
    left, right = tl.load(norms + own)[:, None], tl.load(norms + columns)[None, :]
    distances = tl.maximum(left * left + right * right - 2 * raw, 0.0, tl.PropagateNan.ALL)
    # A token often attends most to itself, where the difference would be all rounding.
    return tl.where(own[:, None] == columns[None, :], 0.0, distances)


@triton.jit
def _stored(stored, place, lanes, columns, keys):
    """`stored` is `[row, key]` for the blocks of one launch, with the keys padded to whole tiles."""
    stride = tl.cdiv(keys, KEYS) * KEYS
    return stored + tl.cast(place, tl.int64) * ROWS * stride + (lanes * stride + columns)


@triton.jit
def _stored_tile(stored, place, key, keys):
    return _stored(stored + key, place, tl.arange(0, ROWS)[:, None], tl.arange(0, KEYS)[None, :], keys)


@triton.jit
def _part(parts, place, line: tl.constexpr):
    """`parts` is `[slot, 4, row]`: square, overlap, gain and spread."""
    return parts + (tl.cast(tl.program_id(0) + place, tl.int64) * 4 + line) * ROWS


@kernel("queries", "keys", "low", "high", "share", "gram_batch")
def walk_tiles(
    layer, blocks, parts, stored, queries, keys, low, high, share, scratch, grams, gram_batch,
    SIZE: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Stores the walk of blocks [low, high), and sums their gain."""
    start, stop, first_block, end_block = share_of(blocks, low, high, share, tl.program_id(0))
    # Hoisting the inner loops' addresses out of these two would spill registers.
    for block in tl.range(first_block, end_block, disable_licm=True):
        b, gain = block_rows(block, queries)[0], tl.zeros([ROWS], tl.float32)
        first, end = key_span(blocks, block, start, stop)
        for key in tl.range(first, end, KEYS, disable_licm=True):
            total = _head_sum(layer, block, key + tl.arange(0, KEYS), queries, keys, scratch, SIZE)
            tl.store(_stored_tile(stored, block - low, key, keys), total / HEADS)
            if grams is not None:
                own_grams = grams + (b * gram_batch + key) * HEADS * HEADS
                gain += _gain(scratch, total, own_grams, tl.minimum(keys - key, KEYS), HEADS)
        tl.store(_part(parts, block - low, 2) + tl.arange(0, ROWS), gain)


@kernel("queries", "keys", "low", "high", "share", "x_batch")
def walk_spread(
    blocks, parts, stored, queries, keys, low, high, share, x, x_batch, norms, own_keys, width, WIDTH: tl.constexpr
):  # fmt: skip
    """Multiplies the stored walk by the squared distances between tokens."""
    start, stop, first_block, end_block = share_of(blocks, low, high, share, tl.program_id(0))
    for block in tl.range(first_block, end_block, disable_licm=True):
        b = block_rows(block, queries)[0]
        first, end = key_span(blocks, block, start, stop)
        spread, own = tl.zeros([ROWS], tl.float32), tl.load(own_keys + block * ROWS + tl.arange(0, ROWS))
        for key in tl.range(first, end, KEYS, disable_licm=True):
            near = tl.minimum(key + tl.arange(0, KEYS), keys - 1)
            distances = _distances(x + b * x_batch * WIDTH, norms + b * keys, own, near, width, WIDTH)
            spread += tl.sum(tl.load(_stored_tile(stored, block - low, key, keys)) * distances, 1)
        tl.store(_part(parts, block - low, 3) + tl.arange(0, ROWS), spread)


@kernel("queries", "keys", "low", "high", "share", "keeps", "previous_way", "previous_keys")
def walk_products(
    blocks, parts, stored, queries, keys, low, high, share,
    kept, keeps, previous, previous_walk, previous_way, previous_keys, PREVIOUS_SIZE: tl.constexpr,
):  # fmt: skip
    """Multiplies the stored walk by itself and by the previous layer's, and may keep it for the next."""
    start, stop, first_block, end_block = share_of(blocks, low, high, share, tl.program_id(0))
    for block in tl.range(first_block, end_block, disable_licm=True):
        b = block_rows(block, queries)[0]
        first, end = key_span(blocks, block, start, stop)
        # Sliding and full layers hold different numbers of keys; both end at the newest token.
        shift = previous_keys - keys
        if previous_way == RECOMPUTED:
            overlap = tl.zeros([ROWS], tl.float32)
            for key in tl.range(first, end, KEYS, disable_licm=True):
                theirs = key + shift + tl.arange(0, KEYS)
                summed = _head_sum(previous, block, theirs, queries, previous_keys, None, PREVIOUS_SIZE)
                overlap += tl.sum(tl.load(_stored_tile(stored, block - low, key, keys)) * summed, 1)
            tl.store(_part(parts, block - low, 1) + tl.arange(0, ROWS), overlap / previous.heads)
        # Rows of a kept walk are not aligned, so each takes registers for its address: a few at a time.
        for lane in tl.range(0, ROWS, FEW, disable_licm=True):
            lanes = lane + tl.arange(0, FEW)
            own_rows = (block % tl.cdiv(queries, ROWS) * ROWS + lanes)[:, None]
            # A kept walk is small, so its places fit in 32 bits.
            line = b.to(tl.int32) * queries + own_rows
            squares, overlaps = (
                tl.zeros([FEW, 2 * KEYS], tl.float32),
                tl.zeros([FEW, 2 * KEYS], tl.float32),
            )
            for key in tl.range(first, end, 2 * KEYS, disable_licm=True):
                columns = (key + tl.arange(0, 2 * KEYS))[None, :]
                walk = tl.load(
                    _stored(stored, block - low, lanes[:, None], columns, keys), columns < end, 0.0
                )
                inside = (own_rows < queries) & (columns < tl.minimum(end, keys))
                squares += walk * walk
                if keeps != 0:
                    tl.store(kept + (line * keys + columns), walk, inside)
                if previous_way == KEPT:
                    at = previous_walk + (line * previous_keys + columns + shift)
                    overlaps += walk * tl.load(at, inside & (columns + shift >= 0), 0.0)
            tl.store(_part(parts, block - low, 0) + lanes, tl.sum(squares, 1))
            if previous_way != RECOMPUTED:
                tl.store(_part(parts, block - low, 1) + lanes, tl.sum(overlaps, 1))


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
