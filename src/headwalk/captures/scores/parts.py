"""Each token's q and k as a sum of parts, for one layer and one input, checked against the record.

A score's parts are the products of its query's parts with its key's. So a token's are worked out once, however many
edges it is in.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.captures.connection import Connection
from headwalk.captures.origin import unchanged_host
from headwalk.captures.pairwise import has_scores
from headwalk.captures.scores.formula import ScoreFormula
from headwalk.captures.scores.stream_parts import StreamParts, is_near
from headwalk.captures.stream import stream_of
from headwalk.captures.stream.readers import Projection
from headwalk.errors import NotApplicableError
from headwalk.record import upload
from headwalk.transport.frames import Norm
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast
from headwalk.transport.rotation import Turn, fitted_turn


class TokenParts(NamedTuple):
    """`q[i, h] @ k[j, g].T` splits the score of head h, in group g, but for any position bias. q holds the scale."""

    # The last is "bias".
    names: list[str]
    q: Float[Tensor, "token head part d_head"]
    k: Float[Tensor, "token group part d_head"]
    # Whether the parts sum to what the softmax saw. An edit or a hook can make that false.
    q_holds: Bool[Tensor, "token head"]
    k_holds: Bool[Tensor, "token head"]


def _through(norm: Norm | None, parts: Float[Tensor, "token part *own"], whole: Tensor) -> Tensor:
    """The norm is held at the scale of `whole`, and its bias joins the last part."""
    if norm is None:
        return parts
    parts = norm.held(parts, whole[:, None])
    if norm.bias is not None:
        parts[:, -1] += norm.bias.to(parts)
    return parts


def _projected(
    projection: Projection,
    parts: Float[Tensor, "token part d"],
    affine: Float[Tensor, "token group d_head"],
    groups: slice,
) -> Float[Tensor, "token part chosen d_head"]:
    """`affine` is of the whole state."""
    # A norm that spans the heads may centre them together.
    early, late = (slice(None), groups) if projection.spans_heads else (groups, slice(None))
    found = torch.einsum("tpd,gde->tpge", parts, projection.weight[early].to(parts))
    found[:, -1] += projection.bias[early].to(parts)
    if projection.spans_heads:
        found = _through(projection.norm, found.flatten(2), affine.flatten(1)).view(found.shape)
    else:
        found = _through(projection.norm, found, affine[:, early])
    found = found[:, :, late]
    return found if projection.factor == 1 else found * projection.factor


class ScoreParts:
    """`row` and every slot are the batch's own indices. A refusal is a clause, for the caller to put in a sentence."""

    @torch.no_grad()
    def __init__(self, layers: Mapping[int, Connection], layer: int, row: int, features: Any = None) -> None:
        call = layers[layer]._call
        host = unchanged_host(layers[layer]._origin, "query and key weights to split", "scores")
        if call.tokens.past:
            raise NotApplicableError(
                "this is a decoding step, whose earlier keys ran in other calls; run the finished text through the "
                "model in one call, and capture that"
            )
        try:
            stream = stream_of(host)
        except NotApplicableError as reason:
            raise NotApplicableError(f"t{str(reason)[1:-1]}") from None
        if all(own.layer != layer for own in stream.layers):
            raise NotApplicableError(f"layer {layer} does not run on token ids alone")
        attention = call.attention
        if attention.q is None or attention.k is None or not has_scores(call):
            raise NotApplicableError(
                f"in this call, layer {layer}'s scores were not a product of q and k, as under a hook on them"
            )
        self._q, self._k, self._scale = attention.q[row], attention.k[row], attention.scale
        self.formula = ScoreFormula(call, row)
        self.stream = StreamParts(stream, layers, layer, row, features)
        self._readers = stream.layers[self.stream.place].readers

    @torch.no_grad()
    def of_tokens(self, slots: Int[Tensor, "token"], head: int | None = None) -> TokenParts:
        """For real tokens, whose `slots` are on the CPU. With `head`, only that head and its group."""
        readers, device = self._readers, self._q.device
        heads = len(self._q)
        chosen = groups = slice(None)
        if head is not None:
            group = head * len(readers.k.weight) // heads
            chosen, groups = slice(head, head + 1), slice(group, group + 1)
        with no_autocast(device):
            names, parts, state = self.stream.of_tokens(slots)
            parts, x = _through(readers.pre_norm, parts, state), readers.normed(state)[:, None]
            affine_q, affine_k = readers.q.affine(x), readers.k.affine(x)
            q = _projected(readers.q, parts, affine_q, chosen)
            k = _projected(readers.k, parts, affine_k, groups)
            seen_q, seen_k = (
                per_head(table[:, upload(slots, device)], heads).transpose(0, 1)
                for table in (self._q, self._k)
            )
            if readers.pairs is not None:
                own = readers.q.finished(affine_q), per_head(readers.k.finished(affine_k), heads, 1)
                turn = self._turn(torch.stack(own, 2), torch.stack([seen_q, seen_k], 2), head)
                q, k = (turn.applied(table.flatten(1, 2)).view(table.shape) for table in (q, k))
            q_holds = is_near(q.sum(1), seen_q[:, chosen], readers.q.weight)
            k_holds = is_near(per_head(k.sum(1), q.shape[2], 1), seen_k[:, chosen], readers.k.weight)
        scaled = q * self._scale
        return TokenParts(names, scaled.transpose(1, 2), k.transpose(1, 2), q_holds, k_holds)

    def _turn(self, own: Float[Tensor, "token head 2 d_head"], seen: Tensor, head: int | None) -> Turn:
        """From each head's q and k, before and after the rotation."""
        assert self._readers.pairs is not None
        pairs = upload(self._readers.pairs, own.device)
        turn = fitted_turn(pairs, own.flatten(1, 2), seen.flatten(1, 2).to(own))
        if head is None or is_near(turn.applied(own.flatten(1, 2)), seen.flatten(1, 2)).all():
            return turn
        # An edit to another head has spoilt the fit.
        return fitted_turn(pairs, own[:, head], seen[:, head].to(own))
