"""How a metric would change, to first order after the head, if one edge or one set of keys were knocked out.

With g the metric's gradient at z, everything follows from each edge's gain <g_i, v_j>. Without some keys, a row's
<g_i, z_i> is the softmax of its other scores times their gains, which stays right however little attention they had.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.linalg import vecdot

from headwalk.engine.attending import real_values
from headwalk.engine.reductions import zeros
from headwalk.engine.sparse import edge_weights, grouped_log_softmax, is_scored, sent_values
from headwalk.engine.tiles import Tile, tiles, top_columns
from headwalk.record import Attention
from headwalk.record.key_sets import KeySet, keys_in_tile

Gradient = Float[Tensor, "batch query head d"]


class SpanKnockout(NamedTuple):
    keys: KeySet
    # The rows that knocking those keys out would change.
    rows: Bool[Tensor, "batch row_head query"]

    def keys_in(self, tile: Tile) -> Bool[Tensor, "b 1 _r c"]:
        return keys_in_tile(self.keys, tile.batch, tile.rows, tile.keys, tile.attention.device)


class Largest(NamedTuple):
    """Each input's edges with the largest effects. An effect of 0 is no edge."""

    effects: Float[Tensor, "batch n"]
    # Each edge's head, query and key.
    places: Int[Tensor, "batch n 3"]

    def top(self, count: int) -> "Largest":
        order = self.effects.abs().topk(min(count, self.effects.shape[1])).indices
        return Largest(
            self.effects.gather(1, order), self.places.gather(1, order[..., None].expand(-1, -1, 3))
        )


class _Rest(NamedTuple):
    """A softmax over some of each row's keys, and over a learned sink if there is one."""

    # Among the keys alone, whose part of the whole is `share`.
    weights: Float[Tensor, "b head r c"]
    share: Float[Tensor, "b head r 1"]
    log_total: Float[Tensor, "b head r 1"]
    gain: Float[Tensor, "b head r 1"]
    has_keys: Bool[Tensor, "b head r 1"]


def _rest(scores: Tensor, gains: Tensor, sinks: Tensor | None) -> _Rest:
    weights = scores.softmax(-1)
    highest = scores.amax(-1, keepdim=True)
    of_keys = highest - weights.amax(-1, keepdim=True).log()
    log_total = of_keys if sinks is None else torch.logaddexp(of_keys, sinks.to(scores)[:, None, None])
    share = (of_keys - log_total).exp()
    return _Rest(weights, share, log_total, share * vecdot(weights, gains)[..., None], is_scored(highest))


def _renormalised(tile: Tile, gains: Tensor, spans: Sequence[SpanKnockout]) -> tuple[Tensor, list[Tensor]]:
    """Each edge's effect, and for each span each row's. It overwrites `gains` and the tile's scores."""
    sinks = tile.attention.sink_logits
    scores = tile.scores
    lowest = torch.finfo(tile.attention.dtype).min
    if tile.attention.dropped:
        gains.masked_fill_(~tile.kept, 0)
    without = [_rest(scores.masked_fill(span.keys_in(tile), lowest), gains, sinks).gain for span in spans]
    top = top_columns(scores)[..., None]
    top_score, top_gain = scores.gather(3, top), gains.gather(3, top)
    rest = _rest(scores.scatter_(3, top, lowest), gains, sinks)
    top_weight, others = torch.sigmoid(top_score - rest.log_total), torch.sigmoid(rest.log_total - top_score)
    whole = top_weight * top_gain + others * rest.gain
    # A / (1 - A) times (whole - gain). Every key but the top one has A of at most a half.
    ratios = rest.weights.div_(rest.weights - 1 / (others * rest.share * rest.has_keys))
    effects = (
        gains.sub_(whole).mul_(ratios).scatter_(3, top, top_weight * (rest.gain - top_gain) * rest.has_keys)
    )
    return effects, [(gain - whole)[..., 0] for gain in without]


def _dropped(tile: Tile, gains: Tensor, spans: Sequence[SpanKnockout]) -> tuple[Tensor, list[Tensor]]:
    effects = gains.mul_(tile.pattern).neg_()
    return effects, [
        torch.einsum("bhrc,bhrc->bhr", effects, span.keys_in(tile).to(effects)) for span in spans
    ]


