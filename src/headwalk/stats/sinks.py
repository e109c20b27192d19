"""Which keys soak up attention.

A key's score is the mean of its column of the pattern. The same column sums under uniform attention give its chance
level, and `engine/sinks.py` says from the two whether it is a sink.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, SupportsFloat

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.keys import uniform_sums
from headwalk.engine.reductions import ColumnSums, RowEntropy
from headwalk.engine.sinks import checked_threshold, sink_bar
from headwalk.errors import InputError
from headwalk.record import AttentionCall
from headwalk.record.facts import Fact
from headwalk.stats.base import NO_FIRST_NODE, Statistic
from headwalk.stats.keys import NOT_NEGATIVE, SHARE, UP_TO_ONE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import BY_TOKEN, FinalSums, Sums, highest_of

_CAUSAL = Fact("causal")
_GRAPHS = Fact("graphs")
_RECEIVED = "sink_score" + BY_TOKEN


def uniform_received(at: Measurement) -> Float[Tensor, "inputs mask_head slot"]:
    """The column sums of uniform attention. Layers with the same mask share one result."""
    attention, weighting = at.call.attention, at.weighting
    name = "uniform", attention.visibility, attention.edges, weighting, at.call.key_layout
    return at.once(name, lambda: at.by_slot(uniform_sums(attention, weighting.weights).flatten(0, 1)))


class Sinks(Statistic):
    """A key's score in a head is the mean attention it receives. Where that is high enough, it is a sink there.

    Keys: `first_token_score`, `first_token_sink_rate`, `sink_score`, `entropy` and `row_mass` per head;
    `sink_rate` and `peak_share` per layer. The default rule adds `first_token_chance` and `sink_chance`.

    Args:
        threshold: By default a sink's score is over 0.3, and over 1.5 times the score that uniform attention would
            give it under the same mask and over the same rows. A number is used as given, as in the papers. Several
            give the two rates a dimension `threshold`.
    """

    _question = "Where does attention gather?"
    _keys: ClassVar[Keys] = {
        "first_token_score": Key("head", "s^h_0", "Attention on the first token",
            "The mean attention that the first token gets.", "It does not show whether that token carries anything.",
            SHARE, if_absent=NO_FIRST_NODE),
        "first_token_sink_rate": Key("head", "1 if the first token is a sink", "Inputs with a first-token sink",
            "The share of inputs in which the first token is a sink.", "It does not show by how much.", SHARE),
        "first_token_chance": Key("layer", "s_0 under uniform attention", "Chance level for the first token",
            "What the mask alone gives the first token.", "It depends on the inputs' lengths, and not on the model.",
            UP_TO_ONE),
        "sink_score": Key("head", "The largest s^h_j", "Attention on the top token",
            "The mean attention that a head's most-attended token gets.", "It does not say which token that is.",
            SHARE),
        "sink_chance": Key("head", "That key's score under uniform attention", "Chance level for the top token",
            "What the mask alone gives a head's most-attended token.", "It does not say which token that is.",
            UP_TO_ONE),
        "sink_rate": Key("layer", "The largest share of heads that one key is a sink in", "Heads sharing one sink",
            "The largest share of heads in which one token is a sink.",
            "It does not show that the sink matters; ablate it to find out.", SHARE),
        "peak_share": Key("layer", "n times the largest head-averaged score", "Top token over an even share",
            "How many times an even share the most-attended token gets.",
            "It grows with length, so compare like lengths.", NOT_NEGATIVE),
        "entropy": Key("head", "The mean row entropy, in nats", "Attention entropy (nats)",
            "Low for sharp heads and high for diffuse ones.",
            "Its ceiling grows with length, and it does not say where a head looks.", NOT_NEGATIVE),
        "row_mass": Key("head", "The mean row sum", "Attention row sum",
            "Below 1 where a learned sink or a dropped edge takes attention away.",
            "It is exactly 1 for an ordinary softmax, sink or no sink.", NOT_NEGATIVE),
    }  # fmt: skip

    @checked
    def __init__(
        self,
        *,
        threshold: float | Iterable[SupportsFloat] | None = None,
        prefix: str = "",
        queries: Positions | None = None,
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.threshold: float | list[float] | None
        if not isinstance(threshold, Iterable):
            self.threshold = checked_threshold(threshold)
            return
        self.threshold = sorted({checked_threshold(float(value)) for value in threshold})
        if not self.threshold:
            raise InputError("threshold is empty.")
        swept = f"{prefix}threshold"
        self.dims = {"first_token_sink_rate": ("head", swept), "sink_rate": (swept,)}

    def _coordinates(self) -> dict[str, list[Any]]:
        return {f"{self.prefix}threshold": self.threshold} if isinstance(self.threshold, list) else {}

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        attention, tokens = at.call.attention, at.call.key_tokens
        columns = at.sweep.add(ColumnSums(attention, at.row_weights))
        entropy = at.sweep.shared(RowEntropy)
        is_first = at.per_input(("first", tokens), lambda: (tokens.positions == 0)[..., None])
        uniform = {}
        if self.threshold is None:
            uniform["uniform"] = uniform_received(at)
            if tokens.graph is None:
                name = "uniform first", attention.visibility, at.weighting, at.call.key_layout
                uniform["uniform first"] = at.once(name, lambda: (uniform["uniform"] @ is_first).mean((1, 2)))
        if attention.visibility.after == 0:
            at.note(_CAUSAL)
        if tokens.graph is not None:
            at.note(_GRAPHS)

        def collect() -> Sums:
            at.show_tokens({"entropy": entropy.entropy})
            received = at.by_slot(columns.sums.flatten(0, 1))
            sums = {_RECEIVED: received, "entropy": at.total(entropy.entropy), "tokens": at.new_key_count}
            if tokens.graph is None:
                sums["first"] = (received @ is_first)[..., 0]
            return sums | uniform

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        scores = sums.mean(_RECEIVED)
        chance = sums.mean("uniform") if self.threshold is None else None
        shifts = sums.shifts.get(_RECEIVED)
        if shifts is not None:
            shifts = shifts / sums.rows[:, None, None, None]

        values = {}
        if "first" in sums:
            first = sums.mean("first")
            first_chance = None if chance is None else sums.mean("uniform first")[:, None]
            values["first_token_score"] = first
            values["first_token_sink_rate"] = self._are_sinks(first, first_chance)
            if first_chance is not None:
                values["first_token_chance"] = first_chance[:, 0]
        top, top_keys = highest_of(scores, shifts)
        peak, _ = highest_of(scores.mean(1), None if shifts is None else shifts.mean(2))
        top_chance = None if chance is None else chance.expand_as(scores).gather(-1, top_keys).mean(-1)
        if shifts is not None and "first" in sums:
            # The first token is a candidate that the sample did not choose, so all of the sample may score it.
            if top_chance is not None and first_chance is not None:
                top_chance = torch.where(first > top, first_chance, top_chance)
            top = torch.maximum(top, first)
            peak = torch.maximum(peak, first.mean(1))
        values["sink_score"] = top
        if top_chance is not None:
            values["sink_chance"] = top_chance
        return values | {
            "sink_rate": self._are_sinks(scores, chance).mean(1).amax(1),
            "peak_share": sums["tokens"] * peak,
            "entropy": sums.mean("entropy"),
            "row_mass": scores.sum(-1),
        }

    def _are_sinks(self, scores: Tensor, chance: Tensor | None) -> Tensor:
        """Several thresholds add a last dimension. An input with no rows stays NaN, which a comparison would make 0."""
        if isinstance(self.threshold, list):
            passed = torch.stack([scores > sink_bar(each, chance) for each in self.threshold], -1)
            scores = scores[..., None]
        else:
            passed = scores > sink_bar(self.threshold, chance)
        return torch.where(scores.isnan(), scores, passed)

    def _notes(self, lengths: Mapping[int, int], facts: Collection[Fact]) -> list[str]:
        def uniform_score(n: int) -> float:
            return float((1 / torch.arange(1, n + 1, device="cpu")).mean()) if _CAUSAL in facts else 1 / n

        if self.threshold is None:
            return []
        threshold = min(self.threshold) if isinstance(self.threshold, list) else self.threshold
        short = [n for n in lengths if n and uniform_score(n) > threshold]
        if not short or self.queries is not None:
            return []
        if _GRAPHS in facts:
            return [
                f"{sum(lengths[n] for n in short)} graphs are so small that uniform attention gives every node a "
                f"score above {threshold}. Leave out threshold= to allow for that."
            ]
        return [
            f"{sum(lengths[n] for n in short)} of {sum(lengths.values())} inputs are short ({max(short)} tokens or "
            f"fewer): there, uniform attention already gives the first token a score above {threshold}. "
            "Leave out threshold= to allow for that."
        ]
