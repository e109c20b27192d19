"""Transport statistics as small forms in an edge's H mixing weights, so no d x d matrix is built.

With O = sum_h w_h M_h, the Gram matrix G = O^T O is linear in the H(H+1)/2 products w_a w_b. So its
trace is a linear form in those products, and any squared norm of a part of G is a quadratic one.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.geometry.ov import OVWeights, per_head
from headwalk.geometry.precision import fp64

_SLICE_ELEMENTS = 2**21


@dataclass(frozen=True, eq=False)
class TransportForms:
    """Forms for heads scaled to unit norm, which keeps fourth powers inside fp32's range."""

    head_norms: Float[Tensor, "head"]
    trace: Float[Tensor, "pair"]
    # norm(G - cI)^2 and the off-diagonal part's squared norm, each folded into an upper triangle. The
    # subtractions are done here in float64, so that a near-isometry loses no digits.
    residuals: Float[Tensor, "2 pair pair"]
    width: int

    def evaluate(self, mixing: Float[Tensor, "head edge"]) -> Float[Tensor, "4 edge"]:
        """Per edge: deviation, mean diagonal, RMS off-diagonal, and 1 where the deviation is defined."""
        heads, edges = mixing.shape
        tiny = torch.finfo(mixing.dtype).tiny
        scaled = mixing * self.head_norms[:, None]
        size = scaled.amax(0)
        scaled = scaled / size.clamp(min=tiny)
        products = torch.cat([scaled[a] * scaled[a:] for a in range(heads)])
        trace = (self.trace @ products).clamp(min=0)
        norms = (
            ((self.residuals.flatten(0, 1) @ products).view(2, -1, edges) * products)
            .sum(1)
            .clamp(min=0)
            .sqrt()
        )
        defined = trace > 0
        return torch.stack(
            [
                norms[0] / trace.clamp(min=tiny) * defined,
                trace * size**2 / self.width,
                norms[1] * size**2 / max(1, self.width * (self.width - 1)) ** 0.5,
                defined.to(mixing.dtype),
            ]
        )


def transport_forms(weights: OVWeights) -> TransportForms:
    heads, _, width = weights.W_O.shape
    U = fp64(weights.W_O)
    group = per_head(torch.arange(len(weights.W_V), device=U.device), heads)
    S = block_gram(fp64(weights.W_V).mT)[group][:, group]
    R = block_gram(U)
    K = torch.stack([(S[a] * R[a]).sum((-1, -2)) for a in range(heads)])
    norms = K.diagonal().clamp(min=0).sqrt()

    # fold[p] spreads the product of pair p over its (a, b) and (b, a) terms.
    first, second = torch.triu_indices(heads, heads, device=U.device)
    unit = torch.diag(torch.where(norms > 0, 1 / norms, 0))
    outer = unit[first, :, None] * unit[second, None, :]
    fold = (outer + outer.mT * (first != second)[:, None, None]).flatten(1)

    trace = fold @ K.flatten()
    square = fold @ _quartic_traces(S, R).reshape(heads**2, -1) @ fold.T
    diagonals = torch.cat([((S[a, a:].mT @ U[a]) * U[a:]).sum(1) for a in range(heads)])
    diagonals = diagonals * fold.sum(1, keepdim=True)
    residuals = torch.stack([square - trace.outer(trace) / width, square - diagonals @ diagonals.T])
    residuals = residuals.triu() + residuals.triu(1)
    like = {"device": weights.W_O.device, "dtype": torch.promote_types(weights.W_O.dtype, torch.float32)}
    return TransportForms(norms.to(**like), trace.to(**like), residuals.to(**like), width)  # type: ignore[call-overload]


def block_gram(blocks: Float[Tensor, "n k d"]) -> Float[Tensor, "n n k k"]:
    """blocks[a] @ blocks[b].T for every a and b."""
    count, size, _ = blocks.shape
    flat = blocks.reshape(count * size, -1)
    return (flat @ flat.T).view(count, size, count, size).transpose(1, 2).contiguous()


def _quartic_traces(S: Float[Tensor, "h h k k"], R: Float[Tensor, "h h k k"]) -> Float[Tensor, "h h h h"]:
    """T[a, b, c, d] = tr(S_ab R_bc S_cd R_da), a few (a, c) at a time: whole, it needs H^3 k^2 numbers."""
    heads, _, size, _ = S.shape
    T = S.new_empty(heads, heads, heads, heads)
    step = max(1, _SLICE_ELEMENTS // (heads * size * size))
    for a in range(heads):
        for start in range(a, heads, step):
            c = slice(start, start + step)
            left = S[a] @ R[c].mT
            right = R[a] @ S[c].mT
            block = left.flatten(2) @ right.flatten(2).mT
            T[a, :, c] = block.transpose(0, 1)
            T[c, :, a] = block.mT
    return T
