"""Which tokens act as sinks."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.errors import InputError
from headwalk.experiments.trials import Runner, Trials
from headwalk.inputs.batches import Batch, Batcher
from headwalk.inputs.running import open_host, with_progress
from headwalk.record import Tokens
from headwalk.runs.loop import over_batches
from headwalk.signals import shielded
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
    The table's `attrs` say how many `inputs` it covers, and whether it was `interrupted`.
    """
    host, threshold = open_host(model), checked_threshold(threshold)
    chosen = [sublayer.layer for sublayer in host.select(layers)]
    batcher = Batcher(host, inputs, tokenizer, batch_size, max_length, bos)
    trials = Trials(host, batcher, forward)
    # By token and whether it is first: its occurrences, those as a sink, and the shares of heads summed.
    totals: dict[tuple[int, bool], np.ndarray] = defaultdict(lambda: np.zeros(3))
    inputs_done = 0

    @shielded
    def count(tokens: Tokens, ids: Tensor, passed: Bool[Tensor, "batch head slot"]) -> None:
        nonlocal inputs_done
        columns = (column[tokens.real].tolist() for column in (ids, tokens.positions == 0, passed.sum(1)))
        for token, is_first, heads in zip(*columns, strict=True):
            totals[token, is_first] += 1, heads > 0, heads / passed.shape[1]
        inputs_done += len(ids)

    def add(batch: Batch) -> None:
        scores, _ = trials.scores(batch)
        if scores.tokens.ids is None:
            raise InputError("sink_tokens needs strings or token ids.")
        passed = torch.cat([scores.by_layer[layer] for layer in chosen], 1) > threshold
        count(scores.tokens, scores.tokens.ids, passed)

    def table(interrupted: bool) -> pd.DataFrame | None:
        if not inputs_done:
            return None
        decoder = batcher.roster.tokenizer()
        rows = [
            (
                None if decoder is None else decoder.decode([key[0]]),
                *key,
                int(seen),
                int(as_sink),
                shares / seen,
            )
            for key, (seen, as_sink, shares) in sorted(totals.items(), key=lambda item: -round(item[1][2], 9))
            if as_sink
        ]
        frame = pd.DataFrame(rows, columns=_COLUMNS)
        frame.attrs = {**batcher.protocol(), "inputs": inputs_done, "interrupted": interrupted}
        return frame

    return over_batches(host, with_progress(batcher, progress), add, table)
