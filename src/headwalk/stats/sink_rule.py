"""What makes a token a sink. Every statistic, experiment and finding takes the rule from here.

A mask alone gives some keys much attention: on nine causal tokens, uniform attention gives the first over 0.3. So by
default a score must also stand well above the one that uniform attention would give, which is its chance level.
"""

from typing import Any, SupportsFloat, overload

from torch import Tensor

from headwalk.engine.uniform import uniform_sums
from headwalk.errors import InputError
from headwalk.stats.measurement import Measurement

LEAST_SCORE = 0.3
TIMES_UNIFORM = 1.5


@overload
def checked_threshold(threshold: SupportsFloat) -> float: ...
@overload
def checked_threshold(threshold: None) -> None: ...
def checked_threshold(threshold: SupportsFloat | None) -> float | None:
    if threshold is None:
        return None
    if not 0 < float(threshold) < 1:
        raise InputError(f"threshold is a share of attention, between 0 and 1, not {threshold}.")
    return float(threshold)


def sink_bar(threshold: float | None, chance: Any) -> Any:
    """The score that a sink must pass. `chance` is a tensor or an array, and is not read if there is a threshold."""
    if threshold is not None:
        return threshold
    return (TIMES_UNIFORM * chance).clip(LEAST_SCORE)


def rule_in_words(threshold: float | None) -> str:
    if threshold is not None:
        return f"over {threshold:g}"
    return f"over {LEAST_SCORE:g} and over {TIMES_UNIFORM:g} times what uniform attention would give it"


def uniform_received(at: Measurement) -> Tensor:
    """For a statistic's sums, `[inputs, mask_head, slot]`. Layers with the same mask share one result."""
    attention, weighting = at.call.attention, at.weighting
    name = "uniform", attention.visibility, attention.edges, weighting, at.call.first_key_slot
    return at.once(name, lambda: at.by_slot(uniform_sums(attention, weighting.weights).flatten(0, 1)))
