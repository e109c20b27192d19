"""The Gram matrices of each token's messages. A program takes one pair of heads, and streams the tokens past it."""

import triton
import triton.language as tl

from headwalk.engine.triton.kernels.common import TINY, dot, kernel, vectors


@triton.jit
def _output_gram(weights, a, c, left, right, STEP: tl.constexpr):
    """Rows `left` and columns `right` of W_O^a W_O^c.T."""
    ours = weights.W_O + a.to(tl.int64) * weights.head + left[:, None] * weights.row
    theirs = weights.W_O + c.to(tl.int64) * weights.head + right[None, :] * weights.row
    total = tl.zeros([left.shape[0], right.shape[0]], tl.float32)
    for start in range(0, weights.width, STEP):
        d = start + tl.arange(0, STEP)
        inside = d < weights.width
        one = tl.load(
            ours + d[None, :] * weights.column, (left[:, None] < weights.size) & inside[None, :], 0.0
        )
        two = tl.load(
            theirs + d[:, None] * weights.column, (right[None, :] < weights.size) & inside[:, None], 0.0
        )
        total = dot(one, two, total)
    return total


@kernel("keys", "tokens", "share")
def pair_grams(
    weights, values, bias, grams, v_batch, v_group, v_row, keys, tokens, share,
    SIZE: tl.constexpr, SIDE: tl.constexpr, STEP: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`weights` is a `grams.Weights`. The second axis of the grid gives each program `share` of the tokens."""
    # Row a of the upper triangle and row heads - 1 - a together hold heads + 1 pairs.
    row, column = tl.program_id(0) // (weights.heads + 1), tl.program_id(0) % (weights.heads + 1)
    is_long = column < weights.heads - row
    a, c = tl.where(is_long, row, weights.heads - 1 - row), tl.where(is_long, row + column, column - 1)
    ours, theirs = (a // weights.group_size).to(tl.int64), (c // weights.group_size).to(tl.int64)
    first = tl.program_id(1) * share
    end = tl.minimum(first + share, tokens)
    SIDES: tl.constexpr = (SIZE + SIDE - 1) // SIDE
    for piece in range(SIDES * SIDES):
        left, right = piece // SIDES * SIDE + tl.arange(0, SIDE), piece % SIDES * SIDE + tl.arange(0, SIDE)
        gram = _output_gram(weights, a, c, left, right, STEP)
        # Scaled to fit fp16's range. Two halves then keep 16 bits or more.
        scale = tl.maximum(tl.max(tl.abs(gram)) / 1024, TINY)
        gram /= scale
        high = gram.to(values.dtype.element_ty)
        if high.dtype != tl.float32:
            rest = (gram - high.to(tl.float32)).to(high.dtype)
            gram = high.to(tl.float32) + rest.to(tl.float32)
        if bias is not None:
            our_bias = tl.load(bias + ours * weights.size + left, left < weights.size, 0.0).to(tl.float32)
            their_bias = tl.load(bias + theirs * weights.size + right, right < weights.size, 0.0).to(
                tl.float32
            )
            # A value less its bias would not fit in half precision, so the bias is multiplied apart.
            shift = tl.sum(our_bias[:, None] * gram, 0)
        for start in range(first, end, T):
            own = start + tl.arange(0, T)
            near = tl.minimum(own, end - 1)
            at = values + (near // keys).to(tl.int64) * v_batch + (near % keys).to(tl.int64) * v_row
            one, two = vectors(at + ours * v_group, left, SIZE), vectors(at + theirs * v_group, right, SIZE)
            mixed, two = tl.zeros([T, SIDE], tl.float32), two.to(tl.float32)
            if high.dtype != tl.float32:
                mixed = dot(one, rest, mixed)
            mixed = dot(one, high, mixed)
            if bias is not None:
                mixed, two = mixed - shift[None, :], two - their_bias[None, :]
            total, out = (
                tl.sum(mixed * two, 1) * scale,
                grams + own.to(tl.int64) * weights.heads * weights.heads,
            )
            if SIDES > 1:
                total += tl.load(out + a * weights.heads + c, (own < end) & (piece > 0), 0.0)
                # Several threads hold each token's total, and all must read before one writes.
                tl.debug_barrier()
            tl.store(out + a * weights.heads + c, total, own < end)
            tl.store(out + c * weights.heads + a, total, own < end)
        tl.debug_barrier()
