"""The locality bound: a key's score is at most its ball, plus what the other rows send beyond that radius."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.graphs import hop_distances, neighbours, one_hop_further
from headwalk.engine.reductions import zeros
from headwalk.engine.tiles import EdgeTile, tiles
from headwalk.record import Attention
from headwalk.record.edge_lists import EdgeList, Graph

# The largest radius that Bismuth tries.
NEAR_RADIUS = 3
# Beyond one hop a ball may hold most of its graph, so a sparse layer tries those only on graphs this small.
_SMALL_GRAPH = 1000


def _balls(attention: Attention, graph: Graph) -> list[EdgeList]:
    """The pairs within each radius from 1 on. A layer on the graph's own edges gains nothing from a second."""
    assert graph.edges is not None and attention.edges is not None
    real = attention.visibility.query_real
    balls = [neighbours(graph.edges, real)]
    if balls[0].pairs.find(*attention.edges.pairs.triples)[1].all():
        return balls
    if "balls" not in graph.memo:
        while len(balls) < NEAR_RADIUS:
            balls.append(one_hop_further(balls[-1], balls[0], real.sum(1) <= _SMALL_GRAPH))
        graph.memo["balls"] = balls
    return graph.memo["balls"]


def _sparse_bounds(
    attention: Attention, graph: Graph, rows: Float[Tensor, "batch query 1"]
) -> Float[Tensor, "2 batch key head"]:
    balls = _balls(attention, graph)
    batch, heads, slots, _ = attention.shape
    leaks = zeros(attention, batch, slots, 1 + len(balls), heads)
    for tile in tiles(attention):
        assert isinstance(tile, EdgeTile)
        outside = (~ball.pairs.find(*tile.triples)[1].to(attention.device) for ball in balls)
        beyond = torch.stack([tile.triples[1] != tile.triples[2], *outside], 1)
        tile.add_to_rows(leaks, (beyond[..., None] * tile.pattern[:, None, :, 0, 0])[:, None])
    leaks = leaks.cpu() * rows[..., None]
    spare = rows[..., None] - leaks
    wider = (ball.summed(spare[ball.inputs, ball.senders, r], batch) for r, ball in enumerate(balls, 1))
    best = (leaks.sum(1, keepdim=True) + torch.stack([spare[:, :, 0], *wider], 2)).amin(2)
    return torch.stack([best, best])


def _dense_bounds(
    attention: Attention, graph: Graph, rows: Float[Tensor, "batch query 1"]
) -> Float[Tensor, "2 batch key head"]:
    if "hops" not in graph.memo:
        graph.memo["hops"] = hop_distances(graph)
    hops = graph.memo["hops"].to(attention.device)
    batch, heads, slots, _ = attention.shape
    by_hop = zeros(attention, batch, slots, heads, int(hops.max()) + 1)
    rows = rows.to(attention.device)
    for tile in tiles(attention):
        pattern = tile.pattern.transpose(1, 2)
        mass = torch.zeros_like(tile.of_rows(by_hop)).scatter_add(
            3, tile.of_pairs(hops)[:, :, None].expand_as(pattern), pattern
        )
        tile.add_to_rows(by_hop, mass)
    leaks = (by_hop.sum(-1, keepdim=True) - by_hop.cumsum(-1)).clamp(min=0) * rows[..., None]
    best = near = torch.full_like(leaks[..., 0], torch.inf)
    for radius, leak in enumerate(leaks.unbind(-1)):
        best = torch.minimum(best, leak.sum(1, keepdim=True) + (hops <= radius).to(leak) @ (rows - leak))
        near = best if radius <= NEAR_RADIUS else near
    return torch.stack([best, near]).cpu()


def locality_bounds(
    attention: Attention, graph: Graph, rows: Bool[Tensor, "batch query"]
) -> Float[Tensor, "2 batch head key"]:
    """On the CPU, times the number of chosen rows: for each key at its best radius, and its best to `NEAR_RADIUS`."""
    bounds = _dense_bounds if attention.edges is None else _sparse_bounds
    return bounds(attention, graph, rows[..., None].to(attention.dtype)).mT
