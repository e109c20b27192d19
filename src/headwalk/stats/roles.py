"""Heads that attend to the previous token, to earlier copies of their own, or to what followed those.

Each role is a mask on the edges, made from the tokens' ids and positions. A score is the attention under that mask.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.stats.base import Statistic
from headwalk.stats.keys import SHARE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import FinalSums, Sums

_REPEATS = "It is zero on text with no repeated token, whatever the head could do."


class HeadRoles(Statistic):
    """Keys: `previous_token_score`, `duplicate_token_score` and `induction_score`.

    Each is a share of the head's attention, as in TransformerLens's head detector. The last two are zero on
    a text with no repeated token, whatever the head could do. An image's tokens are no copies of each other.
    """

    _question = "What does each head read?"
    _keys: ClassVar[Keys] = {
        "previous_token_score": Key("head", "The share of A^h where j = i - 1", "Previous-token score",
            "The share of a head's attention on the token just before.", "It does not show what the head copies.",
            SHARE),
        "duplicate_token_score": Key("head", "The share where j < i holds the same token as i", "Duplicate-token score",
            "The share on earlier copies of the query's own token.", _REPEATS, SHARE),
        "induction_score": Key("head", "The share where j ≤ i, and j - 1 holds the same token as i", "Induction score",
            "The share on the tokens that followed those copies.", _REPEATS, SHARE),
    }  # fmt: skip

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        call, tokens = at.call, at.call.tokens
        call.require_one_token_set()
        if tokens.known_ids is None:
            reason = "its inputs are not token ids"
            if tokens.patches is not None:
                reason += " but an image's patches, which neither repeat nor have one order"
            raise NotApplicableError(reason)
        table = at.once(("roles", tokens), lambda: upload(_token_table(tokens), call.attention.device))
        queries = call.of_queries(table[:, tokens.past :])
        keys = call.of_keys(table)

        def terms(tile: Tile) -> Tensor:
            position, token, _ = tile.of_rows(queries)[:, :, None].unbind(-1)
            key_position, key_token, before_key = tile.of_keys(keys)[:, None].unbind(-1)
            roles = [
                key_position == position - 1,
                (key_token == token) & (key_position < position),
                (before_key == token) & (key_position <= position),
            ]
            wanted = torch.stack([*roles, torch.ones_like(roles[0])], 2).to(tile.pattern.dtype)
            return (wanted @ tile.pattern.permute(0, 2, 3, 1)).permute(0, 3, 2, 1)

        # For each head, the attention in the three roles and then all of it.
        by_row = at.row_sums(terms, shape=(call.attention.shape[1], 4), additive=True)

        def collect() -> Sums:
            attention = by_row()
            if at.row_scores is not None:
                at.show_tokens(_shares(attention))
            return {"attention": at.total(attention)}

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        return _shares(sums["attention"])


def _token_table(tokens: Tokens) -> Int[Tensor, "batch slot 3"]:
    """Each token's position and id, and the id of the one before."""
    assert tokens.known_ids is not None
    # Each placeholder holds other features, so each gets an id of its own.
    ids = torch.where(tokens.placeholders, -2 - tokens.positions, tokens.known_ids)
    last_real = torch.where(tokens.real, torch.arange(tokens.slots, device="cpu"), 0).cummax(1).values
    preceding = ids.gather(1, last_real.roll(1, 1)).masked_fill(tokens.positions < 1, -1)
    return torch.stack([tokens.positions, ids, preceding], 1).mT


def _shares(attention: Float[Tensor, "batch head 4 *rest"]) -> dict[str, Tensor]:
    return {key: attention[:, :, role] / attention[:, :, 3] for role, key in enumerate(HeadRoles._keys)}
