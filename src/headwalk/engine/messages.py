"""How large the messages are that keys send to queries, without a transport ever being built.

A key's message through one head is its value times that head's W_O, and an edge carries a mixture of these. So one
small Gram matrix for each key gives the size of all that it sends. Under a vector gate every query has OV maps of its
own, no Gram matrix serves, and each edge takes a product with W_O.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.attending import real_values
from headwalk.engine.reductions import squared_messages
from headwalk.engine.routing import head_results
from headwalk.engine.scales import Scales, gated, newest_scales, real_gate
from headwalk.engine.sweep import Sweep
from headwalk.engine.tiles import Tile
from headwalk.record import AttentionCall
from headwalk.record.stacks import by_layer, for_each_input
from headwalk.transport.ov import OVWeights, is_absent, per_head
from headwalk.transport.precision import above_zero, at_least_fp32
from headwalk.transport.probes import out_of_heads

# The squared norm of each edge's messages, mixed by the given shares.
Squares = Callable[[Tile, Float[Tensor, "b head r c"]], Float[Tensor, "b r c"]]


def write_norms(
    z: Float[Tensor, "batch query head d_head"], W_O: Float[Tensor, "head d_head d_out"]
) -> Float[Tensor, "batch query"]:
    return torch.linalg.vector_norm(out_of_heads(z.flatten(0, 1), W_O), dim=-1).view(z.shape[:2])


def real_queries(
    call: AttentionCall, tensor: Float[Tensor, "batch query d"]
) -> Float[Tensor, "batch query d"]:
    """In at least fp32, and zero at padding."""
    return call.attention.visibility.without_padding(at_least_fp32(tensor), "query_real")


def unbiased_values(call: AttentionCall, newest: int) -> Float[Tensor, "batch group newest d_head"]:
    """s x W_V for the newest keys."""
    v = at_least_fp32(newest_values(call, newest))
    biases = [weights.b_V for weights in call.each_weights()]
    if is_absent(biases[0]):
        return v
    b_V = for_each_input(biases, len(v))[:, :, None]
    if call.value_scale is None:
        return v - b_V
    by_group = newest_scales(call, newest)[..., :: call.attention.shape[1] // b_V.shape[1]]
    return v - by_group.mT[..., None] * b_V


def newest_values(call: AttentionCall, newest: int) -> Float[Tensor, "batch group newest d_head"]:
    v = call.v if newest == call.v.shape[2] else call.v[:, :, -newest:]
    return real_values(call.attention, v)


def real_keys(call: AttentionCall, table: Tensor) -> Tensor:
    """A `[batch, key, ...]` table of the newest keys, zero at padding."""
    return call.attention.visibility.without_padding(table, "key_real")


def of_first_key(
    v: Float[Tensor, "batch group key d"], is_first: Float[Tensor, "batch key"], heads: int
) -> Float[Tensor, "batch head 1 d"]:
    """Zero for an input whose first key is not among these."""
    first = at_least_fp32(v.take_along_dim(is_first.argmax(1).view(-1, 1, 1, 1), 2))
    return per_head(first.where(is_first.any(1).view(-1, 1, 1, 1), 0), heads, 1)


def value_grams(call: AttentionCall, sweep: Sweep, newest: int) -> Float[Tensor, "batch newest head head"]:
    """Of the messages before any gate, with the value bias."""

    def of_layer(weights: OVWeights, values: Tensor) -> Tensor:
        return sweep.backend.message_grams(values, None, weights)

    return by_layer(of_layer, call.each_weights(), newest_values(call, newest))


def squares_by_grams(call: AttentionCall, grams: Float[Tensor, "batch key head head"]) -> Squares:
    assert not call.has_vector_gate
    scales = Scales(real_gate(call))
    return lambda tile, shares: squared_messages(tile, grams, scales.times(tile, shares))


def squares_by_values(call: AttentionCall, v: Float[Tensor, "batch group key d_head"]) -> Squares:
    """Under a vector gate. Every edge takes a product with W_O, a row at a time."""
    gate = real_gate(call)
    W_O = call.transport_weights().W_O
    assert gate is not None
    by_key = per_head(v.to(gate.dtype), len(W_O), 1).transpose(1, 2)
    W_O = W_O.to(gate.dtype).flatten(0, 1)

    def squares(tile: Tile, shares: Tensor) -> Tensor:
        sent = tile.of_keys(by_key)
        rows = [
            ((sent * own[:, None] * weights.mT[..., None]).flatten(2) @ W_O).square().sum(-1)
            for own, weights in zip(tile.of_rows(gate).unbind(1), shares.unbind(2), strict=True)
        ]
        return torch.stack(rows, 1)

    return squares


def contributions(tile: Tile, squares: Squares) -> Float[Tensor, "b r c"]:
    # Squaring the shares, rather than the attention, cannot underflow.
    total = tile.pattern.sum(1)
    shares = tile.pattern / above_zero(total[:, None])
    return total * squares(tile, shares).clamp(min=0).sqrt()


def rebuilt_output(call: AttentionCall) -> Float[Tensor, "batch query d_out"]:
    weights = call.transport_weights(with_routes=True)
    z = gated(call, head_results(call))
    return real_queries(call, z.flatten(2) @ weights.W_O.to(z.dtype).flatten(0, 1) + weights.b_O)


def sublayer_output(call: AttentionCall) -> Float[Tensor, "batch query d_out"]:
    """The model's own, unless dropout has changed it."""
    return rebuilt_output(call) if call.output is None else real_queries(call, call.output)
