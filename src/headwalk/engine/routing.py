"""Learned cross-head routes, a tile at a time."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import dropout, pad

from headwalk.engine.attending import attend, by_tiles, real_values
from headwalk.engine.sparse import edge_weights, gathered, sent_values
from headwalk.engine.tiles import EdgeTile, Tile, tiles
from headwalk.record import Attention, AttentionCall
from headwalk.record.call import EdgeRoutes, Routes
from headwalk.transport.ov import per_head
from headwalk.transport.precision import above_zero
from headwalk.transport.products import inner_products


def _cost(attention: Attention) -> int:
    # A tile holds H numbers for each entry, but very thin tiles are slow.
    return max(1, attention.shape[1] // 4)


def _logits(tile: Tile, routes: Routes) -> Float[Tensor, "b r receiver source c"]:
    """Omega before its tanh. It is H times as large as its tile, so it is made in the layout in which it is used."""
    heads = len(routes.by_product)
    # tanh(0) is 0, so the diagonal is zeroed in the small tables.
    off_diagonal = 1 - torch.eye(heads, dtype=routes.by_key.dtype, device=routes.by_key.device).view(-1, 1)
    products = torch.where(tile.allowed, tile.products(), 0).transpose(1, 2)
    batch, rows, _, keys = products.shape
    # A row's own term is the weight of a constant 1.
    inputs = pad(products, (0, 0, 0, 1), value=1)
    by_query = routes.by_query[tile.batch, tile.rows, :, None]
    weights = torch.cat([routes.by_product.T.expand(batch, rows, -1, -1), by_query], 3) * off_diagonal
    by_key = routes.by_key[tile.batch, None, tile.keys].mT.contiguous() * off_diagonal
    return (weights @ inputs).add_(by_key).view(batch, rows, heads, heads, keys)


def omega(tile: Tile, routes: Routes) -> Float[Tensor, "b r c receiver source"]:
    return _logits(tile, routes).tanh().movedim(-1, 2)


def routed_change(
    call: AttentionCall, routes: Routes | EdgeRoutes, dropout_rate: float = 0.0
) -> Float[Tensor, "batch query head d"]:
    """strength * sum_j A^r_ij sum_s Omega_ij[r, s] v^s_j."""
    attention, v = call.attention, call.v
    if isinstance(routes, EdgeRoutes):
        assert attention.edges is not None
        # Weighting Omega first saves a pass over the values, which are wider.
        weight = routes.strength * dropout(edge_weights(attention).pattern, dropout_rate)
        routed = (weight[..., None] * routes.omega) @ sent_values(attention, v, call.edge_values)
        return attention.edges.summed(routed, attention.shape[0])
    heads = attention.shape[1]
    values = per_head(real_values(attention, v).to(attention.dtype), heads, dim=1)
    values = values.permute(0, 3, 1, 2).contiguous()

    def part(tile: Tile) -> Tensor:
        pattern = dropout(tile.pattern, dropout_rate).transpose(1, 2)[..., None, :]
        # Half of tanh, to within z's own rounding. On some CPUs this is several times as fast.
        shares = _logits(tile, routes).mul_(2).sigmoid_()
        # A gradient needs the sigmoid's result.
        shares = (shares - 0.5) * pattern if torch.is_grad_enabled() else shares.sub_(0.5).mul_(pattern)
        batch, rows = shares.shape[:2]
        sent = values[tile.batch, ..., tile.keys].flatten(2)
        mixed = inner_products(shares.reshape(batch, rows * heads, -1), sent)
        return mixed.view(batch, rows, heads, -1).transpose(1, 2)

    return (2 * routes.strength) * by_tiles(
        attention, part, v.shape[3], random=dropout_rate > 0, cost=_cost(attention)
    )


def head_results(call: AttentionCall) -> Float[Tensor, "batch query head d"]:
    """The call's z, routes included."""
    z = attend(call.attention, call.v)
    if call.edge_values is not None:
        z = z + gathered(call.attention, edge_weights(call.attention).pattern, call.edge_values)
    return z if call.routes is None else z + routed_change(call, call.routes)


class RowMoments(NamedTuple):
    """Omega's mean and variance over each row's edges, weighted by the receiver's attention."""

    mean: Float[Tensor, "batch query receiver source"]
    variance: Float[Tensor, "batch query receiver source"]
    # The row's total attention, which a sink logit or an edit can take below 1.
    mass: Float[Tensor, "batch query receiver 1"]


def route_moments(attention: Attention, routes: Routes | EdgeRoutes) -> RowMoments:
    batch, heads, queries, _ = attention.shape
    if isinstance(routes, EdgeRoutes):
        edges = attention.edges
        weight = edge_weights(attention).pattern[..., None]
        assert edges is not None
        mass = edges.summed(weight, batch)
        weight = weight / above_zero(mass[edges.inputs, edges.receivers])
        mean = edges.summed(weight * routes.omega, batch)
        squares = (routes.omega - mean[edges.inputs, edges.receivers]).square()
        return RowMoments(mean, edges.summed(weight * squares, batch), mass)
    mean, variance = routes.by_query.new_zeros(2, batch, queries, heads, heads)
    mass = mean.new_zeros(batch, queries, heads, 1)
    for tile in tiles(attention, _cost(attention)):
        weight = tile.pattern.permute(0, 2, 3, 1)[..., None]
        mass[tile.batch, tile.rows] = total = weight.sum(2)
        weight = weight / above_zero(total[:, :, None])
        values = omega(tile, routes)
        centre = (weight * values).sum(2, keepdim=True)
        mean[tile.batch, tile.rows] = centre[:, :, 0]
        variance[tile.batch, tile.rows] = (weight * (values - centre).square()).sum(2)
    return RowMoments(mean, variance, mass)


def route_of(tile: Tile, column: int, routes: Routes | EdgeRoutes) -> Float[Tensor, "receiver source"]:
    """Omega for one key of a tile of one row. Parallel edges count by the receiver's attention."""
    if isinstance(routes, Routes):
        return omega(tile, routes)[0, 0, column]
    edges = tile.attention.edges
    assert edges is not None and isinstance(tile, EdgeTile)
    parallel = edges.pairs.of_edge == edges.pairs.find(*tile.triples)[0]
    return (
        edge_weights(tile.attention).log_pattern[parallel].softmax(0)[..., None] * routes.omega[parallel]
    ).sum(0)
