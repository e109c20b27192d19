"""Each row's softmax statistics. As in flash decoding, programs split a row's keys and a second kernel joins them."""

import triton.language as tl

from headwalk.engine.triton.kernels.common import (
    MASKED,
    MASKED_BITS,
    PARTS,
    ROWS,
    block_rows,
    in_band,
    k_at,
    kernel,
    key_span,
    products,
    q_at,
    scores,
    share_of,
    slots_of,
    spared,
)


@kernel("queries", "keys", "count", "share")
def row_parts(layer, blocks, parts, queries, keys, count, share, SIZE: tl.constexpr, N: tl.constexpr):
    """`parts` is `[slot, head, 4, row]`: the highest score, and sums over all terms, kept ones, and their logs."""
    part, h = tl.program_id(0) // layer.heads, tl.program_id(0) % layer.heads
    start, stop, first_block, end_block = share_of(blocks, 0, count, share, part)
    for block in range(first_block, end_block):
        b, rows = block_rows(block, queries)
        rows, lanes = tl.minimum(rows, queries - 1), tl.arange(0, ROWS)
        q, row_at = q_at(layer, b, h, rows), ((b * layer.heads + h) * queries + rows)[:, None]
        highest, total = tl.full([ROWS], MASKED, tl.float32), tl.zeros([ROWS], tl.float32)
        kept, moment = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        first, end = key_span(blocks, block, start, stop)
        end = tl.minimum(end, keys)
        for key in range(first, end, N):
            columns = key + tl.arange(0, N)
            key_ids = tl.load(layer.key_ids + b * keys + columns, columns < end, -1)
            columns = tl.minimum(columns, keys - 1)
            key_at = (b * keys + columns)[None, :]
            visible = in_band(layer, (lanes + block * ROWS)[:, None], key_ids[None, :])
            visible = spared(layer, row_at, key_at, visible, MASKED_BITS)
            raw = products(q, k_at(layer, b, h, columns), SIZE)
            logs = tl.where(visible, scores(layer, row_at, raw), MASKED)
            higher = tl.maximum(highest, tl.max(logs, 1))
            fall = tl.maximum(highest - higher, -200.0)
            # A row that has seen no key yet must not count its masked ones.
            logs = tl.maximum(logs - tl.maximum(higher, MASKED / 2)[:, None], -200.0, tl.PropagateNan.ALL)
            terms, decay = tl.exp(logs), tl.exp(fall)
            total = decay * total + tl.sum(terms, 1)
            if layer.row_bits is not None:
                terms = tl.where(spared(layer, row_at, key_at, visible, -1), terms, 0.0)
            moment = decay * (moment + fall * kept) + tl.sum(terms * logs, 1)
            kept = total if layer.row_bits is None else decay * kept + tl.sum(terms, 1)
            highest = higher
        at = parts + (tl.cast(part + block, tl.int64) * layer.heads + h) * 4 * ROWS + lanes
        tl.store(at, highest)
        tl.store(at + ROWS, total)
        tl.store(at + 2 * ROWS, kept)
        tl.store(at + 3 * ROWS, moment)


@kernel("queries", "share")
def row_totals(layer, blocks, parts, entropy, mass, queries, share):
    block, h = tl.program_id(0) // layer.heads, tl.program_id(0) % layer.heads
    highest, whole = tl.full([ROWS], MASKED, tl.float32), tl.zeros([ROWS], tl.float32)
    kept, moment = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    if layer.sinks is not None:
        highest, whole = tl.maximum(highest, tl.load(layer.sinks + h)), whole + 1
    first, end = slots_of(blocks, 0, share, block)
    for slot in range(first, end, PARTS):
        slots = (slot + tl.arange(0, PARTS))[:, None]
        at = parts + (slots.to(tl.int64) * layer.heads + h) * 4 * ROWS + tl.arange(0, ROWS)[None, :]
        theirs = tl.load(at, slots < end, MASKED)
        higher = tl.maximum(highest, tl.max(theirs, 0))
        fall, falls = tl.maximum(highest - higher, -200.0), tl.maximum(theirs - higher[None, :], -200.0)
        decay, decays = tl.exp(fall), tl.exp(falls)
        their_kept, their_moment = (
            tl.load(at + 2 * ROWS, slots < end, 0.0),
            tl.load(at + 3 * ROWS, slots < end, 0.0),
        )
        whole = decay * whole + tl.sum(decays * tl.load(at + ROWS, slots < end, 0.0), 0)
        moment = decay * (moment + fall * kept) + tl.sum(decays * (their_moment + falls * their_kept), 0)
        kept = decay * kept + tl.sum(decays * their_kept, 0)
        highest = higher
    whole = tl.where(whole == 0, 1.0, whole)
    b, rows = block_rows(block, queries)
    at, inside = (b * layer.heads + h) * queries + rows, rows < queries
    tl.store(layer.highest + at, highest, inside)
    tl.store(layer.log_total + at, tl.log(whole), inside)
    tl.store(mass + at, kept / whole, inside)
    tl.store(entropy + at, (tl.log(whole) * kept - moment) / whole, inside)
