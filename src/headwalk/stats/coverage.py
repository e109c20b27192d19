"""How much of each head's attention a cache of some size would keep.

A **window** keeps an input's first few keys and a row's last ones, as StreamingLLM does. A row's largest keys are the
most that any choice could keep. A row with no more keys than the budget is covered whatever its head does, so the
findings go by the attention that falls outside the window, beside how much of uniform attention would.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, ClassVar, SupportsIndex

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.largest import largest_sums
from headwalk.engine.tiles import Tile
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import AttentionCall, upload
from headwalk.record.facts import Fact
from headwalk.stats.base import Statistic
from headwalk.stats.chance import chance_total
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
            _SHORT_ROWS, SHARE),
        "top_mass": Key("head, budget", "mean_i Σ A^h_ij over the row's `budget` largest entries",
            "Attention on the largest keys", "The most attention that any choice of so many keys could keep.",
            _SHORT_ROWS, SHARE),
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
        budgets: SupportsIndex | Iterable[SupportsIndex],
        sinks: SupportsIndex = 4,
        *,
        prefix: str = "",
        queries: Positions | None = None,
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.budgets = sorted(
            {int(size) for size in (budgets if isinstance(budgets, Iterable) else [budgets])}
        )
        self.sinks = int(sinks)
        if self.sinks < 0:
            raise InputError(f"sinks is a number of keys, at least 0, not {sinks}.")
        if not self.budgets or self.budgets[0] < 1:
            raise InputError(
                f"budgets are numbers of keys, each at least 1, as in [64, 256], not {self.budgets}."
            )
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
        widths = at.once(
            ("window widths", *budgets, self.sinks),
            lambda: upload(torch.tensor(budgets, device="cpu").float() - self.sinks, attention.device),
        )
        far = partial(_far_mass, at.query_positions, at.key_positions, self.sinks, widths)
        if attention.visibility.after != 0 and at.rows.any():
            at.note(*(Fact(_SEES_AHEAD, layer=own.layer) for own in at.each_layer))

        def terms(tile: Tile) -> Tensor:
            outside = far(tile)
            window = (tile.pattern.sum(-1)[:, :, None] - outside).clamp(min=0)
            return torch.stack([window, largest_sums(tile.pattern, budgets).mT, outside], 2)

        by_row = at.row_sums(terms, shape=(attention.shape[1], 3, len(budgets)))
        chance = chance_total(at, ("far", *budgets, self.sinks), far, len(budgets))

        def collect() -> Sums:
            rows = by_row()
            at.show_tokens(dict(zip(Coverage._keys, rows.unbind(2), strict=False)))
            return {"masses": torch.cat([at.total(rows), chance()[:, :, None]], 2)}

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        return dict(zip(Coverage._keys, sums.mean("masses").unbind(2), strict=True))

    def _protocol_entries(self, facts: Collection[Fact]) -> dict[str, Any]:
        layers = sorted(fact.layer for fact in facts if fact.kind == _SEES_AHEAD)
        return {"non_causal_layers": layers} if layers else {}


def _far_mass(
    queries: Int[Tensor, "batch query"],
    keys: Int[Tensor, "batch key"],
    sinks: int,
    widths: Float[Tensor, "budget"],
    tile: Tile,
) -> Float[Tensor, "b head budget r"]:
    """The attention outside each window, which is the first `sinks` positions and a row's last `width`."""
    positions, visibility = tile.of_keys(keys)[:, None].float(), tile.attention.visibility
    if visibility.after == 0:
        last = tile.of_rows(queries)[:, :, None]
    else:
        is_seen = visibility.allowed(tile.batch, tile.rows, tile.keys, keys.device).any(1)
        last = positions.where(is_seen, -1).amax(-1, keepdim=True)
    ages = last - positions.where(positions >= sinks, torch.inf)
    is_far = (ages[:, :, None] >= widths[:, None]).to(tile.pattern.dtype)
    return (is_far @ tile.pattern.permute(0, 2, 3, 1)).permute(0, 3, 2, 1)
