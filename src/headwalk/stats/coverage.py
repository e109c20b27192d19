"""How much of each head's attention a cache of some size would keep.

A **window** keeps an input's first few keys and a row's last ones, as StreamingLLM does. A row's largest keys are the
most that any choice could keep. A row with no more keys than the budget is covered whatever its head does, so the
findings go by the attention that falls outside the window, beside how much of uniform attention would.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar, SupportsIndex

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk._typing import Indices, Positions, checked
from headwalk.engine.row_parts import keys_before, largest_sums, sums_from
from headwalk.engine.tiles import Tile, tile_slices
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import AttentionCall, upload
from headwalk.record.facts import Fact
from headwalk.record.numbers import whole_numbers
from headwalk.stats.base import Statistic
from headwalk.stats.head_sums import HeadSums, chance_total
from headwalk.stats.keys import SHARE, UP_TO_ONE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import FinalSums, Sums

_SEES_AHEAD = "sees ahead"
_SHORT_ROWS = "A row with no more keys than the budget counts as covered, so it is high on short inputs."


class Coverage(Statistic):
    """Keys: `window_mass`, `top_mass`, `far_mass` and `far_chance`, by layer, head and `budget`.

    First and last are by position, so a key that a cache has evicted still takes its place in the window.

    Args:
        budgets: How many keys a row may keep. One number, or several.
        sinks: How many of those are the input's first tokens. The rest of the window is the row's last keys.
    """

    _question = "How much attention would a small cache keep?"
    _keys: ClassVar[Keys] = {
        "window_mass": Key("head, budget", "mean_i Σ A^h_ij over the first `sinks` keys and the last budget - sinks",
            "Attention in the window", "The attention that a cache of the first and the latest keys would keep.",
            _SHORT_ROWS, UP_TO_ONE),
        "top_mass": Key("head, budget", "mean_i Σ A^h_ij over the row's `budget` largest entries",
            "Attention on the largest keys", "The most attention that any choice of so many keys could keep.",
            _SHORT_ROWS, UP_TO_ONE),
        "far_mass": Key("head, budget", "mean_i Σ A^h_ij over the keys outside the window",
            "Attention outside the window", "The attention that a cache of the first and the latest keys would lose.",
            "Losing attention does not show that the output changes; knock those edges out to see.", SHARE),
        "far_chance": Key("head, budget", "`far_mass` under uniform attention", "Chance level outside the window",
            "How much of its attention the mask alone would put outside the window.",
            "It depends on the inputs' lengths and the mask, and not on the weights.", UP_TO_ONE),
    }  # fmt: skip

    @checked
    def __init__(
        self,
        budgets: Indices,
        sinks: SupportsIndex = 4,
        *,
        prefix: str = "",
        queries: Positions | None = None,
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        if isinstance(budgets, list | tuple | range) and not budgets:
            raise InputError("budgets is empty. Pass numbers of keys, as in [64, 256].")
        self.budgets = sorted(whole_numbers(budgets, "budgets"))
        (self.sinks,) = whole_numbers(sinks, "sinks")
        if self.sinks < 0:
            raise InputError(f"sinks is a number of keys, at least 0, not {sinks}.")
        if self.budgets[0] < 1:
            raise InputError(f"A budget is a number of keys, at least 1, not {self.budgets[0]}.")
        if self.budgets[0] < self.sinks:
            raise InputError(
                f"A budget includes its sinks, so a budget of {self.budgets[0]} cannot hold sinks={self.sinks}. "
                "Pass fewer sinks, or larger budgets."
            )
        self.dims = dict.fromkeys(self._keys, ("head", f"{prefix}budget"))

    def _coordinates(self) -> dict[str, list[Any]]:
        return {f"{self.prefix}budget": self.budgets}

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        attention, budgets = at.call.attention, self.budgets
        if at.call.tokens.graph is not None or attention.edges is not None:
            raise NotApplicableError("a graph's nodes have no first and last, and no cache")
        name = "window", *budgets, self.sinks, attention.visibility, at.call.key_layout, at.call.rows
        window = partial(_inside_and_outside, at.once(name, lambda: self._cuts(at)))
        if attention.visibility.after != 0 and at.rows.any():
            at.note(*(Fact(_SEES_AHEAD, layer=own.layer) for own in at.each_layer))

        def terms(tile: Tile) -> Tensor:
            return torch.cat([window(tile), largest_sums(tile.pattern, budgets)], 3)

        sums = at.sweep.add(HeadSums(attention, terms, 3 * len(budgets)))
        chance = chance_total(at, name, window, 2 * len(budgets))

        def collect() -> Sums:
            names = "window_mass", "far_mass", "top_mass"
            at.show_tokens(dict(zip(names, sums.by_row.chunk(3, 2), strict=True)))
            totals = dict(zip(names, at.total(sums.by_row).chunk(3, 2), strict=True))
            return totals | {"far_chance": chance()[..., len(budgets) :]}

        return collect

    def _cuts(self, at: Measurement) -> Int[Tensor, "batch query cut"]:
        """For each row: its first key, the first after its sinks, and the first of each budget's last keys."""
        ends = _last_positions(at)[..., None] + 1
        widths = upload(torch.tensor(self.budgets, device="cpu") - self.sinks, ends.device)
        positions = pad((ends - widths).clamp(min=self.sinks), (1, 0), value=self.sinks)
        return pad(keys_before(at.call.key_positions, positions), (1, 0))

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        return {key: sums.mean(key) for key in Coverage._keys}

    def _protocol_entries(self, facts: Collection[Fact]) -> dict[str, Any]:
        layers = sorted(fact.layer for fact in facts if fact.kind == _SEES_AHEAD)
        return {"non_causal_layers": layers} if layers else {}


def _last_positions(at: Measurement) -> Int[Tensor, "batch query"]:
    """That of the last key which the mask shows each row. Under a causal mask it is the row's own."""
    attention, positions = at.call.attention, at.key_positions
    if attention.visibility.after == 0:
        return at.query_positions
    last = torch.zeros_like(at.query_positions)
    for batch, rows in tile_slices(attention):
        is_seen = attention.visibility.allowed(batch, rows, slice(0, positions.shape[1]), positions.device)
        last[batch, rows] = positions[batch, None].where(is_seen.any(1), -1).amax(-1)
    return last


def _inside_and_outside(cuts: Int[Tensor, "batch query cut"], tile: Tile) -> Float[Tensor, "b head r part"]:
    """The attention in each budget's window, and then that outside each."""
    whole, after_sinks, last = sums_from(tile, tile.pattern, cuts).tensor_split([1, 2], 3)
    return torch.cat([whole - after_sinks + last, after_sinks - last], 3).clamp_(min=0)
