"""The kernels. `layer` is a `launch.Layer`, and an argument that is None switches its part off."""

import triton
import triton.language as tl

MASKED = tl.constexpr(-1e38)
TINY = tl.constexpr(1.1754944e-38)


@triton.jit
def _product(a, b):
    # Three TF32 products keep fp32's accuracy on tensor cores.
    return tl.dot(a, b, input_precision="tf32x3") if a.dtype == tl.float32 else tl.dot(a, b)


@triton.jit
def _load_q(layer, b, h, rows, D: tl.constexpr):
    d = tl.arange(0, D)[None, :]
    at = (
        layer.q
        + b * layer.q_batch
        + tl.cast(h, tl.int64) * layer.q_head
        + rows.to(tl.int64)[:, None] * layer.q_row
        + d
    )
    return tl.load(at, (rows[:, None] < layer.queries) & (d < layer.size), 0.0)


@triton.jit
def _load_k(layer, b, h, keys, D: tl.constexpr):
    d, group = tl.arange(0, D)[None, :], tl.cast(h // layer.group_size, tl.int64)
    at = layer.k + b * layer.k_batch + group * layer.k_head + keys.to(tl.int64)[:, None] * layer.k_row + d
    return tl.load(at, (keys[:, None] < layer.keys) & (d < layer.size), 0.0)


@triton.jit
def _visible(layer, b, rows, keys):
    """`rows` and `keys` broadcast against each other."""
    real_rows = tl.load(layer.query_real + b * layer.queries + rows, rows < layer.queries, 0) != 0
    real_keys = tl.load(layer.key_real + b * layer.keys + keys, keys < layer.keys, 0) != 0
    ahead = keys - rows - (layer.keys - layer.queries)
    return real_rows & real_keys & (ahead <= layer.after) & (-ahead <= layer.before)


@triton.jit
def _key_span(layer, row, M: tl.constexpr, N: tl.constexpr):
    own = row + layer.keys - layer.queries
    return tl.maximum(own - layer.before, 0) // N * N, tl.minimum(own + M + layer.after, layer.keys)


@triton.jit
def _by_row(table, layer, b, h, rows):
    return tl.load(table + (b * layer.heads + h) * layer.queries + rows, rows < layer.queries, 0.0)


@triton.jit
def _scores(layer, b, h, rows, products):
    scores = products * layer.scale
    if layer.softcap is not None:
        y = scores / layer.softcap
        t = tl.exp(-2 * tl.abs(y))
        near = y + y * y * y * (-1 / 3 + y * y * (2 / 15 - y * y * (17 / 315)))
        scores = layer.softcap * tl.where(tl.abs(y) < 0.125, near, tl.where(y < 0, t - 1, 1 - t) / (1 + t))
    if layer.row_scale is not None:
        scores *= _by_row(layer.row_scale, layer, b, h, rows)
    return scores


@triton.jit
def _pattern(layer, b, h, rows, products, visible):
    # The highest score and the log of the sum stay apart, since their total would round.
    shifted = _scores(layer, b, h, rows, products) - _by_row(layer.highest, layer, b, h, rows)
    return tl.exp(
        tl.where(visible, tl.minimum(shifted, 0.0) - _by_row(layer.log_total, layer, b, h, rows), MASKED)
    )


@triton.jit
def _head_tile(layer, b, h, rows, keys, visible, D: tl.constexpr):
    products = _product(_load_q(layer, b, h, rows, D), tl.trans(_load_k(layer, b, h, keys, D)))
    return _pattern(layer, b, h, rows[:, None], products, visible)


@triton.jit
def _walk_tile(layer, b, rows, keys, D: tl.constexpr):
    visible = _visible(layer, b, rows[:, None], keys[None, :])
    walk = tl.zeros(visible.shape, tl.float32)
    for h in range(layer.heads):
        walk += _head_tile(layer, b, h, rows, keys, visible, D)
    return walk / layer.heads


@triton.jit
def _place(blocks, size: tl.constexpr):
    """A program's outer index, and the start of its block. Only a grid's first axis may be long."""
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * size


@triton.jit
def row_statistics(layer, entropy, mass, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    line, row = _place(tl.cdiv(layer.queries, M), M)
    b, h, rows = line // layer.heads, line % layer.heads, row + tl.arange(0, M)
    q = _load_q(layer, b, h, rows, D)
    highest, total, moment = (
        tl.full([M], MASKED, tl.float32),
        tl.zeros([M], tl.float32),
        tl.zeros([M], tl.float32),
    )
    if layer.sinks is not None:
        highest = tl.maximum(highest, tl.load(layer.sinks + h))
    first, last = _key_span(layer, row, M, N)
    for key in range(first, last, N):
        keys = key + tl.arange(0, N)
        visible = _visible(layer, b, rows[:, None], keys[None, :])
        products = _product(q, tl.trans(_load_k(layer, b, h, keys, D)))
        scores = tl.where(visible, _scores(layer, b, h, rows[:, None], products), MASKED)
        higher = tl.maximum(highest, tl.max(scores, 1))
        fall, shifted = tl.maximum(highest - higher, -200.0), scores - higher[:, None]
        terms = tl.where(visible, tl.exp(shifted), 0.0)
        moment = tl.exp(fall) * (moment + fall * total) + tl.sum(terms * shifted, 1)
        total = tl.exp(fall) * total + tl.sum(terms, 1)
        highest = higher
    whole = tl.maximum(total, TINY)
    if layer.sinks is not None:
        whole += tl.exp(tl.load(layer.sinks + h) - highest)
    at, inside = line * layer.queries + rows, rows < layer.queries
    tl.store(layer.highest + at, highest, inside)
    tl.store(layer.log_total + at, tl.log(whole), inside)
    tl.store(mass + at, total / whole, inside)
    tl.store(entropy + at, (tl.log(whole) * total - moment) / whole, inside)


@triton.jit
def column_sums(layer, chosen, sums, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    line, key = _place(tl.cdiv(layer.keys, N), N)
    b, h, keys = line // layer.heads, line % layer.heads, key + tl.arange(0, N)
    k, total = tl.trans(_load_k(layer, b, h, keys, D)), tl.zeros([N], tl.float32)
    own = key - (layer.keys - layer.queries)
    for row in range(
        tl.maximum(own - layer.after, 0) // M * M, tl.minimum(own + N + layer.before, layer.queries), M
    ):
        rows = row + tl.arange(0, M)
        counts = tl.load(chosen + b * layer.queries + rows, rows < layer.queries, 0.0) != 0
        visible = _visible(layer, b, rows[:, None], keys[None, :]) & counts[:, None]
        total += tl.sum(
            _pattern(layer, b, h, rows[:, None], _product(_load_q(layer, b, h, rows, D), k), visible), 0
        )
    tl.store(sums + line * layer.keys + keys, total, keys < layer.keys)


@triton.jit
def _distances(layer, b, rows, keys, x, x_square, width):
    own, d = rows + layer.keys - layer.queries, tl.arange(0, 32)[None, :]
    products = tl.zeros([rows.shape[0], keys.shape[0]], tl.float32)
    for start in range(0, width, 32):
        left = tl.load(
            x + (b * layer.keys + own[:, None]) * width + start + d,
            (own[:, None] < layer.keys) & (start + d < width),
            0.0,
        )
        right = tl.load(
            x + (b * layer.keys + keys[:, None]) * width + start + d,
            (keys[:, None] < layer.keys) & (start + d < width),
            0.0,
        )
        products += _product(left, tl.trans(right))
    squares = tl.load(x_square + b * layer.keys + own, own < layer.keys, 0.0)[:, None]
    return tl.maximum(
        squares + tl.load(x_square + b * layer.keys + keys, keys < layer.keys, 0.0)[None, :] - 2 * products,
        0.0,
    )


@triton.jit
def _draw(walk, passed, keys, goals, drawn, draws, inside):
    """Note the key at which each row's running sum reaches each goal. A later tile overrules this one."""
    running = passed[:, None] + tl.cumsum(walk, 1)
    last = tl.max(tl.where(walk > 0, keys[None, :], -1), 1)
    for draw in range(draws):
        goal = tl.load(goals + draw, inside, 0.0)
        reached = tl.min(tl.where((running >= goal[:, None]) & (walk > 0), keys[None, :], last[:, None]), 1)
        tl.store(drawn + draw, reached, inside & (goal > passed) & (last >= 0))
    return tl.max(running, 1)


@triton.jit
def walk_sums(
    layer,
    square,
    previous,
    overlap,
    x,
    x_square,
    width,
    spread,
    goals,
    drawn,
    draws,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
):
    b, row = _place(tl.cdiv(layer.queries, M), M)
    rows = row + tl.arange(0, M)
    at, inside = b * layer.queries + rows, rows < layer.queries
    squares, overlaps = tl.zeros([M], tl.float32), tl.zeros([M], tl.float32)
    spreads, passed = tl.zeros([M], tl.float32), tl.zeros([M], tl.float32)
    first, last = _key_span(layer, row, M, N)
    for key in range(first, last, N):
        keys = key + tl.arange(0, N)
        walk = _walk_tile(layer, b, rows, keys, D)
        squares += tl.sum(walk * walk, 1)
        if previous is not None:
            # Sliding and full layers hold different numbers of keys; both end at the newest token.
            theirs = keys + previous.keys - layer.keys
            overlaps += tl.sum(
                walk * _walk_tile(previous, b, rows, tl.where(theirs < 0, previous.keys, theirs), D), 1
            )
        if spread is not None:
            spreads += tl.sum(walk * _distances(layer, b, rows, keys, x, x_square, width), 1)
        if drawn is not None:
            passed = _draw(walk, passed, keys, goals + at * draws, drawn + at * draws, draws, inside)
    if square is not None:
        tl.store(square + at, squares, inside)
        tl.store(overlap + at, overlaps, inside)
    if spread is not None:
        tl.store(spread + at, spreads, inside)


@triton.jit
def message_gain(layer, grams, gain, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, H: tl.constexpr):
    b, row = _place(tl.cdiv(layer.queries, M), M)
    rows, heads, total = row + tl.arange(0, M), tl.arange(0, H), tl.zeros([M], tl.float32)
    first, last = _key_span(layer, row, M, N)
    for key in range(first, last, N):
        keys = key + tl.arange(0, N)
        visible = _visible(layer, b, rows[:, None], keys[None, :])
        patterns, walk, form = (
            tl.zeros([H, M, N], tl.float32),
            tl.zeros([M, N], tl.float32),
            tl.zeros([M, N], tl.float32),
        )
        for h in range(layer.heads):
            tile = _head_tile(layer, b, h, rows, keys, visible, D)
            patterns = tl.where(heads[:, None, None] == h, tile[None], patterns)
            # The Gram matrix is symmetric, so each head meets only itself and those before it.
            at = grams + ((b * layer.keys + keys[None, :]) * layer.heads + h) * layer.heads + heads[:, None]
            line = tl.load(at, (keys[None, :] < layer.keys) & (heads[:, None] <= h), 0.0)
            form += tile * tl.sum(patterns * tl.where(heads[:, None] < h, 2 * line, line)[:, None, :], 0)
            walk += tile
        total += tl.sum(form / tl.maximum(walk, TINY), 1)
    tl.store(gain + b * layer.queries + rows, total / layer.heads, rows < layer.queries)


@triton.jit
def _pair_products(forms, shares, start, C: tl.constexpr):
    pairs = start + tl.arange(0, C)[None, :] + tl.zeros([shares.shape[0], 1], tl.int32)
    first, second = (
        tl.load(forms.first + pairs, pairs < forms.pairs, 0),
        tl.load(forms.second + pairs, pairs < forms.pairs, 0),
    )
    return tl.gather(shares, first, 1) * tl.gather(shares, second, 1)


@triton.jit
def _edge_values(layer, forms, b, rows, keys, visible, D: tl.constexpr, H: tl.constexpr, C: tl.constexpr):
    """For a list of edges: the walk, then the four results of `TransportForms.evaluate`."""
    heads, shares = tl.arange(0, H), tl.zeros([rows.shape[0], H], tl.float32)
    for h in range(layer.heads):
        products = tl.sum(
            _load_q(layer, b, h, rows, D).to(tl.float32) * _load_k(layer, b, h, keys, D).to(tl.float32), 1
        )
        shares = tl.where(
            heads[None, :] == h, _pattern(layer, b, h, rows, products, visible)[:, None], shares
        )
    total = tl.sum(shares, 1)
    shares = (
        shares
        / tl.maximum(total, TINY)[:, None]
        * tl.load(forms.head_norms + heads, heads < layer.heads, 0.0)[None, :]
    )
    size = tl.max(shares, 1)
    shares /= tl.maximum(size, TINY)[:, None]
    trace, deviation, off_diagonal = tl.zeros_like(size), tl.zeros_like(size), tl.zeros_like(size)
    for top in range(0, forms.pairs, C):
        outer, pairs = _pair_products(forms, shares, top, C), top + tl.arange(0, C)[None, :]
        trace += tl.sum(outer * tl.load(forms.trace + pairs, pairs < forms.pairs, 0.0), 1)
        for left in range(top, forms.pairs, C):
            inner, others = _pair_products(forms, shares, left, C), left + tl.arange(0, C)[:, None]
            at, inside = (
                forms.residuals + pairs * forms.pairs + others,
                (pairs < forms.pairs) & (others < forms.pairs),
            )
            deviation += tl.sum(outer * _product(inner, tl.load(at, inside, 0.0)), 1)
            off_diagonal += tl.sum(
                outer * _product(inner, tl.load(at + forms.pairs * forms.pairs, inside, 0.0)), 1
            )
    defined = tl.where(trace > 0, 1.0, 0.0)
    return (
        total / layer.heads,
        defined * tl.sqrt(tl.maximum(deviation, 0.0)) / tl.maximum(trace, TINY),
        defined * trace * size * size / forms.width,
        tl.sqrt(tl.maximum(off_diagonal, 0.0)) * size * size / forms.off_diagonal_scale,
        defined,
    )


@triton.jit
def every_edge(
    layer, forms, chosen, sums, E: tl.constexpr, D: tl.constexpr, H: tl.constexpr, C: tl.constexpr
):
    b, row = _place(layer.queries, 1)
    at = b * layer.queries + row
    if tl.load(chosen + at) != 0:
        rows, parts = row + tl.zeros([E], tl.int32), tl.arange(0, 4)
        totals = tl.zeros([4], tl.float32)
        first, last = _key_span(layer, row, 1, E)
        for key in range(first, last, E):
            keys = key + tl.arange(0, E)
            values = _edge_values(layer, forms, b, rows, keys, _visible(layer, b, rows, keys), D, H, C)
            for part in tl.static_range(4):
                totals += tl.where(parts == part, tl.sum(values[0] * values[part + 1]), 0.0)
        tl.store(sums + at * 4 + parts, totals)


@triton.jit
def drawn_edges(
    layer, forms, drawn, draws, out, E: tl.constexpr, D: tl.constexpr, H: tl.constexpr, C: tl.constexpr
):
    count = layer.queries * draws
    b, start = _place(tl.cdiv(count, E), E)
    edges = start + tl.arange(0, E)
    rows, keys = edges // draws, tl.load(drawn + b * count + edges, edges < count, 0)
    values = _edge_values(layer, forms, b, rows, keys, _visible(layer, b, rows, keys), D, H, C)
    for part in tl.static_range(4):
        tl.store(out + (b * count + edges) * 4 + part, values[part + 1], edges < count)
