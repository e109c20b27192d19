"""How far apart the two ends of an edge are, and each row's attention by that distance.

A `Ruler` gives a tile's distances. Tokens and patches have places, so theirs is a subtraction. A graph's nodes have
none, so their hops come from a search. A pair that has no distance, such as two nodes with no path between them, is
infinitely far apart, and its attention falls in no bin.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.engine.tiles import EdgeTile, Tile
from headwalk.record import upload
from headwalk.record.edge_lists import EdgeList
from headwalk.record.inputs import Patches

# The most pairs of nodes whose hops are held at once, unless the layer lists them as its edges.
HELD_PAIRS = 2**21
_BITS = 64
# In a float32, the exponent starts at this bit, and has this value for the numbers just below 1.
_EXPONENT_SHIFT = 23
_EXPONENT_BELOW_ONE = 126


class Ruler(NamedTuple):
    measure: Callable[[Tile], Float[Tensor, "b r c"]]
    # No finite distance is longer.
    longest: int

    @property
    def bins(self) -> int:
        """How many of the bins 0, 1, 2-3, 4-7 and so on its distances can fall in."""
        return self.longest.bit_length() + 1


def attention_in_bins(
    pattern: Float[Tensor, "b head r c"], distances: Float[Tensor, "b r c"], bins: int
) -> Float[Tensor, "b head r bin"]:
    """Bins that double are the exponents of the distances. One more bin takes the infinite ones, and is left out."""
    exponents = distances.float().view(torch.int32) >> _EXPONENT_SHIFT
    places = exponents.sub_(_EXPONENT_BELOW_ONE).clamp_(0, bins)
    # Neighbouring keys share a bin, so each addition would wait for the one before. They take turns among several sums.
    keys = pattern.shape[3]
    lanes = 1 + math.isqrt(keys) // 2
    turns = torch.arange(keys, device=pattern.device) % lanes
    places = turns.add(places, alpha=lanes)
    sums = pattern.new_zeros(*pattern.shape[:3], (bins + 1) * lanes)
    sums.scatter_add_(3, places[:, None].expand_as(pattern), pattern)
    return sums.unflatten(3, (-1, lanes))[..., :bins, :].sum(-1)


def along_text(queries: Int[Tensor, "batch query"], keys: Int[Tensor, "batch key"], slots: int) -> Ruler:
    """From the tokens' positions."""
    own, others = queries.float(), keys.float()
    return Ruler(lambda tile: (tile.of_rows(own)[:, :, None] - tile.of_keys(others)[:, None]).abs_(), slots)


