"""Which tokens, or which types of node, act as sinks.

Each token that a batch holds is counted under what makes it the same as one in another input: its id, its place in an
image, or its node's type. Only those counts are kept, so memory grows with the vocabulary and not with the corpus.
"""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np
import pandas as pd
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.engine.graphs import degrees
from headwalk.engine.sinks import checked_threshold
from headwalk.errors import InputError
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.hosts.pyg.node_types import is_heterogeneous
from headwalk.record import Tokens
from headwalk.record.inputs import RunInputs
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions
from headwalk.run.sheet import Sheet
from headwalk.studies.experiment import Experiment
from headwalk.studies.sinks.key_scores import TokenSet, scored_run
from headwalk.studies.sinks.sheet_values import keep_keys, kept_keys

_COLUMNS = ["token", "id", "is_first", "occurrences", "as_sink", "head_share"]
By = str | Callable[[Any], Any]
_OWN_TYPES = "Pass a function that gives each node's type, such as by=lambda graph: graph.x[:, 0]."


@checked
def sink_tokens(
    model: Any,
    inputs: Any,
    *,
    by: By | None = None,
    threshold: float | None = None,
    layers: Indices | None = None,
    **options: Unpack[RunOptions],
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
    host = open_host(model)
    threshold = checked_threshold(threshold)
    chosen = None if layers is None else [sublayer.layer for sublayer in host.select(layers)]
    arguments = {"by": by, "threshold": threshold, "layers": chosen}
    experiment = Experiment("sink_tokens", host, inputs, options, arguments)

    def step(batch: Batch, sheet: Sheet) -> None:
        run, _ = scored_run(experiment, batch, sheet)
        sets = [scores.only(run.among(chosen, host)) for scores in run.sets]
        sets = [scores for scores in sets if scores.by_layer]
        if sets[0].tokens.graph is not None:
            types = _node_types(batch.payload, sets[0].tokens, by)
            _count(sheet, "type", types, sets[0], threshold)
            return
        if by is not None:
            raise InputError(
                "by= sorts a graph's nodes into types, but these inputs are not graphs. Leave it out."
            )
        for scores in sets:
            _count(sheet, "token", _identities(scores.tokens), scores, threshold)

    def build(totals: Totals) -> pd.DataFrame:
        types = kept_keys(totals, "type")
        table = _node_table(totals, types) if types else _token_table(totals, experiment.batcher.run_inputs)
        return experiment.table_with_protocol(table, totals)

    return experiment.result(step, build)


def _identities(tokens: Tokens) -> list[tuple[int | str, bool]]:
    """For each real token, its id or else its place, and whether it is first."""
    positions = tokens.positions[tokens.real].tolist()
    if tokens.known_ids is not None:
        names = tokens.known_ids[tokens.real].tolist()
    elif tokens.patches is not None:
        names = list(map(tokens.patches.name, positions))
    else:
        names = [f"position {position}" for position in positions]
    return [(name, position == 0) for name, position in zip(names, positions, strict=True)]


def _count(sheet: Sheet, kind: str, keys: list[Any], scores: TokenSet, threshold: float | None) -> None:
    """Add each real token to the sums of its key."""
    real = scores.tokens.real
    by_head = scores.sinks_by_head(threshold)
    is_sink = by_head.any(1)
    columns = {"occurrences": real, "as_sink": is_sink, "head_shares": by_head.double().mean(1)}
    if kind == "type":
        # Chance is taken within each graph, since a small graph's nodes pass the threshold more easily.
        columns["expected"] = (is_sink.sum(1).double() / real.sum(1))[:, None].expand_as(real)
    keep_keys(sheet, kind, keys)
    for column, values in columns.items():
        for key, value in zip(keys, values[real].tolist(), strict=True):
            if value:
                sheet.sums[column, key] += value


def _token_table(totals: Totals, run_inputs: RunInputs) -> pd.DataFrame:
    sinks = [key for key in kept_keys(totals, "token") if ("as_sink", key) in totals.sums]
    sinks.sort(key=lambda key: -round(totals.sums["head_shares", key], 9))
    tokenizer = run_inputs.tokenizer() if any(isinstance(name, int) for name, _ in sinks) else None
    rows = []
    for name, is_first in sinks:
        token_id = name if isinstance(name, int) else None
        text = name
        if token_id is not None:
            text = None if tokenizer is None else tokenizer.decode([token_id])
        seen, as_sink, shares = (
            totals.sums[column, (name, is_first)] for column in ("occurrences", "as_sink", "head_shares")
        )
        rows.append((text, token_id, is_first, int(seen), int(as_sink), shares / seen))
    return pd.DataFrame(rows, columns=_COLUMNS)


def _node_table(totals: Totals, types: list[Any]) -> pd.DataFrame:
    types.sort(key=lambda name: (-round(totals.sums.get(("head_shares", name), 0), 9), str(name).zfill(20)))
    nodes, sinks, shares, expected = (
        np.array([totals.sums.get((column, name), 0.0) for name in types])
        for column in ("occurrences", "as_sink", "head_shares", "expected")
    )
    return pd.DataFrame(
        {
            "type": types,
            "occurrences": nodes.astype(np.int64),
            "as_sink": sinks.astype(np.int64),
            "head_share": shares / nodes,
            "node_share": nodes / nodes.sum(),
            "expected": expected,
            "enrichment": sinks / np.where(expected > 0, expected, np.nan),
        }
    )


def _types_in(values: Any, nodes: int, source: str) -> list[Any]:
    """Names and whole numbers stand for themselves, and a one-hot row for its column."""
    if isinstance(values, Tensor):
        values = values.detach().to_dense().cpu()
        values = values.double() if values.is_floating_point() else values
    array = np.asarray(values)
    if array.ndim not in (1, 2) or len(array) != nodes:
        raise InputError(
            f"{source} has shape {list(array.shape)}, which is not a type for each of a graph's {nodes} nodes."
        )
    if array.ndim == 2 and array.shape[1] > 1:
        if not (np.isin(array, (0, 1)).all() and ((array == 1).sum(1) == 1).all()):
            raise InputError(f"{source} has {array.shape[1]} columns that are not one-hot. {_OWN_TYPES}")
        return array.argmax(1).tolist()
    if array.dtype.kind == "f":
        if not (np.isfinite(array) & (array == array.round())).all():
            raise InputError(f"{source} holds numbers that are not whole, so they are no types. {_OWN_TYPES}")
        array = array.astype(np.int64)
    return array.flatten().tolist()


def _types_of(graph: Any, nodes: int, by: By) -> list[Any]:
    if not isinstance(by, str):
        return _types_in(by(graph), nodes, "What by= gives")
    if by not in graph:
        raise InputError(
            f"by is 'degree', a function or one of the graphs' fields ({', '.join(sorted(graph.keys()))}), not {by!r}."
        )
    return _types_in(graph[by], nodes, f"The field {by}")


def _subtypes_of(graph: Any, counts: dict[str, int], by: By | None) -> list[str]:
    """A heterogeneous graph's own types. Those that `by` gives values for are split by them."""
    given: Any = {}
    if callable(by):
        given = by(graph)
    elif by is not None and is_heterogeneous(graph):
        given = {name: store[by] for name, store in graph.node_items() if by in store}
    if by is not None and not (isinstance(given, Mapping) and given and given.keys() <= counts.keys()):
        raise InputError(
            f"These graphs have the node types {', '.join(counts)}. Leave out by= to count those. To split them, give "
            "the name of a field that some have, or a function that returns a dict by node type."
        )
    types = []
    for name, nodes in counts.items():
        if name in given:
            types += [f"{name} {own}" for own in _types_in(given[name], nodes, f"What by= gives for {name}")]
        else:
            types += [name] * nodes
    return types


def _node_types(graphs: Any, tokens: Tokens, by: By | None) -> list[Any]:
    """For each real node of the batch, in order."""
    assert tokens.graph is not None
    needs_data = by not in (None, "degree")
    if needs_data and not is_graph(graphs):
        raise InputError("A field or a function as by= needs the inputs to be PyG graphs.")
    each = graphs.to_data_list() if needs_data else [None] * tokens.size
    if tokens.by_type:
        counts = {name: own.real.sum(1).tolist() for name, own in tokens.by_type.items()}
        return [
            found
            for row, graph in enumerate(each)
            for found in _subtypes_of(graph, {name: sizes[row] for name, sizes in counts.items()}, by)
        ]
    given = tokens.given_nodes
    if by is not None and needs_data:
        sizes = given.sum(1).tolist()
        found = [name for graph, size in zip(each, sizes, strict=True) for name in _types_of(graph, size, by)]
    elif tokens.graph.edges is None and by is None:
        found = [f"node {position}" for position in tokens.positions[given].tolist()]
    elif tokens.graph.edges is None:
        raise InputError(f"These graphs have no edge_index, and so no degrees. {_OWN_TYPES}")
    else:
        found = degrees(tokens.graph.edges, tokens.real)[given].tolist()
    in_turn = iter(found)
    return [next(in_turn) if is_given else "added" for is_given in given[tokens.real].tolist()]
