"""Upper bounds on any key's score, after Bismuth (arXiv 2610.19324)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.reductions import LogitRange, RowMass
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.sinks import checked_threshold
from headwalk.stats.step import Step, Sums

# A hook that zeroes an entry makes the range infinite.
_WIDEST = 1e4


class Bounds(StreamedStatistic):
    """Keys, per head: `logit_range`, `spread_bound`, and `spread_rules_out`.

    The last is 1 where the bound is at most `threshold`, so that no key can be a sink. A high bound says
    nothing: it allows a sink without showing one.
    """

    _needs_weights = False

    @checked
    def __init__(self, *, threshold: float = 0.3, prefix: str = "", queries: Positions | None = None) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.threshold = checked_threshold(threshold)

    def _settings(self) -> dict[str, Any]:
        return {"threshold": self.threshold}

    def _plan(self, step: Step) -> Callable[[], Sums]:
        attention = step.call.attention
        ranges = step.sweep.shared(LogitRange, lambda: LogitRange(attention))
        mass = step.sweep.shared(RowMass, lambda: RowMass(attention))

        def collect() -> Sums:
            keys = ranges.keys.mT
            spread = torch.where(keys > 0, ranges.ends.sum(2).mT, 0).clamp(max=_WIDEST)
            # A hook may leave a row with more than its full mass.
            bound = torch.where(keys > 0, mass.mass.clamp(min=1) / (1 + (keys - 1) * (-spread).exp()), 0)
            return {"range": step.total(spread), "spread": step.total(bound), "rows": step.row_count}

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        rows = sums["rows"][:, None]
        values = {"logit_range": sums["range"] / rows, "spread_bound": sums["spread"] / rows}
        return values | {"spread_rules_out": (values["spread_bound"] <= self.threshold) * (rows / rows)}
