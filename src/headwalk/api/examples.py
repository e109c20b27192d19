"""The inputs and tokens on which each head scores highest, for `examples=`.

While a batch runs, each input keeps only its few best tokens, on the layer's device. Once it has ended, those and the
inputs' own values are ranked against the run's best so far. Only the entries that make the cut are given their text,
since decoding tokens is the slow part.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.api.layer_sums import BatchSums, BestTokens
from headwalk.record import Tokens
from headwalk.record.token_text import TokenText
from headwalk.results.examples import Examples, Place, Ranking
from headwalk.run.columns import Columns
from headwalk.stats import Statistic
from headwalk.stats.sums import BY_TOKEN, FinalSums
from headwalk.transport.tally import SAMPLING_VARIANCE

# In tokens: what is kept of each end of an input, and before and after a token.
_ENDS = 64
_BEFORE = 24
_AFTER = 8


def new_examples(
    batch: BatchSums,
    stats: list[Statistic],
    columns: dict[int, Columns],
    tables: dict[int, Float[Tensor, "batch _column"]],
    to_beat: Examples,
) -> Examples:
    """Those of a batch's inputs and tokens that rank among `to_beat`, for each key that has a value for each head."""
    candidates: dict[Place, Ranking] = {}
    tokens_at: dict[Place, Tokens] = {}
    for layer, table in tables.items():
        own = batch.layers[layer]
        assert own.tokens is not None
        queries, keys = own.tokens
        best = {key: (top, queries) for key, top in own.best.items()}
        for index, sums in own.sums.items():
            for name in sums:
                if name.endswith(BY_TOKEN):
                    top = BestTokens.of_keys(FinalSums(sums).mean(name), to_beat.size)
                    best[stats[index].prefix + name.removesuffix(BY_TOKEN)] = top, keys
        parts = table.split([column.size for column in columns[layer]], 1)
        for (key, dims, shape, labels, _), part in zip(columns[layer], parts, strict=True):
            if dims[:1] != ("head",) or labels is not None or key.endswith(SAMPLING_VARIANCE):
                continue
            values = part.reshape(len(part), *shape, 1).nan_to_num(-torch.inf)
            candidates[layer, key, "input"] = _ranking(values, batch.numbers, values.new_tensor(-1))
            tokens_at[layer, key, "input"] = queries
            if key in best:
                top, tokens = best[key]
                slots = top.slots.cpu()
                positions = tokens.positions.gather(1, slots.flatten(1)).view_as(slots)
                # An input that is left out of the key's mean has no tokens to show for it.
                scores = top.scores.cpu().where(values.isfinite(), -torch.inf)
                candidates[layer, key, "token"] = _ranking(scores, batch.numbers, positions)
                tokens_at[layer, key, "token"] = tokens

    merged = to_beat + Examples(to_beat.size, candidates)
    excerpt = _excerpts(batch)
    rankings = {}
    for place, tokens in tokens_at.items():
        entries, texts = rankings[place] = merged.rankings[place]
        is_new = np.equal(texts, np.array(None)) & np.isfinite(entries[..., 0])
        entries[~is_new, 0] = -np.inf
        texts[~is_new] = None
        for cell in map(tuple, np.argwhere(is_new)):
            _, number, position = entries[cell]
            texts[cell] = excerpt(tokens, int(number), int(position))
    return Examples(to_beat.size, rankings)


def _ranking(scores: Tensor, numbers: Tensor, positions: Tensor) -> Ranking:
    """From `[batch, ..., rank]` tables."""
    parts = torch.broadcast_tensors(scores.double(), numbers.view(-1, *[1] * (scores.ndim - 1)), positions)
    entries = torch.stack(parts, -1).movedim(0, -3).flatten(-3, -2).numpy()
    return Ranking(entries, np.full(entries.shape[:-1], None))


def _excerpts(batch: BatchSums) -> Callable[[Tokens, int, int], list[str]]:
    """Gives the token and the text round it, by an input's number and a position. At -1 that is the whole input."""
    rows = {number: row for row, number in enumerate(batch.numbers.tolist())}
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
        return pieces if tokens.ended is None else pieces[: int(batch.lengths[row])]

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
