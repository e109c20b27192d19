"""Neighbours, hop distances and orbits of a batch's input graphs."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.errors import NotApplicableError
from headwalk.record.edge_lists import EdgeList, Graph

# Encodings that are equal in exact arithmetic, such as random-walk returns, differ in their last digits.
_LABEL_DIGITS = 5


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