def across_image(queries: Int[Tensor, "batch query"], keys: Int[Tensor, "batch key"], grid: Patches) -> Ruler:
    """In a straight line between the centres of two patches. A token that the model adds has no place."""

    def places(positions: Tensor) -> Float[Tensor, "batch token 2"]:
        cells = positions[..., None] - len(grid.added)
        return (
            torch.cat([cells // grid.columns, cells % grid.columns], -1).float().where(cells >= 0, torch.nan)
        )

    own, others = places(queries), places(keys)

    def measure(tile: Tile) -> Tensor:
        row, column = tile.of_rows(own)[:, :, None].unbind(-1)
        key_row, key_column = tile.of_keys(others)[:, None].unbind(-1)
        return torch.hypot(row - key_row, column - key_column).nan_to_num_(torch.inf)

    return Ruler(measure, grid.rows + grid.columns)


class Hops:
    """The lengths of the shortest paths in a batch's graphs, ignoring direction. It works on the CPU.

    Only pairs that are neither neighbours nor disconnected need a search. A layer on the graph's edges has none.
    """

    def __init__(self, edges: EdgeList, nodes: Bool[Tensor, "batch slot"]) -> None:
        from scipy import sparse
        from scipy.sparse.csgraph import connected_components

        self._slots = nodes.shape[1]
        self._nodes = nodes.flatten().numpy()
        # The graphs are one matrix, where each node is its own neighbour too. Older SciPy needs 32-bit indices.
        ends = [(edges.inputs * self._slots + end).int().numpy() for end in (edges.receivers, edges.senders)]
        links = sparse.csr_matrix((np.ones(len(edges)), tuple(ends)), shape=(nodes.numel(), nodes.numel()))
        self._links: Any = links + links.T + sparse.identity(nodes.numel(), format="csr")
        self._components = connected_components(self._links, directed=False)[1]

    def between(self, inputs: Tensor, receivers: Tensor, senders: Tensor) -> Float[Tensor, "*shape"]:
        """For slots that broadcast together. It is infinite where there is no path, or where a slot is not a node."""
        pairs = torch.broadcast_tensors(*(inputs * self._slots + end for end in (receivers, senders)))
        starts, stops = (end.cpu().flatten().numpy() for end in pairs)
        hops = np.full(len(starts), np.inf, np.float32)
        is_joined = (self._components[starts] == self._components[stops]) & self._nodes[starts]
        if is_joined.any():
            hops[is_joined] = self._of_joined(starts[is_joined], stops[is_joined])
        return torch.from_numpy(hops).view(pairs[0].shape)

    def _of_joined(self, starts: Int[np.ndarray, "pair"], stops: Int[np.ndarray, "pair"]) -> np.ndarray:
        hops = (starts != stops).astype(np.float32)
        far = np.flatnonzero(np.asarray(self._links[starts, stops]).ravel() == 0)
        searches = starts[far] % self._slots // _BITS
        order = np.argsort(searches, kind="stable")
        for pairs in np.split(far[order], np.flatnonzero(np.diff(searches[order])) + 1):
            hops[pairs] = self._search(starts[pairs], stops[pairs])
        return hops

    def _search(self, starts: Int[np.ndarray, "pair"], stops: Int[np.ndarray, "pair"]) -> np.ndarray:
        """Breadth first, from up to 64 nodes of every graph at once. A node has a bit for each that has reached it."""
        bits = np.uint64(1) << (starts % self._slots % _BITS).astype(np.uint64)
        reached = np.zeros(len(self._nodes), np.uint64)
        reached[starts] = bits
        hops = np.zeros(len(starts), np.float32)
        waiting = np.arange(len(starts))
        while len(waiting):
            reached = np.bitwise_or.reduceat(reached[self._links.indices], self._links.indptr[:-1])
            hops[waiting] += 1
            waiting = waiting[reached[stops[waiting]] & bits[waiting] == 0]
        return hops


def along_edges(hops: Hops, edges: EdgeList) -> Ruler:
    """For a sparse layer, whose edges need not be the graph's."""
    by_pair = hops.between(*edges.pairs.triples)
    longest = int(by_pair.nan_to_num(posinf=0).numpy().max(initial=0))
    by_pair = upload(by_pair, edges.inputs.device)

    def measure(tile: Tile) -> Tensor:
        assert isinstance(tile, EdgeTile)
        return by_pair[edges.pairs.find(*tile.triples)[0], None, None]

    return Ruler(measure, longest)


def among_nodes(hops: Hops, queries: Int[Tensor, "batch query"], slots: int, device: torch.device) -> Ruler:
    """For a dense layer, given its rows' slots on the CPU. A large graph is searched anew for each tile."""
    inputs = torch.arange(len(queries), device="cpu")[:, None, None]
    keys = torch.arange(slots, device="cpu")

    def search(batch: slice, rows: slice) -> Tensor:
        return upload(hops.between(inputs[batch], queries[batch, rows, None], keys), device)

    if queries.numel() * slots > HELD_PAIRS:
        return Ruler(lambda tile: search(tile.batch, tile.rows)[..., tile.keys], slots)
    whole = search(slice(None), slice(None))
    return Ruler(lambda tile: whole[tile.batch, tile.rows, tile.keys], slots)
