"""How a layer's heads make q, k and v from the stream: a norm, an affine map, perhaps another norm, and a rotation.

With that in hand, each head can be given an input of its own, on a model that has only one. The rotation is not read
from the model. In each call it is fitted, as the one turn of each token's pairs of features that takes all the heads'
q and k to what the softmax saw. That serves any kind of rotary embedding, and what it leaves over is a check.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.errors import NotApplicableError
from headwalk.hosts.finding.norms import is_norm, read_norm
from headwalk.record import AttentionCall, upload
from headwalk.tap import Sublayer
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_parts
from headwalk.tap.query_key import column_choices
from headwalk.transport.frames import Norm
from headwalk.transport.ov import per_head
from headwalk.transport.precision import at_least_fp32
from headwalk.transport.rotation import Turn, fitted_turn, pairings

SITES = ("q", "k", "v")
# A norm, a projection, a second norm and a rotation each round.
ROUNDING_STEPS = 4
# A misfit that no other guess need try to beat, and by how much a later guess must beat an earlier one.
_EXACT = 1e-5
_BETTER = 1.5


@dataclass(frozen=True, eq=False)
class Projection:
    """One of q, k and v, from the pre-norm's result to just before any rotation."""

    weight: Float[Tensor, "group d d_head"]
    bias: Float[Tensor, "group d_head"]
    # Of each head's features, or if it `spans_heads`, of all the heads' together.
    norm: Norm | None = None
    spans_heads: bool = False
    factor: float = 1.0

    def affine(self, x: Float[Tensor, "token own d"]) -> Float[Tensor, "token head d_head"]:
        """One input serves all groups. With one for each query head, each of those gets a result of its own."""
        groups = len(self.weight)
        weight, bias = self.weight.to(x), self.bias.to(x)
        if x.shape[1] == 1:
            return torch.einsum("td,gde->tge", x[:, 0], weight) + bias
        by_group = torch.einsum("tghd,gde->tghe", x.unflatten(1, (groups, -1)), weight)
        return (by_group + bias[:, None]).flatten(1, 2)

    def norm_over(self, heads: int) -> Norm:
        """One that spans heads, for so many query heads' features end to end."""
        assert self.norm is not None

        def repeated(table: Tensor | None) -> Tensor | None:
            if table is None or len(table) == 1:
                return table
            return per_head(table.view(self.bias.shape), heads).flatten()

        return replace(self.norm, gain=repeated(self.norm.gain), bias=repeated(self.norm.bias))  # type: ignore[arg-type]

    def finished(self, affine: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token head d_head"]:
        if self.norm is not None and self.spans_heads:
            affine = self.norm_over(affine.shape[1]).whole(affine.flatten(1)).view_as(affine)
        elif self.norm is not None:
            affine = self.norm.whole(affine)
        return affine if self.factor == 1 else affine * self.factor


def by_token(table: Float[Tensor, "batch head slot d"]) -> Float[Tensor, "token head d"]:
    """A record's q, k or v, with the batch's slots end to end."""
    return table.transpose(1, 2).flatten(0, 1)


class Fitted(NamedTuple):
    turn: Turn | None
    # Whether some real token's q, k or v is not what the readers make of the stream. It stays on the device.
    differs: Bool[Tensor, ""]


@dataclass(frozen=True, eq=False)
class Readers:
    pre_norm: Norm | None
    q: Projection
    k: Projection
    v: Projection
    # As `Turn.order`, on the CPU; None where nothing is rotated.
    pairs: Int[Tensor, "d_head"] | None = None

    def normed(self, stream: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead d"]:
        return at_least_fp32(stream) if self.pre_norm is None else self.pre_norm.whole(stream)

    def read(
        self, site: str, inputs: Float[Tensor, "token own d"], turn: Turn | None
    ) -> Float[Tensor, "token head d_head"]:
        """What the softmax would see, given one stream for all heads or one for each. `turn` is of these tokens."""
        projection: Projection = getattr(self, site)
        found = projection.finished(projection.affine(self.normed(inputs)))
        return found if turn is None or site == "v" else turn.applied(found)

    @torch.no_grad()
    def fitted(self, stream: Float[Tensor, "batch slot d"], call: AttentionCall) -> Fitted:
        """To one call, in which `stream` entered the block and no edit has changed q, k or v."""
        q, k = call.attention.q, call.attention.k
        if q is None or k is None or call.source_tokens is not None:
            raise NotApplicableError("its scores are not a product of its own tokens' q and k")
        x = self.normed(stream.flatten(0, 1))[:, None]
        own = [each.finished(each.affine(x)) for each in (self.q, self.k, self.v)]
        seen = [by_token(table).to(x) for table in (q, k, call.v)]
        own = [per_head(mine, theirs.shape[1], 1) for mine, theirs in zip(own, seen, strict=True)]
        real = upload(call.tokens.real[:, call.tokens.past :].flatten(), x.device)
        own, seen = ([table.where(real[:, None, None], 0) for table in side] for side in (own, seen))
        turn = None
        if self.pairs is not None:
            turn = fitted_turn(upload(self.pairs, x.device), torch.cat(own[:2], 1), torch.cat(seen[:2], 1))
            own[:2] = map(turn.applied, own[:2])
        limit = ROUNDING_STEPS * tolerance(q, stream)
        gaps = [_is_far(mine, theirs, limit) for mine, theirs in zip(own, seen, strict=True)]
        return Fitted(turn, torch.stack(gaps).any())


def _is_far(found: Float[Tensor, "token head d"], wanted: Tensor, limit: float) -> Bool[Tensor, ""]:
    """A token whose vectors nearly cancel rounds as the others do."""
    sizes = wanted.flatten(1).norm(dim=1)
    return ~((found - wanted).flatten(1).norm(dim=1) <= limit * torch.maximum(sizes, sizes.mean())).all()


def _factors(
    guess: Float[Tensor, "head d_head"], wanted: Float[Tensor, "head d_head"], limit: float
) -> list[float]:
    """What may multiply an unrotated token's q or k, if the guess is right. Otherwise nothing."""

    def fits(factor: Tensor | float) -> bool:
        return bool((guess * factor - wanted).norm() <= limit * wanted.norm())

    # OPT scales q before the attention function sees it.
    for factor in (1.0, guess.shape[1] ** -0.5, float((guess * wanted).sum() / guess.square().sum())):
        if fits(factor):
            return [factor]
    # A long-context rotation may also scale the features that it turns. The turn will hold that.
    return [1.0] if fits((guess * wanted).sum(0) / guess.square().sum(0)) else []


def _projections(
    sublayer: Sublayer, x: Float[Tensor, "d"], seen: Tensor, heads: int, groups: int, limit: float
) -> list[Projection]:
    """Those that give `seen`, which is `[head, d_head]`, from the first token's `x`. That token is not rotated."""
    count, size = seen.shape
    norms: list[tuple[Norm | None, bool]] = [(None, False)]
    for module, spans_heads in product(filter(is_norm, named_parts(sublayer.module)), (False, True)):
        like = seen.new_zeros(count * size if spans_heads else size)
        if (norm := read_norm(module, like)) is not None:
            norms.append((norm, spans_heads))
    wanted = seen.to(x)
    found = []
    for weight, bias in sublayer.affine_maps():
        if len(weight) != len(x):
            continue
        parts = (
            column_choices(table, count, size, heads, groups)
            for table in (x @ weight.to(x) + bias, weight, bias)
        )
        for (affine, own_weight, own_bias), normed in product(zip(*parts, strict=True), norms):
            projection = Projection(own_weight.transpose(0, 1), own_bias, *normed)
            guess = projection.finished(affine[None])[0]
            found += [replace(projection, factor=factor) for factor in _factors(guess, wanted, limit)]
    return found


def _misfit(pairs: Tensor | None, unturned: Float[Tensor, "token any d_head"], seen: Tensor) -> float:
    """Each feature counts alike. In half precision, a few large ones that are not rotated would hide the rest."""
    guess = unturned if pairs is None else fitted_turn(pairs, unturned, seen).applied(unturned)
    sizes = seen.norm(dim=0).clamp(min=torch.finfo(seen.dtype).tiny)
    return float(((guess - seen).norm(dim=0) / sizes).mean())


@torch.no_grad()
def find_readers(sublayer: Sublayer, stream: Float[Tensor, "1 slot d"], call: AttentionCall) -> Readers:
    """From one call on a few tokens."""
    weights = call.transport_weights()
    if call.gate is not None or call.value_scale is not None:
        raise NotApplicableError("a gate or a norm scales each head's values or its result")
    q, k = call.attention.q, call.attention.k
    if isinstance(call.frame, str):
        raise NotApplicableError(call.frame)
    if q is None or k is None or call.state is not None or call.frame.value_norm is not None:
        raise NotApplicableError("its q, k and v are not each a projection of its own input")
    v = Projection(weights.W_V, weights.b_V)
    readers = Readers(call.frame.pre_norm, v, v, v)
    x = readers.normed(stream[0])[:, None]
    heads, groups = q.shape[1], len(weights.W_V)
    # A host may have given each query head its own copy of k.
    firsts = q[0, :, 0], k[0, :: k.shape[1] // groups, 0]
    limit = ROUNDING_STEPS * tolerance(q, stream)
    for_q, for_k = (_projections(sublayer, x[0, 0], first, heads, groups, limit) for first in firsts)
    seen = torch.cat([by_token(q), by_token(k[:, :: k.shape[1] // groups])], 1).to(x).cpu()
    best, least = None, torch.inf
    for of_q, of_k in product(for_q, for_k):
        unturned = torch.cat([each.finished(each.affine(x)) for each in (of_q, of_k)], 1).cpu()
        for pairs in pairings(q.shape[3]):
            # More freedom always fits a little better, and the simpler come first.
            if least > _EXACT and _BETTER * (misfit := _misfit(pairs, unturned, seen)) < least:
                best, least = replace(readers, q=of_q, k=of_k, pairs=pairs), misfit
    if best is None or best.fitted(stream, call).differs:
        raise NotApplicableError("its q and k are more than a projection, a norm and a rotation of its input")
    return best
