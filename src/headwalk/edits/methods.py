"""Calls an edit's public methods, keeps their results to what was chosen, and checks what a user's return."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.edits.plan import Place
from headwalk.edits.tiling import has_foreign_keys, require_any_tiling
from headwalk.engine.rewrites import changed_before_backward, rewritten_edges
from headwalk.engine.sparse import is_scored
from headwalk.errors import InputError
from headwalk.record import AttentionCall, EdgeSet, EditTile, Rewrite, Tokens, upload
from headwalk.record.transforms import in_backward
from headwalk.transport.precision import no_autocast

# What a masked score holds. With -inf, the gradient of `scores * weight` would be NaN.
MASKED_SCORE = -1e9
_ONLY_SOME = (
    " A tile holds only some inputs. To treat them differently, make an edit for each, with queries=."
)


@dataclass(frozen=True, eq=False)
class Method:
    """One of an edit's public methods, at one place. `Edit` makes it and calls `at_rows` or `at_edges`."""

    edit_name: str
    point: str
    function: Callable[[Tensor, EditTile], Any]
    place: Place
    is_users: bool
    # Reads the edit's attributes, which must not change before backward has run the method again.
    settings: Callable[[], dict[str, Any]]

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
            hint = "" if tile.mask is None else _ONLY_SOME
            raise InputError(
                f"{self.name} returned {found} in layer {tile.layer}. It must return a float tensor of the shape "
                f"that it was given, {list(given.shape)}.{hint}"
            )
        return new.to(given)

    def _applied(self, old: Tensor, chosen: Tensor, tile: EditTile) -> Tensor:
        new = self._result(old, tile)
        if self.is_users:
            self._require_valid(old, new, chosen)
            place, checked = (tile.layer, self.point), self.place.plan.checked
            if tile.mask is not None and (place not in checked or has_foreign_keys(tile)):
                require_any_tiling(self.name, self._result, old, new, chosen, tile)
                checked.add(place)
        return torch.where(chosen, new, old)

    def _require_valid(self, old: Tensor, new: Tensor, chosen: Tensor) -> None:
        valid = new < torch.inf if self.point == "scores" else new.isfinite()
        invalid = chosen & ~(valid & (new >= 0) if self.point == "pattern" else valid)
        # What was broken already has an error of its own.
        if invalid.any() and old.isfinite()[chosen.expand_as(old)].all():
            value = new[invalid][0].item()
            found = (
                "NaN"
                if math.isnan(value)
                else value
                if math.isinf(value)
                else f"a negative weight, {value:.3g},"
            )
            raise InputError(f"{self.name} returned {found} in layer {self.place.layer}.")

    def at_rows(self, old: Tensor, chosen: Tensor, tokens: Tokens, keys: Tensor) -> Tensor:
        """For states, values and z, which are edited whole."""
        if not self.place.note(chosen):
            return old
        positions = upload(tokens.positions[:, tokens.past :], old.device), upload(keys, old.device)
        return self._applied(old, upload(chosen, old.device), EditTile(self.place.layer, *positions))

    def _at_tile(
        self, settings: dict[str, Any], old: Float[Tensor, "b h r c"], chosen: Tensor, tile: EditTile
    ) -> Float[Tensor, "b h r c"]:
        assert tile.mask is not None
        if in_backward() and (changed := [n for n, v in self.settings().items() if v != settings.get(n, v)]):
            raise changed_before_backward(self.name, f"its attribute {changed[0]!r}")
        if self.point == "pattern":
            # A padding row is shown as uniform. Renormalising its zeros would make every gradient NaN.
            filler = ~tile.mask.any(-1, keepdim=True) / old.shape[3]
            chosen = chosen & tile.mask
            return torch.where(chosen, self._applied(old.where(tile.mask, filler.to(old)), chosen, tile), old)
        given = old.masked_fill(~tile.mask, MASKED_SCORE)
        new = self._applied(given, chosen & tile.mask, tile)
        # A row that would have no key left stays as it was.
        has_key = (is_scored(new) & tile.mask).any(-1, keepdim=True)
        if self.is_users:
            # A row with one key, such as a causal model's first, is emptied by any removal.
            emptied = ~has_key & (tile.mask.sum(-1, keepdim=True) > 1)
            self.place.plan.note_scores(
                tile.layer, emptied.any((0, 2, 3)), (has_key & (new != given)).any((0, 2, 3))
            )
        return torch.where(tile.mask & has_key, new.clamp(min=torch.finfo(new.dtype).min), old)

    def at_edges(self, call: AttentionCall, edges: EdgeSet) -> AttentionCall:
        """For scores and patterns. On a dense layer the method joins the recipe, and runs for each tile."""
        attention = call.attention
        if not self.place.note(edges.rows):
            return call
        function = partial(self._at_tile, self.settings() if torch.is_grad_enabled() else {})
        rewrite = Rewrite(
            self.name, self.place.layer, function, edges, call.query_positions, call.key_positions
        )
        if attention.edges is not None:
            with no_autocast(attention.device):
                attention = rewritten_edges(attention, rewrite, self.point == "scores")
        elif self.point == "scores":
            attention = replace(attention, score_rewrites=(*attention.score_rewrites, rewrite))
        else:
            attention = replace(attention, pattern_rewrites=(*attention.pattern_rewrites, rewrite))
        return replace(call, attention=attention)
