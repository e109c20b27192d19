"""Entropy and energy with gradients. Backward recomputes each tile, so neither pass holds the pattern."""

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.energy import EnergyTerms, alignment, real_queries, unbiased_values
from headwalk.engine.recompute import by_tiles, recomputed
from headwalk.engine.reductions import squared_messages
from headwalk.engine.tiles import Tile
from headwalk.geometry.ov import per_head
from headwalk.geometry.precision import at_least_fp32
from headwalk.record import Attention, AttentionCall


def row_entropy(attention: Attention) -> Float[Tensor, "batch head query"]:
    def part(tile: Tile) -> Tensor:
        return -(tile.pattern * torch.where(tile.pattern > 0, tile.log_pattern, 0)).sum(-1, keepdim=True)

    return by_tiles(attention, part, 1, random=False)[..., 0].mT


def energy_terms(call: AttentionCall) -> EnergyTerms:
    assert call.x is not None
    weights, x = call.transport_weights(), real_queries(call, call.x)
    W_O, v = (
        at_least_fp32(weights.W_O),
        per_head(unbiased_values(call, call.v.shape[2]), weights.heads, dim=1),
    )

    def gram_row(head: int) -> Tensor:
        return torch.einsum("bnk,khl,bhnl->bnh", v[:, head], torch.einsum("kd,hld->khl", W_O[head], W_O), v)

    grams = torch.stack([recomputed(gram_row, head) for head in range(weights.heads)], 2)

    def part(tile: Tile) -> Tensor:
        gain = (tile.walk * squared_messages(tile, grams, tile.shares)).sum(-1)
        return torch.stack([tile.pattern.sum(-1), gain[:, None].expand(-1, weights.heads, -1)], -1)

    mass, gain = by_tiles(call.attention, part, 2, random=False).unbind(-1)
    return EnergyTerms(x.square().sum(-1), alignment(call, x, mass), gain[..., 0], mass.mean(-1))
