"""What the structure of an input graph allows a layer's attention to do.

Neighbours, hop distances and orbits describe the graph itself. The locality bound then says that a key's score is at
most the size of its ball of some radius, plus what the other rows send beyond that radius.
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.engine.reductions import zeros
from headwalk.engine.tiles import EdgeTile, tiles
from headwalk.errors import NotApplicableError
from headwalk.record import Attention
from headwalk.record.edge_lists import EdgeList, Graph

# Encodings that are equal in exact arithmetic, such as random-walk returns, differ in their last digits.
_LABEL_DIGITS = 5
# The largest radius that Bismuth tries.
NEAR_RADIUS = 3
# Beyond one hop a ball may hold most of its graph, so a sparse layer tries those only on graphs this small.
_SMALL_GRAPH = 1000


def neighbours(edges: EdgeList, real: Bool[Tensor, "batch slot"]) -> EdgeList:
    """The pairs within one hop, in either direction. Each node is paired with itself too."""
    inputs, slots = real.nonzero().T
    ends = (
        (edges.inputs, edges.inputs, inputs),
        (edges.receivers, edges.senders, slots),
        (edges.senders, edges.receivers, slots),
    )
    inputs, receivers, senders = (torch.cat(parts) for parts in ends)
    return EdgeList(*EdgeList(inputs, receivers, senders, edges.slots).pairs.triples, edges.slots)


def degrees(edges: EdgeList, real: Bool[Tensor, "batch slot"]) -> Int[Tensor, "batch slot"]:
    """How many other nodes each is joined to, in either direction."""
    return neighbours(edges, real).degrees(len(real)) - real.long()


def one_hop_further(ball: EdgeList, near: EdgeList, growing: Bool[Tensor, "batch"]) -> EdgeList:
    """The pairs of `ball` and, in the graphs that are `growing`, those one hop further apart."""
    from scipy import sparse

    slots = ball.slots
    size = len(growing) * ball.slots

    def matrix(pairs: EdgeList, kept: Bool[Tensor, "pair"]) -> Any:
        ends = tuple((pairs.inputs * slots + end)[kept].numpy() for end in (pairs.receivers, pairs.senders))
        return sparse.csr_array((np.ones(len(ends[0]), dtype=bool), ends), shape=(size, size))

    further = matrix(ball, growing[ball.inputs]) @ matrix(near, growing[near.inputs])
    rows, columns = (
        torch.from_numpy(end).long() for end in (further + matrix(ball, ~growing[ball.inputs])).nonzero()
    )
    return EdgeList(rows // slots, rows % slots, columns % slots, slots)


def hop_distances(graph: Graph) -> Int[Tensor, "batch slot slot"]:
    """Ignoring direction. Nodes with no path between them are one hop further apart than any others."""
    from scipy import sparse
    from scipy.sparse.csgraph import shortest_path

    edges = graph.edges
    assert edges is not None
    hops = np.empty((len(graph.node_labels), edges.slots, edges.slots), dtype=np.float32)
    for row in range(len(hops)):
        # Older SciPy searches only with 32-bit indices.
        ends = tuple(end[edges.inputs == row].int().numpy() for end in (edges.receivers, edges.senders))
        hops[row] = shortest_path(
            sparse.csr_array((np.ones(len(ends[0])), ends), shape=hops.shape[1:]),
            directed=False,
            unweighted=True,
        )
    return torch.from_numpy(np.nan_to_num(hops, posinf=hops[np.isfinite(hops)].max() + 1)).long()


def _colours(labels: Tensor) -> list[int]:
    if not labels.numel():
        return [0] * len(labels)
    return torch.unique(labels.round(decimals=_LABEL_DIGITS) + 0, dim=0, return_inverse=True)[1].tolist()


def orbits(graph: Graph, real: Bool[Tensor, "batch slot"]) -> Int[Tensor, "batch slot"]:
    """For each node, the first slot of its orbit under the automorphisms that keep every label."""
    try:
        import igraph
    except ImportError:
        raise NotApplicableError("the orbit bound needs igraph: pip install igraph") from None
    edges = graph.edges
    first = torch.arange(real.shape[1], device="cpu").repeat(len(real), 1)
    assert edges is not None and graph.edge_labels is not None
    for row, count in enumerate(real.sum(1).tolist()):
        own = edges.inputs == row
        # The search takes neither edge labels nor parallel edges, so each edge becomes a node.
        links = [
            link
            for n, (a, b) in enumerate(
                zip(edges.senders[own].tolist(), edges.receivers[own].tolist(), strict=True), count
            )
            for link in ((a, n), (n, b))
        ]
        colours = _colours(graph.node_labels[row, :count]) + [
            count + colour for colour in _colours(graph.edge_labels[own])
        ]
        generators = igraph.Graph(len(colours), links, directed=True).automorphism_group(color=colours)
        moves = [(node, image) for generator in generators for node, image in enumerate(generator[:count])]
        for orbit in igraph.Graph(count, moves).connected_components():
            first[row, orbit] = min(orbit)
    return first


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
            3, hops[tile.batch, tile.rows, None, tile.keys].expand_as(pattern), pattern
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
