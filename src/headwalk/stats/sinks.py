"""Which keys soak up attention."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.reductions import ColumnSums, RowEntropy
from headwalk.errors import InputError
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.step import Step, Sums


def checked_threshold(threshold: SupportsFloat) -> float:
    if not 0 < float(threshold) < 1:
        raise InputError(f"threshold is a share of attention, between 0 and 1, not {threshold}.")
    return float(threshold)


class Sinks(StreamedStatistic):
    """A key's score in a head is the mean attention it receives; above `threshold`, it is a sink there.

    Keys: `first_token_score`, `first_token_sink_rate`, `sink_score`, `entropy` and `row_mass` per head;
    `sink_rate` and `peak_share` per layer. A causal mask alone favours early tokens, so on very short
    inputs even uniform attention passes the threshold.

    Several thresholds give the two rates a dimension `threshold`.
    """

    _needs_weights = False

    @checked
    def __init__(
        self,
        *,
        threshold: float | Iterable[SupportsFloat] = 0.3,
        prefix: str = "",
        queries: Positions | None = None,
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.threshold: float | list[float]
        if not isinstance(threshold, Iterable):
            self.threshold = checked_threshold(threshold)
            return
        self.threshold = sorted({checked_threshold(value) for value in threshold})
        if not self.threshold:
            raise InputError("threshold is empty.")
        swept = f"{prefix}threshold"
        vars(self)["dims"] = {"first_token_sink_rate": ("head", swept), "sink_rate": (swept,)}

    def _coordinates(self) -> dict[str, list[Any]]:
        return {f"{self.prefix}threshold": self.threshold} if isinstance(self.threshold, list) else {}

    def _settings(self) -> dict[str, Any]:
        return {"threshold": self.threshold}

    def _plan(self, step: Step) -> Callable[[], Sums]:
        attention, tokens = step.call.attention, step.call.key_tokens
        columns = step.sweep.add(ColumnSums(attention, step.rows))
        entropy = step.sweep.shared(RowEntropy, lambda: RowEntropy(attention))
        is_first = (tokens.positions == 0).to(step.row_count.device)
        # Cross-attention sees the same keys at every decoding step.
        new_keys = tokens.counted.sum(-1) * (step.call.source_tokens is None or not step.call.tokens.past)
        if attention.visibility.after == 0:
            step.facts.add("causal")
        if tokens.graph is not None:
            step.facts.add("graphs")

        def collect() -> Sums:
            received = step.by_slot(columns.sums)
            return {
                "received": received,
                **({"first": (received * is_first[:, None]).sum(-1)} if tokens.graph is None else {}),
                "entropy": step.total(entropy.entropy),
                "rows": step.row_count,
                "tokens": new_keys.to(received),
            }

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        rows = sums["rows"][:, None]
        scores = sums["received"] / rows[..., None]

        def passing(values: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
            """A rate at each threshold. An input with no rows stays NaN, which a comparison would make 0."""
            several = isinstance(self.threshold, list)
            rates = [
                reduce(torch.where(values.isnan(), values, values > t))
                for t in np.atleast_1d(self.threshold).tolist()
            ]
            return torch.stack(rates, -1) if several else rates[0]

        values = {}
        if "first" in sums:
            values["first_token_score"] = sums["first"] / rows
            values["first_token_sink_rate"] = passing(values["first_token_score"], lambda passed: passed)
        return values | {
            "sink_score": scores.amax(-1),
            "sink_rate": passing(scores, lambda passed: passed.mean(1).amax(-1)),
            "peak_share": sums["tokens"] * scores.mean(1).amax(-1),
            "entropy": sums["entropy"] / rows,
            "row_mass": scores.sum(-1),
        }

    def _left_out(self, facts: set[str]) -> dict[str, str]:
        return (
            {"first_token_score": "A graph has no first node, so there are no first-token keys."}
            if "graphs" in facts
            else {}
        )

    def _notes(self, lengths: Mapping[int, int], facts: set[str]) -> list[str]:
        def uniform_score(n: int) -> float:
            return float((1 / torch.arange(1, n + 1, device="cpu")).mean()) if "causal" in facts else 1 / n

        threshold = min(self.threshold) if isinstance(self.threshold, list) else self.threshold
        short = [n for n in lengths if n and uniform_score(n) > threshold]
        if not short or self.queries is not None:
            return []
        if "graphs" in facts:
            return [
                f"{sum(lengths[n] for n in short)} graphs are so small that uniform attention gives every node a "
                f"score above {threshold}."
            ]
        return [
            f"{sum(lengths[n] for n in short)} of {sum(lengths.values())} inputs are short ({max(short)} tokens or "
            f"fewer): there, uniform attention already gives the first token a score above {threshold}."
        ]
