"""A captured layer's n x n tables: its scores, pieces of its pattern, and a record with both written out."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.engine.attending import written_out
from headwalk.engine.sparse import edge_weights, grouped_log_softmax, scaled_scores
from headwalk.engine.tiles import tiles
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.transport.precision import no_autocast


@dataclass(frozen=True, eq=False)
class PatternTile:
    """Some whole rows of a layer's attention, from `Connection.tiles`.

    Attributes:
        batch, rows, keys: Slices. `pattern` equals `connection.pattern()[batch, :, rows, keys]`.
        pattern: `[batch, head, row, key]`. These rows are zero at all other keys.
        query_positions: `[batch, row]`. Each row's position among its input's real tokens; -1 for padding.
        key_positions: `[batch, key]`. The same for the keys.
    """

    batch: slice
    rows: slice
    keys: slice
    pattern: Float[Tensor, "b head r c"]
    query_positions: Int[Tensor, "b r"]
    key_positions: Int[Tensor, "b c"]


def has_scores(call: AttentionCall) -> bool:
    attention = call.attention
    parts = attention.q, attention.given_scores, attention.edge_scores
    return call.has_true_scores and any(part is not None for part in parts)


def full_scores(call: AttentionCall) -> Float[Tensor, "batch head query key"]:
    """With -inf wherever no edge enters the softmax. Parallel edges count as one, as they do in the pattern."""
    if not has_scores(call):
        raise NotApplicableError(
            "only its pattern was recorded, which gives each row's scores up to a constant"
        )
    attention = call.attention
    lowest = torch.finfo(attention.dtype).min
    whole = torch.full(attention.shape, lowest, dtype=attention.dtype, device=attention.device)
    if attention.edges is None:
        with no_autocast(attention.device):
            for tile in tiles(attention):
                tile.put(whole, tile.scores)
    else:
        pairs = attention.edges.pairs
        by_edge = scaled_scores(attention).where(edge_weights(attention).allowed, lowest)
        by_pair = grouped_log_softmax(by_edge, pairs.of_edge, len(pairs.codes))[1]
        whole.movedim(1, -1)[tuple(pairs.triples)] = by_pair
    if attention.given_scores is not None:
        # A host masks with the lowest number of its own dtype.
        lowest = torch.finfo(attention.given_scores.dtype).min
    return whole.masked_fill_(whole <= lowest / 2, -torch.inf)


def with_plain_tables(call: AttentionCall) -> AttentionCall:
    """The call as it can be cut, moved and saved. `written_out` alone would lose what an edit did to the scores."""
    plain = written_out(call)
    if not (call.attention.score_rewrites or call.attention.block_scores is not None) or not has_scores(call):
        return plain
    return replace(plain, attention=replace(plain.attention, given_scores=full_scores(call), row_scale=None))
