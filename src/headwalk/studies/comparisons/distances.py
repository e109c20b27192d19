"""How far two layers' walks and transports are apart on the same tokens."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.scales import Scales
from headwalk.engine.sparse import pair_weights
from headwalk.engine.tiles import Tile, edge_tile, tile_slices, with_k_converted
from headwalk.errors import InputError
from headwalk.record import Attention
from headwalk.transport.forms import bilinear
from headwalk.transport.precision import float64_device, fp64, widest


def _aligned(first: Attention, second: Attention) -> Iterator[tuple[Tile, Tile]]:
    if first.edges is not None and second.edges is not None:
        codes = [edges.pairs.codes.to(first.device) for edges in (first.edges, second.edges) if len(edges)]
        if codes:
            triples = replace(first.edges.pairs, codes=torch.cat(codes).unique()).triples
            yield (
                edge_tile(first, pair_weights(first), *triples),
                edge_tile(second, pair_weights(second), *triples),
            )
        return
    if first.edges is not None or second.edges is not None:
        raise InputError("One model's layer is sparse where the other's is dense, so they cannot be paired.")
    first, second = with_k_converted(first), with_k_converted(second)
    for batch, rows in tile_slices(max(first, second, key=lambda attention: attention.shape[1]), cost=4):
        own, other = first.visibility.key_span(rows), second.visibility.key_span(rows)
        keys = None if own == other else slice(min(own.start, other.start), max(own.stop, other.stop))
        yield Tile(first, batch, rows, keys), Tile(second, batch, rows, keys)


def distances(
    first: Attention, second: Attention, products: list[Tensor] | None, scales: tuple[Scales, Scales]
) -> Float[Tensor, "2 batch"]:
    """The walk distance and, given the heads' inner products within and across the layers, the transport's."""
    batch, _, queries, _ = first.shape
    sums = widest(fp64(torch.zeros(batch, queries, 3, device=first.device)), first.device)
    for tile, other in _aligned(first, second):
        walk = fp64(tile.walk)
        other_walk = fp64(other.walk).to(float64_device(first.device))
        moved = (walk - other_walk).abs() / 2
        apart = size = torch.zeros_like(walk)
        if products is not None:
            own, across, theirs = products
            shares = scales[0].times(tile, tile.shares)
            other_shares = scales[1].times(other, other.shares).to(shares.device)
            weight = (walk + other_walk) / 2 * (tile.is_edge & other.is_edge.to(first.device)).to(walk)
            sizes = bilinear(shares, own, shares) + bilinear(other_shares, theirs, other_shares)
            apart = weight * (sizes - 2 * bilinear(shares, across, other_shares))
            size = weight * sizes / 2
        tile.add_to_rows(sums, widest(torch.stack([moved, apart, size], -1).sum(2), first.device))
    moved, apart, size = fp64(sums).sum(1).cpu().T
    return torch.stack([moved / first.visibility.query_real.sum(-1), (apart.clamp(min=0) / size).sqrt()])
