"""An edge's transport statistics where there are no forms: for very many heads, or under a vector gate.

For a transport O, the statistics describe G = O^T O. G u takes only four thin products with the weights. For random
sign vectors u, called probes, u * Gu estimates G's diagonal, and its variance the rest.
"""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.transport.forms import chance_deviation
from headwalk.transport.ov import OVWeights
from headwalk.transport.precision import at_least_fp32

_SLICE_ELEMENTS = 2**22


def edges_at_once(weights: OVWeights, vectors: int) -> int:
    """When each edge maps this many vectors."""
    heads, size, width = weights.W_O.shape
    return max(1, _SLICE_ELEMENTS // (vectors * max(heads * size, width, weights.W_V.shape[1])))


def _slices(blocks: Float[Tensor, "n k d"], dtype: torch.dtype) -> Iterator[Float[Tensor, "rows d"]]:
    """A few heads at a time, so that no whole weight is ever converted."""
    for part in blocks.split(max(1, _SLICE_ELEMENTS // blocks[0].numel())):
        yield part.to(dtype).flatten(0, 1)


def _into_heads(vectors: Float[Tensor, "m d"], blocks: Float[Tensor, "n k d"]) -> Float[Tensor, "m n k"]:
    parts = [vectors @ part.T for part in _slices(blocks, vectors.dtype)]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).unflatten(1, blocks.shape[:2])


def out_of_heads(vectors: Float[Tensor, "m n k"], blocks: Float[Tensor, "n k d"]) -> Float[Tensor, "m d"]:
    flat = vectors.flatten(1)
    total = vectors.new_zeros(len(vectors), blocks.shape[2])
    start = 0
    for part in _slices(blocks, vectors.dtype):
        total.addmm_(flat[:, start : start + len(part)], part)
        start += len(part)
    return total


def probed(
    weights: OVWeights, mixing: Float[Tensor, "edge head gate_size"], signs: Float[Tensor, "edge probe d"]
) -> Float[Tensor, "5 edge"]:
    """As `TransportForms.evaluate`, for O = sum_h V_h diag(mixing_h) U_h."""
    V = weights.W_V.mT
    U = weights.W_O
    lead = signs.shape[:2]
    shares = mixing.unflatten(1, (len(V), -1))[:, None]
    by_group = _into_heads(signs.flatten(0, 1), U).view(*lead, *shares.shape[2:4], -1).mul_(shares).sum(3)
    back = _into_heads(out_of_heads(by_group.flatten(0, 1), V), V).view(*lead, len(V), 1, -1) * shares
    terms = out_of_heads(back.flatten(2, 3).flatten(0, 1), U).view_as(signs).mul_(signs)
    return _statistics(weights, mixing, *_estimates(terms))


def _gate_forms(weights: OVWeights) -> Float[Tensor, "head d_head d_head"]:
    """norm(V diag(g) U)^2 as a quadratic form in g, for each head."""
    repeats = weights.heads // len(weights.W_V)
    forms = []
    for head, W_O in enumerate(weights.W_O.detach()):
        V, U = at_least_fp32(weights.W_V[head // repeats].detach()), at_least_fp32(W_O)
        forms.append((V.T @ V) * (U @ U.T))
    return torch.stack(forms)


def _statistics(
    weights: OVWeights, mixing: Tensor, deviation: Tensor, diagonal: Tensor, off_diagonal: Tensor
) -> Float[Tensor, "5 edge"]:
    defined = (diagonal > 0).to(diagonal.dtype)
    forms = weights.derived(_gate_forms).to(mixing.dtype)
    gates = mixing.transpose(0, 1).expand(-1, -1, forms.shape[1])
    chance = chance_deviation(((gates @ forms) * gates).sum(2).clamp(min=0), *weights.sizes)
    return torch.stack([deviation * defined, diagonal, off_diagonal, defined, chance * defined])


def _estimates(terms: Float[Tensor, "edge probe d"]) -> tuple[Tensor, ...]:
    """Roots and ratios of means are biased, and more edges would not cure that. A jackknife over the probes does."""
    _, probes, width = terms.shape
    diagonal = terms.mean((1, 2)).clamp(min=0)
    relative = terms / diagonal.where(diagonal > 0, 1)[:, None, None] - 1
    products = relative @ relative.mT
    # All of the probes, and then all but each one.
    used = 1 - torch.eye(probes + 1, dtype=terms.dtype, device=terms.device)[1:]
    count = used.sum(0)
    shift = relative.mean(2) @ used / count
    square = products.diagonal(0, 1, 2) @ used / count
    spread = (square - (products @ used * used).sum(1) / count**2) * count / (count - 1)
    deviation = (square - width * shift**2).clamp(min=0).sqrt() / (width * (1 + shift).clamp(min=1e-6))
    off_diagonal = diagonal[:, None] * (spread.clamp(min=0) / max(1, width * (width - 1))).sqrt()
    deviation, off_diagonal = (
        part[:, 0] + (probes - 1) * (part[:, 0] - part[:, 1:].mean(1)) for part in (deviation, off_diagonal)
    )
    return deviation, diagonal, off_diagonal


def built(weights: OVWeights, mixing: Float[Tensor, "edge head gate_size"]) -> Float[Tensor, "5 edge"]:
    """What `probed` estimates, from each edge's whole d x d transport."""
    V, U = weights.W_V.to(mixing.dtype), weights.W_O.to(mixing.dtype)
    by_group = (mixing[..., None] * U).unflatten(1, (len(V), -1)).sum(2).flatten(1, 2)
    transports = V.transpose(0, 1).flatten(1) @ by_group
    width = U.shape[2]
    G = transports.mT @ transports
    diagonal = G.diagonal(0, 1, 2).mean(-1)
    relative = G / diagonal.where(diagonal > 0, 1)[:, None, None]
    on_diagonal = (relative.diagonal(0, 1, 2) - 1).square().sum(-1)
    relative.diagonal(0, 1, 2).zero_()
    rest = relative.square().sum((1, 2))
    off_diagonal = diagonal * (rest / max(1, width * (width - 1))).sqrt()
    deviation = (on_diagonal + rest).sqrt() / width
    return _statistics(weights, mixing, deviation, diagonal, off_diagonal)
