"""Transport statistics as small forms in an edge's H mixing weights, so no d x d matrix is built.

With O = sum_h w_h M_h, the Gram matrix G = O^T O is linear in the H(H+1)/2 products w_a w_b. So its
trace is a linear form in those products, and any squared norm of a part of G is a quadratic one. Like forms
compare an edge's transport with another model's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.transport.ov import OVWeights, per_head
from headwalk.transport.precision import above_zero, float64_device, fp64
from headwalk.transport.products import ROUND_SIZE, inner_products

_SLICE_ELEMENTS = 2**21
_MOST_DOUBLES = 2**24
# The forms grow as the fourth power of the number of heads.
MAX_FORM_HEADS = 64
# Products of two shares held at once: about a CPU's share of cache, and enough to keep an accelerator busy.
CPU_PRODUCTS = 2**18
_ACCELERATOR_PRODUCTS = 2**23
_FEWEST_EDGES = 256
_TABLES = ("head_norms", "trace", "residuals")


def chance_deviation(
    squares: Float[Tensor, "*layer head edge"], groups: int, input_width: int, d_head: int
) -> Float[Tensor, "*layer edge"]:
    """The deviation of a sum of random maps of rank `d_head` with these squared norms.

    Heads that share their W_V add up to one such map.
    """
    by_group = squares if groups == squares.shape[-2] else squares.unflatten(-2, (groups, -1)).sum(-2)
    shares = by_group / above_zero(by_group.sum(-2, keepdim=True))
    return (1 / input_width + shares.square().sum(-2) / d_head).sqrt()


@dataclass(frozen=True, eq=False)
class TransportForms:
    """Forms for heads scaled to unit norm, which keeps fourth powers inside fp32's range.

    Those of a stack of layers have a first dimension of layers.
    """

    head_norms: Float[Tensor, "*layer head"]
    trace: Float[Tensor, "*layer pair"]
    # norm(G - cI)^2 and the off-diagonal part's squared norm, each folded into an upper triangle. The
    # subtractions are done here in float64, so that a near-isometry loses no digits.
    residuals: Float[Tensor, "*layer 2 pair pair"]
    width: int
    # As `OVWeights.sizes`.
    groups: int
    input_width: int
    d_head: int

    @staticmethod
    def of_stack(layers: Sequence["TransportForms"]) -> "TransportForms":
        if len(layers) == 1:
            return layers[0]
        tables: dict[str, Any] = {
            name: torch.stack([getattr(own, name) for own in layers]) for name in _TABLES
        }
        return replace(layers[0], **tables)

    def of_layers(self, layers: slice) -> "TransportForms":
        if self.trace.ndim == 1:
            return self
        return replace(self, **{name: getattr(self, name)[layers] for name in _TABLES})

    def evaluate(self, mixing: Float[Tensor, "*layer head edge"]) -> Float[Tensor, "*layer 5 edge"]:
        """Per edge: deviation, mean diagonal, RMS off-diagonal, 1 where the deviation is defined, and its chance."""
        scaled = mixing * self.head_norms[..., None]
        size = scaled.abs().amax(-2)
        scaled = scaled.div_(above_zero(size)[..., None, :])
        trace, norms = self._of_products(scaled)
        defined = trace > 0
        square = size.square()
        return torch.stack(
            [
                norms[..., 0, :] / above_zero(trace) * defined,
                trace * square / self.width,
                norms[..., 1, :] * square / max(1, self.width * (self.width - 1)) ** 0.5,
                defined.to(mixing.dtype),
                chance_deviation(scaled.square(), self.groups, self.input_width, self.d_head) * defined,
            ],
            -2,
        )

    def _of_products(
        self, mixing: Float[Tensor, "*layer head edge"]
    ) -> tuple[Float[Tensor, "*layer edge"], Float[Tensor, "*layer 2 edge"]]:
        """The trace and the two norms. The products of pairs are many, so a few edges are taken at a time."""
        *layers, heads, edges = mixing.shape
        pairs = self.trace.shape[-1]
        budget = CPU_PRODUCTS if mixing.is_cpu else _ACCELERATOR_PRODUCTS
        step = max(_FEWEST_EDGES, budget // self.trace.numel() // ROUND_SIZE * ROUND_SIZE)
        # Products of round sizes are faster.
        mixing = pad(mixing.reshape(math.prod(layers), heads, edges), (0, -edges % ROUND_SIZE))
        forms = pad(self.residuals.reshape(-1, 2 * pairs, pairs), (0, 0, 0, -2 * pairs % ROUND_SIZE))
        parts = []
        for some in mixing.split(step, 2):
            products = pair_products(some)
            halves = inner_products(forms, products.mT)[:, : 2 * pairs].unflatten(1, (2, pairs))
            squares = halves.mul_(products[:, None]).sum(2)
            parts.append(torch.cat([self.trace.view(-1, 1, pairs) @ products, squares], 1))
        values = torch.cat(parts, 2)[..., :edges].clamp_(min=0).view(*layers, 3, edges)
        return values[..., 0, :], values[..., 1:, :].sqrt_()


@cache
@torch.inference_mode(False)
def _pairs(heads: int, device: torch.device) -> Int[Tensor, "2 pair"]:
    return torch.triu_indices(heads, heads, device=device)


def pair_products(shares: Float[Tensor, "*layer head edge"]) -> Float[Tensor, "*layer pair edge"]:
    """w_a w_b for the pairs with a <= b."""
    first, second = _pairs(shares.shape[-2], shares.device)
    return shares.index_select(-2, first).mul_(shares.index_select(-2, second))


def pair_numbers(count: int, device: torch.device) -> Int[Tensor, "n n"]:
    """Where (a, b) and (b, a) come among the pairs with a <= b."""
    own = torch.arange(count, device=device)
    low = torch.minimum(own[:, None], own)
    high = torch.maximum(own[:, None], own)
    return low * count - low * (low + 1) // 2 + high


class _BlockGram:
    """blocks[a] @ blocks[b].T. Only the pairs with a <= b are kept, and no whole weight is converted."""

    def __init__(self, blocks: Float[Tensor, "n k d"], heads: int) -> None:
        count, size, width = blocks.shape
        device = float64_device(blocks.device)
        self._repeats = heads // count
        self._numbers = pair_numbers(count, device)
        shape = count * (count + 1) // 2, size, size
        # Rounding these moves the results far less than the forms' own fp32 entries do.
        dtype = torch.float64 if math.prod(shape) <= _MOST_DOUBLES else torch.float32
        self._pairs = torch.empty(shape, dtype=dtype, device=device)
        # Several steps, so that most of the pairs with a > b are skipped.
        step = max(1, min(count // 4, _SLICE_ELEMENTS // (size * width)))
        for top in range(0, count, step):
            left = fp64(blocks[top : top + step])
            for start in range(top, count, step):
                right = fp64(blocks[start : start + step])
                products = (left.flatten(0, 1) @ right.flatten(0, 1).T).view(len(left), size, -1, size)
                for a, row in enumerate(products.transpose(1, 2), top):
                    first = max(a, start)
                    place = a * count - a * (a + 1) // 2 + first
                    self._pairs[place : place + start + len(right) - first] = row[first - start :]

    def row(self, head: int) -> Float[Tensor, "head k k"]:
        a = head // self._repeats
        row = self._pairs[self._numbers[a]].double()
        row[:a] = row[:a].mT.clone()
        return per_head(row, len(row) * self._repeats)


def _quartic_traces(S: _BlockGram, R: _BlockGram, pair: Int[Tensor, "h h"]) -> Float[Tensor, "pair pair"]:
    """tr(S_ab R_bc S_cd R_da), summed into the pairs (a, b) and (c, d)."""
    heads = len(pair)
    half = torch.zeros([heads * (heads + 1) // 2] * 2, dtype=torch.float64, device=pair.device)
    for a in range(heads):
        S_a, R_a = S.row(a), R.row(a)
        for c in range(a, heads):
            block = (S_a @ R.row(c).mT).flatten(1) @ (R_a @ S.row(c).mT).flatten(1).T
            half[pair[a, :, None], pair[c]] += block / 2 if a == c else block
    return half + half.T


def transport_forms(weights: OVWeights) -> TransportForms:
    heads, size, width = weights.W_O.shape
    S, R = _BlockGram(weights.W_V.mT, heads), _BlockGram(weights.W_O, heads)
    K = torch.stack([(S.row(a) * R.row(a)).sum((-1, -2)) for a in range(heads)])
    norms = K.diagonal().clamp(min=0).sqrt()
    unit = torch.where(norms > 0, 1 / norms, 0)
    first, second = _pairs(heads, K.device)
    scale = unit[first] * unit[second]
    # A pair of two heads stands for both (a, b) and (b, a).
    both = scale * (1 + (first != second))
    trace = K[first, second] * both
    square = _quartic_traces(S, R, pair_numbers(heads, K.device)).mul_(scale).mul_(scale[:, None])
    del R
    deviation = weights.placed(_folded(square.addr(trace, trace, alpha=-1 / width)))
    for columns in weights.W_O.split(max(1, _SLICE_ELEMENTS // (heads * size)), 2):
        U = fp64(columns)
        diagonals = (
            torch.cat([((S.row(a)[a:].mT @ U[a]) * U[a:]).sum(1) for a in range(heads)]) * both[:, None]
        )
        square.addmm_(diagonals, diagonals.T, alpha=-1)
    residuals = torch.stack([deviation, weights.placed(_folded(square))])
    return TransportForms(weights.placed(norms), weights.placed(trace), residuals, width, *weights.sizes)


def _folded(form: Float[Tensor, "pair pair"]) -> Float[Tensor, "pair pair"]:
    form.diagonal().div_(2)
    return form.triu_().mul_(2)


def head_factors(
    weights: OVWeights,
) -> tuple[Float[Tensor, "head d_head d_in"], Float[Tensor, "head d_head d_out"]]:
    return per_head(fp64(weights.W_V.detach()), weights.heads).mT, fp64(weights.W_O.detach())


def head_products(first: OVWeights, second: OVWeights) -> Float[Tensor, "head other_head"]:
    """K[a, b] = <M_a, M'_b>, in float64."""
    (V, U), (other_V, other_U) = head_factors(first), head_factors(second)
    other_V, other_U = (part.flatten(0, 1).to(V.device) for part in (other_V, other_U))
    rows = [
        ((other_V @ v.T) * (other_U @ u.T)).view(second.heads, -1).sum(1) for v, u in zip(V, U, strict=True)
    ]
    return torch.stack(rows)


def own_products(weights: OVWeights) -> Float[Tensor, "head head"]:
    return head_products(weights, weights)


def bilinear(
    left: Float[Tensor, "b head r c"], form: Float[Tensor, "head other"], right: Float[Tensor, "b other r c"]
) -> Float[Tensor, "b r c"]:
    """In float64, since these forms are subtracted from each other."""
    left, right = fp64(left), fp64(right)
    return ((form.to(left) @ right.flatten(2)).view(left.shape) * left).sum(1)
