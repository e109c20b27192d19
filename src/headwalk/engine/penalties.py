"""Entropy and energy with gradients. Backward recomputes each tile, so neither pass holds the pattern."""

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.basis import Basis
from headwalk.engine.energy import (
    EnergyTerms,
    Squares,
    alignment,
    energy_weights,
    real_queries,
    scaled_mass,
    squares_by_grams,
    squares_by_values,
    unbiased_values,
)
from headwalk.engine.recompute import by_tiles, recomputed
from headwalk.engine.scales import Scales
from headwalk.engine.tiles import Tile
from headwalk.record import Attention, AttentionCall
from headwalk.transport.ov import OVWeights, is_absent, per_head
from headwalk.transport.precision import at_least_fp32


def row_entropy(attention: Attention) -> Float[Tensor, "batch head query"]:
    def part(tile: Tile) -> Tensor:
        return -(tile.pattern * torch.where(tile.pattern > 0, tile.log_pattern, 0)).sum(-1, keepdim=True)

    return by_tiles(attention, part, 1, random=False)[..., 0].mT


def _squares(call: AttentionCall, weights: OVWeights) -> Squares:
    v = per_head(unbiased_values(call, call.v.shape[2]), weights.heads, dim=1)
    if call.has_vector_gate:
        return squares_by_values(call, v)
    W_O = at_least_fp32(weights.W_O)

    def gram_row(head: int) -> Tensor:
        return torch.einsum("bnk,khl,bhnl->bnh", v[:, head], torch.einsum("kd,hld->khl", W_O[head], W_O), v)

    return squares_by_grams(call, torch.stack([recomputed(gram_row, h) for h in range(weights.heads)], 2))


def energy_terms(call: AttentionCall, basis_name: str) -> EnergyTerms:
    energy_weights(call)
    basis = Basis(call, basis_name)
    call = basis.applied(call)
    weights = basis.weights
    assert call.compared_state is not None
    x = real_queries(call, call.compared_state)
    squares = _squares(call, weights)
    by_key = None if is_absent(weights.b_V) else Scales.of(call).by_key

    def part(tile: Tile) -> Tensor:
        gain, mass = (tile.walk * squares(tile, tile.shares)).sum(-1), tile.pattern.sum(-1)
        bias_mass = mass if by_key is None else scaled_mass(tile, by_key)
        return torch.stack([mass, bias_mass, gain[:, None].expand_as(mass)], -1)

    cost = call.v.shape[3] if call.has_vector_gate else 1
    mass, bias_mass, gain = by_tiles(call.attention, part, 3, random=False, cost=cost).unbind(-1)
    along = basis.scaled(alignment(call, x, bias_mass))
    return EnergyTerms(x.square().sum(-1), along, basis.scaled(gain[..., 0], 2), mass.mean(-1))
