"""`Edit`, the base class of the built-in edits and of users' own.

An edit is a value that says what to change. It has a method for each of six points in an attention layer, and acts at
those that its class defines. That is all that a user's edit needs, and all that a built-in one needs too. A built-in
edit may go on to use the private hooks, above all to give a closed form that the model's own kernel can run.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor, nn

from headwalk._typing import HeadChoice, Indices, Positions
from headwalk.edits.arguments import Heads
from headwalk.edits.plan import Keys, Place, Plan
from headwalk.hosts import Folding, Host
from headwalk.record import AttentionCall, EditTile, Tokens, whole_numbers
from headwalk.record.fingerprints import fingerprint, users_attributes
from headwalk.select import Selection
from headwalk.tap import Sublayer
from headwalk.tap.draft import Amend, HeadOutputs, State

POINTS = ("residual", "x", "scores", "pattern", "values", "z")
Pairwise = Float[Tensor, "batch head row key"]
HeadValues = Float[Tensor, "batch head key d_head"]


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

    def values(self, values: HeadValues, tile: EditTile) -> HeadValues:
        """Each query head's v, `[batch, head, key, d_head]`, cached keys included."""
        return values

    def z(self, z: HeadOutputs, tile: EditTile) -> HeadOutputs:
        """The heads' outputs before W_O, `[batch, row, head, d_head]`."""
        return z

    # The hooks for built-in edits. Each is optional. These two let an experiment supply a source for each batch.

    def _source_sublayers(self, host: Host) -> list[Sublayer]:
        """If it takes a source and was given none, the layers that one must hold. Otherwise none."""
        return []

    def _with_source(self, source: Any) -> "Edit":
        """A copy with this capture, or these connections by layer, if it lacks a source. Otherwise itself."""
        return self

    # Whether that source must also have the `flow` of its run.
    _takes_flow = False

    # These two are asked once, as the edit is put on a model.

    def _changed_in(self, host: Host) -> Folding:
        """The kinds of processing that this model's weights have had, and that change what this edit means."""
        return Folding.NOTHING

    def _fitted(self, host: Host, plan: Plan) -> "Edit":
        """The edit to run on this model: itself, or a copy that holds what it has worked out. It may refuse."""
        return self

    # Whether `_edit_record` reads the layer's weights.
    _needs_weights = False

    def _own_points(self) -> tuple[str, ...]:
        """Where it acts, if a setting decides that or it has no method there."""
        return tuple(point for point in POINTS if defines(self, point))

    # These are asked at each of its layers, in each call.

    def _tokens(self, place: Place, tokens: Tokens) -> Bool[Tensor, "batch query"]:
        """The tokens whose residual or x it changes."""
        return place.queries(tokens)

    def _keys(self, place: Place, call: AttentionCall) -> Keys:
        """The keys whose scores, pattern or values it changes."""
        return place.keys(None, call)

    def _edit_state(self, place: Place, point: str, state: State, tokens: Tokens) -> State | None:
        """The new residual, x or output; or None, to run the edit's method. The point "output" has no method."""
        return None

    def _edit_record(self, place: Place, call: AttentionCall) -> AttentionCall | None:
        """A closed form: a change to the record that keeps the fused kernels or the transports. Or None, to run the
        edit's method.
        """
        return None

    def _edit_at(self, point: str, place: Place, call: AttentionCall) -> AttentionCall | None:
        """`_edit_record`, for an edit that must be told at which of its points it is."""
        return self._edit_record(place, call)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend] | None:
        """The same for z: the new z, and how to make a record describe it."""
        return None

    @property
    def _names_no_head(self) -> bool:
        # A user's class may have set `heads` without parsing it.
        return self.heads is not None and Heads.parse(self.heads) == Heads()

    def _set(self, **values: Any) -> "Edit":
        for name, value in values.items():
            object.__setattr__(self, name, value)
        return self

    def _description(self) -> str:
        """For the protocol, and so that a resumed run notices another setting."""
        kinds = (kind for kind in type(self).__mro__ if issubclass(kind, Edit) and kind is not Edit)
        settings = _as_written(self) if any(map(is_built_in, kinds)) else _attributes(self)
        return f"{type(self).__name__}({', '.join(settings)})"

    def __repr__(self) -> str:
        return self._description()


def is_built_in(class_or_method: object) -> bool:
    return str(getattr(class_or_method, "__module__", "")).startswith("headwalk.")


def defines(edit: Edit, point: str) -> bool:
    method = getattr(type(edit), point)
    # A user's edit may have a setting called x.
    return callable(method) and method is not getattr(Edit, point)


def folded(host: Host, kinds: Folding) -> Folding:
    """Those of these kinds that the model's weights have had. Processing of an unknown kind may be any of them."""
    return host.folding() & (kinds | Folding.PROCESSED)


def _attributes(edit: Edit) -> list[str]:
    found = {n: v for n, v in users_attributes(edit).items() if not n.startswith("_") and v is not None}
    if isinstance(edit, nn.Module):
        found["weights"] = edit
    return [f"{name}={fingerprint(value)}" for name, value in found.items()]


def _as_written(edit: Edit) -> list[str]:
    """What the edit does, and then where. The mode always shows, since its default differs between edits."""
    what: list[str] = []
    where: list[str] = []
    for name, parameter in inspect.signature(type(edit)).parameters.items():
        value = getattr(edit, name, None)
        text = repr(list(value) if isinstance(value, tuple) else value)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            what.append(text)
        elif value is not None and name in Edit.__dataclass_fields__:
            where.append(f"{name}={text}")
        elif value is not None and (value != parameter.default or name == "mode"):
            what.append(f"{name}={text}")
    return what + where
