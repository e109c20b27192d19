"""Runs an edit's public methods.

A method sees all heads and rows, and its result is kept only where the edit's choices say. States, values and z are
edited whole. Scores and patterns are never held whole, so there the method joins the record, and runs on each tile.
What a user's method returns is checked: for its shape, for NaN, and for whether it depends on the tiling.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import pad, threshold

from headwalk.edits.base import Edit, Pairwise
from headwalk.edits.plan import Place
from headwalk.engine.rewrites import changed_before_backward, rewritten_edges
from headwalk.engine.sparse import is_scored
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import AttentionCall, EdgeSet, EditTile, Rewrite, Tokens, upload
from headwalk.record.attention import NarrowTile
from headwalk.record.autograd import in_backward
from headwalk.record.fingerprints import attribute_marks
from headwalk.tap.draft import Amend, HeadOutputs, State
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast

# What a masked score holds. With -inf, the gradient of `scores * weight` would be NaN.
MASKED_SCORE = -1e9
_ONLY_SOME = (
    " A tile holds only some inputs. To treat them differently, make an edit for each, with queries=."
)


def edit_state(edit: Edit, place: Place, point: str, state: State, tokens: Tokens) -> State:
    method = _Method(edit, point, place)
    if not method.is_users and (edited := edit._edit_state(place, point, state, tokens)) is not None:
        return edited
    return method.at_rows(state, edit._tokens(place, tokens)[..., None], tokens, tokens.positions)


def edit_record(edit: Edit, place: Place, point: str, call: AttentionCall) -> AttentionCall:
    method = _Method(edit, point, place)
    # A closed form stands for the built-in method, and not for one that a subclass has put in its place.
    if not method.is_users and (edited := edit._edit_at(point, place, call)) is not None:
        return edited
    keys = edit._keys(place, call)
    if point != "values":
        return method.at_edges(call, EdgeSet(place.rows(call), keys))
    if call.edge_values is not None:
        raise NotApplicableError(
            f"{method.name} does not apply to layer {place.layer}: its values depend on the edge."
        )
    if not isinstance(keys, Tensor):
        raise InputError(
            f"{method.name} edits values, which all rows share, so hw.recent cannot choose them."
        )
    chosen = keys[:, None, :, None] & place.heads(call)[:, None, None]
    v = per_head(call.v, call.attention.shape[1], dim=1)
    edited = replace(call, v=method.at_rows(v, chosen, call.tokens, call.key_positions))
    return edited.without_transport(f"{method.name} changes its values in a way that no OV map describes")


def edit_z(edit: Edit, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
    method = _Method(edit, "z", place)
    if not method.is_users and (edited := edit._edit_z(place, z, call)) is not None:
        return edited
    z = method.at_rows(z, place.rows(call).mT[..., None], call.tokens, call.key_positions)
    return z, partial(with_unknown_z, edit)


def with_unknown_z(edit: Edit, call: AttentionCall) -> AttentionCall:
    return call.without_transport(f"{edit} replaces z in a way that no OV map describes")


@dataclass(frozen=True, eq=False)
class _Method:
    """One of an edit's public methods, at one place."""

    edit: Edit
    point: str
    place: Place

    @property
    def name(self) -> str:
        return f"{type(self.edit).__name__}.{self.point}"

    @property
    def is_users(self) -> bool:
        return self.point in self.place.plan.users_points

    def _result(self, given: Tensor, tile: EditTile) -> Tensor:
        function = getattr(type(self.edit), self.point)
        try:
            # A copy, which the method may change in place.
            new = function(self.edit, given.clone() if self.is_users else given, tile)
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

    def _on_whole_rows(self, given: Pairwise, chosen: Tensor, tile: EditTile, filler: Any) -> Pairwise:
        """The method's result for a tile. A user's is shown all the keys, with `filler` at those that it leaves out."""
        if not self.is_users:
            return self._result(given, tile)
        assert tile.mask is not None
        margins, width = (0, 0), given.shape[3]
        if isinstance(tile, NarrowTile):
            margins = tile.margins
            tile = EditTile(tile.layer, tile.query_positions, tile.all_key_positions, pad(tile.mask, margins))
        if any(margins):
            before, after = (given.new_zeros(*given.shape[:3], size) + filler for size in margins)
            given = torch.cat([before, given, after], 3)
        new = self._result(given, tile)
        checked = self.place.plan.checked
        if (tile.layer, self.point) not in checked or _has_foreign_keys(tile):
            _require_any_tiling(self.name, self._result, given, new, pad(chosen, margins), tile)
            checked.add((tile.layer, self.point))
        return new.narrow(3, margins[0], width)

    def _require_valid(self, old: Tensor, new: Tensor, chosen: Tensor) -> None:
        valid = new < torch.inf if self.point == "scores" else new.isfinite()
        invalid = chosen & ~(valid & (new >= 0) if self.point == "pattern" else valid)
        # What was broken already has an error of its own.
        if invalid.any() and old.isfinite()[chosen.expand_as(old)].all():
            value = new[invalid][0].item()
            if math.isnan(value):
                found = "NaN"
            elif math.isinf(value):
                found = str(value)
            else:
                found = f"a negative weight, {value:.3g},"
            raise InputError(f"{self.name} returned {found} in layer {self.place.layer}.")

    def at_rows(self, old: Tensor, chosen: Tensor, tokens: Tokens, keys: Tensor) -> Tensor:
        """For states, values and z, which are edited whole."""
        if not self.place.note(chosen):
            return old
        queries = tokens.positions[:, tokens.past :]
        tile = EditTile(self.place.layer, upload(queries, old.device), upload(keys, old.device))
        new, chosen = self._result(old, tile), upload(chosen, old.device)
        if self.is_users:
            self._require_valid(old, new, chosen)
        return torch.where(chosen, new, old)

    def _at_tile(self, settings: dict[str, Any], old: Pairwise, chosen: Tensor, tile: EditTile) -> Pairwise:
        """Backward runs this again, and the edit's attributes must still be the `settings` of the forward pass."""
        assert tile.mask is not None
        if in_backward():
            for name, mark in attribute_marks(self.edit).items():
                if mark != settings.get(name, mark):
                    raise changed_before_backward(self.name, f"its attribute {name!r}")
        edit = self._pattern if self.point == "pattern" else self._scores
        return edit(old, chosen & tile.mask, tile)

    def _pattern(self, old: Pairwise, chosen: Tensor, tile: EditTile) -> Pairwise:
        assert tile.mask is not None
        keys = old.shape[3] + (sum(tile.margins) if isinstance(tile, NarrowTile) else 0)
        # A padding row is shown as uniform. Renormalising its zeros would make every gradient NaN.
        filler = (~tile.mask.any(-1, keepdim=True) / keys).to(old)
        given = old.where(tile.mask, filler)
        new = self._on_whole_rows(given, chosen, tile, filler)
        if self.is_users:
            self._require_valid(given, new, chosen)
        return torch.where(chosen, new, old)

    def _scores(self, old: Pairwise, chosen: Tensor, tile: EditTile) -> Pairwise:
        """Comparing each score is slow, so a row's highest one shows whether it is valid and has a key left."""
        assert tile.mask is not None
        lowest = torch.finfo(old.dtype).min
        given = threshold(old, lowest / 2, MASKED_SCORE)
        new = torch.where(chosen, self._on_whole_rows(given, chosen, tile, MASKED_SCORE), old)
        highest = new.detach().amax(-1, keepdim=True)
        if self.is_users and not (highest < torch.inf).all():
            self._require_valid(given, new, chosen)
        has_key = is_scored(highest)
        new = new.clamp(min=lowest)
        emptied = torch.zeros_like(has_key)
        # Asking costs nothing on the CPU, and a user's method has waited for the device already.
        if not (self.is_users or old.is_cpu) or not has_key.all():
            # A row that would have no key left stays as it was.
            new = torch.where(has_key, new, old)
            # A row with one key, such as a causal model's first, is emptied by any removal.
            emptied = ~has_key & (tile.mask.sum(-1, keepdim=True) > 1)
        if self.is_users:
            change = (new.detach() - old.detach()).abs_().amax(-1)
            now = torch.stack([emptied.any((0, 2, 3)), (change != 0).any((0, 2))])
            outcomes = self.place.plan.outcomes
            outcomes[tile.layer] = now | outcomes.get(tile.layer, now).to(now.device)
        return new

    def at_edges(self, call: AttentionCall, edges: EdgeSet) -> AttentionCall:
        """For scores and patterns. On a dense layer the method joins the recipe, and runs for each tile."""
        attention = call.attention
        if not self.place.note(edges.rows):
            return call
        function = partial(self._at_tile, attribute_marks(self.edit) if torch.is_grad_enabled() else {})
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


