"""A layer's scores as the symmetric matrices that a graphon is fitted to, a block at a time."""

from collections.abc import Iterator
from functools import partial

from jaxtyping import Float, Int
from torch import Tensor

from headwalk.engine.tiles import Tile
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import Attention, AttentionCall
from headwalk.transport.graphons import symmetrised
from headwalk.transport.precision import no_autocast
from headwalk.transport.symmetric import Symmetric

_BLOCK_SIDE = 256


def score_matrices(call: AttentionCall) -> Iterator[Symmetric]:
    """One input's symmetrised scores at a time."""
    attention = call.attention
    visibility = call.attention.visibility
    call.require_one_token_set()
    has_gaps = attention.features & {"before", "irregular_counts", "masked", "score_rewrites"}
    if has_gaps or visibility.after not in (0, None) or call.tokens.past:
        raise NotApplicableError(
            "it does not score every pair: it is sparse, windowed, masked or under your own edit"
        )
    for row, real in enumerate(visibility.query_real):
        slots = real.nonzero()[:, 0]
        yield Symmetric(len(slots), _BLOCK_SIDE, partial(_score_block, attention, row, slots))


def _score_block(
    attention: Attention, row: int, slots: Int[Tensor, "n"], rows: slice, columns: slice
) -> Float[Tensor, "head r c"]:
    def directed(queries: Tensor, keys: Tensor) -> Tensor:
        spans = (slice(int(chosen[0]), int(chosen[-1]) + 1) for chosen in (queries, keys))
        with no_autocast(attention.device):
            scores = Tile(attention, slice(row, row + 1), *spans).scores[0].cpu()
        if scores.shape[1:] != (len(queries), len(keys)):
            scores = scores[:, queries - queries[0]][:, :, keys - keys[0]]
        return scores.double()

    scores = directed(slots[rows], slots[columns])
    causal = attention.visibility.after == 0
    if rows == columns:
        scores = symmetrised(scores, causal)
    elif not causal:
        scores = (scores + directed(slots[columns], slots[rows]).mT) / 2
    if not scores.sum().isfinite():
        raise InputError("A layer has a non-finite score.")
    return scores


def edge_weights_of(scores: Symmetric, centre: Float[Tensor, "*lead"]) -> Symmetric:
    """The matrices with values from 0 to 1 whose limit is the graphon."""
    return scores.mapped(lambda part: (part - centre[..., None, None]).sigmoid_())