def _largest_in(tile: Tile, effects: Float[Tensor, "b head r c"], count: int) -> Largest:
    """The largest edges lie in the rows with the largest edges, so only those rows are sorted."""
    by_row = effects.flatten(1, 2)
    _, _, rows, keys = effects.shape
    sizes = torch.maximum(by_row.amax(-1), -by_row.amin(-1))
    best = sizes.topk(min(count, sizes.shape[1])).indices
    among = by_row.gather(1, best[..., None].expand(-1, -1, keys)).flatten(1)
    order = among.abs().topk(min(count, among.shape[1])).indices
    row = best.gather(1, order // keys)
    places = row // rows, row % rows + tile.rows.start, order % keys + tile.keys.start
    return Largest(among.gather(1, order), torch.stack(places, -1))


def dense_knockouts(
    attention: Attention,
    v: Float[Tensor, "batch group key d"],
    g: Gradient,
    rows: Bool[Tensor, "batch query"],
    renormalises: bool,
    spans: Sequence[SpanKnockout],
    count: int,
) -> tuple[Largest, Float[Tensor, "batch head span"]]:
    """`g` is zero in every row that is not chosen, and `rows`, on the CPU, holds those that any head has."""
    batch, heads, _, _ = attention.shape
    values = real_values(attention, v).to(attention.dtype)
    g = g.to(attention.dtype).transpose(1, 2)
    largest = Largest(zeros(attention, batch, count), zeros(attention, batch, count, 3).long())
    of_spans = zeros(attention, batch, heads, len(spans))
    for tile in tiles(attention):
        if not tile.of_rows(rows).any():
            continue
        own = g[tile.batch, :, tile.rows]
        sent = values[tile.batch, :, tile.keys]
        gains = (own.reshape(*sent.shape[:2], -1, own.shape[3]) @ sent.mT).view(*own.shape[:3], -1)
        effects, by_row = (_renormalised if renormalises else _dropped)(tile, gains, spans)
        for index, (span, changes) in enumerate(zip(spans, by_row, strict=True)):
            of_spans[tile.batch, :, index] += changes.where(span.rows[tile.batch, :, tile.rows], 0).sum(-1)
        found = _largest_in(tile, effects, count)
        both = Largest(
            *(torch.cat([old[tile.batch], new], 1) for old, new in zip(largest, found, strict=True))
        )
        largest.effects[tile.batch], largest.places[tile.batch] = both.top(count)
    return largest, of_spans


def sparse_knockouts(
    attention: Attention,
    v: Float[Tensor, "batch head key d"],
    edge_values: Float[Tensor, "edge head d"] | None,
    g: Gradient,
    renormalises: bool,
    spans: Sequence[SpanKnockout],
    count: int,
) -> tuple[Largest, Float[Tensor, "batch head span"]]:
    """Parallel edges go together, as they do under a knockout."""
    edges = attention.edges
    weights = edge_weights(attention)
    batch, heads, slots, _ = attention.shape
    assert edges is not None
    inputs, receivers, senders = edges.pairs.triples
    of_edge = edges.pairs.of_edge
    gains = vecdot(
        g[edges.inputs, edges.receivers].to(attention.dtype), sent_values(attention, v, edge_values)
    )
    gains = gains * weights.kept
    lowest = torch.finfo(attention.dtype).min
    shares = weights.log_pattern.exp() * weights.allowed if renormalises else weights.pattern
    whole = edges.summed(shares * gains, batch)

    def change(removed: Bool[Tensor, "edge #head"]) -> Float[Tensor, "batch query head"]:
        if not renormalises:
            return -edges.summed(shares * gains * removed, batch)
        left = weights.allowed & ~removed
        row = edges.inputs * slots + edges.receivers
        rest = (
            grouped_log_softmax(weights.log_pattern.where(left, lowest), row, batch * slots)[0].exp() * left
        )
        return (edges.summed(rest * gains, batch) - whole) * (edges.summed(rest, batch) > 0)

    mass, carried = (
        zeros(attention, len(inputs), heads).index_add(0, of_edge, t) for t in (shares, shares * gains)
    )
    effects = -carried
    if renormalises:
        # No row has two such edges, even with rounding.
        is_top = mass > 0.6
        of_others = (mass * whole[inputs, receivers] - carried) / (1 - mass)
        effects = torch.where(is_top, change(is_top[of_edge])[inputs, receivers], of_others)
    of_spans = zeros(attention, batch, heads, len(spans))
    for index, span in enumerate(spans):
        assert isinstance(span.keys, Tensor)
        changes = change(span.keys[edges.inputs, edges.senders, None])
        of_spans[..., index] = changes.mT.where(span.rows, 0).sum(-1)
    return _largest_pairs(effects, inputs, receivers, senders, batch, count), of_spans


def _largest_pairs(
    effects: Float[Tensor, "pair head"],
    inputs: Tensor,
    receivers: Tensor,
    senders: Tensor,
    batch: int,
    count: int,
) -> Largest:
    heads = effects.shape[1]
    flat = effects.flatten()
    order = flat.abs().argsort(descending=True, stable=True)
    order = order[inputs[order // heads].argsort(stable=True)]
    owners = inputs[order // heads]
    ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(owners, owners)
    order = order[ranks < count]
    at = (owners[ranks < count], ranks[ranks < count])
    places = torch.stack([order % heads, receivers[order // heads], senders[order // heads]], -1)
    return Largest(
        flat.new_zeros(batch, count).index_put(at, flat[order]),
        places.new_zeros(batch, count, 3).index_put(at, places),
    )
