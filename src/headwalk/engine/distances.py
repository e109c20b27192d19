"""How far apart the two ends of an edge are, and each row's attention by that distance.

A `Ruler` reads a tile. On text the keys are in order, so a bin of distance is a run of them on each side of the query.
Patches and nodes have no such order, so each pair's distance is worked out: from their places, or by a search of the
graph. A pair that has none, such as two nodes with no path between them, is infinitely far apart and is not counted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.row_parts import keys_before, sums_from
from headwalk.engine.tiles import EdgeTile, Tile
from headwalk.record import AttentionCall, upload
from headwalk.record.edge_lists import EdgeList
from headwalk.record.inputs import Patches

# The most pairs of nodes whose hops are held at once, unless the layer lists them as its edges.
HELD_PAIRS = 2**21
# A search starts from as many nodes as a word has bits.
_BITS = 64


class Ruler(NamedTuple):
    """`read` takes a tile and its pattern. For each row it gives some moments, and then the attention in each bin.

    The moments are the attention times its distance, and the attention. Text has both again without the first token.
    """

    read: Callable[[Tile, Tensor], Float[Tensor, "b head r part"]]
    moments: int
    # How many of the bins 0, 1, 2-3, 4-7 and so on a distance can fall in.
    bins: int


def _weighted(
    pattern: Float[Tensor, "b head r c"], table: Float[Tensor, "b r c"]
) -> Float[Tensor, "b head r 1"]:
    return (table[:, :, None] @ pattern.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def along_text(call: AttentionCall) -> Ruler:
    attention = call.attention
    bins = call.tokens.slots.bit_length() + 1
    queries, keys = (upload(table, attention.device) for table in (call.query_positions, call.key_positions))
    # Where the bins begin, from the furthest behind the query to the furthest ahead that the mask allows.
    reaches = 2 ** torch.arange(bins, device=attention.device)
    ahead = reaches[:1] if attention.visibility.after == 0 else reaches
    bounds = queries[..., None] + torch.cat([1 - reaches.flip(0), ahead])
    # One more cut, at position 1, gives the attention without the first token.
    cuts = keys_before(call.key_positions, pad(bounds, (1, 0), value=1))
    own, others = queries.to(attention.dtype), keys.to(attention.dtype)

    def read(tile: Tile, pattern: Tensor) -> Tensor:
        position, key_positions = tile.of_rows(own)[..., None], tile.of_keys(others)[:, None]
        # Subtracting the first token afterwards would lose the digits of whatever a strong sink leaves.
        later_moment = _weighted(pattern, (position - key_positions).abs_().mul_(key_positions.sign()))
        is_first, column = (key_positions[:, None] == 0).max(3, keepdim=True)
        first = pattern.gather(3, column.expand(*pattern.shape[:3], 1)) * is_first
        moment = later_moment + first * position[:, None]
        later, from_bound = sums_from(tile, pattern, cuts).tensor_split([1], 3)
        runs = from_bound.diff().neg_().clamp_(min=0)
        by_bin = runs[..., :bins].flip(3)
        by_bin[..., 1 : len(ahead)] += runs[..., bins:]
        return torch.cat([moment, from_bound[..., :1], later_moment, later, by_bin], 3)

    return Ruler(read, 4, bins)


def _by_pair(measure: Callable[[Tile], Float[Tensor, "b r c"]], longest: int) -> Ruler:
    bins = longest.bit_length() + 1

    def read(tile: Tile, pattern: Tensor) -> Tensor:
        distances = measure(tile)
        # One more bin takes the pairs that have no distance.
        places = torch.bucketize(distances, 2.0 ** torch.arange(bins, device=pattern.device), right=True)
        by_bin = pattern.new_zeros(*pattern.shape[:3], bins + 1)
        by_bin = by_bin.scatter_add_(3, places[:, None].expand_as(pattern), pattern)[..., :bins]
        moment = _weighted(pattern, distances.to(pattern.dtype).nan_to_num(posinf=0))
        return torch.cat([moment, by_bin.sum(3, keepdim=True), by_bin], 3)

    return Ruler(read, 2, bins)


def across_image(call: AttentionCall, grid: Patches) -> Ruler:
    """In a straight line between the centres of two patches. A token that the model adds has no place."""

    def places(positions: Tensor) -> Float[Tensor, "batch token 2"]:
        cells = positions[..., None] - len(grid.added)
        row_and_column = torch.cat([cells // grid.columns, cells % grid.columns], -1)
        return upload(row_and_column.float().where(cells >= 0, torch.nan), call.v.device)

    own, others = places(call.query_positions), places(call.key_positions)

    def measure(tile: Tile) -> Tensor:
        row, column = tile.of_rows(own)[:, :, None].unbind(-1)
        key_row, key_column = tile.of_keys(others)[:, None].unbind(-1)
        return torch.hypot(row - key_row, column - key_column).nan_to_num_(torch.inf)

    return _by_pair(measure, grid.rows + grid.columns)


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
    of_pairs = hops.between(*edges.pairs.triples)
    longest = int(of_pairs.nan_to_num(posinf=0).numpy().max(initial=0))
    of_pairs = upload(of_pairs, edges.inputs.device)

    def measure(tile: Tile) -> Tensor:
        assert isinstance(tile, EdgeTile)
        return of_pairs[edges.pairs.find(*tile.triples)[0], None, None]

    return _by_pair(measure, longest)


def among_nodes(hops: Hops, queries: Int[Tensor, "batch query"], slots: int, device: torch.device) -> Ruler:
    """For a dense layer, given its rows' slots on the CPU. A large graph is searched anew for each tile."""
    inputs = torch.arange(len(queries), device="cpu")[:, None, None]
    keys = torch.arange(slots, device="cpu")

    def search(batch: slice, rows: slice) -> Tensor:
        return upload(hops.between(inputs[batch], queries[batch, rows, None], keys), device)

    if queries.numel() * slots > HELD_PAIRS:
        return _by_pair(lambda tile: search(tile.batch, tile.rows)[..., tile.keys], slots)
    whole = search(slice(None), slice(None))
    return _by_pair(lambda tile: whole[tile.batch, tile.rows, tile.keys], slots)
