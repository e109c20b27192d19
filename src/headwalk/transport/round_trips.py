"""An edge's transport beside its reverse edge's, as small forms in the two edges' shares of the heads.

With O = sum_a u_a M_a one way and O' = sum_b w_b M_b back, norm(O)^2 and tr(O O') are bilinear in the shares. And
norm(O O')^2 is bilinear in the products u_a u_c and w_b w_d, of which only H(H+1)/2 differ on each side.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.transport.forms import head_factors, pair_numbers, pair_products
from headwalk.transport.ov import OVWeights
from headwalk.transport.precision import fp64

# Products of shares that are held at a time: what a CPU's cache holds, and enough to keep an accelerator busy.
_CPU_ELEMENTS = 2**17
_ACCELERATOR_ELEMENTS = 2**24


class RoundTrips(NamedTuple):
    """The first two are in float64, since what they give is subtracted."""

    # <M_a, M_b> and tr(M_a M_b).
    products: Float[Tensor, "head head"]
    traces: Float[Tensor, "head head"]
    norms: Float[Tensor, "pair pair"] | None

    def evaluate(
        self, out: Float[Tensor, "head edge"], back: Float[Tensor, "head edge"]
    ) -> Float[Tensor, "4 edge"]:
        """Per edge: norm(O)^2, norm(O')^2, tr(O O') and norm(O O')^2."""
        norms = self.norms
        assert norms is not None
        step = max(1, (_CPU_ELEMENTS if out.is_cpu else _ACCELERATOR_ELEMENTS) // len(norms))

        def of_run(out: Tensor, back: Tensor) -> Tensor:
            trip = (norms @ pair_products(back.to(norms))).mul_(pair_products(out.to(norms))).sum(0)
            u, w = fp64(out), fp64(back)
            K, J = self.products.to(u), self.traces.to(u)
            terms = [(K @ u).mul_(u), (K @ w).mul_(w), (J @ w).mul_(u)]
            return torch.stack([*(term.sum(0) for term in terms), trip.to(u)])

        return torch.cat(list(map(of_run, out.split(step, 1), back.split(step, 1))), 1)


def _head_pairs(left: Float[Tensor, "n k d"], right: Float[Tensor, "n k d"]) -> Float[Tensor, "n n k k"]:
    """left[a] @ right[b].T for every a and b."""
    count, size, _ = left.shape
    products = left.flatten(0, 1) @ right.flatten(0, 1).T
    return products.view(count, size, count, size).transpose(1, 2).contiguous()


def _gram(blocks: Float[Tensor, "n k d"]) -> Float[Tensor, "n n k k"]:
    """`_head_pairs(blocks, blocks)` for half the work."""
    count, size, _ = blocks.shape
    pairs = blocks.new_empty(count, count, size, size)
    for a in range(count):
        pairs[a:, a] = (blocks[a:].flatten(0, 1) @ blocks[a].T).view(-1, size, size)
        pairs[a, a + 1 :] = pairs[a + 1 :, a].mT
    return pairs


def _norms(S: Tensor, R: Tensor, C: Tensor) -> Float[Tensor, "pair pair"]:
    """From the products of the heads' factors: V with V, U with U, and U with V."""
    heads = len(S)
    pair = pair_numbers(heads, S.device)
    form = S.new_zeros([heads * (heads + 1) // 2] * 2)
    for b in range(heads):
        into_b, read_by_b = C[:, b].contiguous(), R[:, b].contiguous()
        for c in range(heads):
            # <M_a M_b, M_c M_d> = <S_ca C_ab, C_cd R_db>. It is the same with (a, b) and (c, d) exchanged.
            block = (S[c] @ into_b).flatten(1) @ (C[c, b:] @ read_by_b[b:]).flatten(1).T
            block[:, 1:] *= 2
            form[pair[c, :, None], pair[b, b:]] += block
    return form


def _forms(weights: OVWeights, with_norms: bool) -> RoundTrips:
    V, U = (factor.contiguous() for factor in head_factors(weights))
    S, R, C = _gram(V), _gram(U), _head_pairs(U, V)
    norms = weights.placed(_norms(S, R, C)) if with_norms else None
    return RoundTrips((S * R).sum((2, 3)), (C * C.permute(1, 0, 3, 2)).sum((2, 3)), norms)


def round_trips(weights: OVWeights) -> RoundTrips:
    return _forms(weights, with_norms=True)


def self_loops(weights: OVWeights) -> RoundTrips:
    """All that a causal layer needs, whose only edges with a reverse are its loops."""
    return _forms(weights, with_norms=False)
