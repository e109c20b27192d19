"""z for any recipe and values, by one fused attention call where the recipe is plain enough."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention

from headwalk.engine.dense import real_values
from headwalk.engine.recompute import recomputed_z
from headwalk.engine.sparse import edge_weights, gathered, sent_values
from headwalk.record import Attention, AttentionCall, upload
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast

HeadResults = Float[Tensor, "batch query head d"]
Values = Float[Tensor, "batch group key d"]


def _can_be_fused(attention: Attention, v: Values) -> bool:
    visibility = attention.visibility
    if attention.k is None or attention.k.shape[3] != v.shape[3]:
        return False
    if attention.features == {"q", "k", "scale", "after"} and (visibility.after, visibility.offset) == (0, 0):
        # No real row sees padding on the right, so it needs no n x n mask.
        return not (visibility.key_real[:, 1:] > visibility.key_real[:, :-1]).any()
    return attention.features == {"q", "k", "scale"}


def attended(
    attention: Attention, v: Values, edge_values: Tensor | None = None, dropout_rate: float = 0.0
) -> HeadResults:
    """In at least fp32. Padding rows hold anything."""
    heads = attention.shape[1]
    visibility = attention.visibility
    with no_autocast(attention.device):
        if attention.edges is not None:
            pattern = dropout(edge_weights(attention).pattern, dropout_rate)
            return gathered(attention, pattern, sent_values(attention, v, edge_values))
        if dropout_rate or not _can_be_fused(attention, v):
            return recomputed_z(attention, v, dropout_rate)
        assert attention.q is not None and attention.k is not None
        k, v = (
            per_head(real_values(attention, t).to(attention.dtype), heads, dim=1) for t in (attention.k, v)
        )
        is_causal = visibility.after == 0
        mask = None if is_causal or not visibility.padded else visibility.real_on(v.device)[1][:, None, None]
        return scaled_dot_product_attention(
            attention.q.to(attention.dtype), k, v, mask, is_causal=is_causal, scale=attention.scale
        ).transpose(1, 2)


def change_from_values(call: AttentionCall, v: Values) -> HeadResults:
    """What z gains by reading `v` in place of the call's own: exactly nothing where they are equal."""
    heads = call.attention.shape[1]
    dtype = call.attention.dtype
    new, old = (per_head(part.to(dtype), heads, dim=1) for part in (v, call.v))
    return attended(call.attention, new - old)


def with_row_values(z: HeadResults, call: AttentionCall) -> HeadResults:
    """The z that the call's `row_values` ask for, given the one from its own v."""
    result = z
    for rows, v in call.row_values:
        if call.dropout:
            new = attended(call.attention, v, call.edge_values, call.dropout)
        else:
            new = z + change_from_values(call, v)
        result = torch.where(upload(rows, z.device).mT[..., None], new.to(z.dtype), result)
    return result
