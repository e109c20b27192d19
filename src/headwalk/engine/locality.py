"""The locality bound: a key's score is at most its ball, plus what the other rows send beyond that radius."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.graphs import hop_distances
from headwalk.engine.reductions import zeros
from headwalk.engine.tiles import EdgeTile, tiles
from headwalk.record import Attention
from headwalk.record.edges import EdgeList, Graph


def _neighbours(edges: EdgeList, real: Bool[Tensor, "batch slot"]) -> EdgeList:
    """The pairs within one hop, in either direction."""
    inputs, slots = real.nonzero().T
    ends = (
        (edges.inputs, edges.inputs, inputs),
        (edges.receivers, edges.senders, slots),
        (edges.senders, edges.receivers, slots),
    )
    inputs, receivers, senders = (torch.cat(parts) for parts in ends)
    return EdgeList(*EdgeList(inputs, receivers, senders, edges.slots).pairs.triples, edges.slots)


def _sparse(
    attention: Attention, graph: Graph, rows: Float[Tensor, "batch query 1"]
) -> Float[Tensor, "batch key head"]:
    """Radii 0 and 1, which are all that a layer on the graph's own edges can use."""
    assert graph.edges is not None
    near, (batch, heads, slots, _) = (
        _neighbours(graph.edges, attention.visibility.query_real),
        attention.shape,
    )
    leaks = zeros(attention, batch, slots, 2, heads)
    for tile in tiles(attention):
        assert isinstance(tile, EdgeTile)
        beyond = torch.stack(
            [tile.triples[1] != tile.triples[2], ~near.pairs.find(*tile.triples)[1].to(attention.device)], 1
        )
        tile.add_to_rows(leaks, (beyond[..., None] * tile.pattern[:, None, :, 0, 0])[:, None])
    leaks = leaks.cpu() * rows[..., None]
    spare = rows[..., None] - leaks
    in_ball = torch.stack([spare[:, :, 0], near.summed(spare[near.inputs, near.senders, 1], batch)], 2)
    return (leaks.sum(1, keepdim=True) + in_ball).amin(2)


def _dense(
    attention: Attention, graph: Graph, rows: Float[Tensor, "batch query 1"]
) -> Float[Tensor, "batch key head"]:
    if "hops" not in graph.memo:
        graph.memo["hops"] = hop_distances(graph)
    hops, (batch, heads, slots, _) = graph.memo["hops"].to(attention.device), attention.shape
    by_hop, rows = zeros(attention, batch, slots, heads, int(hops.max()) + 1), rows.to(attention.device)
    for tile in tiles(attention):
        pattern = tile.pattern.transpose(1, 2)
        mass = torch.zeros_like(tile.of_rows(by_hop)).scatter_add(
            3, tile.of_pairs(hops)[:, :, None].expand_as(pattern), pattern
        )
        tile.add_to_rows(by_hop, mass)
    leaks = (by_hop.sum(-1, keepdim=True) - by_hop.cumsum(-1)).clamp(min=0) * rows[..., None]
    best = torch.full_like(leaks[..., 0], torch.inf)
    for radius, leak in enumerate(leaks.unbind(-1)):
        best = torch.minimum(best, leak.sum(1, keepdim=True) + (hops <= radius).to(leak) @ (rows - leak))
    return best.cpu()


def locality_bounds(
    attention: Attention, graph: Graph, rows: Bool[Tensor, "batch query"]
) -> Float[Tensor, "batch head key"]:
    """On the CPU, for each key at its best radius, times the number of chosen rows."""
    return (_dense if attention.edges is None else _sparse)(
        attention, graph, rows[..., None].to(attention.dtype)
    ).mT
