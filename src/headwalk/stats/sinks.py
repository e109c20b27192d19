"""Which keys soak up attention."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.reductions import ColumnSums, RowEntropy
from headwalk.errors import InputError
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.step import Step, Sums


class Sinks(StreamedStatistic):
    """A key's score in a head is the mean attention it receives; above `threshold`, it is a sink there.

    Keys: `first_token_score`, `first_token_sink_rate`, `sink_score`, `entropy` and `row_mass` per head;
    `sink_rate` and `peak_share` per layer. A causal mask alone favours early tokens, so on very short
    inputs even uniform attention passes the threshold.
    """

    _needs_weights = False

    @checked
    def __init__(self, *, threshold: float = 0.3, prefix: str = "", queries: Positions | None = None) -> None:
        super().__init__(prefix=prefix, queries=queries)
        if not 0 < threshold < 1:
            raise InputError(f"threshold is a share of attention, between 0 and 1, not {threshold}.")
        self.threshold = float(threshold)

    def _settings(self) -> dict[str, Any]:
        return {"threshold": self.threshold}

    def _plan(self, step: Step) -> Callable[[], Sums]:
        attention, tokens = step.call.attention, step.call.tokens
        columns = step.sweep.add(ColumnSums(attention, step.rows))
        entropy = step.sweep.shared(RowEntropy, lambda: RowEntropy(attention))
        is_first = (tokens.positions == 0).to(step.row_count.device)
        if attention.visibility.after == 0:
            step.facts.add("causal")

        def collect() -> Sums:
            received = step.by_slot(columns.sums)
            return {
                "received": received,
                "first": (received * is_first[:, None]).sum(-1),
                "entropy": step.total(entropy.entropy),
                "rows": step.row_count,
                "tokens": tokens.counted.sum(-1).to(received),
            }

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        rows = sums["rows"][:, None]
        scores, first = sums["received"] / rows[..., None], sums["first"] / rows
        # 1, or NaN for an input with no rows, which a comparison would turn into a count of zero.
        counts = rows / rows
        return {
            "first_token_score": first,
            "first_token_sink_rate": (first > self.threshold) * counts,
            "sink_score": scores.amax(-1),
            "sink_rate": (scores > self.threshold).to(scores.dtype).mean(1).amax(-1) * counts[:, 0],
            "peak_share": sums["tokens"] * scores.mean(1).amax(-1),
            "entropy": sums["entropy"] / rows,
            "row_mass": scores.sum(-1),
        }

    def _notes(self, lengths: Mapping[int, int], facts: set[str]) -> list[str]:
        def uniform_score(n: int) -> float:
            return float((1 / torch.arange(1, n + 1)).mean()) if "causal" in facts else 1 / n

        short = [n for n in lengths if n and uniform_score(n) > self.threshold]
        if not short or self.queries is not None:
            return []
        return [
            f"{sum(lengths[n] for n in short)} of {sum(lengths.values())} inputs are short ({max(short)} tokens or "
            f"fewer): there, uniform attention already gives the first token a score above {self.threshold}."
        ]
