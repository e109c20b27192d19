"""What the kernels share: a tile of one head's attention, and the split of a call's tiles between programs.

`layer` is a `layers.Layer` and `blocks` a `bands.Blocks`. An index past the last query or key is clamped before it
reaches q or k, and the tile's `visible` then leaves it out.
"""

import triton
import triton.language as tl

from headwalk.engine import fused

# A tile is a block of ROWS queries against KEYS keys.
ROWS = tl.constexpr(64)
KEYS = tl.constexpr(32)
MASKED = tl.constexpr(-1e38)
TINY = tl.constexpr(1.1754944e-38)
MASKED_BITS = tl.constexpr(fused.MASKED_BITS)
# The programs' partial results that a totalling kernel reads at once.
PARTS = tl.constexpr(16)


def kernel(*lengths):
    """Triton compiles anew for an integer that is 1 or a multiple of 16, unless it is named here.

    It does so for every integer inside a tuple, so no tuple holds a length.
    """
    return triton.jit(do_not_specialize=lengths)


@triton.jit
def dot(a, b, total):
    # Three TF32 products keep fp32's accuracy on tensor cores.
    return tl.dot(a, b, total, input_precision="tf32x3") if a.dtype == tl.float32 else tl.dot(a, b, total)


@triton.jit
def minus_dot(a, b, total):
    """For a long sum, which tensor cores would bias by truncating. The compiler folds an addition back into them."""
    return total - dot(a, b, tl.zeros_like(total))


@triton.jit
def vectors(starts, d, SIZE: tl.constexpr):
    at = starts[:, None] + d[None, :]
    return tl.load(at) if SIZE // d.shape[0] * d.shape[0] == SIZE else tl.load(at, d[None, :] < SIZE, 0.0)


@triton.jit
def products(left, right, SIZE: tl.constexpr, size=None):
    """Every inner product between two lists of vectors, which are given by their addresses.

    `size` is SIZE as a variable, for a long loop that ptxas would otherwise unroll until it spilled registers.
    """
    IS_HALF: tl.constexpr = left.dtype.element_ty != tl.float32
    STEP: tl.constexpr = 16 if not IS_HALF else 64 if SIZE > 32 else 32
    # Narrow steps share their addresses, which saves registers. Unrolled, they leave the caller's loop to be pipelined.
    UNROLLED: tl.constexpr = 2 if IS_HALF and SIZE > 64 and SIZE <= 128 else 1
    total = tl.zeros([left.shape[0], right.shape[0]], tl.float32)
    for start in range(0, SIZE if size is None else size, UNROLLED * STEP):
        for step in tl.static_range(UNROLLED):
            d = start + step * STEP + tl.arange(0, STEP)
            a, b = vectors(left, d, SIZE), tl.trans(vectors(right, d, SIZE))
            total = minus_dot(a, b, total) if SIZE > 256 else dot(a, b, total)
    return -total if SIZE > 256 else total


@triton.jit
def q_at(layer, b, h, rows):
    return (
        layer.q + (b * layer.q_batch + tl.cast(h, tl.int64) * layer.q_head) + rows.to(tl.int64) * layer.q_row
    )


@triton.jit
def k_at(layer, b, h, columns):
    group = tl.cast(h // layer.group_size, tl.int64)
    return layer.k + (b * layer.k_batch + group * layer.k_head) + columns.to(tl.int64) * layer.k_row


@triton.jit
def in_band(layer, lines, key_ids):
    """`lines` are places in the tables of `Bands`, and broadcast against `key_ids`."""
    return (key_ids >= tl.load(layer.first + lines)) & (key_ids <= tl.load(layer.last + lines))


@triton.jit
def spared(layer, row_at, key_at, visible, BITS: tl.constexpr):
    """The visible edges that are in none of these edge sets."""
    if layer.row_bits is not None:
        visible &= (tl.load(layer.row_bits + row_at) & BITS & tl.load(layer.key_bits + key_at)) == 0
    return visible


@triton.jit
def scores(layer, row_at, raw):
    result = raw * layer.scale
    if layer.softcap is not None:
        y = result / layer.softcap
        t = tl.exp(-2 * tl.abs(y))
        near = y + y * y * y * (-1 / 3 + y * y * (2 / 15 - y * y * (17 / 315)))
        result = layer.softcap * tl.where(tl.abs(y) < 0.125, near, tl.where(y < 0, t - 1, 1 - t) / (1 + t))
    if layer.row_scale is not None:
        result *= tl.load(layer.row_scale + row_at)
    return result


@triton.jit
def pattern(layer, row_at, key_at, raw, visible):
    """Attention from q.k. `row_at` is a place in `[batch, head, query]`, and `key_at` in `[batch, key]`."""
    # The highest score and the log of the sum stay apart, since their total would round.
    shifted = tl.minimum(scores(layer, row_at, raw) - tl.load(layer.highest + row_at), 0.0)
    logs = shifted - tl.load(layer.log_total + row_at)
    return tl.exp(tl.where(spared(layer, row_at, key_at, visible, -1), logs, MASKED))


@triton.jit
def find(starts, low, high, item):
    """The last place in [low, high) whose start is at most `item`, which may be a list."""
    place, left = low + tl.zeros_like(item), high - low
    while left > 1:
        half = left // 2
        place = tl.where(tl.load(starts + place + half) <= item, place + half, place)
        left -= half
    return place


@triton.jit
def block_rows(block, queries):
    """The block's input, and its rows there."""
    count = tl.cdiv(queries, ROWS)
    return tl.cast(block // count, tl.int64), block % count * ROWS + tl.arange(0, ROWS)


@triton.jit
def share_of(blocks, low, high, share, part):
    """Of blocks [low, high), each part takes `share` tiles in order. Returns this part's tiles, and their blocks."""
    start = tl.load(blocks.tiles + low) + part * share
    stop = tl.minimum(start + share, tl.load(blocks.tiles + high))
    return start, stop, find(blocks.tiles, low, high, start), find(blocks.tiles, low, high, stop - 1) + 1


@triton.jit
def key_span(blocks, block, start, stop):
    """The keys that tiles [start, stop) cover in one block."""
    own, origin = tl.load(blocks.tiles + block), tl.load(blocks.first_tile + block)
    end = tl.minimum(stop, tl.load(blocks.tiles + block + 1))
    return (origin + tl.maximum(start - own, 0)) * KEYS, (origin + end - own) * KEYS


@triton.jit
def slots_of(blocks, low, share, block):
    """Where the block's partial results are. A part writes a block's in slot part + block - low, which is unique."""
    origin = tl.load(blocks.tiles + low)
    start, stop = tl.load(blocks.tiles + block) - origin, tl.load(blocks.tiles + block + 1) - origin
    first = start // share + block - low
    return first, tl.where(stop > start, tl.cdiv(stop, share) + block - low, first)
