"""Score matrices as step functions on the unit square, after Netto, Eliasof and Ruiz (arXiv 2609.35620)."""

from functools import reduce
from operator import add

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import interpolate

from headwalk.transport.symmetric import Symmetric, top_eigenvector

Matrices = Float[Tensor, "*lead n n"]
_GRID = 200


def symmetrised(scores: Matrices, causal: bool) -> Matrices:
    return scores.tril() + scores.tril(-1).mT if causal else (scores + scores.mT) / 2


def _overlaps(blocks: int, size: int) -> Float[Tensor, "blocks size"]:
    """The share of each block that each node covers."""
    starts = torch.arange(blocks, device="cpu")[:, None] * size
    nodes = torch.arange(size, device="cpu") * blocks
    overlaps = torch.minimum(starts + size, nodes + blocks) - torch.maximum(starts, nodes)
    return overlaps.clamp(min=0).double() / size


def _spectral_key(weights: Symmetric) -> Float[Tensor, "*lead n"]:
    """The Fiedler vector, signed so that it rises with the degree."""
    degree = weights.row_sums()
    if weights.size < 2:
        return degree
    # Normalised, or the vector would sit on the few nodes of lowest degree.
    scale = degree.clamp(min=1e-300).rsqrt()[..., None]
    if weights.whole is not None:
        vector = torch.linalg.eigh(scale * weights.whole * scale.mT)[1][..., -2]
    else:
        # The first eigenvector is known, and this sends it to the other end of the spectrum.
        first = (degree / degree.sum(-1, keepdim=True)).sqrt()[..., None]
        vector = top_eigenvector(
            lambda v: scale * weights.times(scale * v) - 2 * first * (first.mT @ v), degree
        )
    vector = vector * scale[..., 0]
    vector = vector - vector.mean(-1, keepdim=True)
    return vector * torch.where((vector * degree).sum(-1, keepdim=True) < 0, -1, 1)


def order_key(weights: Symmetric, order: str) -> Float[Tensor, "*lead n"]:
    """What the orders "degree" and "spectral" sort the nodes by."""
    return weights.row_sums() if order == "degree" else _spectral_key(weights)


def block_means(weights: Symmetric, resolution: int, order: str | Tensor) -> Float[Tensor, "*lead r r"]:
    """Sort the nodes, ascending, and average into equal blocks. Nodes that tie share their places equally."""
    key = order_key(weights, order) if isinstance(order, str) else order.double()
    ordered = key.sort(-1).values
    slack = 1e-9 * key.abs().amax(-1, keepdim=True)
    first, last = (
        torch.searchsorted(ordered.contiguous(), (key + sign * slack).contiguous(), side=side)
        for sign, side in ((-1, "left"), (1, "right"))
    )
    running = torch.nn.functional.pad(_overlaps(resolution, weights.size).cumsum(1), (1, 0)).T.contiguous()

    def shares(nodes: slice) -> Tensor:
        return (running[last[..., nodes]] - running[first[..., nodes]]) / (last - first)[..., nodes, None]

    return reduce(add, (shares(rows).mT @ part @ shares(columns) for rows, columns, part in weights.blocks()))


def kernel_summaries(kernel: Float[Tensor, "*lead r r"]) -> dict[str, Float[Tensor, "*lead"]]:
    blocks = kernel.shape[-1]
    # Dividing by r gives the spectrum of the kernel as an operator, whatever the resolution.
    eigenvalues = torch.linalg.eigvalsh(kernel).flip(-1) / blocks
    sigma = eigenvalues.abs().sort(-1, descending=True).values
    shares = sigma / sigma.sum(-1, keepdim=True)
    fine = interpolate(
        kernel.reshape(-1, 1, blocks, blocks), size=(_GRID, _GRID), mode="bilinear", align_corners=True
    )
    slopes = torch.hypot(*torch.gradient(fine, spacing=1 / (_GRID - 1), dim=(2, 3)))
    return {
        "kernel_mass": kernel.mean((-1, -2)),
        "effective_rank": (-torch.xlogy(shares, shares).sum(-1)).exp(),
        "top_five_share": sigma[..., :5].square().sum(-1) / sigma.square().sum(-1),
        "spectral_gap": eigenvalues[..., 0] - (eigenvalues[..., 1] if blocks > 1 else 0),
        "largest_gradient": slopes.flatten(1).amax(1).view(kernel.shape[:-2]),
    }


def kernel_logits(kernel: Tensor) -> Tensor:
    return torch.logit(kernel.double(), eps=1e-12)


def blocks_of(
    key: Float[Tensor, "batch n"], real: Bool[Tensor, "batch n"], blocks: int
) -> Int[Tensor, "batch n"]:
    """The block in which each token's middle falls, once they are sorted. Tokens that tie share a block."""
    key = key.masked_fill(~real, torch.inf).contiguous()
    ordered = key.sort(-1).values
    middle = torch.searchsorted(ordered, key, side="left") + torch.searchsorted(ordered, key, side="right")
    return (middle * blocks // (2 * real.sum(-1, keepdim=True))).clamp(max=blocks - 1)
