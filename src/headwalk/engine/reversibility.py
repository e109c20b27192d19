"""What it takes to compare a walk with the same walk run backwards.

A walk is reversible if, under its stationary measure, as much flows along each edge as against it. So this finds each
input's stationary measure, where it has a positive one, and for each edge of a tile the edge that runs the other way.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.attending import attend_back
from headwalk.engine.reductions import zeros
from headwalk.engine.sparse import pair_weights
from headwalk.engine.tiles import EdgeTile, Tile, edge_tile, tiles, with_k_converted
from headwalk.record import Attention
from headwalk.transport.precision import float64_device, fp64, widest

# Up to this many tokens, one input's head-averaged walk is solved directly; beyond it, by GMRES over tiles.
MAX_DIRECT_TOKENS = 2048
_WEAK = 1e-30
LEAKS = "its rows do not sum to 1, so it has no stationary measure"
ONE_WAY = "some tokens cannot be reached back, so its walk has no positive stationary measure"
UNSOLVED = "its stationary measure could not be found accurately"


def _slack(attention: Attention) -> float:
    """How far from 1 a full row may sum. A host's own pattern carries the host's rounding."""
    return max(1e-5, 0 if attention.given_pattern is None else torch.finfo(attention.given_pattern.dtype).eps)


def _solved(slack: float, walk: Any) -> np.ndarray | str:
    """`walk` is a numpy array, or a sparse one."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components
    from scipy.sparse.linalg import spsolve

    mass = walk.sum(1)
    if np.abs(mass - 1).max() > slack:
        return LEAKS
    links = walk != 0
    part = np.zeros(len(mass), dtype=int)
    if links.sum() < len(part) ** 2:
        links = sparse.csr_array(links)
        count, part = connected_components(links, connection="strong")
        if count != connected_components(links, connection="weak")[0]:
            return ONE_WAY
    # Each component's first token is pinned to 1, and afterwards each component weighs as its size.
    pinned = np.zeros(len(part))
    pinned[np.unique(part, return_index=True)[1]] = 1
    inflow = (walk * (1 / mass)[:, None] * (1 - pinned)[None]).T
    if links.sum() > len(part) ** 2 / 10:
        inflow = inflow.toarray() if sparse.issparse(inflow) else inflow
        measure = np.linalg.solve(np.eye(len(part)) - inflow, pinned)
    else:
        measure = spsolve((sparse.eye_array(len(part)) - sparse.csc_array(inflow)).tocsc(), pinned)
    return measure / np.bincount(part, measure)[part] * np.bincount(part)[part] / len(part)


def _dense_walk(attention: Attention, row: int) -> np.ndarray:
    walk = np.zeros(attention.shape[2:])
    for tile in tiles(attention, row=row):
        part = tile.walk[0]
        if (tile.is_edge[0] & (part < _WEAK)).any():
            # In float64, so that a weak edge does not underflow and cut the walk in two.
            part = fp64(tile.head_logs[0]).exp().mean(0)
        walk[tile.rows, tile.keys] = part.cpu().numpy()
    real = attention.visibility.query_real[row].numpy()
    return walk[real][:, real]


def _sparse_walks(attention: Attention) -> Iterator[Any]:
    from scipy import sparse

    assert attention.edges is not None
    weights = pair_weights(attention)
    real = attention.visibility.query_real
    inputs, receivers, senders = (part.cpu().numpy() for part in attention.edges.pairs.triples)
    walk = (fp64(weights.log_pattern).exp() * fp64(weights.kept)).mean(1).cpu().numpy()
    slots = real.shape[1]
    whole = sparse.csr_array((walk, (inputs * slots + receivers, senders)), shape=(real.numel(), slots))
    for row, own in enumerate(real.numpy()):
        yield whole[row * slots : (row + 1) * slots][own][:, own]


def _iterated(attention: Attention, row: int) -> np.ndarray | str:
    from scipy.sparse.linalg import LinearOperator, gmres

    real = attention.visibility.query_real[row]
    heads = attention.shape[1]
    count = int(real.sum())

    def step(measure: np.ndarray) -> np.ndarray:
        field = torch.zeros(*attention.visibility.query_real.shape, dtype=torch.float64, device="cpu")
        field[row, real] = torch.from_numpy(measure)
        sent = attend_back(
            attention, widest(field, attention.device)[..., None, None].expand(-1, -1, heads, 1), row
        )
        return sent[row].mean(0)[:, 0].cpu().double()[real].numpy()

    uniform = np.full(count, 1 / count)
    if abs(step(uniform).sum() - 1) > _slack(attention):
        return LEAKS
    system = LinearOperator(
        (count, count), lambda measure: measure - step(measure) + measure.mean(), dtype=np.float64
    )
    accuracy = 1e-8 if float64_device(attention.device) == attention.device else 1e-5
    measure, failed = gmres(system, uniform, rtol=accuracy, restart=200, maxiter=2)
    return UNSOLVED if failed or measure.min() <= 1e-6 / count else measure / measure.sum()


def stationary_measures(attention: Attention) -> tuple[Float[Tensor, "batch token"], list[str | None]]:
    """Zero for an input that has none, beside the reason."""
    real = attention.visibility.query_real
    measures = torch.zeros(real.shape, dtype=torch.float64, device="cpu")
    reasons: list[str | None] = []
    rows = range(len(real))
    if attention.edges is not None:
        results = (_solved(_slack(attention), walk) for walk in _sparse_walks(attention))
    elif real.shape[1] <= MAX_DIRECT_TOKENS:
        results = (_solved(_slack(attention), _dense_walk(attention, row)) for row in rows)
    else:
        results = (_iterated(attention, row) for row in rows)
    for row, found in enumerate(results):
        reasons.append(found if isinstance(found, str) else None)
        if not isinstance(found, str):
            measures[row, real[row]] = torch.from_numpy(found)
    return measures.to(attention.dtype).to(attention.device), reasons


class Reverse(NamedTuple):
    """Entry (i, j) describes the edge from query j to key i."""

    walk: Float[Tensor, "b r c"]
    shares: Float[Tensor, "b head r c"]
    is_edge: Bool[Tensor, "b r c"]


class _PartialRows(Tile):
    """A few keys of many rows, normalised by totals taken over the whole rows."""

    totals: Float[Tensor, "batch head query 2"]

    @cached_property
    def _logs(self) -> Float[Tensor, "b head r c"]:
        highest, log_total = self.totals[self.batch, :, self.rows].split(1, -1)
        return (self.scores - highest).sub_(log_total).clamp_(torch.finfo(highest.dtype).min, 0)

    def _normalise(self, log: bool) -> Float[Tensor, "b head r c"]:
        return self._logs if log else self._logs.exp()


class Reversal:
    def __init__(self, attention: Attention) -> None:
        self._attention = with_k_converted(attention)
        self._totals = zeros(attention, *attention.shape[:3], 2)
        if attention.edges is not None:
            self._weights = pair_weights(attention)
        elif attention.given_pattern is None or attention.given_scores is not None:
            for tile in tiles(attention):
                ends = tile.scores.amax(-1), -tile._normalise(log=True).amax(-1)
                self._totals[tile.batch, :, tile.rows] = torch.stack(ends, -1)

    def of(self, tile: Tile) -> Reverse:
        other: Tile
        if isinstance(tile, EdgeTile):
            inputs, receivers, senders = tile.triples
            other = edge_tile(self._attention, self._weights, inputs, senders, receivers)
        else:
            other = _PartialRows(self._attention, tile.batch, tile.keys, tile.rows)
            other.totals = self._totals
        return Reverse(other.walk.mT, other.shares.mT, other.is_edge.mT)
