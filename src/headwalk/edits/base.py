"""`Edit`, the base class of the built-in edits and of users' own."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from jaxtyping import Bool, Float
from torch import Tensor, nn

from headwalk._typing import HeadChoice, Indices, Positions
from headwalk.edits.head_choice import Heads
from headwalk.edits.methods import Method
from headwalk.edits.plan import Place, Plan
from headwalk.edits.tiling import Pairwise
from headwalk.errors import InputError, NotApplicableError
from headwalk.hosts import Folding, Host
from headwalk.record import AttentionCall, EdgeSet, EditTile, Tokens, whole_numbers
from headwalk.record.fingerprints import attribute_marks, fingerprint, users_attributes
from headwalk.select.selection import Selection
from headwalk.tap import Forward, LayerEdit, Sublayer
from headwalk.tap.builder import Amend, HeadOutputs, State
from headwalk.transport.ov import per_head

POINTS = ("residual", "x", "scores", "pattern", "values", "z")
Values = Float[Tensor, "batch head key d_head"]
E = TypeVar("E", bound="Edit")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Edit:
    """Subclass this and write the method for the point that you want to change, such as `scores`.

    Each method gets a tensor and an `EditTile`, and returns a tensor of the same shape. headwalk keeps the result
    only in the chosen heads and rows, and masked edges stay masked. The protocol describes your edit by its
    attributes, apart from those that start with an underscore.

    Args:
        layers: The model's own layer numbers. `None` is all, here and below.
        heads: Head numbers, (layer, head) pairs, names such as `"5.1"`, or `{layer: heads}`. An empty list is no
            head, and leaves the model as it is.
        queries: Positions among the real tokens, a slice, a `[batch, pos]` mask, or a selector.
    """

    layers: Indices | None = None
    heads: HeadChoice | None = None
    queries: Positions | None = None

    def __post_init__(self) -> None:
        self._set(
            layers=None if self.layers is None else whole_numbers(self.layers, "layers"),
            heads=None if self.heads is None else Heads.parse(self.heads),
            queries=None if self.queries is None else Selection.parse(self.queries, "queries"),
        )

    def residual(self, residual: State, tile: EditTile) -> State:
        """The stream that enters the block, `[batch, row, d_model]`."""
        return residual

    def x(self, x: State, tile: EditTile) -> State:
        """The state that q, k and v are computed from, `[batch, row, d_model]`."""
        return x

    def scores(self, scores: Pairwise, tile: EditTile) -> Pairwise:
        """Some rows with all keys, `[batch, head, row, key]`. Masked ones hold -1e9. Return -inf to remove an edge."""
        return scores

    def pattern(self, pattern: Pairwise, tile: EditTile) -> Pairwise:
        """The same rows after the softmax. Nothing renormalises the result."""
        return pattern

    def values(self, values: Values, tile: EditTile) -> Values:
        """Each query head's v, `[batch, head, key, d_head]`, cached keys included."""
        return values

    def z(self, z: HeadOutputs, tile: EditTile) -> HeadOutputs:
        """The heads' outputs before W_O, `[batch, row, head, d_head]`."""
        return z

    # The rest is for `Applier`, which calls `_plan` and `_fitted` once, then `_at` for each layer of each call.

    def _set(self: E, **values: Any) -> E:
        for name, value in values.items():
            object.__setattr__(self, name, value)
        return self

    def _is_users(self, point: str) -> bool:
        method = getattr(type(self), point)
        return callable(method) and not str(getattr(method, "__module__", "")).startswith("headwalk.")

    def _own_points(self) -> tuple[str, ...]:
        """Where a built-in edit acts."""
        return ()

    @cached_property
    def _points(self) -> set[str]:
        return {*self._own_points(), *filter(self._is_users, POINTS)}

    def _edits_shared_values(self) -> bool:
        return "values" in self._points

    def _needs_weights(self) -> bool:
        return False

    def _changed_by(self) -> Folding:
        """The kinds of weight processing that change what this edit means."""
        return Folding.NOTHING

    def _changed_in(self, host: Host) -> Folding:
        """Those that this model has had."""
        if not self._changed_by() or self._names_no_head:
            return Folding.NOTHING
        return host.folding() & (self._changed_by() | Folding.PROCESSED)

    @property
    def _names_no_head(self) -> bool:
        return self.heads is not None and Heads.parse(self.heads) == Heads()

    @property
    def _takes_all_layers(self) -> bool:
        return self.layers is None and (self.heads is None or not Heads.parse(self.heads).pairs)

    def _plan(self, host: Host) -> Plan:
        name, points, sublayers = type(self).__name__, self._points, host.select(self.layers)
        if not points:
            raise InputError(f"{name} edits nothing. Give the class one of the methods {', '.join(POINTS)}.")
        if self._names_no_head:
            raise InputError("heads is empty, so there is nothing to measure. Pass None for all of them.")
        if self.heads is not None and points & {"residual", "x"}:
            raise InputError(f"{name} edits a state that all heads share, so heads= cannot narrow it.")
        if self.queries is not None and self._edits_shared_values():
            raise InputError(
                f"{name} edits values, which all rows share, so queries= cannot narrow it. Edit z instead."
            )
        if self.layers is None and self.heads is not None and (pairs := Heads.parse(self.heads).pairs):
            sublayers = host.select([layer for layer, _ in pairs])
        heads = {} if self.heads is None else Heads.parse(self.heads).by_layer(host, sublayers)
        if self.heads is not None and not heads:
            raise InputError(f"{self} selects nothing: none of its (layer, head) pairs is in its layers.")
        queries = None if self.queries is None else Selection.parse(self.queries, "queries")
        return Plan(
            [sublayer for sublayer in sublayers if not heads or sublayer.layer in heads], heads, queries
        )

    def _fitted(self, host: Host, plan: Plan) -> "Edit":
        """The edit to run on this model: itself, or a copy that holds what it has worked out beforehand."""
        return self

    def _at(self, plan: Plan, forward: Forward, sublayer: Sublayer) -> LayerEdit:
        # Sublayers that share a block share the stream that enters it.
        opens_block = sublayer.module is next(s.module for s in plan.sublayers if s.block is sublayer.block)
        points, place = (
            self._points - (set() if opens_block else {"residual"}),
            Place(plan, forward, sublayer.layer),
        )
        return LayerEdit(
            points,
            self._needs_weights(),
            partial(self._edit_state, place),
            partial(self._edit_record, place),
            partial(self._edit_z, place),
        )

    def _method(self, point: str, place: Place) -> Method:
        function = partial(getattr(type(self), point), self)
        return Method(
            type(self).__name__, point, function, place, self._is_users(point), partial(attribute_marks, self)
        )

    def _tokens(self, place: Place, tokens: Tokens) -> Bool[Tensor, "batch query"]:
        return place.queries(tokens)

    def _keys(self, place: Place, call: AttentionCall) -> Bool[Tensor, "batch key"]:
        return call.attention.visibility.key_real

    def _in_closed_form(self, place: Place, call: AttentionCall) -> AttentionCall | None:
        """A built-in edit as a change to the record that keeps the fused kernels or the transports, if it has one."""
        return None

    def _described(self, place: Place, call: AttentionCall) -> AttentionCall:
        """The record after an edit to z."""
        return call.without_transport(f"{self} replaces z in a way that no OV map describes")

    def _edit_state(self, place: Place, point: str, state: State, tokens: Tokens) -> State:
        return self._method(point, place).at_rows(
            state, self._tokens(place, tokens)[..., None], tokens, tokens.positions
        )

    def _edit_record(self, place: Place, point: str, call: AttentionCall) -> AttentionCall:
        if not self._is_users(point) and (edited := self._in_closed_form(place, call)) is not None:
            return edited
        method, keys = self._method(point, place), self._keys(place, call)
        if point != "values":
            return method.at_edges(call, EdgeSet(place.rows(call), keys))
        if call.edge_values is not None:
            raise NotApplicableError(
                f"{method.name} does not apply to layer {place.layer}: its values depend on the edge."
            )
        chosen = keys[:, None, :, None] & place.heads(call)[:, None, None]
        v = method.at_rows(
            per_head(call.v, call.attention.shape[1], dim=1), chosen, call.tokens, call.key_positions
        )
        return replace(call, v=v).without_transport(
            f"{method.name} changes its values in a way that no OV map describes"
        )

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        edited = self._method("z", place).at_rows(
            z, place.rows(call).mT[..., None], call.tokens, call.key_positions
        )
        return edited, partial((Edit if self._is_users("z") else type(self))._described, self, place)

    def _description(self) -> str:
        """For the protocol, and so that a resumed run notices another setting."""
        found = {n: v for n, v in users_attributes(self).items() if n[0] != "_" and v is not None}
        found |= {"weights": self} if isinstance(self, nn.Module) else {}
        return f"{type(self).__name__}({', '.join(f'{name}={fingerprint(v)}' for name, v in found.items())})"

    def __repr__(self) -> str:
        return self._description()
