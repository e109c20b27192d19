"""The transport forms over a flat list of edges: the drawn keys of some rows, or all of their keys.

`listed` is an `edge_means.Listed`. A launch takes its rows [low, high), and counts edges from the first of those.
"""

import triton
import triton.language as tl

from headwalk.engine.triton.kernels.common import (
    KEYS,
    ROWS,
    TINY,
    dot,
    find,
    in_band,
    k_at,
    kernel,
    pattern,
    q_at,
    vectors,
)

# The edges in one program of `edge_forms`. Tables of edges are padded to a multiple of it.
EDGES = tl.constexpr(64)
# The first lines of `values` hold the results of `TransportForms.evaluate`, and the next two the walk and the size.
RESULTS, WALK, SIZES = tl.constexpr(5), tl.constexpr(5), tl.constexpr(6)


@triton.jit
def _query(line, queries):
    """The input and the query at a place in the tables of `Bands`."""
    padded = tl.cdiv(queries, ROWS) * ROWS
    return line // padded, (line % padded).to(tl.int32)


@kernel("queries", "keys", "low", "first_block", "draws")
def draw_keys(
    layer, listed, stored, weight, quantiles, drawn, queries, keys, low, first_block, draws,
    DRAWS: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """For each quantile, the key at which the row's running sum of the walk reaches that share of its total."""
    place = low + tl.program_id(0) // tl.cdiv(draws, DRAWS)
    own = tl.program_id(0) % tl.cdiv(draws, DRAWS) * DRAWS + tl.arange(0, DRAWS)
    line, at = tl.load(listed.lines + place), tl.cast(place, tl.int64) * draws + own
    b, row = _query(line, queries)
    goals = tl.load(quantiles + at, own < draws, 0.0) * tl.load(weight + b * queries + row)
    walk = stored + (line - first_block * ROWS) * (tl.cdiv(keys, KEYS) * KEYS)
    first, last = tl.load(layer.first + line), tl.load(layer.last + line)
    reached, final = tl.zeros([DRAWS, N], tl.int32) + keys, tl.zeros([N], tl.int32)
    passed = tl.zeros([1], tl.float32)
    for key in range(first, last + 1, N):
        columns = key + tl.arange(0, N)
        weights = tl.load(walk + columns, columns <= last, 0.0)
        running = passed + tl.cumsum(weights, 0)
        hits = (running[None, :] >= goals[:, None]) & (weights[None, :] > 0)
        reached = tl.minimum(reached, tl.where(hits, columns[None, :], keys))
        final = tl.where(weights > 0, columns, final)
        passed += tl.sum(weights, 0)
    # Rounding may leave a goal just past the end.
    tl.store(drawn + at, tl.minimum(tl.min(reached, 1), tl.max(final, 0)), own < draws)


@kernel("queries", "keys", "low", "high", "draws")
def edge_shares(
    layer, listed, drawn, head_norms, shares, values, queries, keys, low, high, draws,
    SIZE: tl.constexpr, H: tl.constexpr, E: tl.constexpr,
):  # fmt: skip
    """Writes each head's weight over the largest. `values` gets the walk, and that largest as the size."""
    edges, stride = tl.program_id(0) * E + tl.arange(0, E), tl.num_programs(0) * E
    wanted = tl.minimum(tl.load(listed.starts + low) + edges, tl.load(listed.starts + high) - 1)
    place = find(listed.starts, low, high, wanted)
    line, nth = tl.load(listed.lines + place), (wanted - tl.load(listed.starts + place)).to(tl.int32)
    columns = tl.load(layer.first + line) + nth
    if draws > 0:
        columns = tl.load(drawn + place.to(tl.int64) * draws + nth)
    b, rows = _query(line, queries)
    visible = in_band(layer, line, tl.load(layer.key_ids + b * keys + columns))
    heads, mixing = tl.arange(0, H), tl.zeros([E, H], tl.float32)
    for h in range(layer.heads):
        q, k, terms = q_at(layer, b, h, rows), k_at(layer, b, h, columns), tl.zeros([E, 64], tl.float32)
        for start in tl.static_range(0, SIZE, 64):
            d = start + tl.arange(0, 64)
            terms += vectors(q, d, SIZE).to(tl.float32) * vectors(k, d, SIZE).to(tl.float32)
        own = pattern(
            layer, (b * layer.heads + h) * queries + rows, b * keys + columns, tl.sum(terms, 1), visible
        )
        mixing = tl.where(heads[None, :] == h, own[:, None], mixing)
    total = tl.sum(mixing, 1)
    mixing = (
        mixing
        / tl.maximum(total, TINY)[:, None]
        * tl.load(head_norms + heads, heads < layer.heads, 0.0)[None, :]
    )
    size = tl.max(mixing, 1)
    at = shares + heads[None, :] * stride + edges[:, None]
    tl.store(at, mixing / tl.maximum(size, TINY)[:, None], heads[None, :] < layer.heads)
    tl.store(values + WALK * stride + edges, total / layer.heads)
    tl.store(values + SIZES * stride + edges, size)


@triton.jit
def _pair_products(forms, shares, stride, pairs):
    """`[edge, pair]`. Past the last pair it repeats the first, which the forms then give no weight."""
    first = tl.load(forms.first + pairs, pairs < forms.pairs, 0) * stride
    second = tl.load(forms.second + pairs, pairs < forms.pairs, 0) * stride
    return tl.load(shares[:, None] + first[None, :]) * tl.load(shares[:, None] + second[None, :])


@kernel()
def edge_forms(forms, shares, values, OUTER: tl.constexpr, INNER: tl.constexpr):
    """Writes the results of `TransportForms.evaluate` as the first lines of `values`."""
    edges, stride = tl.program_id(0) * EDGES + tl.arange(0, EDGES), tl.num_programs(0) * EDGES
    trace = tl.zeros([EDGES], tl.float32)
    deviation, off_diagonal = tl.zeros([EDGES], tl.float32), tl.zeros([EDGES], tl.float32)
    for top in range(0, forms.pairs, OUTER):
        pairs = top + tl.arange(0, OUTER)
        one, two = tl.zeros([EDGES, OUTER], tl.float32), tl.zeros([EDGES, OUTER], tl.float32)
        # The forms are upper triangles.
        for left in range(top, forms.pairs, INNER):
            others = left + tl.arange(0, INNER)
            inner = _pair_products(forms, shares + edges, stride, others)
            at = forms.residuals + (pairs[None, :] * forms.pairs + others[:, None])
            inside = (pairs[None, :] < forms.pairs) & (others[:, None] < forms.pairs)
            one = dot(inner, tl.load(at, inside, 0.0), one)
            two = dot(inner, tl.load(at + forms.pairs * forms.pairs, inside, 0.0), two)
        outer = _pair_products(forms, shares + edges, stride, pairs)
        trace += tl.sum(outer * tl.load(forms.trace + pairs, pairs < forms.pairs, 0.0)[None, :], 1)
        deviation += tl.sum(outer * one, 1)
        off_diagonal += tl.sum(outer * two, 1)
    size, defined, at = (
        tl.load(values + SIZES * stride + edges),
        tl.where(trace > 0, 1.0, 0.0),
        values + edges,
    )
    tl.store(at, defined * tl.sqrt(tl.maximum(deviation, 0.0)) / tl.maximum(trace, TINY))
    tl.store(at + stride, defined * trace * size * size / forms.width)
    tl.store(at + 2 * stride, tl.sqrt(tl.maximum(off_diagonal, 0.0)) * size * size / forms.off_diagonal_scale)
    tl.store(at + 3 * stride, defined)
    total, fourth = tl.zeros([EDGES], tl.float32), tl.zeros([EDGES], tl.float32)
    for group in range(forms.groups):
        own = tl.zeros([EDGES], tl.float32)
        for head in range(forms.group_size):
            share = tl.load(shares + (group * forms.group_size + head) * stride + edges)
            own += share * share
        total, fourth = total + own, fourth + own * own
    chance = 1.0 / forms.input_width + fourth / tl.maximum(total * total * forms.d_head, TINY)
    tl.store(at + 4 * stride, defined * tl.sqrt(chance))


@kernel("stride", "queries", "low", "draws")
def edge_totals(listed, values, weight, sums, variances, stride, queries, low, draws, E: tl.constexpr):
    """One row's weighted sums or, from draws, their estimates and the variances of those."""
    place, origin, parts = low + tl.program_id(0), tl.load(listed.starts + low), tl.arange(0, 8)
    first = (tl.load(listed.starts + place) - origin).to(tl.int32)
    end = (tl.load(listed.starts + place + 1) - origin).to(tl.int32)
    b, row = _query(tl.load(listed.lines + place), queries)
    # Triton needs a power of two. The spare lines repeat the last, and are not stored.
    lines, terms = values + tl.minimum(parts, RESULTS - 1)[:, None] * stride, tl.zeros([8, E], tl.float32)
    for start in range(first, end, E):
        edges = (start + tl.arange(0, E))[None, :]
        walk = tl.load(values + WALK * stride + edges, edges < end, 0.0)
        terms += tl.load(lines + edges, edges < end, 0.0) * tl.where(draws > 0, 1.0, walk)
    total, at = tl.sum(terms, 1), (b * queries + row) * RESULTS + parts
    if draws > 0:
        count, mass = (end - first).to(tl.float32), tl.load(weight + b * queries + row)
        mean, squares = total / count, tl.zeros([8, E], tl.float32)
        for start in range(first, end, E):
            edges = (start + tl.arange(0, E))[None, :]
            gaps = tl.where(edges < end, tl.load(lines + edges, edges < end, 0.0) - mean[:, None], 0.0)
            squares += gaps * gaps
        tl.store(variances + at, tl.sum(squares, 1) / (count * (count - 1)) * mass * mass, parts < RESULTS)
        total = mean * mass
    tl.store(sums + at, total, parts < RESULTS)
