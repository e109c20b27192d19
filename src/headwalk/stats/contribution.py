"""How much of what a layer writes comes from the first token."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from headwalk.engine.energy import contributions, value_grams
from headwalk.engine.reductions import RowSums
from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.record import upload
from headwalk.stats.base import Key, Keys, StreamedStatistic
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import Sums


class Contribution(StreamedStatistic):
    """Key: `first_token_contribution`, after Kobayashi et al. (2020).

    An edge contributes the norm of the vector that it adds to its query. Beside `first_token_score`, this
    tells an inert sink from one that carries something. The value bias counts, so folding it changes this.
    A sink can be inert because its heads cancel, which `HeadWrites` shows.
    """

    _command = "contribution"
    _keys: ClassVar[Keys] = {
        "first_token_contribution": Key("layer", "The first token's share of all the edges' contributions",
            "Output from the first token",
            "The first token's share of what the layer writes; far below its attention for an inert sink.",
            "It adds up sizes, so it does not show messages that cancel."),
    }  # fmt: skip

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        call = at.call
        if call.tokens.graph is not None:
            raise NotApplicableError("a graph has no first node; use Connection.contributions()")
        grams = at.with_earlier_keys("value grams", lambda: value_grams(call, at.sweep, call.key_tokens.new))
        is_first = upload(call.key_positions == 0, grams.device)

        def terms(tile: Tile) -> Tensor:
            sizes = contributions(tile, grams)
            return torch.stack([(sizes * tile.of_keys(is_first)[:, None]).sum(-1), sizes.sum(-1)], -1)

        rows = at.sweep.add(RowSums(call.attention, terms, 2))
        return lambda: {"sums": at.total(rows.sums.mT)}

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        return {"first_token_contribution": sums["sums"][:, 0] / sums["sums"][:, 1]}
