"""Forms that compare an edge's transport with another: its reverse edge's, or another model's."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.transport.ov import OVWeights, per_head
from headwalk.transport.precision import fp64

_CHUNK_ELEMENTS = 2**21


def _factors(
    weights: OVWeights,
) -> tuple[Float[Tensor, "head d_head d_in"], Float[Tensor, "head d_head d_out"]]:
    return per_head(fp64(weights.W_V.detach()), weights.heads).mT, fp64(weights.W_O.detach())


def head_products(first: OVWeights, second: OVWeights) -> Float[Tensor, "head other_head"]:
    """K[a, b] = <M_a, M'_b>, in float64."""
    (V, U), (other_V, other_U) = _factors(first), _factors(second)
    other_V, other_U = (part.flatten(0, 1).to(V.device) for part in (other_V, other_U))
    rows = [
        ((other_V @ v.T) * (other_U @ u.T)).view(second.heads, -1).sum(1) for v, u in zip(V, U, strict=True)
    ]
    return torch.stack(rows)


def own_products(weights: OVWeights) -> Float[Tensor, "head head"]:
    return head_products(weights, weights)


def _head_pairs(left: Float[Tensor, "n k d"], right: Float[Tensor, "n k d"]) -> Float[Tensor, "n n k k"]:
    """left[a] @ right[b].T for every a and b."""
    count, size, _ = left.shape
    products = left.flatten(0, 1) @ right.flatten(0, 1).T
    return products.view(count, size, count, size).transpose(1, 2).contiguous()


def round_trip_traces(weights: OVWeights) -> Float[Tensor, "head head"]:
    """J[a, b] = tr(M_a M_b)."""
    V, U = _factors(weights)
    C = _head_pairs(U, V)
    return torch.einsum("abkl,balk->ab", C, C)


@dataclass(frozen=True, eq=False)
class RoundTripForm:
    """norm(O O')^2, as a quadratic form in the products of two edges' shares."""

    matrix: Float[Tensor, "pair pair"]

    def evaluate(
        self, out: Float[Tensor, "edge head"], back: Float[Tensor, "edge head"]
    ) -> Float[Tensor, "edge"]:
        step = max(1, _CHUNK_ELEMENTS // len(self.matrix))
        norms = []
        for first, second in zip(out.split(step), back.split(step), strict=True):
            products = (first[:, :, None] * second[:, None]).flatten(1).to(self.matrix)
            norms.append(((products @ self.matrix) * products).sum(1))
        return torch.cat(norms)


def round_trip_form(weights: OVWeights) -> RoundTripForm:
    V, U = _factors(weights)
    heads = weights.heads
    S, R, C = _head_pairs(V, V), _head_pairs(U, U), _head_pairs(U, V)
    form = S.new_empty(heads, heads, heads, heads)
    for c in range(heads):
        for b in range(heads):
            # <M_a M_b, M_c M_d> = <S_ca C_ab, C_cd R_db>
            form[:, b, c] = (S[c] @ C[:, b]).flatten(1) @ (C[c] @ R[:, b]).flatten(1).T
    return RoundTripForm(
        form.view(heads**2, -1).to(weights.W_O.device, torch.promote_types(weights.W_O.dtype, torch.float32))
    )


def bilinear(
    left: Float[Tensor, "b head r c"], form: Float[Tensor, "head other"], right: Float[Tensor, "b other r c"]
) -> Float[Tensor, "b r c"]:
    """In float64, since these forms are subtracted from each other."""
    left, right = fp64(left), fp64(right)
    return ((form.to(left) @ right.flatten(2)).view(left.shape) * left).sum(1)