def _has_foreign_keys(tile: EditTile) -> bool:
    """Whether some keys are padding, or another document's."""
    keys = tile.key_positions
    return bool((keys < 0).any() | ((keys == 0).sum(-1) > 1).any())


def _own_keys(tile: EditTile) -> Bool[Tensor, "batch row key"]:
    assert tile.mask is not None
    visible = tile.mask.any(1)
    documents = (tile.key_positions == 0).cumsum(-1)
    of_rows = documents.gather(1, visible.byte().argmax(-1))
    return visible | ((of_rows[..., None] == documents[:, None]) & (tile.key_positions >= 0)[:, None])


@torch.no_grad()
def _require_any_tiling(
    name: str,
    method: Callable[[Tensor, EditTile], Tensor],
    old: Pairwise,
    new: Pairwise,
    chosen: Bool[Tensor, "batch head row key"],
    tile: EditTile,
) -> None:
    """Give the method a few rows alone, then with only their own input's keys. Each must come out as in `new`."""
    places = chosen.any(3).any(1).nonzero()
    if not len(places):
        return
    own = _own_keys(tile)
    in_shortest_input = places.flip(0)[own.sum(-1)[places[:, 0], places[:, 1]].flip(0).argmin()]

    def differs(batch: slice, rows: slice, keys: slice | Tensor) -> bool:
        assert tile.mask is not None
        given, mask, wanted, counts = (t[batch, :, rows, keys] for t in (old, tile.mask, new, chosen))
        part = EditTile(tile.layer, tile.query_positions[batch, rows], tile.key_positions[batch, keys], mask)
        close = torch.isclose(method(given, part), wanted, rtol=1e-3, atol=1e-4, equal_nan=True)
        return bool((counts & ~close).any())

    def fault(b: int, i: int) -> str | None:
        row = slice(b, b + 1), slice(i, i + 1)
        if differs(*row, slice(None)):
            return (
                "when it is given that row alone. A tile holds only some rows of some inputs, so choose them with "
                "queries= or tile.query_positions, not by index"
            )
        # A method such as topk(8) may need more keys than a short input has.
        with suppress(RuntimeError, IndexError):
            if not own[b, i].all() and differs(*row, own[b, i]):
                return (
                    "without the keys that are padding or another document's. Choose keys by tile.key_positions and "
                    "tile.mask, not by their index or their number"
                )
        return None

    with torch.random.fork_rng([old.device] if old.is_cuda else []):
        sampled = {tuple(place.tolist()) for place in (places[0], places[-1], in_shortest_input)}
        found = next(filter(None, (fault(*place) for place in sorted(sampled))), None)
        # A random method differs from itself, which shows nothing.
        if found and not differs(slice(None), slice(None), slice(None)):
            raise InputError(f"{name} edits a row differently {found}.")
