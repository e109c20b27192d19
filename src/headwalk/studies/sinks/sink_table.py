"""Which tokens act as sinks."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import open_host, with_progress
from headwalk.engine.sinks import checked_threshold
from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.run.loop import over_batches
from headwalk.signals import shielded
from headwalk.studies.sinks.key_scores import TokenSet, scored_run
from headwalk.studies.sinks.node_table import By, NodeTable, node_types
from headwalk.studies.trials import Runner, Trials

_COLUMNS = ["token", "id", "is_first", "occurrences", "as_sink", "head_share"]


def _identities(tokens: Tokens) -> list[Any]:
    """For each real token, what makes it the same as one in another input."""
    if tokens.known_ids is not None:
        return tokens.known_ids[tokens.real].tolist()
    positions = tokens.positions[tokens.real].tolist()
    if tokens.patches is not None:
        return list(map(tokens.patches.name, positions))
    return [f"position {position}" for position in positions]


@checked
def sink_tokens(
    model: Any,
    inputs: Any,
    *,
    by: By | None = None,
    threshold: float | None = None,
    layers: Indices | None = None,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row for each token that was ever a sink, counted apart when it comes first. The strongest lead.

    `as_sink` counts the `occurrences` at which it was a sink in some head of the chosen layers, with `threshold` as
    for `Sinks`, and `head_share` is the mean share of such heads. Other arguments are as for `profile`.
    A vision model's tokens have no `id`, and go by their place: "cls", "register 0" or "patch 3,5", by row and column.
    Other tokens with no id, such as a sound's frames, go by their position.
    The table's `attrs` say how many `inputs` it covers, and whether it was `interrupted`.

    On graphs there is a row for each `type` of node, sink or not. `node_share` is how common the type is, `expected` is
    the `as_sink` that it would have if each graph's sinks fell on its nodes at random, and `enrichment` is their ratio.

    Args:
        by: What a node's type is: `"degree"`, which is the default; the name of a field, such as `"x"`; or a function
            of one graph. A field or a function gives each node a name, a whole number or a one-hot row.
            Heterogeneous graphs go by their own node types, which a field or a function's dict splits further.
    """
    host, threshold = open_host(model), checked_threshold(threshold)
    host.select(layers)
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    trials = Trials(host, batcher, forward)
    # By id or place, and whether it is first: its occurrences, those as a sink, and the shares of heads summed.
    totals: dict[tuple[int | str, bool], np.ndarray] = defaultdict(lambda: np.zeros(3))
    nodes, inputs_done = NodeTable(), 0

    @shielded
    def count(sets: list[TokenSet]) -> None:
        nonlocal inputs_done
        for scores in sets:
            tokens, passed = scores.tokens, scores.sinks_by_head(threshold)
            columns = (column[tokens.real].tolist() for column in (tokens.positions == 0, passed.sum(1)))
            for token, is_first, heads in zip(_identities(tokens), *columns, strict=True):
                totals[token, is_first] += 1, heads > 0, heads / passed.shape[1]
        inputs_done += sets[0].tokens.size

    @shielded
    def count_nodes(types: list[Any], tokens: Tokens, passed: Bool[Tensor, "batch head slot"]) -> None:
        nonlocal inputs_done
        nodes.add(types, tokens, passed)
        inputs_done += tokens.size

    def add(batch: Batch) -> None:
        run, _ = scored_run(trials, batch)
        chosen = run.among(layers, host)
        sets = [own for scores in run.sets if (own := scores.only(chosen)).by_layer]
        if (tokens := sets[0].tokens).graph is not None:
            count_nodes(node_types(batch.payload, tokens, by), tokens, sets[0].sinks_by_head(threshold))
        elif by is None:
            count(sets)
        else:
            raise InputError(
                "by= sorts a graph's nodes into types, but these inputs are not graphs. Leave it out."
            )

    def table(interrupted: bool) -> pd.DataFrame | None:
        if not inputs_done:
            return None
        decoder = batcher.roster.tokenizer() if any(isinstance(token, int) for token, _ in totals) else None
        rows = [
            (
                token if isinstance(token, str) else None if decoder is None else decoder.decode([token]),
                None if isinstance(token, str) else token,
                is_first,
                int(seen),
                int(as_sink),
                shares / seen,
            )
            for (token, is_first), (seen, as_sink, shares) in sorted(
                totals.items(), key=lambda item: -round(item[1][2], 9)
            )
            if as_sink
        ]
        frame = nodes.frame() if nodes else pd.DataFrame(rows, columns=_COLUMNS)
        return trials.finish_table(frame, inputs_done, interrupted)

    return over_batches(host, with_progress(batcher, progress), add, table)
