"""Finds each batch's best inputs and tokens, and spells out those that make the run's `Examples`."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.record import Tokens, upload
from headwalk.record.token_text import Spelling
from headwalk.results.examples import Examples, Place, Ranking
from headwalk.run.accumulator import LayerValues
from headwalk.stats.measurement import Measurement
from headwalk.transport.tally import SAMPLING_VARIANCE

# In tokens: what is kept of each end of an input, and before and after a token.
_ENDS, _BEFORE, _AFTER = 64, 24, 8


class BestTokens(NamedTuple):
    """Each input's highest-scoring tokens so far, on the layer's device."""

    scores: Float[Tensor, "batch *cell rank"]
    slots: Int[Tensor, "batch *cell rank"]
    # Whether they are keys rather than queries, which in cross-attention are other tokens.
    are_keys: bool = False

    @classmethod
    def among(cls, scores: Tensor, slots: Tensor, size: int, are_keys: bool = False) -> "BestTokens":
        scores, order = scores.nan_to_num(-torch.inf, neginf=-torch.inf).sort(
            dim=-1, descending=True, stable=True
        )
        return cls(scores[..., :size].clone(), slots.expand_as(order).gather(-1, order[..., :size]), are_keys)

    @classmethod
    def of_rows(cls, at: Measurement, scores: Float[Tensor, "batch *cell query"], size: int) -> "BestTokens":
        tokens, shape = at.call.tokens, (len(scores), *[1] * (scores.ndim - 2), -1)
        every = torch.arange(tokens.past, tokens.slots, device="cpu").expand(tokens.size, -1)
        slots = at.once(("slots", at.weighting), lambda: upload(at.call.of_queries(every), scores.device))
        return cls.among(scores.where(at.row_mask.view(shape), -torch.inf), slots.view(shape), size)

    @classmethod
    def of_keys(cls, scores: Float[Tensor, "batch *cell slot"], size: int) -> "BestTokens":
        slots = torch.arange(scores.shape[-1], device=scores.device)
        return cls.among(scores.where(scores > 0, -torch.inf), slots, size, are_keys=True)

    def then(self, later: "BestTokens", size: int) -> "BestTokens":
        return self.among(
            torch.cat([self.scores, later.scores], -1), torch.cat([self.slots, later.slots], -1), size
        )


def _pieces(tokens: Tokens, row: int, tokenizer: Callable[[], Any]) -> list[str]:
    if tokens.known_ids is None:
        return []
    ids = tokens.known_ids[row, tokens.real[row]].tolist()
    return [f" {token}" for token in ids] if tokenizer() is None else Spelling(tokenizer()).extend(ids).pieces


def _excerpt(pieces: list[str], position: int) -> list[str]:
    if position < 0:
        return [
            "",
            "".join(pieces if len(pieces) <= 2 * _ENDS else [*pieces[:_ENDS], " … ", *pieces[-_ENDS:]]),
        ]
    if not pieces:
        return ["", ""]
    before, after = (
        pieces[max(0, position - _BEFORE) : position],
        pieces[position + 1 : position + 1 + _AFTER],
    )
    return [pieces[position], "".join([*before, "[[", pieces[position], "]]", *after])]


def _ranking(scores: Tensor, numbers: Tensor, positions: Tensor) -> Ranking:
    """From `[batch, ..., rank]` tables."""
    parts = torch.broadcast_tensors(scores.double(), numbers.view(-1, *[1] * (scores.ndim - 1)), positions)
    entries = torch.stack(parts, -1).movedim(0, -3).flatten(-3, -2).numpy()
    return Ranking(entries, np.full(entries.shape[:-1], None))


class BatchExamples(NamedTuple):
    """What a finished batch offers."""

    numbers: Int[Tensor, "batch"]
    lengths: Int[Tensor, "batch"]
    # By layer: its queries' tokens, and its keys'.
    tokens: dict[int, tuple[Tokens, Tokens]]
    values: dict[int, LayerValues]
    best: dict[tuple[int, str], BestTokens]

    def _candidates(self) -> Iterator[tuple[Place, Ranking, Tokens]]:
        for layer, (columns, table) in self.values.items():
            for column, part in zip(columns, table.cpu().split([c.size for c in columns], 1), strict=True):
                if (
                    column.dims[:1] != ("head",)
                    or column.labels is not None
                    or column.key.endswith(SAMPLING_VARIANCE)
                ):
                    continue
                values = part.reshape(len(part), *column.shape, 1).nan_to_num(-torch.inf)
                ranking = _ranking(values, self.numbers, values.new_tensor(-1))
                yield (layer, column.key, "input"), ranking, self.tokens[layer][0]
                if (best := self.best.get((layer, column.key))) is not None:
                    tokens, slots = self.tokens[layer][best.are_keys], best.slots.cpu()
                    positions = tokens.positions.gather(1, slots.flatten(1)).view_as(slots)
                    # An input that is left out of the key's mean has no tokens to show for it.
                    scores = best.scores.cpu().where(values.isfinite(), -torch.inf)
                    yield (layer, column.key, "token"), _ranking(scores, self.numbers, positions), tokens

    def added_to(self, earlier: Examples) -> Examples:
        candidates = list(self._candidates())
        merged = earlier + Examples(earlier.size, {place: ranking for place, ranking, _ in candidates})
        rows, pieces = {number: row for row, number in enumerate(self.numbers.tolist())}, cache(_pieces)
        # A host with no tokenizer looks for one each time that it is asked.
        tokenizer = cache(next(iter(self.tokens.values()))[0].roster.tokenizer)

        @cache
        def excerpt(tokens: Tokens, row: int, position: int) -> list[str]:
            # A row goes on past its EOS until the whole batch has ended.
            length = None if tokens.ended is None else int(self.lengths[row])
            return _excerpt(pieces(tokens, row, tokenizer)[:length], position)

        for place, _, tokens in candidates:
            entries, texts = merged.rankings[place]
            for index in map(
                tuple, np.argwhere(np.equal(texts, np.array(None)) & np.isfinite(entries[..., 0]))
            ):
                texts[index] = excerpt(tokens, rows[int(entries[index][1])], int(entries[index][2]))
        return merged
