"""What `Connection.qk` gives: one matrix for each head, or on a rotary layer one for each offset too.

A capture holds a fixed W_Q W_K^T. A rotary layer's W_Q and W_K are read from the model when they are asked for. They
are the projections that some rotation takes to the recorded q and k. That rotation is fitted to each token, and the
turn from one token's to another's goes into W_Q.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, SupportsIndex

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk._typing import checked
from headwalk.captures.files import qk_or_reason
from headwalk.captures.linear_maps import Factored
from headwalk.captures.origin import Origin, unchanged_host
from headwalk.errors import InputError, NotApplicableError
from headwalk.hosts.finding.norms import is_norm
from headwalk.record import AttentionCall, upload
from headwalk.tap import Sublayer
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_parts
from headwalk.tap.query_key import NO_FIXED_QK, column_choices
from headwalk.transport.ov import per_head
from headwalk.transport.precision import at_least_fp32
from headwalk.transport.rotation import Turn, fitted_turn, pairings

# The search looks at so many tokens, and its answer is checked on all.
_SEARCHED_TOKENS = 4


class FixedQK(Factored):
    """It is the same at every offset, so code for rotary layers works here too."""

    @checked
    def __call__(self, offset: SupportsIndex) -> Factored:
        return Factored(self.A, self.B)


@dataclass(frozen=True, eq=False, repr=False)
class RotaryQK:
    """Call it with an offset. Used as a matrix, it says so."""

    __array_ufunc__ = None

    _layer: int
    _W_Q: Float[Tensor, "head d d_head"]
    _W_K: Float[Tensor, "head d d_head"]
    # Of one input's real tokens, and how far rounding may have moved it.
    _turn: Turn
    _limit: float

    @checked
    def __call__(self, offset: SupportsIndex) -> Factored:
        """`offset` is the query's position less the key's."""
        offset, (order, real, imaginary) = offset.__index__(), self._turn
        count = len(real)
        if abs(offset) >= count:
            raise InputError(
                f"The rotation is read from the capture, whose longest input has {count} tokens, so no two are "
                f"{abs(offset)} apart. Capture a longer input."
            )
        queries, keys = (slice(max(shift, 0), count + min(shift, 0)) for shift in (offset, -offset))
        a, b, c, d = real[queries], imaginary[queries], real[keys], imaginary[keys]
        turns = torch.stack([a * c + b * d, b * c - a * d])
        mean = turns.mean(1, keepdim=True)
        if (turns - mean).square().mean().sqrt() > self._limit * mean.norm(dim=0).mean():
            raise NotApplicableError(
                f"Connection.qk does not apply to layer {self._layer}: its rotation depends on more than how many "
                "tokens apart two are, as with an image's patches or gaps in position_ids."
            )
        return Factored(Turn(order, *mean).applied(self._W_Q), self._W_K.mT)

    def _needs_offset(self, *_: Any) -> NoReturn:
        raise NotApplicableError(
            f"Layer {self._layer} has a rotation, so its QK matrix depends on how far the query is after the key. "
            "Pass that offset: qk(1) is for the previous token."
        )

    __getitem__ = __matmul__ = __rmatmul__ = to_transformer_lens = _needs_offset
    A = B = AB = T = shape = property(_needs_offset)

    def __repr__(self) -> str:
        return f"RotaryQK(layer={self._layer}; call it with an offset, as in qk(1))"


class _Candidate(NamedTuple):
    weight: Float[Tensor, "d head d_head"]
    bias: Float[Tensor, "head d_head"]

    def of(self, x: Float[Tensor, "token d"]) -> Float[Tensor, "token head d_head"]:
        return torch.einsum("td,dhe->the", x, self.weight.to(x)) + self.bias.to(x)


def _misfit(order: Int[Tensor, "d_head"], own: Float[Tensor, "token any d_head"], seen: Tensor) -> float:
    """What the best turn leaves over, in the worst token."""
    gaps = fitted_turn(order, own, seen).applied(own) - seen
    return float((gaps.flatten(1).norm(dim=1) / seen.flatten(1).norm(dim=1)).max())


def _search(
    sublayer: Sublayer, x: Float[Tensor, "token d"], q: Tensor, k: Tensor, limit: float
) -> tuple[_Candidate, _Candidate, Int[Tensor, "d_head"]] | None:
    """The projections and the pairs of features that come nearest to q and k, which are `[token, head, d_head]`."""
    (_, heads, size), groups = q.shape, k.shape[1]
    maps = [(weight, bias) for weight, bias in sublayer.affine_maps() if len(weight) == x.shape[1]]

    def candidates(count: int) -> list[tuple[_Candidate, Tensor]]:
        tables = ([column_choices(table, count, size, heads, groups) for table in pair] for pair in maps)
        found = [_Candidate(*choice) for pair in tables for choice in zip(*pair, strict=True)]
        return [(each, each.of(x).cpu()) for each in found]

    q, both = q.cpu(), torch.cat([q, k], 1).cpu()
    orders = [order for order in pairings(size) if order is not None]
    for_k = candidates(groups)
    fits = [
        (_misfit(order, torch.cat([own_q, own_k], 1), both), of_q, of_k, order)
        for of_q, own_q in candidates(heads)
        for order in orders
        if _misfit(order, own_q, q) <= limit
        for of_k, own_k in for_k
    ]
    return min(fits, key=lambda fit: fit[0])[1:] if fits else None


@torch.no_grad()
def _rotary(sublayer: Sublayer, call: AttentionCall) -> RotaryQK:
    if call.tokens.past:
        raise NotApplicableError(
            "a rotation, a norm or a hook acts on q or k, and a decoding step cannot show which; use the prompt's call"
        )
    assert call.x is not None and call.attention.q is not None and call.attention.k is not None
    row = int(call.tokens.real.sum(1).argmax())
    slots = upload(call.tokens.real[row].nonzero()[:, 0], call.attention.device)
    x = at_least_fp32(call.x[row, slots])
    q, k = (table[row][:, slots].transpose(0, 1).to(x) for table in (call.attention.q, call.attention.k))
    # The projection and the rotation each round.
    limit = 2 * tolerance(call.attention.q, call.x)
    last = slice(-_SEARCHED_TOKENS, None)
    if (found := _search(sublayer, x[last], q[last], k[last], limit)) is not None:
        of_q, of_k, order = found
        own, seen, order = (
            torch.cat([of_q.of(x), of_k.of(x)], 1),
            torch.cat([q, k], 1),
            upload(order, x.device),
        )
        if _misfit(order, own, seen) <= limit:
            W_Q, W_K = (each.weight.to(x, copy=True).transpose(0, 1) for each in (of_q, of_k))
            return RotaryQK(
                sublayer.layer, W_Q, per_head(W_K, len(W_Q)), fitted_turn(order, own, seen), limit
            )
    has_norm = any(map(is_norm, named_parts(sublayer.module)))
    cause = (
        "a norm in it, an edit or a hook" if has_norm else "an edit, a hook or something else but a rotation"
    )
    raise NotApplicableError(
        f"{cause} acts on q or k, so it has no fixed QK matrix at any offset"
        + ("; explain_score holds a norm at its scale for one score" if has_norm else "")
    )


def qk_of(call: AttentionCall, layer: int, origin: Origin | None) -> FixedQK | RotaryQK:
    qk = qk_or_reason(call)
    if not isinstance(qk, str):
        return FixedQK(*qk)
    if qk != NO_FIXED_QK or origin is None or (origin.host is not None and origin.host.sharding is not None):
        raise NotApplicableError(qk)
    if origin.host is None:
        raise NotApplicableError(f"{qk}. For a rotary layer's, pass the model: hw.load_capture(path, model)")
    host = unchanged_host(origin, "query and key weights", "QK matrices")
    return _rotary(next(sublayer for sublayer in host.sublayers if sublayer.layer == layer), call)
