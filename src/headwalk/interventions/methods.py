"""Calls an edit's public methods, keeps their results to what was chosen, and checks what a user's return."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.rewrites import rewritten_edges
from headwalk.engine.sparse import is_scored
from headwalk.errors import InputError
from headwalk.geometry.precision import no_autocast
from headwalk.interventions.plan import Place
from headwalk.record import AttentionCall, EdgeSet, EditTile, Rewrite, Tokens

# What a masked score holds. With -inf, the gradient of `scores * weight` would be NaN.
MASKED_SCORE = -1e9
_FAULTS = {"scores": "NaN or +inf", "pattern": "NaN, inf or a negative weight"}


@dataclass(frozen=True, eq=False)
class Method:
    """One of an edit's public methods, at one place. `Edit` makes it and calls `at_rows` or `at_edges`."""

    edit_name: str
    point: str
    function: Callable[[Tensor, EditTile], Any]
    place: Place
    is_users: bool

    @property
    def name(self) -> str:
        return f"{self.edit_name}.{self.point}"

    def _result(self, given: Tensor, tile: EditTile) -> Tensor:
        try:
            # A copy, which the method may change in place.
            new = self.function(given.clone() if self.is_users else given, tile)
        except Exception as error:
            error.add_note(
                f"{self.name} was given a tile of shape {list(given.shape)} in layer {tile.layer}."
            )
            raise
        if not isinstance(new, Tensor) or new.shape != given.shape or not new.is_floating_point():
            found = (
                f"{new.dtype} of shape {list(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
            )
            raise InputError(
                f"{self.name} returned {found} in layer {tile.layer}. It must return a float tensor of the shape "
                f"that it was given, {list(given.shape)}."
            )
        return new.to(given)

    def _applied(self, old: Tensor, chosen: Tensor, tile: EditTile) -> Tensor:
        new = self._result(old, tile)
        if self.is_users:
            valid = new < torch.inf if self.point == "scores" else new.isfinite()
            valid = valid & (new >= 0) if self.point == "pattern" else valid
            # What was broken already has an error of its own.
            if (chosen & ~valid).any() and old.isfinite()[chosen.expand_as(old)].all():
                raise InputError(
                    f"{self.name} returned {_FAULTS.get(self.point, 'NaN or inf')} in layer {tile.layer}."
                )
            if tile.mask is not None and (tile.layer, self.point) not in self.place.plan.checked:
                self._require_any_tiling(old, new, chosen, tile)
        return torch.where(chosen, new, old)

    @torch.no_grad()
    def _require_any_tiling(self, old: Tensor, new: Tensor, chosen: Tensor, tile: EditTile) -> None:
        """Refuse a method that indexes its tile as if it were the whole layer, as `scores[:, :, -1]` does."""
        assert tile.mask is not None
        places = chosen.any(3).any(1).nonzero()
        if not len(places) or len(old) * old.shape[2] == 1:
            return
        with torch.random.fork_rng([old.device] * old.is_cuda):
            is_random = _differ(self._result(old, tile), new, chosen)
            for b, i in () if is_random else places[[0, -1]].tolist():
                row = slice(b, b + 1), slice(None), slice(i, i + 1)
                alone = EditTile(
                    tile.layer,
                    tile.query_positions[row[0], row[2]],
                    tile.key_positions[row[0]],
                    tile.mask[row],
                )
                if _differ(self._result(old[row], alone), new[row], chosen[row]):
                    raise InputError(
                        f"{self.name} edits a row differently when it is given that row alone. A tile holds only some "
                        "rows of some inputs, so choose them with queries= or tile.query_positions, not by index."
                    )
        self.place.plan.checked.add((tile.layer, self.point))

    def at_rows(self, old: Tensor, chosen: Tensor, tokens: Tokens, keys: Tensor) -> Tensor:
        """For states, values and z, which are edited whole."""
        if not self.place.note(chosen):
            return old
        positions = tokens.positions[:, tokens.past :].to(old.device), keys.to(old.device)
        return self._applied(old, chosen.to(old.device), EditTile(self.place.layer, *positions))

    def _at_tile(
        self, old: Float[Tensor, "b h r c"], chosen: Tensor, tile: EditTile
    ) -> Float[Tensor, "b h r c"]:
        assert tile.mask is not None
        if self.point == "pattern":
            return self._applied(old, chosen & tile.mask, tile)
        new = self._applied(old.masked_fill(~tile.mask, MASKED_SCORE), chosen & tile.mask, tile)
        # A row that would have no key left stays as it was.
        has_key = (is_scored(new) & tile.mask).any(-1, keepdim=True)
        return torch.where(tile.mask & has_key, new.clamp(min=torch.finfo(new.dtype).min), old)

    def at_edges(self, call: AttentionCall, edges: EdgeSet) -> AttentionCall:
        """For scores and patterns. On a dense layer the method joins the recipe, and runs for each tile."""
        attention, tokens = call.attention, call.tokens
        if not self.place.note(edges.rows):
            return call
        positions = tokens.positions[:, tokens.past :], call.key_positions
        rewrite = Rewrite(self.name, self.place.layer, self._at_tile, edges, *positions)
        if attention.edges is not None:
            with no_autocast(attention.device):
                attention = rewritten_edges(attention, rewrite, self.point == "scores")
        elif self.point == "scores":
            attention = replace(attention, score_rewrites=(*attention.score_rewrites, rewrite))
        else:
            attention = replace(attention, pattern_rewrites=(*attention.pattern_rewrites, rewrite))
        return replace(call, attention=attention)


def _differ(a: Tensor, b: Tensor, chosen: Tensor) -> bool:
    return bool((chosen & ~torch.isclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True)).any())
