"""One input's attention in one layer, in the smaller of two forms.

The browser can work scores out from q and k, which grow with the length and not with its square. A layer that q and k
do not describe has its scores stored, for the edges that it has.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.dense import assemble
from headwalk.engine.tiles import Tile, tile_slices
from headwalk.record import Attention, EdgeSet
from headwalk.results.views.explorer.arrays import bits, float_size, floats

# The parts of a recipe that `assets/explorer/attention.js` follows.
_FOLLOWED = {"q", "k", "scale", "softcap", "sink_logits", "row_scale", "masked", "dropped", "before", "after"}
# Well under the last digit that the page shows, of a large weight and of a small one.
_SAME_ATTENTION, _SAME_RATIO = 1e-5, 2e-4


class Scores:
    """Knows its `size` in bytes before `data` does the work."""

    def __init__(self, attention: Attention, row: int) -> None:
        visibility = attention.visibility
        self._attention, self._row, self._real = attention, row, visibility.query_real[row]
        self._is_causal = visibility.after == 0
        self._knows_later = self._is_causal and not (
            attention.is_given or attention.rewrites or attention.features & {"bias", "irregular"}
        )
        heads, tokens = attention.shape[1], int(self._real.sum())
        edges = tokens**2 if self._knows_later else min(tokens**2, int(visibility.edge_counts[row].sum()))
        self.size, self._is_stored = heads * (4 * edges + tokens**2 // 8), True
        if attention.q is not None and attention.k is not None:
            size = sum(tokens * t.shape[1] * t.shape[3] * float_size(t) for t in (attention.q, attention.k))
            if size < self.size and self._follows_from_q_and_k():
                self.size, self._is_stored = size, False

    def _follows_from_q_and_k(self) -> bool:
        """A host that hands over its pattern, as TransformerLens does, has usually left it as q and k make it."""
        given, row = self._attention, slice(self._row, self._row + 1)
        plain = replace(given, given_scores=None, given_pattern=None)
        if not plain.features <= _FOLLOWED:
            return False
        pairs = (
            (Tile(given, row, rows).pattern, Tile(plain, row, rows).pattern)
            for inputs, rows in tile_slices(given)
            if inputs.start == 0
        )
        return not given.is_given or all(
            bool(((real - made).abs() <= (_SAME_RATIO * made + 1e-30).clamp(max=_SAME_ATTENTION)).all())
            for real, made in pairs
        )

    def data(self) -> dict[str, Any]:
        sinks = self._attention.sink_logits
        return {
            "causal": self._is_causal,
            "knowsLaterScores": self._knows_later,
            "sinks": None if sinks is None else floats(sinks),
            **(self._stored() if self._is_stored else self._recipe()),
        }

    def _of_tokens(self, table: Tensor) -> Tensor:
        """From `[batch, head, token, ...]`."""
        return table[self._row].cpu()[:, self._real]

    def _edge_set(self, edges: EdgeSet) -> dict[str, Any]:
        rows = self._of_tokens(edges.rows).expand(self._attention.shape[1], -1)
        return {"rows": bits(rows), "keys": bits(edges.keys[self._row].cpu()[self._real])}

    def _recipe(self) -> dict[str, Any]:
        attention, visibility = self._attention, self._attention.visibility
        assert attention.q is not None and attention.k is not None
        row_scale = attention.row_scale
        if row_scale is not None:
            row_scale = self._of_tokens(row_scale.expand(attention.shape[:3]))
        return {
            "q": floats(self._of_tokens(attention.q)),
            "k": floats(self._of_tokens(attention.k)),
            "groups": attention.k.shape[1],
            "width": attention.k.shape[3],
            "scale": float(attention.scale),
            "softcap": attention.softcap,
            "rowScale": None if row_scale is None else floats(row_scale),
            # A window counts any padding between the tokens.
            "slots": self._real.nonzero()[:, 0].tolist(),
            "before": visibility.before,
            "after": visibility.before if self._knows_later else visibility.after,
            "masked": list(map(self._edge_set, attention.masked)),
            "dropped": list(map(self._edge_set, attention.dropped)),
        }

    def _stored(self) -> dict[str, Any]:
        attention = self._attention
        is_hooked = bool(attention.features & {"given_pattern", "pattern_rewrites"})
        if self._knows_later:
            visibility = attention.visibility
            attention = replace(attention, visibility=replace(visibility, after=visibility.before))

        def pairwise(part: Callable[[Tile], Tensor]) -> Float[Tensor, "head query key"]:
            def whole(tile: Tile) -> Tensor:
                return part(tile).expand(tile.pattern.shape).to(attention.dtype)

            found = assemble(attention, whole, attention.shape[1], row=self._row)
            return found[0].cpu()[:, self._real][:, :, self._real]

        has_no_scores = is_hooked or attention.edges is not None
        scores = pairwise(lambda tile: tile.log_pattern if has_no_scores else tile.scores)
        states = pairwise(lambda tile: tile.allowed.int() + tile.kept.int())
        present = (states > 0) & ~(scores <= torch.finfo(attention.source.dtype).min / 2)
        stored = {
            "present": bits(present),
            "scores": floats(scores[present]),
            "kept": bits(states[present] == 2),
        }
        # A pattern that was set from outside need not sum to 1, and has lost any sink's share already.
        mass = (
            {"mass": floats(pairwise(lambda tile: tile.pattern).sum(-1)), "sinks": None} if is_hooked else {}
        )
        return stored | mass
