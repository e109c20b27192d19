"""Gram matrices of the H messages that a token sends, one through each head."""

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.transport.ov import OVWeights, per_head
from headwalk.transport.precision import at_least_fp32

# Entries in a chunk: about a CPU's share of cache, and enough to keep an accelerator busy.
_CPU_CHUNK_ELEMENTS = 2**20
_ACCELERATOR_CHUNK_ELEMENTS = 2**26
# Up to this H * d_head, keeping W_O W_O^T halves the work for at most 2 MiB a layer.
MAX_KEPT_GRAM_WIDTH = 1024


def output_gram_blocks(weights: OVWeights) -> Float[Tensor, "pair_rows d_head"]:
    """W_O^b W_O^a.T for each head a and each b >= a, stacked."""
    W_O = at_least_fp32(weights.W_O.detach())
    return torch.cat([W_O[a:].flatten(0, 1) @ W_O[a].T for a in range(weights.heads)])


def head_grams(weights: OVWeights) -> Float[Tensor, "head d_head d_head"]:
    """W_O^h W_O^h.T for each head alone."""
    W_O = at_least_fp32(weights.W_O.detach())
    return W_O @ W_O.mT


def head_squares(
    z: Float[Tensor, "batch head n d_head"], grams: Float[Tensor, "head d_head d_head"]
) -> Float[Tensor, "batch head n"]:
    """norm(z W_O^h)^2, without leaving the head's own width."""
    return (z @ grams.to(z.dtype)).mul_(z).sum(-1).clamp(min=0)


def message_grams(
    values: Float[Tensor, "batch group key d_head"],
    weights: OVWeights,
    bias: Float[Tensor, "group d_head"] | None = None,
) -> Float[Tensor, "batch key head head"]:
    """Q[j, a, b] = <v_j^a W_O^a, v_j^b W_O^b>, where v is the values less their bias."""
    batch, _, keys, d_head = values.shape
    heads, _, width = weights.W_O.shape
    flat = values.transpose(1, 2).flatten(0, 1)
    keep_gram = heads * d_head <= MAX_KEPT_GRAM_WIDTH
    budget = _CPU_CHUNK_ELEMENTS if values.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    step = max(64, budget // (heads * (d_head if keep_gram else width)))
    W_O = weights.W_O if keep_gram else at_least_fp32(weights.W_O)
    grams = []
    for chunk in flat.split(step):
        v = per_head(at_least_fp32(chunk) if bias is None else at_least_fp32(chunk) - bias, heads, dim=1)
        if keep_gram:
            grams.append(_from_output_gram(v, weights.derived(output_gram_blocks)))
        else:
            messages = (v.transpose(0, 1) @ W_O).transpose(0, 1)
            grams.append(messages @ messages.mT)
    return torch.cat(grams).view(batch, keys, heads, heads)


def _from_output_gram(v: Float[Tensor, "n head d_head"], blocks: Tensor) -> Float[Tensor, "n head head"]:
    count, heads, d_head = v.shape
    upper = v.new_zeros(count, heads, heads)
    for a, block in enumerate(blocks.split([(heads - a) * d_head for a in range(heads)])):
        upper[:, a, a:] = ((v[:, a] @ block.T).view(count, -1, d_head) * v[:, a:]).sum(-1)
    return upper + upper.triu(1).mT
