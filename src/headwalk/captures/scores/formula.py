"""How a layer's scores come from q and k: a scale, perhaps a soft cap, and perhaps a position bias.

The record usually says. But a layer that works out its own scores, as BLOOM's does, shows only those, q and k. What
its scores hold beside q.k counts as a position bias if it is ALiBi's: a straight line along each row, with one slope
for each head. Anything else in a score is no product of parts.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.sparse import is_scored
from headwalk.engine.tiles import Tile
from headwalk.record import AttentionCall, upload
from headwalk.tap.checks import tolerance
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast

# Falcon rounds its ALiBi to bf16, whatever the model's dtype.
_ALIBI_ROUNDING = 2.0**-7


class Rows(NamedTuple):
    """Some rows of one input's scores, at the keys in `keys`."""

    keys: slice
    seen: Bool[Tensor, "head r c"]
    # Whether the score is the scaled q.k, under any soft cap, plus `position_bias`.
    holds: Bool[Tensor, "head r c"]
    position_bias: Float[Tensor, "head r c"] | None
    # The record's own scaled q.k, with no soft cap.
    products: Float[Tensor, "head r c"]


class _Rest(NamedTuple):
    """What the host's own scores hold beside q.k, and how much of that rounding can explain."""

    values: Float[Tensor, "head r c"]
    noise: Float[Tensor, "head r c"]
    seen: Bool[Tensor, "head r c"]

    @property
    def is_nothing(self) -> Bool[Tensor, "head r c"]:
        return (self.values.abs() <= self.noise) | ~self.seen

    def centred(self, table: Tensor) -> Float[Tensor, "head r c"]:
        mean = table.where(self.seen, 0).sum(-1, keepdim=True) / self.seen.sum(-1, keepdim=True)
        return (table - mean).where(self.seen, 0)


class ScoreFormula:
    """For one input of a call that has q and k."""

    @torch.no_grad()
    def __init__(self, call: AttentionCall, row: int) -> None:
        self._attention, self._row = call.attention, row
        self._positions = upload(call.key_positions[row], self._attention.device)
        self._slopes: Float[Tensor, "head 1 1"] | None = None
        if self._attention.given_scores is not None:
            last = int(call.query_positions[row].argmax())
            with no_autocast(self._attention.device):
                self._slopes = self._alibi_slopes(self._tile(slice(last, last + 1)))

    def _tile(self, queries: slice) -> Tile:
        return Tile(self._attention, slice(self._row, self._row + 1), queries)

    def _alibi_slopes(self, tile: Tile) -> Float[Tensor, "head 1 1"] | None:
        rest = self._rest(tile)
        # A line passes through any two scores, so two cannot tell ALiBi from a hook.
        can_tell = self._attention.given_pattern is None or rest.seen.sum(-1).min() > 2
        if rest.is_nothing.all() or not can_tell:
            return None
        positions = rest.centred(self._positions[tile.keys].to(rest.values))
        slopes = ((rest.centred(rest.values) * positions).sum(-1) / positions.square().sum(-1))[..., None]
        return slopes if self._is_line(tile, rest, slopes).all() and (slopes > 0).all() else None

    def _recorded_bias(self, tile: Tile) -> Float[Tensor, "head r c"] | None:
        bias = self._attention.bias
        return None if bias is None else bias[self._row, :, tile.rows, tile.keys].to(self._attention.dtype)

    def _plain_scores(self, tile: Tile) -> Float[Tensor, "head r c"]:
        scores = tile.products(self._attention.softcap)[0]
        bias = self._recorded_bias(tile)
        return scores if bias is None else scores + bias

    def _rest(self, tile: Tile) -> _Rest:
        q, k, given = self._attention.q, self._attention.k, self._attention.given_scores
        assert q is not None and k is not None and given is not None
        plain = self._plain_scores(tile)
        own = given[self._row, :, tile.rows, tile.keys]
        seen = is_scored(tile.scores[0]) & (own > torch.finfo(own.dtype).min / 2)
        q_sizes = q[self._row, :, tile.rows].to(plain).norm(dim=-1)
        k_sizes = per_head(k[self._row, :, tile.keys], len(plain)).to(plain).norm(dim=-1)
        noise = tolerance(q, given) * (
            self._attention.scale * q_sizes[:, :, None] * k_sizes[:, None] + own.abs()
        )
        return _Rest((own - plain).where(seen, 0), noise.where(seen, 0), seen)

    def _is_line(
        self, tile: Tile, rest: _Rest, slopes: Float[Tensor, "head 1 1"]
    ) -> Bool[Tensor, "head r 1"]:
        off = rest.centred(rest.values - slopes * self._positions[tile.keys])
        # A host gives its pattern too wherever a hook may have changed the scores.
        slack = _ALIBI_ROUNDING * rest.values.abs() if self._attention.given_pattern is None else 0
        return off.abs().amax(-1, keepdim=True) <= (rest.noise + slack).amax(-1, keepdim=True)

    @torch.no_grad()
    def rows(self, queries: slice) -> Rows:
        tile = self._tile(queries)
        with no_autocast(self._attention.device):
            scores, bias = tile.scores[0], self._recorded_bias(tile)
            before_edits = self._plain_scores(tile)
            seen = holds = is_scored(scores)
            if self._attention.given_scores is not None:
                rest = self._rest(tile)
                before_edits, seen = before_edits + rest.values, rest.seen
                if self._slopes is None:
                    holds = seen & rest.is_nothing
                else:
                    holds = seen & self._is_line(tile, rest, self._slopes)
                    bias = rest.values if bias is None else bias + rest.values
            is_unedited = (scores - before_edits).abs() <= tolerance(scores) * (1 + scores.abs())
            return Rows(tile.keys, seen, holds & is_unedited, bias, tile.products()[0])
