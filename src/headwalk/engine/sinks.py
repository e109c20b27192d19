"""What a sink is. Every statistic, edit, study and finding takes its score, its rule and its choice from here.

A key's score in a head is the mean attention that it gets from the rows that count. A mask alone gives some keys much
attention: on nine causal tokens, uniform attention gives the first over 0.3. So by default a sink's score must also
stand well above the one that uniform attention would give, which is its chance level. Where one token has to be
chosen, it is the one with the highest score, whether or not that passes the rule.
"""

from typing import Any, SupportsFloat, overload

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.keys import uniform_sums
from headwalk.engine.reductions import ColumnSums
from headwalk.engine.sweep import Sweep
from headwalk.errors import InputError
from headwalk.record import Attention
from headwalk.transport.precision import no_autocast

LEAST_SCORE = 0.3
TIMES_UNIFORM = 1.5
# Symmetric nodes score alike but for rounding, which changes with the batch. Scores this close are a tie.
_TIE = 1e-5


@torch.no_grad()
def key_scores(attention: Attention, rows: Bool[Tensor, "batch query"]) -> Float[Tensor, "batch head key"]:
    """On the CPU: the mean attention that each key gets from these rows."""
    sweep = Sweep(attention)
    with no_autocast(attention.device):
        columns = sweep.add(ColumnSums(attention, rows[:, None].float()))
        sweep.run()
    return columns.sums[:, 0].cpu() / rows.sum(-1).clamp(min=1)[:, None, None]


@torch.no_grad()
def chance_scores(
    attention: Attention, rows: Bool[Tensor, "batch query"]
) -> Float[Tensor, "batch mask_head key"]:
    """The same if each row spread its attention evenly over the keys that it can see."""
    with no_autocast(attention.device):
        sums = uniform_sums(attention, rows[:, None].float())
    return sums[:, 0].cpu() / rows.sum(-1).clamp(min=1)[:, None, None]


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


def top_tokens(
    scores: Float[Tensor, "batch slot"],
    among: Bool[Tensor, "batch slot"],
    count: Int[Tensor, "batch 1"] | int = 1,
) -> Bool[Tensor, "batch slot"]:
    """The `count` tokens of each row that score highest, of those in `among`. A tie goes to the earliest."""
    ordered, order = scores.sort(dim=1, descending=True)
    ranks = pad((ordered[:, 1:] < ordered[:, :-1] * (1 - _TIE)).cumsum(1), (1, 0))
    return lowest_ranked(torch.zeros_like(ranks).scatter(1, order, ranks), among, count)


def lowest_ranked(
    ranks: Int[Tensor, "batch slot"], among: Bool[Tensor, "batch slot"], count: Int[Tensor, "batch 1"] | int
) -> Bool[Tensor, "batch slot"]:
    """The same for whole numbers, of which the lowest come first."""
    order = ranks.argsort(dim=1, stable=True)
    in_order = among.gather(1, order)
    return torch.zeros_like(among).scatter(1, order, in_order & (in_order.cumsum(1) <= count))
