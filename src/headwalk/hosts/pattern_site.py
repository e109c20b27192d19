"""Sites whose host builds the whole pattern itself and passes it through HookPoints.

Edits go in ahead of the user's hooks, so their cache shows them. Reading comes after those hooks, so the
record shows theirs.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad

from headwalk.engine.dense import full_pattern, real_values
from headwalk.engine.tiles import Tile, mix_values, tiles
from headwalk.errors import UnsupportedModelError
from headwalk.geometry.ov import OVWeights, per_head
from headwalk.geometry.precision import no_autocast
from headwalk.hosts.checks import reproduces_z, rounding, rounding_matters, score_noise, spot_tiles, tolerance
from headwalk.hosts.hooks import Hooks
from headwalk.hosts.kernel_edits import whole_edges
from headwalk.hosts.masks import ACROSS_DOCUMENTS, cuts
from headwalk.hosts.site import Site, Visits
from headwalk.hosts.visit import Visit
from headwalk.record import Attention

Pairwise = Float[Tensor, "batch head query key"]


class PatternSite(Site):
    @abstractmethod
    def describe(self, visit: Visit, scores: Pairwise) -> tuple[Attention, Tensor]:
        """The attention as q and k would give it (without them if they are unknown), and all of v."""

    @abstractmethod
    def read_values(self, visit: Visit) -> tuple[Tensor, OVWeights]: ...

    def has_alibi(self) -> bool:
        """Whether q and k are right even though their product is not the scores."""
        return False

    def dropout(self) -> float:
        return 0.0

    def keep(self, tap: Visits, hooks: Hooks, point: nn.Module | None, name: str) -> None:
        """Note a HookPoint's final value under `name`. The last one to fire wins."""

        def note(args: tuple, output: Any) -> None:
            if (visit := tap.visit(self)) is not None:
                visit.scratch[name] = output

        if point is not None:
            hooks.after(point, note)

    def wire(
        self, tap: Visits, hooks: Hooks, scores: nn.Module | None, pattern: nn.Module, z: nn.Module
    ) -> None:
        points = [pattern] if scores is None else [scores, pattern]
        if scores is not None:
            hooks.before(scores, partial(self._at, tap, self._on_scores))
        hooks.before(pattern, partial(self._at, tap, self._on_pattern))
        hooks.before(z, partial(self._at, tap, partial(self._on_z, hooks, points)))
        self.keep(tap, hooks, scores, "scores")
        self.keep(tap, hooks, pattern, "pattern")

    def finish(self, tap: Visits, output: Tensor) -> None:
        if (visit := tap.visit(self)) is not None:
            visit.finish(output)

    def _at(self, tap: Visits, handle: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        visit = tap.visit(self)
        if visit is None:
            return None
        result = handle(visit, args[0])
        return None if result is args[0] else ((result,), kwargs)

    def _open(self, visit: Visit, scores: Pairwise) -> Attention:
        """Start the record, and return its attention after the score edits."""
        attention, v = self.describe(visit, scores)
        given = replace(attention, given_scores=scores[..., : v.shape[2]])
        factored = attention.q is not None and _same_pattern(attention, given)
        if not factored:
            attention = given if self.has_alibi() else replace(given, q=None, k=None)
        elif rounding_matters(attention, given):
            attention = given
        visit.start(attention, v, lambda: self.read_values(visit), self.dropout())
        return visit.edit("scores").attention

    def _on_scores(self, visit: Visit, scores: Pairwise) -> Pairwise:
        attention, width = self._open(visit, scores), scores.shape[3]
        if attention.row_scale is not None or attention.block_scores is not None:
            batch, _, queries, keys = attention.shape
            allowed = attention.visibility.allowed(
                slice(0, batch), slice(0, queries), slice(0, keys), scores.device
            )
            limits = torch.finfo(scores.dtype)
            scaled = (
                scores
                if attention.block_scores is None
                else attention.block_scores.over(scores, *[slice(None)] * 3)
            )
            scaled = scaled if attention.row_scale is None else scaled * attention.row_scale[..., None]
            scaled = scaled.clamp(limits.min / 4, limits.max).to(scores)
            scores = torch.where(pad(allowed, (0, width - keys)), scaled, scores)
        if attention.masked:
            scores = scores.masked_fill(whole_edges(attention.masked, width), torch.finfo(scores.dtype).min)
        return scores

    def _on_pattern(self, visit: Visit, pattern: Pairwise) -> Pairwise:
        if visit.call is None:
            attention = self._open(visit, pattern.clamp(min=torch.finfo(pattern.dtype).tiny).log())
            if attention.masked or attention.row_scale is not None or attention.block_scores is not None:
                pattern = full_pattern(attention).to(pattern)
        dropped = visit.edit("pattern").attention.dropped
        return pattern.masked_fill(whole_edges(dropped, pattern.shape[3]), 0) if dropped else pattern

    def _on_z(self, hooks: Hooks, points: list[nn.Module], visit: Visit, given_z: Tensor) -> Tensor:
        assert visit.call is not None
        if any(hooks.others_may_edit(point) for point in points):
            attention = self._as_hooks_left_it(visit, hooks.others_may_edit(points[-1]))
            visit.call = replace(visit.call, attention=attention)
        v, visibility = visit.call.v, visit.call.attention.visibility
        batch, heads, queries, keys = visit.call.attention.shape
        z, pattern, gate = (
            given_z.reshape(batch, queries, heads, -1),
            visit.scratch["pattern"][..., :keys],
            visit.scratch.get("gate"),
        )
        new_v, applied = visit.edit("values").v, Attention(visibility, given_pattern=pattern)

        def mixed(values: Tensor) -> Tensor:
            return mix_values(pattern, real_values(applied, values)).transpose(1, 2).to(given_z)

        # A gated layer's hook_z comes after its gate, and edits belong before it.
        z = z if gate is None else mixed(v)
        edited = visit.attended(
            z if new_v is v else z + mixed(per_head(new_v, heads, dim=1) - per_head(v, heads, dim=1))
        )
        if (visit.needs_weights or edited is not z) and not reproduces_z(applied, v, z, 0.0, "few"):
            if edited is not z:
                raise UnsupportedModelError(
                    f"Layer {self.layer}'s z is not pattern @ v, so its values cannot be edited here. "
                    "Pass the transformers model instead."
                )
            visit.refuse_transport("its z is not pattern @ v: a gate or a norm acts on it")
        if edited is z:
            return given_z
        return (edited if gate is None else edited * gate.reshape(*z.shape[:3], -1).sigmoid()).reshape(
            given_z.shape
        )

    def _as_hooks_left_it(self, visit: Visit, pattern_is_hooked: bool) -> Attention:
        assert visit.call is not None
        known = visit.call.attention
        keys = known.shape[3]
        scores = visit.scratch["scores"][..., :keys] if "scores" in visit.scratch else None
        attention = replace(known, given_scores=scores, row_scale=None, masked=(), block_scores=None)
        if not self.dropout():
            attention = replace(attention, given_pattern=visit.scratch["pattern"][..., :keys], dropped=())
        elif pattern_is_hooked:
            raise UnsupportedModelError(
                f"A hook on layer {self.layer}'s hook_pattern acts after attention dropout, so the pattern "
                "before dropout is unknown. Call model.eval()."
            )
        return _widened_to_fit(attention, visit.scratch["pattern"][..., :keys], self.layer)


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
    if (packing := visibility.packing) is not None and not cuts(used, visibility.key_real)[
        packing.rows, packing.starts
    ].all():
        raise UnsupportedModelError(ACROSS_DOCUMENTS)
    batch, _, queries, keys = attention.shape
    used |= visibility.allowed(slice(0, batch), slice(0, queries), slice(0, keys), pattern.device)
    counts = used.any(1).sum(-1).cpu()
    return replace(
        attention,
        visibility=replace(visibility, before=None, after=None, irregular=used, irregular_counts=counts),
    )
