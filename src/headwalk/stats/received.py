"""The attention that each position receives.

The sums are kept by position and not by slot, so that inputs line up however they were padded.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from headwalk.engine.keys import rows_seeing
from headwalk.engine.reductions import ColumnSums
from headwalk.record import AttentionCall
from headwalk.stats.base import Statistic
from headwalk.stats.keys import SHARE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.rows import RowChoice
from headwalk.stats.sums import FinalSums, Sums


class Received(Statistic):
    """Keys: `received` and `received_per_query`, by layer, head and `position`.

    An input that is too short for a position is left out there; `report.count(key)` says how many are in. It is
    exact under `max_rows` too, since a sample would miss the few rows that see a late key.
    """

    _question = "Where does attention gather?"
    _keys: ClassVar[Keys] = {
        "received": Key("head, position", "s^h_j", "Attention received",
            "The mean attention that each position gets.", "A causal mask alone makes it fall with position.", SHARE),
        "received_per_query": Key("head, position", "Σ_i A^h_ij over the number of rows whose mask shows key j",
            "Attention from rows that see it", "The mean attention on a position, among the rows that can see it.",
            "The last positions are seen only by themselves and their neighbours.", SHARE),
    }  # fmt: skip
    dims = dict.fromkeys(_keys, ("head", "position"))

    def _rows(self, call: AttentionCall, max_rows: int | None) -> RowChoice:
        return RowChoice(self.queries, max_rows=None)

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        attention, tokens = at.call.attention, at.call.key_tokens
        columns = at.sweep.add(ColumnSums(attention, at.row_weights))
        mask = attention.visibility, attention.edges
        seeing = at.once(("rows seeing", mask, at.weighting), lambda: rows_seeing(attention, at.rows))
        order = at.per_input(("slots in order", tokens), lambda: (~tokens.real).argsort(dim=1, stable=True))

        def by_position(per_key: Tensor) -> Tensor:
            slots = at.by_slot(per_key)
            return slots.gather(2, order.long()[:, None].expand_as(slots))

        return lambda: {
            "received": by_position(columns.sums[:, 0]),
            "seeing": by_position(seeing.expand_as(columns.sums[:, 0])),
            "tokens": at.new_key_count,
        }

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        longest = int(sums["tokens"].max())
        sums.positions = tuple(range(longest))
        received, seeing = sums["received"][..., :longest], sums["seeing"][..., :longest]
        is_there = torch.arange(longest, device=received.device) < sums["tokens"][:, None, None]
        return {
            "received": (received / sums.rows[:, None, None]).where(is_there, torch.nan),
            "received_per_query": (received / seeing).where(is_there & (seeing > 0), torch.nan),
        }
