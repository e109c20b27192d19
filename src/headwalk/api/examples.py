"""The inputs and tokens on which each head scores highest, for `examples=`.

While a batch runs, each input keeps only its few best tokens, on the layer's device. Once it has ended, those and the
inputs' own values are ranked against the run's best so far. Only the entries that make the cut are given their text,
since decoding tokens is the slow part.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.record import Tokens, upload
from headwalk.record.token_text import TokenText
from headwalk.results.examples import Examples, Place, Ranking
from headwalk.stats.measurement import Measurement

# In tokens: what is kept of each end of an input, and before and after a token.
_ENDS = 64
_BEFORE = 24
_AFTER = 8


class BestTokens(NamedTuple):
    """Each input's highest-scoring tokens so far. There are at most `size` ranks."""

    scores: Float[Tensor, "batch *cell rank"]
    slots: Int[Tensor, "batch *cell rank"]
    size: int
    # Whether they are keys rather than queries, which in cross-attention are other tokens.
    are_keys: bool

    @classmethod
    def among(cls, scores: Tensor, slots: Tensor, size: int, are_keys: bool = False) -> "BestTokens":
        scores = scores.nan_to_num(-torch.inf, neginf=-torch.inf)
        scores, order = scores.sort(dim=-1, descending=True, stable=True)
        slots = slots.expand_as(order).gather(-1, order[..., :size])
        return cls(scores[..., :size].clone(), slots, size, are_keys)

    @classmethod
    def of_rows(cls, at: Measurement, scores: Float[Tensor, "batch *cell query"], size: int) -> "BestTokens":
        tokens = at.call.tokens
        shape = (len(scores), *[1] * (scores.ndim - 2), -1)
        every = torch.arange(tokens.past, tokens.slots, device="cpu").expand(tokens.size, -1)
        slots = at.once(("slots", at.weighting), lambda: upload(at.call.of_queries(every), scores.device))
        return cls.among(scores.where(at.row_mask.view(shape), -torch.inf), slots.view(shape), size)

    @classmethod
    def of_keys(cls, scores: Float[Tensor, "batch *cell slot"], size: int) -> "BestTokens":
        slots = torch.arange(scores.shape[-1], device=scores.device)
        return cls.among(scores.where(scores > 0, -torch.inf), slots, size, are_keys=True)

    def then(self, later: "BestTokens") -> "BestTokens":
        scores = torch.cat([self.scores, later.scores], -1)
        return self.among(scores, torch.cat([self.slots, later.slots], -1), self.size)


class Offer(NamedTuple):
    """What a finished batch has for one key of one layer."""

    layer: int
    key: str
    # On the CPU.
    values: Float[Tensor, "batch *cell"]
    best: BestTokens | None
    # The queries' tokens, and the keys'.
    tokens: tuple[Tokens, Tokens]


def new_examples(
    offers: Iterable[Offer], numbers: Int[Tensor, "batch"], lengths: Int[Tensor, "batch"], to_beat: Examples
) -> Examples:
    """Those of a batch's inputs and tokens that rank among `to_beat`, with their text."""
    candidates: dict[Place, Ranking] = {}
    tokens_at: dict[Place, Tokens] = {}
    for layer, key, values, best, (queries, keys) in offers:
        values = values[..., None].nan_to_num(-torch.inf)
        candidates[layer, key, "input"] = _ranking(values, numbers, values.new_tensor(-1))
        tokens_at[layer, key, "input"] = queries
        if best is not None:
            tokens = keys if best.are_keys else queries
            slots = best.slots.cpu()
            positions = tokens.positions.gather(1, slots.flatten(1)).view_as(slots)
            # An input that is left out of the key's mean has no tokens to show for it.
            scores = best.scores.cpu().where(values.isfinite(), -torch.inf)
            candidates[layer, key, "token"] = _ranking(scores, numbers, positions)
            tokens_at[layer, key, "token"] = tokens

    merged = to_beat + Examples(to_beat.size, candidates)
    excerpt = _excerpts(numbers, lengths)
    rankings = {}
    for place, tokens in tokens_at.items():
        entries, earlier_texts = merged.rankings[place]
        is_new = np.equal(earlier_texts, np.array(None)) & np.isfinite(entries[..., 0])
        entries[~is_new, 0] = -np.inf
        texts = np.full(is_new.shape, None)
        for index in map(tuple, np.argwhere(is_new)):
            _, number, position = entries[index]
            texts[index] = excerpt(tokens, int(number), int(position))
        rankings[place] = Ranking(entries, texts)
    return Examples(to_beat.size, rankings)


def _ranking(scores: Tensor, numbers: Tensor, positions: Tensor) -> Ranking:
    """From `[batch, ..., rank]` tables."""
    parts = torch.broadcast_tensors(scores.double(), numbers.view(-1, *[1] * (scores.ndim - 1)), positions)
    entries = torch.stack(parts, -1).movedim(0, -3).flatten(-3, -2).numpy()
    return Ranking(entries, np.full(entries.shape[:-1], None))


def _excerpts(
    numbers: Int[Tensor, "batch"], lengths: Int[Tensor, "batch"]
) -> Callable[[Tokens, int, int], list[str]]:
    """Gives the token and the text round it, by an input's number and a position. At -1 that is the whole input."""
    rows = {number: row for row, number in enumerate(numbers.tolist())}
    # A host with no tokenizer looks for one each time that it is asked.
    tokenizer_of = cache(lambda tokens: tokens.run_inputs.tokenizer())

    @cache
    def pieces_of(tokens: Tokens, row: int) -> list[str]:
        if tokens.known_ids is None:
            return []
        ids = tokens.known_ids[row, tokens.real[row]].tolist()
        tokenizer = tokenizer_of(tokens)
        pieces = (
            [f" {token}" for token in ids] if tokenizer is None else TokenText(tokenizer).extend(ids).pieces
        )
        # A row goes on past its EOS until the whole batch has ended.
        return pieces if tokens.ended is None else pieces[: int(lengths[row])]

    @cache
    def excerpt(tokens: Tokens, number: int, position: int) -> list[str]:
        pieces = pieces_of(tokens, rows[number])
        if not pieces:
            return ["", ""]
        if position < 0:
            if len(pieces) > 2 * _ENDS:
                pieces = [*pieces[:_ENDS], " … ", *pieces[-_ENDS:]]
            return ["", "".join(pieces)]
        before = pieces[max(0, position - _BEFORE) : position]
        after = pieces[position + 1 : position + 1 + _AFTER]
        return [pieces[position], "".join([*before, "[[", pieces[position], "]]", *after])]

    return excerpt
