"""Learned cross-head routes, a tile at a time."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import dropout

from headwalk.engine.dense import attend, real_values
from headwalk.engine.recompute import by_tiles
from headwalk.engine.tiles import Tile, tiles
from headwalk.geometry.ov import per_head
from headwalk.record import Attention, AttentionCall
from headwalk.record.routes import Routes


def _cost(attention: Attention) -> int:
    # A tile holds H numbers for each entry, but very thin tiles are slow.
    return max(1, attention.shape[1] // 4)


def omega(tile: Tile, routes: Routes) -> Float[Tensor, "b r c receiver source"]:
    heads = len(routes.by_product)
    products = torch.where(tile.allowed, tile.products(), 0).permute(0, 2, 3, 1)
    summed = products @ routes.by_product + routes.by_query[tile.batch, tile.rows, None]
    whole = torch.tanh(summed + routes.by_key[tile.batch, None, tile.keys]).unflatten(-1, (heads, heads))
    return whole * (1 - torch.eye(heads, dtype=whole.dtype, device=whole.device))


def routed_change(
    attention: Attention, v: Float[Tensor, "batch group key d"], routes: Routes, dropout_rate: float = 0.0
) -> Float[Tensor, "batch query head d"]:
    """strength * sum_j A^r_ij sum_s Omega_ij[r, s] v^s_j."""
    heads = attention.shape[1]
    values = (
        per_head(real_values(attention, v).to(attention.dtype), heads, dim=1).transpose(1, 2).contiguous()
    )

    def part(tile: Tile) -> Tensor:
        shares = dropout(tile.pattern, dropout_rate)[..., None] * omega(tile, routes).permute(0, 3, 1, 2, 4)
        batch, _, rows, _, _ = shares.shape
        mixed = shares.reshape(batch, heads * rows, -1) @ values[tile.batch, tile.keys].flatten(1, 2)
        return mixed.view(batch, heads, rows, -1)

    return routes.strength * by_tiles(attention, part, random=dropout_rate > 0, cost=_cost(attention))


def head_results(call: AttentionCall) -> Float[Tensor, "batch query head d"]:
    """The call's z, routes included."""
    z = attend(call.attention, call.v)
    return z if call.routes is None else z + routed_change(call.attention, call.v, call.routes)


def route_moments(
    attention: Attention, routes: Routes
) -> tuple[Float[Tensor, "batch query receiver source"], Float[Tensor, "batch query receiver source"]]:
    """Omega's mean and variance over each row's edges, weighted by the receiver's attention."""
    batch, heads, queries, _ = attention.shape
    mean, variance = routes.by_query.new_zeros(2, batch, queries, heads, heads)
    for tile in tiles(attention, _cost(attention)):
        weight = tile.pattern.permute(0, 2, 3, 1)[..., None]
        weight = weight / weight.sum(2, keepdim=True).clamp(min=torch.finfo(weight.dtype).tiny)
        values = omega(tile, routes)
        centre = (weight * values).sum(2, keepdim=True)
        mean[tile.batch, tile.rows] = centre[:, :, 0]
        variance[tile.batch, tile.rows] = (weight * (values - centre).square()).sum(2)
    return mean, variance
