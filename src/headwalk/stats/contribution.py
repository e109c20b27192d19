"""How much of what a layer writes comes from the first token.

An edge's size comes from the inner products of its key's messages in each pair of heads, so no message is built. Under
a vector gate those products differ for each query, and the edges to all but the first token are sampled.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from headwalk.engine.edge_sample import drawn_squares
from headwalk.engine.messages import contributions, of_first_key, squares_by_grams, value_grams, write_norms
from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.stats.base import Statistic
from headwalk.stats.keys import SHARE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import FinalSums, Sums
from headwalk.transport.tally import SAMPLING_VARIANCE


class Contribution(Statistic):
    """Key: `first_token_contribution`, after Kobayashi et al. (2020).

    An edge contributes the norm of the vector that it adds to its query. Beside `first_token_score`, this
    tells an inert sink from one that carries something. The value bias counts, so folding it changes this.
    A sink can be inert because its heads cancel, which `HeadWrites` shows.
    """

    _question = "Which tokens and heads supply the output?"
    _keys: ClassVar[Keys] = {
        "first_token_contribution": Key("layer", "The first token's share of all the edges' contributions",
            "Output from the first token",
            "The first token's share of what the layer writes; far below its attention for an inert sink.",
            "It adds up sizes, so it does not show messages that cancel.", SHARE),
    }  # fmt: skip
    _needs_weights = True

    def _takes_stack(self, call: AttentionCall) -> bool:
        return not call.has_vector_gate

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        call = at.call
        if call.tokens.graph is not None:
            raise NotApplicableError("a graph has no first node; use Connection.contributions()")
        if call.has_vector_gate:
            return self._plan_gated(at)
        of_newest = partial(value_grams, call, at.sweep)
        grams = at.with_earlier_keys(
            "value grams", partial(of_newest, call.key_tokens.new), partial(of_newest, call.v.shape[2])
        )
        is_first = at.is_first
        squares = squares_by_grams(call, grams)

        def terms(tile: Tile) -> Tensor:
            sizes = contributions(tile, squares)
            return torch.stack([(sizes * tile.of_keys(is_first)[:, None]).sum(-1), sizes.sum(-1)], 1)

        by_row = at.row_sums(terms, shape=(2,), additive=True)
        return lambda: {"sizes": at.total(by_row())}

    def _plan_gated(self, at: Measurement) -> Callable[[], Sums]:
        """The first token's part is exact, and the rest is sampled."""
        call = at.call
        weights = call.transport_weights()
        scales, is_first = at.scales, at.is_first
        heads = weights.heads

        def on_first(tile: Tile) -> Tensor:
            return (tile.pattern @ tile.of_keys(is_first)[:, None, :, None])[..., 0]

        def elsewhere(tile: Tile) -> Tensor:
            return (heads * tile.walk * (1 - tile.of_keys(is_first))[:, None])[:, None]

        sample = at.sample_edges(elsewhere)
        attended = at.row_sums(on_first, additive=True)

        def collect() -> Sums:
            assert scales.gate is not None
            edges = sample.edges
            v_0 = of_first_key(call.v, is_first, heads).transpose(1, 2)
            first = at.total(write_norms(attended().mT[..., None] * v_0 * scales.gate, weights.W_O))
            drawn = drawn_squares(call, scales, edges, with_bias=True).sqrt() * edges.weight
            return {
                "sizes": torch.stack([first, first + at.total(sample.sums(drawn))[:, 0]], 1),
                "variance": at.total(sample.covariances(drawn, drawn))[:, 0],
            }

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        key = "first_token_contribution"
        first, whole = sums["sizes"].unbind(1)
        if "variance" not in sums:
            return {key: first / whole}
        return {key: first / whole, key + SAMPLING_VARIANCE: sums["variance"] * (first / whole**2) ** 2}
