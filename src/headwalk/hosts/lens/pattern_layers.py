"""Sublayers whose host builds the whole pattern itself and passes it through HookPoints.

Edits go in ahead of the user's hooks, so their cache shows them. Reading comes after those hooks, so the
record shows theirs.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad

from headwalk.engine.attending import full_pattern, real_values
from headwalk.engine.tiles import Tile, mix_values, tiles, whole_tile
from headwalk.errors import UnsupportedModelError
from headwalk.hosts.block_layers import BlockSublayer
from headwalk.hosts.finding.surroundings import Surroundings
from headwalk.hosts.lens.points import Points, QueryKeyHooks, hook_points, keeping, others_may_edit, part_of
from headwalk.hosts.transformers.kernels import whole_edges
from headwalk.record import Attention
from headwalk.tap import Arguments, Draft, ValueOrigin, Verdict, Wiring, ZCheck
from headwalk.tap.checks import (
    differs_from_z,
    rounding,
    rounding_matters,
    score_noise,
    spot_tiles,
    tolerance,
)
from headwalk.tap.masks import require_kept_apart
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast

Pairwise = Float[Tensor, "batch head query key"]
_GATED = "its z is not pattern @ v: a gate or a norm acts on it"

# With no other feature, masking is all that the edits have done to the host's scores.
_ONLY_MASKED = {
    "masked",
    "q",
    "k",
    "scale",
    "softcap",
    "bias",
    "sink_logits",
    "given_scores",
    "before",
    "after",
}


class LensDraft(Draft):
    """Holds the last value that passed each HookPoint. A layer has only some of them."""

    x: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    pattern: Tensor
    heads: int
    scores: Tensor | None = None
    gate: Tensor | None = None
    past_values: Tensor | None = None
    mask: Any = None
    cache: Any = None
    query_key_hooks: QueryKeyHooks | None = None


class PatternSublayer(BlockSublayer):
    """A subclass hands `wire` its HookPoints. The scores open the record, through `describe`, and z follows."""

    draft_type = LensDraft
    # The paths of the HookPoints that q and k may pass, in order.
    query_key_points: ClassVar[dict[str, tuple[str, ...]]]

    @abstractmethod
    def describe(self, draft: LensDraft, scores: Pairwise) -> tuple[Attention, Tensor]:
        """The attention as q and k would give it (without them if they are unknown), and all of v."""

    @abstractmethod
    def value_origin(self, draft: LensDraft) -> ValueOrigin: ...

    def read_projections(self, wiring: Wiring) -> None:
        Surroundings(self, wiring)

    def follow_query_key_hooks(self, draft: LensDraft, has_cache: bool) -> None:
        """Call this as the attention module begins."""
        if draft.edits_at("q", "k"):
            draft.query_key_hooks = QueryKeyHooks(draft, self.module, self.query_key_points, has_cache)

    @abstractmethod
    def has_alibi(self) -> bool:
        """Whether q and k are right even though their product is not the scores."""

    def dropout(self) -> float:
        return 0.0

    def wire(self, wiring: Wiring, scores: str | None, pattern: str, z: str, others: Points) -> None:
        """All are paths from the attention module."""

        def editing(handle: Callable[..., Tensor], kept_as: str | None, point: nn.Module) -> None:
            def at(draft: LensDraft, args: tuple, kwargs: dict) -> Arguments | None:
                result = handle(draft, args[0])
                return None if result is args[0] else ((result,), kwargs)

            wiring.before(point, at)
            if kept_as is not None:
                keeping(wiring, kept_as)(point)

        points = {} if scores is None else {scores: partial(editing, self._on_scores, "scores")}
        points[pattern] = partial(editing, self._on_pattern, "pattern")
        on_z = partial(self._on_z, list(points))
        hook_points(wiring, self.module, {**others, **points, z: partial(editing, on_z, None)})

    def _open(self, draft: LensDraft, scores: Pairwise, are_true: bool = True) -> Attention | None:
        """Start the record. Returns its attention after the score edits, or None if they changed nothing."""
        attention, v = self.describe(draft, scores)
        given = replace(attention, given_scores=scores[..., : v.shape[2]])
        # Learning whether q and k give the host's scores takes a wait. But only they show a score before its cap.
        is_unasked = (
            draft.needs.streams and (draft.is_step or not scores.is_cpu) and attention.softcap is None
        )
        factored = attention.q is not None and not is_unasked and _same_pattern(attention, given)
        if not factored:
            attention = given if self.has_alibi() else replace(given, q=None, k=None)
        elif draft.edits_at("q", "k") or rounding_matters(attention, given):
            attention = given
        attention = draft.start(
            attention,
            v,
            partial(self.value_origin, draft),
            self.dropout(),
            given.k,
            has_true_scores=are_true or attention.given_scores is None,
        ).attention
        if draft.query_key_hooks is not None:
            draft.query_key_hooks.edit()
        edited = draft.edit("scores").attention
        return None if edited is attention else edited

    def _on_scores(self, draft: LensDraft, scores: Pairwise) -> Pairwise:
        if (attention := self._open(draft, scores)) is None:
            return scores
        return draft.in_cache_order(self._edited_scores(draft, attention, draft.in_record_order(scores)))

    def _edited_scores(self, draft: LensDraft, attention: Attention, scores: Pairwise) -> Pairwise:
        limits = torch.finfo(scores.dtype)
        width = scores.shape[3]
        if attention.features <= _ONLY_MASKED and not draft.edits_at("q", "k"):
            return scores.masked_fill(whole_edges(attention.masked, width), limits.min)
        # From the host's own scores, so that those which no edit chose stay as they are.
        own = scores[..., : attention.shape[3]] if attention.given_scores is None else attention.given_scores
        tile = whole_tile(replace(attention, given_scores=own))
        with no_autocast(scores.device):
            edited = torch.where(tile.allowed, tile.scores.clamp(limits.min / 4, limits.max), limits.min)
        visible = attention.visibility.allowed(tile.batch, tile.rows, tile.keys, scores.device)
        margins = 0, width - attention.shape[3]
        return torch.where(pad(visible, margins), pad(edited.to(scores), margins), scores)

    def _on_pattern(self, draft: LensDraft, pattern: Pairwise) -> Pairwise:
        if not draft.is_started:
            edited = self._open(
                draft, pattern.clamp(min=torch.finfo(pattern.dtype).tiny).log(), are_true=False
            )
            pattern = pattern if edited is None else draft.in_cache_order(full_pattern(edited)).to(pattern)
        attention = draft.edit("pattern").attention
        if not attention.pattern_rewrites and not attention.dropped:
            return pattern
        return draft.in_cache_order(self._edited_pattern(attention, draft.in_record_order(pattern)))

    def _edited_pattern(self, attention: Attention, pattern: Pairwise) -> Pairwise:
        width = pattern.shape[3]
        if not attention.pattern_rewrites:
            return pattern.masked_fill(whole_edges(attention.dropped, width), 0)
        if self.dropout():
            raise UnsupportedModelError(
                f"{attention.pattern_rewrites[0].name} needs layer {self.layer}'s pattern before dropout, which "
                "TransformerLens does not show. Call model.eval()."
            )
        with no_autocast(pattern.device):
            rewritten = whole_tile(
                replace(attention, given_pattern=pattern[..., : attention.shape[3]])
            ).pattern
        return pad(rewritten.to(pattern), (0, width - attention.shape[3]))

    def _on_z(self, paths: list[str], draft: LensDraft, given_z: Tensor) -> Tensor:
        points = [part_of(self.module, path) for path in paths]
        if (order := draft.key_order) is not None:
            draft.pattern = order.spread(draft.pattern)
            draft.scores = None if draft.scores is None else order.scores(draft.scores)
        # A rewrite that ranks or thresholds could choose other edges from q and k than from the host's own scores.
        is_rewritten = draft.call.attention.rewrites and (draft.scores is not None or not self.dropout())
        if is_rewritten or any(map(others_may_edit, points)):
            attention = self._as_hooks_left_it(draft, others_may_edit(points[-1]))
            # Without the host's scores, that recipe has lost what the edits did to them.
            has_scores = draft.call.has_true_scores and not (
                draft.scores is None and draft.edits_at("scores")
            )
            draft.call = replace(draft.call, attention=attention, has_true_scores=has_scores)
        v, visibility = draft.call.v, draft.call.attention.visibility
        batch, heads, queries, keys = draft.call.attention.shape
        z = given_z.reshape(batch, queries, heads, -1)
        pattern = draft.pattern[..., :keys]
        gate = draft.gate
        applied = Attention(visibility, given_pattern=pattern)
        new_v = draft.edit("values").v

        def mixed(values: Tensor) -> Tensor:
            return mix_values(pattern, real_values(applied, values)).transpose(1, 2).to(given_z)

        # A gated layer's hook_z comes after its gate, and edits belong before it.
        z = z if gate is None else mixed(v)
        if draft.needs.weights and not draft.edits:
            draft.verify(ZCheck(_GATED, trusts_pattern=True), z, pattern)
        if new_v is v:
            edited = draft.attended(z)
        else:
            edited = draft.attended(z + mixed(per_head(new_v, heads, dim=1) - per_head(v, heads, dim=1)))
        if edited is z:
            if draft.needs.weights and draft.edits:
                wrong = differs_from_z(applied, v, z, 0.0, "few")
                draft.forward.verdicts.append(Verdict(wrong, no_transport=(draft.key, _GATED)))
            return given_z
        draft.refuse_if(
            differs_from_z(applied, v, z, 0.0, "few"),
            f"Layer {self.layer}'s z is not pattern @ v, so its values cannot be edited here. Pass the "
            "transformers model instead.",
        )
        edited = edited if gate is None else edited * gate.reshape(*z.shape[:3], -1).sigmoid()
        return edited.reshape(given_z.shape)

    def _as_hooks_left_it(self, draft: LensDraft, pattern_is_hooked: bool) -> Attention:
        known = draft.call.attention
        keys = known.shape[3]
        scores = None if draft.scores is None else draft.scores[..., :keys]
        attention = replace(
            known, given_scores=scores, row_scale=None, masked=(), block_scores=None, score_rewrites=()
        )
        if not self.dropout():
            attention = replace(
                attention, given_pattern=draft.pattern[..., :keys], dropped=(), pattern_rewrites=()
            )
        elif pattern_is_hooked:
            raise UnsupportedModelError(
                f"A hook on layer {self.layer}'s hook_pattern acts after attention dropout, so the pattern "
                "before dropout is unknown. Call model.eval()."
            )
        return _widened_to_fit(attention, draft.pattern[..., :keys], self.layer)


@torch.no_grad()
def _same_pattern(factored: Attention, given: Attention) -> bool:
    with no_autocast(given.device):
        for tile in spot_tiles(factored):
            error = (tile.pattern - Tile(given, tile.batch, tile.rows).pattern).abs().sum(-1)
            if (error > tolerance(given.source) + score_noise(tile, rounding(given.source))).any():
                return False
    return True


@torch.no_grad()
def _widened_to_fit(attention: Attention, pattern: Pairwise, layer: int) -> Attention:
    """A hook may move attention to keys that the mask hides; those edges then count."""
    visibility = attention.visibility
    query_real, key_real = visibility.real_on(pattern.device)
    if ((pattern.amin((1, 3)) < 0) & query_real).any():
        raise UnsupportedModelError(
            f"A hook left negative entries in layer {layer}'s pattern; it is not a walk."
        )
    parts = tiles(Attention(visibility, given_pattern=pattern))
    inside = sum(int(((tile.pattern != 0) & tile.allowed).sum()) for tile in parts)
    if inside == int((pattern.count_nonzero(-1).sum(1) * query_real).sum()):
        return attention
    used = (pattern != 0) & query_real[:, None, :, None]
    if (used & ~key_real[:, None, None]).any():
        raise UnsupportedModelError(
            f"A hook makes real tokens attend to padding in layer {layer}. Zero those columns, or run unpadded."
        )
    require_kept_apart(used, visibility.key_real, visibility.packing)
    batch, _, queries, keys = attention.shape
    used |= visibility.allowed(slice(0, batch), slice(0, queries), slice(0, keys), pattern.device)
    counts = used.any(1).sum(-1).cpu()
    widened = replace(visibility, before=None, after=None, irregular=used, irregular_counts=counts)
    return replace(attention, visibility=widened)
