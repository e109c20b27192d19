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

from headwalk.engine.tiles import Tile, tiles
from headwalk.errors import UnsupportedModelError
from headwalk.geometry.ov import OVWeights
from headwalk.geometry.precision import no_autocast
from headwalk.hosts.checks import reproduces_z, rounding, score_noise, spot_tiles, tolerance
from headwalk.hosts.hooks import Hooks
from headwalk.hosts.tap import Site, Tap
from headwalk.hosts.visit import Visit
from headwalk.record import Attention

Pairwise = Float[Tensor, "batch head query key"]


class PatternSite(Site):
    @abstractmethod
    def describe(self, visit: Visit, scores: Pairwise) -> tuple[Attention, Tensor]:
        """The attention as q and k would give it (without them if they are unknown), and all of v."""

    @abstractmethod
    def read_values(self, visit: Visit) -> tuple[Tensor, OVWeights]: ...

    def dropout(self) -> float:
        return 0.0

    def keep(self, tap: Tap, hooks: Hooks, point: nn.Module | None, name: str) -> None:
        """Note a HookPoint's final value under `name`. The last one to fire wins."""

        def note(args: tuple, output: Any) -> None:
            if (visit := tap.visit(self)) is not None:
                visit.scratch[name] = output

        if point is not None:
            hooks.after(point, note)

    def wire(
        self, tap: Tap, hooks: Hooks, scores: nn.Module | None, pattern: nn.Module, z: nn.Module
    ) -> None:
        points = [pattern] if scores is None else [scores, pattern]
        if scores is not None:
            hooks.before(scores, partial(self._at, tap, self._on_scores))
        hooks.before(pattern, partial(self._at, tap, self._on_pattern))
        hooks.before(z, partial(self._at, tap, partial(self._on_z, hooks, points)))
        self.keep(tap, hooks, scores, "scores")
        self.keep(tap, hooks, pattern, "pattern")

    def _at(self, tap: Tap, handle: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        visit = tap.visit(self)
        if visit is None:
            return None
        result = handle(visit, args[0])
        return None if result is args[0] else ((result,), kwargs)

    def _on_scores(self, visit: Visit, scores: Pairwise) -> Pairwise:
        attention, v = self.describe(visit, scores)
        given = replace(attention, given_scores=scores[..., : v.shape[2]])
        factored = attention.q is not None and _same_pattern(attention, given)
        attention = attention if factored else replace(given, q=None, k=None)
        visit.start(attention, v, lambda: self.read_values(visit))
        return scores

    def _on_pattern(self, visit: Visit, pattern: Pairwise) -> Pairwise:
        if visit.call is None:
            self._on_scores(visit, pattern.log())
        return pattern

    def _on_z(self, hooks: Hooks, points: list[nn.Module], visit: Visit, flat_z: Tensor) -> Tensor:
        assert visit.call is not None
        if any(hooks.others_may_edit(point) for point in points):
            visit.call = replace(
                visit.call, attention=self._as_hooks_left_it(visit, hooks.others_may_edit(points[-1]))
            )
        call, dropout = visit.call, self.dropout()
        batch, heads, queries, keys = call.attention.shape
        z = flat_z.view(batch, queries, heads, -1)
        applied = Attention(call.attention.visibility, given_pattern=visit.scratch["pattern"][..., :keys])
        if visit.needs_weights and not reproduces_z(applied, call.v, z, 0.0, every_row=False):
            visit.refuse_transport("its z is not pattern @ v: a gate or a norm acts on it")
        edited = visit.attended(z, has_dropout=dropout > 0)
        return flat_z if edited is z else edited.reshape(flat_z.shape)

    def _as_hooks_left_it(self, visit: Visit, pattern_is_hooked: bool) -> Attention:
        assert visit.call is not None
        known = visit.call.attention
        keys = known.shape[3]
        scores = visit.scratch["scores"][..., :keys] if "scores" in visit.scratch else None
        attention = replace(known, given_scores=scores, row_scale=None, masked=())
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
    batch, _, queries, keys = attention.shape
    used |= visibility.allowed(slice(0, batch), slice(0, queries), slice(0, keys), pattern.device)
    counts = used.any(1).sum(-1).cpu()
    return replace(
        attention,
        visibility=replace(visibility, before=None, after=None, irregular=used, irregular_counts=counts),
    )
