"""The steps from a tile's products to its pattern and entropy, which every statistic shares.

Each is a plain function of tensors, and may be compiled. The heads are an axis `n` of any size, so that one compiled
form serves every model.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.compiling import fusable


@fusable
def capped(products: Float[Tensor, "b n r c"], softcap: float) -> Float[Tensor, "b n r c"]:
    """It may overwrite the products."""
    return products.div_(softcap).tanh_() * softcap


def masked(scores: Float[Tensor, "b n r c"], edges: Bool[Tensor, "b h r c"]) -> Float[Tensor, "b n r c"]:
    """With the lowest finite number where there is no edge. It may overwrite the scores."""
    by_mask = edges.expand(len(scores), -1, *scores.shape[2:]).flatten(0, 1)
    return _filled(scores.reshape(len(by_mask), -1, *scores.shape[2:]), by_mask).view(scores.shape)


@fusable
def _filled(scores: Float[Tensor, "b n r c"], edges: Bool[Tensor, "b r c"]) -> Float[Tensor, "b n r c"]:
    return scores.masked_fill_(~edges[:, None], torch.finfo(scores.dtype).min)


@fusable
def softmax_beside_sinks(
    scores: Float[Tensor, "b n r c"], sinks: Float[Tensor, "n"], log: bool
) -> Float[Tensor, "b n r c"]:
    """Of rows that each have one more score, their head's learned sink."""
    sinks = sinks[:, None, None]
    top = torch.maximum(scores.amax(-1, keepdim=True), sinks).detach()
    shifted = scores - top
    weights = shifted.exp()
    total = weights.sum(-1, keepdim=True) + (sinks - top).exp()
    return shifted - total.log() if log else weights / total


@fusable
def softmax_entropy(
    scores: Float[Tensor, "b n r c"], pattern: Float[Tensor, "b n r c"]
) -> Float[Tensor, "b n r"]:
    """A log of attention is the log of the row's highest, less the gap between their scores. No digits cancel."""
    gaps = scores.amax(-1, keepdim=True) - scores
    return gaps.mul_(pattern).sum(-1) - torch.xlogy(pattern.sum(-1), pattern.amax(-1))
