"""Estimates an edge's transport statistics from random sign vectors, for layers whose forms would be too large.

G u takes four thin products with the weights. Then u * Gu estimates G's diagonal, and its variance the rest.
"""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.geometry.ov import OVWeights

PROBES = 16
_SLICE_ELEMENTS = 2**22


def edges_at_once(weights: OVWeights) -> int:
    heads, size, width = weights.W_O.shape
    return max(1, _SLICE_ELEMENTS // (PROBES * max(heads * size, width, weights.W_V.shape[1])))


def _slices(blocks: Float[Tensor, "n k d"], dtype: torch.dtype) -> Iterator[Float[Tensor, "rows d"]]:
    """A few heads at a time, so that no whole weight is ever converted."""
    for part in blocks.split(max(1, _SLICE_ELEMENTS // blocks[0].numel())):
        yield part.to(dtype).flatten(0, 1)


def _into_heads(vectors: Float[Tensor, "m d"], blocks: Float[Tensor, "n k d"]) -> Float[Tensor, "m n k"]:
    parts = [vectors @ part.T for part in _slices(blocks, vectors.dtype)]
    return torch.cat(parts, 1).unflatten(1, blocks.shape[:2])


def _out_of_heads(vectors: Float[Tensor, "m n k"], blocks: Float[Tensor, "n k d"]) -> Float[Tensor, "m d"]:
    flat, total, start = vectors.flatten(1), vectors.new_zeros(len(vectors), blocks.shape[2]), 0
    for part in _slices(blocks, vectors.dtype):
        total.addmm_(flat[:, start : start + len(part)], part)
        start += len(part)
    return total


def probed(
    weights: OVWeights, mixing: Float[Tensor, "head edge"], signs: Float[Tensor, "edge probe d"]
) -> Float[Tensor, "4 edge"]:
    """As `TransportForms.evaluate`."""
    V, U, width = weights.W_V.mT, weights.W_O, signs.shape[2]
    shares = mixing.T.repeat_interleave(PROBES, 0).unflatten(1, (len(V), -1))[..., None]
    by_group = (_into_heads(signs.flatten(0, 1), U).unflatten(1, shares.shape[1:3]) * shares).sum(2)
    back = _into_heads(_out_of_heads(by_group, V), V)[:, :, None] * shares
    terms = _out_of_heads(back.flatten(1, 2), U).view_as(signs) * signs
    diagonal = terms.mean((1, 2)).clamp(min=0)
    defined = diagonal > 0
    relative = terms / diagonal.where(defined, 1)[:, None, None]
    deviation = (relative - 1).square().mean(1).sum(-1).sqrt() / width
    off_diagonal = diagonal * (relative.var(1).sum(-1) / max(1, width * (width - 1))).sqrt()
    return torch.stack([deviation * defined, diagonal, off_diagonal, defined.to(diagonal.dtype)])
