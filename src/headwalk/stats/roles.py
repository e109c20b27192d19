"""Heads that attend to the previous token, to earlier copies of their own, or to what followed those."""

from collections.abc import Callable

import torch
from torch import Tensor

from headwalk.engine.reductions import RowSums
from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.step import Step, Sums

_KEYS = ("previous_token_score", "duplicate_token_score", "induction_score")


class HeadRoles(StreamedStatistic):
    """Keys: `previous_token_score`, `duplicate_token_score` and `induction_score`.

    Each is a share of the head's attention, as in TransformerLens's head detector. The last two are zero on
    a text with no repeated token, whatever the head could do.
    """

    _needs_weights = False

    def _plan(self, step: Step) -> Callable[[], Sums]:
        call, tokens = step.call, step.call.tokens
        call.require_one_token_set()
        if tokens.ids is None:
            raise NotApplicableError("its inputs are not token ids")
        last_real = torch.where(tokens.real, torch.arange(tokens.slots, device="cpu"), 0).cummax(1).values
        preceding = tokens.ids.gather(1, last_real.roll(1, 1)).masked_fill(tokens.positions < 1, -1)
        table = torch.stack([tokens.positions, tokens.ids, preceding], -1).to(call.attention.device)

        def terms(tile: Tile) -> Tensor:
            position, token, _ = tile.of_rows(table[:, tokens.past :])[:, :, None].unbind(-1)
            key_position, key_token, before_key = tile.of_keys(table[:, call.first_key_slot :])[
                :, None
            ].unbind(-1)
            roles = [
                key_position == position - 1,
                (key_token == token) & (key_position < position),
                (before_key == token) & (key_position <= position),
            ]
            wanted = torch.stack([*roles, torch.ones_like(roles[0])], -1).to(tile.pattern.dtype)
            return tile.pattern.transpose(1, 2) @ wanted

        rows = step.sweep.add(RowSums(call.attention, terms, call.attention.shape[1], 4))
        return lambda: {"sums": step.total(rows.sums.movedim(1, -1))}

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        return {key: sums["sums"][..., column] / sums["sums"][..., 3] for column, key in enumerate(_KEYS)}
