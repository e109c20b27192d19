"""Which tokens act as sinks."""

from collections import Counter
from typing import Any

import pandas as pd
import torch

from headwalk._typing import Indices, checked
from headwalk.errors import InputError
from headwalk.experiments.trials import Runner, Trials
from headwalk.inputs.batches import Batcher
from headwalk.inputs.running import inference, open_host, with_progress
from headwalk.stats.sinks import checked_threshold

_COLUMNS = ["token", "id", "is_first", "occurrences", "as_sink", "head_share"]


@checked
def sink_tokens(
    model: Any,
    inputs: Any,
    *,
    threshold: float = 0.3,
    layers: Indices | None = None,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row for each token that was ever a sink, counted apart when it comes first. The strongest lead.

    `as_sink` counts the `occurrences` at which some head of the chosen layers gave it a score above
    `threshold`, and `head_share` is the mean share of heads that did. Other arguments are as for `profile`.
    """
    host, threshold = open_host(model), checked_threshold(threshold)
    chosen = [site.layer for site in host.select(layers)]
    batcher = Batcher(host, inputs, tokenizer, batch_size, max_length, bos)
    trials = Trials(host, batcher, forward, max_length)
    seen, sinks, heads = (Counter[tuple[int, bool]]() for _ in range(3))
    with inference(host):
        for batch in with_progress(batcher, progress):
            scores, _ = trials.scores(batch)
            tokens, passed = (
                scores.tokens,
                torch.cat([scores.by_layer[layer] for layer in chosen], 1) > threshold,
            )
            if tokens.ids is None:
                raise InputError("sink_tokens needs strings or token ids.")
            columns = (
                column[tokens.real].tolist() for column in (tokens.ids, tokens.positions == 0, passed.sum(1))
            )
            for token, is_first, count in zip(*columns, strict=True):
                for counter, amount in ((seen, 1), (sinks, count > 0), (heads, count)):
                    counter[token, is_first] += amount
    tokenizer = host.tokenizer() if tokenizer is None else tokenizer
    rows = [
        (
            None if tokenizer is None else tokenizer.decode([key[0]]),
            *key,
            seen[key],
            sinks[key],
            count / passed.shape[1] / seen[key],
        )
        for key, count in heads.most_common()
        if count
    ]
    return pd.DataFrame(rows, columns=_COLUMNS)
