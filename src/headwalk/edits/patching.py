"""Takes one part of a head from another run."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headwalk._typing import Positions, checked, one_of
from headwalk.captures import Connection
from headwalk.edits.alignment import Alignment, Pairs
from headwalk.edits.applier import plan_for
from headwalk.edits.arguments import Labelled
from headwalk.edits.base import Edit
from headwalk.edits.plan import Place, Plan, Rows, takes_whole_heads
from headwalk.engine.rewrites import require_product, rescored
from headwalk.engine.sparse import edge_weights
from headwalk.errors import ArgumentTypeError, InputError, NotApplicableError
from headwalk.hosts import Host
from headwalk.record import Attention, AttentionCall, EdgeSet, Rewrite, Tokens, upload
from headwalk.select import Selection
from headwalk.tap import Sublayer
from headwalk.tap.checks import rounding
from headwalk.tap.draft import Amend, HeadOutputs
from headwalk.tap.query_key import fixed_qk
from headwalk.transport.ov import per_head

SITES = ("z", "pattern", "v", "q", "k")


@contextmanager
def naming_site(site: str, layer: int) -> Iterator[None]:
    try:
        yield
    except NotApplicableError as reason:
        others = "'z' or 'v'" if site == "pattern" else "'pattern', 'z' or 'v'"
        raise NotApplicableError(
            f"Layer {layer}'s {site} cannot be patched: {reason}. Patch {others}."
        ) from None


def labelled_source(source: Any, taker: str = "Patch") -> Labelled:
    source = source._only_call(" as the source") if hasattr(source, "_only_call") else source
    layers = {source.layer: source} if isinstance(source, Connection) else source
    if not (
        isinstance(layers, Mapping) and layers and all(isinstance(c, Connection) for c in layers.values())
    ):
        raise ArgumentTypeError(
            f"{taker} takes its source from hw.capture, not a {type(source).__name__}. Run the source's inputs inside "
            "`with hw.capture(model) as source:`."
        )
    if any(connection._call.tokens.past for connection in layers.values()):
        raise InputError(
            "The source is a decoding step, which holds only its last rows. Use run.calls[0], which is the prompt's, "
            "or capture the finished text."
        )
    last = list(layers.values())[-1]
    return Labelled(f"capture {last._digest}", dict(layers), tuple(map(id, layers.values())))


def require_captured_from(host: Host, source: Mapping[int, Connection]) -> None:
    for origin in {connection._origin for connection in source.values()}:
        if origin is not None:
            origin.require_same_model(host, "The source")


def _as_before_edits(attention: Attention, rows: Rows, are_whole_heads: bool) -> Attention:
    """Earlier edits leave these rows alone, so that an edge that they removed is an edge again."""

    def narrowed(edges: EdgeSet) -> EdgeSet:
        rest = edges.rows & ~upload(rows, edges.rows.device)
        return EdgeSet(rest, edges.keys, edges.takes_whole_heads and are_whole_heads)

    changes: dict[str, Any] = {
        name: tuple(map(narrowed, getattr(attention, name))) for name in ("masked", "dropped")
    }
    changes["score_rewrites"] = tuple(
        replace(old, edges=narrowed(old.edges)) for old in attention.score_rewrites
    )
    # An earlier patch of the pattern is simply overwritten.
    changes["pattern_rewrites"] = tuple(
        replace(old, edges=narrowed(old.edges)) if old.lender is None else old
        for old in attention.pattern_rewrites
    )
    return replace(attention, **changes)


def with_rows(own: Tensor, other: Tensor, rows: Rows) -> Tensor:
    """In the layout of `own`, since a kernel's rounding depends on it."""
    return torch.empty_like(own).copy_(torch.where(upload(rows, own.device)[..., None], other, own))


def _with_heads(own: Tensor, other: Tensor, rows: Rows, heads: int) -> Tensor:
    """Keys or values for each query head, so that the rest of a patched head's group keeps its own."""
    return with_rows(per_head(own, heads, dim=1), per_head(other, heads, dim=1), rows.any(-1, keepdim=True))


def _require_movable_q(place: Place, call: AttentionCall, move: str) -> None:
    """A q means the same at another position only if it is an affine map of the token's state."""
    # An earlier patch in this call may have changed q since that was seen.
    seen = "affine q", place.layer
    if seen in call.tokens.choices:
        return
    sublayer = next(sublayer for sublayer in place.plan.sublayers if sublayer.layer == place.layer)
    try:
        if call.tokens.rotation is None:
            call.tokens.choices[seen] = fixed_qk(sublayer.affine_maps, call) is not None
            return
        cause = "the model rotates q by position"
    except NotApplicableError as reason:
        cause = f"q may depend on position here ({reason}; or an earlier edit has changed q)"
    raise NotApplicableError(
        f"Layer {place.layer}'s q cannot be patched from other rows: {cause}, and {move}. Patch 'z', or take the "
        "source's rows from the same positions."
    )


