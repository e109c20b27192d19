"""How much of what a layer writes comes from the first token."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from headwalk.engine.energy import contributions, of_first_key, squares_by_grams, value_grams
from headwalk.engine.gated import drawn_squares, write_norms
from headwalk.engine.reductions import RowSums
from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.keys import SHARE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import Sums
from headwalk.transport.tally import SAMPLING_VARIANCE


class Contribution(StreamedStatistic):
    """Key: `first_token_contribution`, after Kobayashi et al. (2020).

    An edge contributes the norm of the vector that it adds to its query. Beside `first_token_score`, this
    tells an inert sink from one that carries something. The value bias counts, so folding it changes this.
    A sink can be inert because its heads cancel, which `HeadWrites` shows.
    """

    _command = "contribution"
    _question = "Which tokens and heads supply the output?"
    _keys: ClassVar[Keys] = {
        "first_token_contribution": Key("layer", "The first token's share of all the edges' contributions",
            "Output from the first token",
            "The first token's share of what the layer writes; far below its attention for an inert sink.",
            "It adds up sizes, so it does not show messages that cancel.", SHARE),
    }  # fmt: skip

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        call = at.call
        if call.tokens.graph is not None:
            raise NotApplicableError("a graph has no first node; use Connection.contributions()")
        if call.has_vector_gate:
            return self._plan_gated(at)
        grams = at.with_earlier_keys("value grams", lambda: value_grams(call, at.sweep, call.key_tokens.new))
        is_first, squares = at.is_first, squares_by_grams(call, grams)

        def terms(tile: Tile) -> Tensor:
            sizes = contributions(tile, squares)
            return torch.stack([(sizes * tile.of_keys(is_first)[:, None]).sum(-1), sizes.sum(-1)], -1)

        rows = at.sweep.add(RowSums(call.attention, terms, 2))
        return lambda: {"sums": at.total(rows.sums.mT)}

    def _plan_gated(self, at: Measurement) -> Callable[[], Sums]:
        """The first token's part is exact, and the rest is sampled."""
        call, weights = at.call, at.call.transport_weights(with_scales=True)
        scales, is_first, heads = at.scales, at.is_first, weights.heads

        def on_first(tile: Tile) -> Tensor:
            return (tile.pattern @ tile.of_keys(is_first)[:, None, :, None])[..., 0].mT

        def elsewhere(tile: Tile) -> Tensor:
            return (heads * tile.walk * (1 - tile.of_keys(is_first))[:, None])[:, None]

        sample = at.sample_edges(elsewhere)
        attended = at.sweep.add(RowSums(call.attention, on_first, heads))

        def collect() -> Sums:
            assert scales.gate is not None
            edges, v_0 = sample.edges, of_first_key(call.v, is_first, heads).transpose(1, 2)
            first = at.total(write_norms(attended.sums[..., None] * v_0 * scales.gate, weights.W_O))
            drawn = drawn_squares(call, scales, edges, with_bias=True).sqrt() * edges.weight
            return {
                "sums": torch.stack([first, first + at.total(sample.sums(drawn))[:, 0]], 1),
                "variance": at.total(sample.covariances(drawn, drawn))[:, 0],
            }

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        key, (first, whole) = "first_token_contribution", sums["sums"].unbind(1)
        if "variance" not in sums:
            return {key: first / whole}
        return {key: first / whole, key + SAMPLING_VARIANCE: sums["variance"] * (first / whole**2) ** 2}
