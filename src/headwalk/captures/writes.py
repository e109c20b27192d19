"""What a head or an edge adds to a token, from a captured record.

A head writes its z times its part of W_O, and an edge writes its own share of that z. To turn such a vector into logits
takes the final norm's scale at the token that it was added to. So the vector is marked with that token, and `unembed`
reads the mark.
"""

from typing import NamedTuple, SupportsIndex

from jaxtyping import Float, Int
from torch import Tensor
from torch.linalg import vector_norm

from headwalk.captures.indexing import index_within
from headwalk.engine.attending import real_values, row_pattern
from headwalk.engine.routing import head_results
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import AttentionCall, Tokens
from headwalk.tap.checks import tolerance
from headwalk.transport.ov import per_head
from headwalk.transport.precision import at_least_fp32

# A sum of rounded terms, each of which went through a rounded softmax.
_SLACK = 8
TOP_TOKENS = 5
# Holds a plain list, so that a saved tensor still loads without headwalk. Arithmetic gives a tensor that lacks it.
_MARK = "_headwalk_written_at"


class KeyWrites(NamedTuple):
    """For one input, the tokens that each head raises most when it reads each key.

    The edge from query i to key j in head h adds `A[h, i, j] * scales[h, i] * logits[h, j]` to their logits.
    """

    ids: Int[Tensor, "head key top"]
    logits: Float[Tensor, "head key top"]
    scales: Float[Tensor, "head query"]
    # If so, these are the effects before the cap.
    is_soft_capped: bool


def row_results(
    call: AttentionCall, row: int, query: int
) -> tuple[Float[Tensor, "head d_head"], Float[Tensor, "head d_head d_out"]]:
    """One token's z, and W_O times its gate. They need no OV map, so they stay right after a patch or an edit of z."""

    def with_gate(W_O: Tensor) -> Tensor:
        return W_O if call.gate is None else W_O * call.gate[row, query, :, :, None].to(W_O)

    if call.z is None or call.output is None or call.weights is None:
        W_O = call.transport_weights(with_routes=True).W_O
        return head_results(call)[row, query], with_gate(W_O.to(call.attention.dtype))
    z, W_O, b_O, output = map(
        at_least_fp32, (call.z[row, query], call.weights.W_O, call.weights.b_O, call.output[row, query])
    )
    W_O = with_gate(W_O.to(z))
    if call.no_transport is not None:
        written = z[:, None] @ W_O
        size = vector_norm(written, dim=-1).sum() + vector_norm(b_O)
        if vector_norm(written.sum((0, 1)) + b_O - output) > tolerance(call.z, call.output) * size:
            raise NotApplicableError(
                "its output is not z W_O + b_O: a gate, a norm, a hook or an edit acts between them"
            )
    return z, W_O


def row_parts(call: AttentionCall, row: int, query: int) -> Float[Tensor, "head key d_head"]:
    """Each key's part of one token's z."""
    attention = call.attention
    v = per_head(real_values(attention, call.v)[row].to(attention.dtype), attention.shape[1])
    parts = row_pattern(attention, row, query)[..., None] * v
    if call.no_transport is not None or call.routes is not None:
        error = vector_norm(parts.sum(1) - row_results(call, row, query)[0], dim=-1)
        if (error > _SLACK * tolerance(call.v) * vector_norm(parts, dim=-1).sum(1)).any():
            raise NotApplicableError(
                "this token's z is not a sum over its edges: an edit or a hook replaced it, or routes it. Leave out "
                "the keys to get each head's whole write"
            )
    return parts


def written_at(vector: Float[Tensor, "d"], tokens: Tokens, row: int, query: int) -> Float[Tensor, "d"]:
    """`vector`, marked as a write to this query of this row."""
    position = int(tokens.positions[row, tokens.past + query])
    setattr(vector, _MARK, [tokens.id_digests().tolist(), row, position])
    return vector


def row_of(vector: Tensor, tokens: Tokens) -> int:
    """The row of `tokens` that a vector belongs to. A write may come from a selection of those rows."""
    if tokens.size == 1:
        return 0
    if hasattr(vector, _MARK):
        digests, row, _ = getattr(vector, _MARK)
        own = tokens.id_digests().tolist()
        if own == digests:
            return row
        if own.count(digests[row]) == 1:
            return own.index(digests[row])
    raise InputError(
        f"This capture has {tokens.size} inputs, and the vector does not say which it belongs to. Pass batch=."
    )


def position_of(vector: Tensor, tokens: Tokens, row: int) -> int:
    """The position in that row at which a vector was written."""
    if hasattr(vector, _MARK):
        digests, own_row, position = getattr(vector, _MARK)
        if digests[own_row] == int(tokens.id_digests()[row]):
            return position
    raise InputError(
        "The final norm's scale differs from token to token, and only a vector straight from this input's write() "
        "says which token it belongs to. Pass position=, such as -1 for the last."
    )


def written_by(
    call: AttentionCall,
    batch: SupportsIndex,
    query: SupportsIndex,
    key: SupportsIndex | None,
    head: SupportsIndex | None,
) -> Float[Tensor, "d_out"]:
    """As `Connection.write`."""
    inputs, heads, queries, keys = call.attention.shape
    b, i = index_within(batch, inputs, "batch"), index_within(query, queries, "query")
    real = call.attention.visibility.query_real[b]
    if not real[i]:
        slots = real.nonzero()[:, 0].tolist()
        raise InputError(f"Query {i} of row {b} is padding. That row's tokens are {slots[0]} to {slots[-1]}.")
    z, W_O = row_results(call, b, i)
    if key is not None:
        z = row_parts(call, b, i)[:, index_within(key, keys, "key")]
    written = (z[:, None] @ W_O)[:, 0]
    vector = written.sum(0) if head is None else written[index_within(head, heads, "head")]
    return written_at(vector, call.tokens, b, i)
