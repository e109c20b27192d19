"""The paths' effects as running means and variances, so that nothing as large as their table grows with the corpus.

A curve needs the means over the half of the inputs that ranks the paths. So each half has a tally of its own.
"""

from functools import reduce

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.record import upload
from headwalk.record.hashing import mix
from headwalk.run.accumulator import Totals
from headwalk.run.columns import Column
from headwalk.transport.tally import Tally

# The tallies' places among the totals. Without a curve, all inputs rank the paths.
RANKING, HELD_OUT = 0, 1
# Effects that are in float64 at once.
_ENTRIES = 2**22


def are_held_out(numbers: Int[Tensor, "input"], seed: int) -> Bool[Tensor, "input"]:
    """One of each two neighbours, by a coin, since inputs often come sorted or with their templates in turn."""
    coins = mix(seed, numbers.numpy() // 2) % 2
    return numbers % 2 == torch.from_numpy(coins.astype("int64"))


def by_path(
    effects: Float[Tensor, "input sender receiver"], is_path: Bool[Tensor, "sender receiver"]
) -> Float[Tensor, "input path"]:
    """On the CPU."""
    senders, receivers = upload(is_path.nonzero(), effects.device).T
    return effects[:, senders, receivers].cpu()


def as_table(
    values: Float[Tensor, "*lead path"], is_path: Bool[Tensor, "sender receiver"], fill: float
) -> Tensor:
    table = values.new_full((*values.shape[:-1], *is_path.shape), fill)
    table[..., is_path] = values
    return table


def _total(tallies: list[Tally]) -> Tally:
    return reduce(lambda total, more: total.plus(more, None), tallies)


def tallied(effects: Float[Tensor, "input path"], is_held_out: Bool[Tensor, "input"]) -> Totals:
    tallies = {}
    for half in (RANKING, HELD_OUT):
        rows = (is_held_out == half).nonzero()[:, 0]
        if len(rows):
            parts = rows.split(max(1, _ENTRIES // effects.shape[1]))
            tallies[half] = _total([Tally.of(effects[part].double()) for part in parts])
    column = Column("path_effect", ("path",), (effects.shape[1],))
    return Totals(tallies=tallies, columns=dict.fromkeys(tallies, (column,)))


def of_all_inputs(totals: Totals) -> Tally:
    return _total([totals.tallies[half] for half in sorted(totals.tallies)])
