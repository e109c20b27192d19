"""Single edges under a vector gate, where every query has OV maps of its own and so no Gram matrix serves them all."""

import numpy as np
import torch
from jaxtyping import Float, UInt64
from torch import Tensor

from headwalk.engine.edge_means import random_signs
from headwalk.engine.edge_sample import DrawnEdges
from headwalk.engine.scales import Scales
from headwalk.engine.tiles import Tile
from headwalk.record import AttentionCall
from headwalk.transport.ov import OVWeights, is_absent, per_head
from headwalk.transport.probes import edges_at_once, out_of_heads, probed

# A wide transport averages over more signs, so it needs fewer probes. On GPT-2's weights, 4 leave a bias under 0.5%.
_SIGNS = 4096
_FEWEST_PROBES = 4
_MOST_PROBES = 16


def drawn_transports(
    weights: OVWeights, scales: Scales, edges: DrawnEdges, seeds: UInt64[np.ndarray, "edge"]
) -> Float[Tensor, "5 edge"]:
    """As `TransportForms.evaluate`. Each draw has probes of its own, so the draws' spread takes in their error."""
    assert scales.gate is not None
    shares = edges.shares
    values = edges.shares.new_zeros(5, len(seeds))
    shares = shares if scales.by_key is None else shares * scales.by_key[edges.inputs, edges.keys[:, 0]]
    width = weights.W_O.shape[2]
    probes = min(max(_SIGNS // width, _FEWEST_PROBES), _MOST_PROBES)
    step = edges_at_once(weights, probes)
    for start in range(0, len(seeds), step):
        part = slice(start, start + step)
        mixing = shares[part, :, None] * scales.gate[edges.inputs[part], edges.queries[part]]
        signs = random_signs(seeds[part], probes, width, mixing)
        values[:, part] = probed(weights, mixing, signs)
    return values


def drawn_values(
    call: AttentionCall, scales: Scales, edges: DrawnEdges, with_bias: bool
) -> Float[Tensor, "edge head d_head"]:
    """g_i * v_j in each head. It is zero where there was no key to draw."""
    assert scales.gate is not None
    heads = call.attention.shape[1]
    b_V = call.transport_weights(with_scales=True).b_V
    each = torch.arange(heads, device=call.v.device)
    inputs = edges.inputs[:, None]
    v = call.v[inputs, each // (heads // call.v.shape[1]), edges.keys].to(scales.gate.dtype)
    if not with_bias and not is_absent(b_V):
        scale = 1 if scales.by_key is None else scales.by_key[inputs, edges.keys, each, None]
        v = v - scale * per_head(b_V, heads)
    return v.mul_(scales.gate[edges.inputs, edges.queries]).where(edges.weight[..., None] > 0, 0)


def drawn_squares(
    call: AttentionCall, scales: Scales, edges: DrawnEdges, with_bias: bool
) -> Float[Tensor, "edge 1"]:
    """The squared norm of the heads' messages, mixed by their shares."""
    mixed = drawn_values(call, scales, edges, with_bias).mul_(edges.shares[..., None])
    return out_of_heads(mixed, call.transport_weights(with_scales=True).W_O).square().sum(-1, keepdim=True)


def write_norms(
    z: Float[Tensor, "batch query head d_head"], W_O: Float[Tensor, "head d_head d_out"]
) -> Float[Tensor, "batch query"]:
    return torch.linalg.vector_norm(out_of_heads(z.flatten(0, 1), W_O), dim=-1).view(z.shape[:2])


def gated_squares(
    tile: Tile,
    shares: Float[Tensor, "b head r c"],
    v: Float[Tensor, "batch head key d_head"],
    gate: Float[Tensor, "batch query head d_head"],
    W_O: Float[Tensor, "head d_head d_out"],
) -> Float[Tensor, "b r c"]:
    """As `squared_messages`, a row at a time."""
    sent = tile.of_keys(v.transpose(1, 2))
    gates = tile.of_rows(gate)
    flat = W_O.flatten(0, 1)
    rows = [
        ((sent * own[:, None] * weights.mT[..., None]).flatten(2) @ flat).square().sum(-1)
        for own, weights in zip(gates.unbind(1), shares.unbind(2), strict=True)
    ]
    return torch.stack(rows, 1)