@checked
@dataclass(frozen=True, repr=False)
class Patch(Edit):
    """Take one part of the chosen heads, in the chosen rows, from another run of the same model.

    Patches of several sites combine, so `"q"` with `"k"` equals `"pattern"`. Generated tokens' rows are not patched.

    Args:
        source: A `capture` of one call, whose inputs have the same real lengths, row by row. Padding may differ.
            `None` is each input's twin among the `sources` of `hw.evaluate`.
        site: `"z"` is the head's result, `"pattern"` where it reads, and `"v"` what it carries. `"q"` and `"k"` are
            taken as the softmax sees them.
        source_queries: For `"z"` and `"q"`, the source's rows to take. The source may then have any length. In each
            input they pair up in order with those of `queries`, or one of them serves all.
        layers: `None` is all that the source holds.
    """

    source: Any = None
    site: str = "z"
    _: KW_ONLY
    source_queries: Positions | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.site, "site", *SITES)
        if self.source_queries is not None:
            if self.site not in ("z", "q"):
                raise InputError(
                    f"source_queries= moves rows of 'z' or 'q'. A patch of {self.site!r} goes key by key, so its "
                    "source needs the same length."
                )
            self._set(source_queries=Selection.parse(self.source_queries, "source_queries"))
        if not isinstance(self.source, Labelled | None):
            self._set(source=labelled_source(self.source))

    def _description(self) -> str:
        return super()._description().replace("(None, ", "(site=", 1)

    def _source_sublayers(self, host: Host) -> list[Sublayer]:
        return plan_for(self, host).sublayers if self.source is None and not self._names_no_head else []

    def _with_source(self, source: Any) -> Edit:
        return copy.copy(self)._set(source=labelled_source(source)) if self.source is None else self

    def _own_points(self) -> tuple[str, ...]:
        return ("values" if self.site == "v" else self.site,)

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        if self.source is None:
            raise InputError(
                f"{self} has no source. Pass one from hw.capture, as in hw.Patch(source, {self.site!r}), or give "
                "hw.evaluate sources=, with a twin for each input."
            )
        held = self.source.value
        require_captured_from(host, held)
        plan.is_prepared = True
        if plan.takes_all_layers:
            plan.sublayers = [sublayer for sublayer in plan.sublayers if sublayer.layer in held]
        if lacking := [sublayer.layer for sublayer in plan.sublayers if sublayer.layer not in held]:
            raise InputError(f"The source holds layers {list(held)}, not {lacking}. Capture those too.")
        return self

    def _pairs(self, source: Connection, place: Place, tokens: Tokens) -> Pairs | None:
        if not isinstance(self.source_queries, Selection):
            return None
        try:
            self.source_queries.require_in_range(source._tokens)
            offered = self.source_queries.choose(source._tokens).slots
        except InputError as error:
            raise InputError(f"source_queries= does not fit the source. {error}") from None
        chosen = tokens.real if place.plan.queries is None else place.plan.queries.choose(tokens).slots
        return Pairs(offered & source._tokens.in_prompt, chosen & tokens.in_prompt)

    def _lined_up(self, place: Place, call: AttentionCall) -> tuple[Alignment, Rows] | None:
        chosen = place.rows(call)
        if call.tokens.past >= call.tokens.prompt:
            return None
        held = self.source.value[place.layer]
        source = Alignment(held._call, call, self._pairs(held, place, call.tokens))
        rows = chosen & source.prompt_rows[:, None]
        return (source, rows) if place.note(rows) else None

    def _edit_record(self, place: Place, call: AttentionCall) -> AttentionCall:
        if (found := self._lined_up(place, call)) is None:
            return call
        source, rows = found
        attention = call.attention
        heads = attention.shape[1]
        is_whole = takes_whole_heads(rows, call)
        if self.source_queries is not None and (move := source.first_move()):
            _require_movable_q(place, call, move)
        if self.site == "v":
            if is_whole:
                call = replace(call, v=_with_heads(call.v, source.v, rows, heads))
            else:
                call = replace(call, row_values=(*call.row_values, (rows, source.v)))
            return call.without_transport("Patch takes its values from another run")

        def lent(lender: Attention) -> Rewrite:
            edges = EdgeSet(rows, attention.visibility.key_real)
            return Rewrite(
                "Patch", place.layer, None, edges, call.query_positions, call.key_positions, lender
            )

        with naming_site(self.site, place.layer):
            if self.site == "pattern":
                return replace(call, attention=_with_pattern(attention, lent(source.attention), is_whole))
            require_product(attention, rounding(call.v))
            assert attention.q is not None and attention.k is not None
            if self.site == "q":
                new = rescored(attention, q=with_rows(attention.q, source.q, rows))
            elif is_whole and not attention.score_rewrites:
                new = rescored(attention, k=_with_heads(attention.k, source.k, rows, heads))
            else:
                lender = rescored(replace(attention, score_rewrites=()), k=source.k)
                new = replace(attention, score_rewrites=(*attention.score_rewrites, lent(lender)))
        return replace(call, attention=new)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        if (found := self._lined_up(place, call)) is None:
            return z, lambda call: call
        source, rows = found
        patched = torch.where(upload(rows, z.device).mT[..., None], source.z.to(z.dtype), z)
        return patched, lambda call: call.without_transport("Patch takes its z from another run")


def _with_pattern(attention: Attention, lent: Rewrite, are_whole_heads: bool) -> Attention:
    assert lent.lender is not None
    rest = _as_before_edits(attention, lent.edges.rows, are_whole_heads)
    edges = attention.edges
    if edges is None:
        return replace(rest, pattern_rewrites=(*rest.pattern_rewrites, lent))
    chosen = upload(lent.edges.rows, attention.device)[edges.inputs, :, edges.receivers]
    theirs, own = edge_weights(lent.lender).pattern, edge_weights(attention).pattern
    return replace(rest, edge_pattern=torch.where(chosen, theirs.to(own), own))
