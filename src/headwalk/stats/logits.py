"""The largest attention logit, whose growth comes before many a training run's divergence."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from headwalk.engine.keys import highest_scores
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.stats.base import Statistic
from headwalk.stats.keys import ANY, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.rows import RowChoice
from headwalk.stats.sums import HIGHEST, FinalSums, Sums
from headwalk.transport.precision import fp64

_NO_SCORE = torch.finfo(torch.float32).min


class MaxLogit(Statistic):
    """Key: `max_logit`. Over inputs it is the maximum, not the mean, so it has no standard error.

    It includes any position bias, and edits to the scores. In a layer with a soft cap it is taken before the cap, and
    so before those edits. It is exact under `max_rows` too, since a sample would miss the largest.
    """

    _question = "How large do the scores get?"
    _keys: ClassVar[Keys] = {
        "max_logit": Key("head", "The largest visible score, before any soft cap", "Largest logit",
            "The largest score in any row of any input.",
            "Adding a constant to a row's scores changes it, but not the attention.", ANY, is_maximum=True),
    }  # fmt: skip

    def _rows(self, call: AttentionCall, max_rows: int | None) -> RowChoice:
        return RowChoice(self.queries, max_rows=None)

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        if not at.call.has_true_scores:
            raise NotApplicableError("its host shows only the pattern, not the scores")
        rows = highest_scores(at.call.attention).where(at.row_mask[:, None], _NO_SCORE).clamp(min=_NO_SCORE)
        at.show_tokens({"max_logit": rows.where(rows > _NO_SCORE / 2, torch.nan)})
        return lambda: {HIGHEST: fp64(rows.amax(-1))}

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        return {"max_logit": sums[HIGHEST].where(sums[HIGHEST] > _NO_SCORE / 2, torch.nan)}
