"""Which keys soak up attention."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.reductions import ColumnSums, RowEntropy
from headwalk.errors import InputError
from headwalk.stats.base import NO_FIRST_NODE, Key, Keys, StreamedStatistic
from headwalk.stats.measurement import Fact, Measurement
from headwalk.stats.sums import Sums

_CAUSAL, _GRAPHS = Fact("causal"), Fact("graphs")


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

    _command = "sinks"
    _question = "Where does attention gather?"
    _keys: ClassVar[Keys] = {
        "first_token_score": Key("head", "s^h_0", "Attention on the first token",
            "The mean attention that the first token gets.", "It does not show whether that token carries anything."),
        "first_token_sink_rate": Key("head", "1 if s^h_0 exceeds the threshold", "Inputs with a first-token sink",
            "The share of inputs in which the first token passes the threshold.",
            "On short causal inputs even uniform attention passes."),
        "sink_score": Key("head", "The largest s^h_j", "Attention on the top token",
            "The mean attention that a head's most-attended token gets.", "It does not say which token that is."),
        "sink_rate": Key("layer", "The largest share of heads that one key is a sink in", "Heads sharing one sink",
            "The largest share of heads in which one token passes the threshold.",
            "It does not show that the sink matters; ablate it to find out."),
        "peak_share": Key("layer", "n times the largest head-averaged score", "Top token over an even share",
            "How many times an even share the most-attended token gets.",
            "It grows with length, so compare like lengths."),
        "entropy": Key("head", "The mean row entropy, in nats", "Attention entropy (nats)",
            "Low for sharp heads and high for diffuse ones.",
            "Its ceiling grows with length, and it does not say where a head looks."),
        "row_mass": Key("head", "The mean row sum", "Attention row sum",
            "Below 1 where a learned sink or a dropped edge takes attention away.",
            "It is exactly 1 for an ordinary softmax, sink or no sink."),
    }  # fmt: skip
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

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        attention, tokens = at.call.attention, at.call.key_tokens
        columns = at.sweep.add(ColumnSums(attention, at.weighting.on(attention.device)))
        entropy = at.sweep.shared(RowEntropy, lambda: RowEntropy(attention))
        is_first = at.per_input(("first", tokens), lambda: (tokens.positions == 0)[..., None])
        if attention.visibility.after == 0:
            at.facts.add(_CAUSAL)
        if tokens.graph is not None:
            at.facts.add(_GRAPHS)

        def collect() -> Sums:
            at.show_tokens({"entropy": entropy.entropy})
            received = at.by_slot(columns.sums.flatten(0, 1))
            return {
                "received": received,
                **({"first": (received @ is_first)[..., 0]} if tokens.graph is None else {}),
                "entropy": at.total(entropy.entropy),
                "rows": at.row_count,
                "tokens": at.new_key_count,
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

    def _by_key(self, sums: Sums) -> dict[str, Tensor]:
        return {"sink_score": sums["received"] / sums["rows"][:, None, None]}

    def _left_out(self, facts: Collection[Fact]) -> dict[str, str]:
        return {"first_token_score": NO_FIRST_NODE} if _GRAPHS in facts else {}

    def _notes(self, lengths: Mapping[int, int], facts: Collection[Fact]) -> list[str]:
        def uniform_score(n: int) -> float:
            return float((1 / torch.arange(1, n + 1, device="cpu")).mean()) if _CAUSAL in facts else 1 / n

        threshold = min(self.threshold) if isinstance(self.threshold, list) else self.threshold
        short = [n for n in lengths if n and uniform_score(n) > threshold]
        if not short or self.queries is not None:
            return []
        if _GRAPHS in facts:
            return [
                f"{sum(lengths[n] for n in short)} graphs are so small that uniform attention gives every node a "
                f"score above {threshold}."
            ]
        return [
            f"{sum(lengths[n] for n in short)} of {sum(lengths.values())} inputs are short ({max(short)} tokens or "
            f"fewer): there, uniform attention already gives the first token a score above {threshold}."
        ]
