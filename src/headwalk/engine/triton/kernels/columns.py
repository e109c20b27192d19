"""The attention that each key receives. A program owns some keys of one head, and passes over the rows."""

import triton.language as tl

from headwalk.engine.triton.kernels.common import (
    ROWS,
    in_band,
    k_at,
    kernel,
    minus_dot,
    pattern,
    products,
    q_at,
)

COLUMNS = tl.constexpr(64)


@kernel("batch", "queries", "keys", "sets")
def column_sums(
    layer,
    row_spans,
    weights,
    sums,
    batch,
    queries,
    keys,
    sets,
    SIZE: tl.constexpr,
    M: tl.constexpr,
    SETS: tl.constexpr,
):
    # Early keys have the most rows, so their programs start first.
    column_block, line = tl.program_id(0) // (batch * layer.heads), tl.program_id(0) % (batch * layer.heads)
    b, h = tl.cast(line // layer.heads, tl.int64), line % layer.heads
    columns = column_block * COLUMNS + tl.arange(0, COLUMNS)
    key_ids = tl.load(layer.key_ids + b * keys + columns, columns < keys, -1)[:, None]
    k, key_at = k_at(layer, b, h, tl.minimum(columns, keys - 1)), b * keys + tl.minimum(columns, keys - 1)
    own_sets = tl.program_id(1) * SETS + tl.arange(0, SETS)
    total = tl.zeros([COLUMNS, SETS], tl.float32)
    span = row_spans + (b * tl.cdiv(keys, COLUMNS) + column_block) * 2
    for row in range(tl.load(span) * ROWS, tl.load(span + 1) * ROWS, M):
        rows = row + tl.arange(0, M)
        visible = in_band(layer, (b * tl.cdiv(queries, ROWS) * ROWS + rows)[None, :], key_ids)
        rows = tl.minimum(rows, queries - 1)
        raw = products(k, q_at(layer, b, h, rows), SIZE)
        tile = pattern(
            layer, ((b * layer.heads + h) * queries + rows)[None, :], key_at[:, None], raw, visible
        )
        if SETS == 1:
            total -= tl.sum(tile * tl.load(weights + b * queries + rows)[None, :], 1)[:, None]
        else:
            at = weights + (b * sets + own_sets[None, :]) * queries + rows[:, None]
            total = minus_dot(tile, tl.load(at, own_sets[None, :] < sets, 0.0), total)
    at = sums + ((b * sets + own_sets[None, :]) * layer.heads + h) * keys + columns[:, None]
    tl.store(at, 0.0 - total, (columns[:, None] < keys) & (own_sets[None, :] < sets))
