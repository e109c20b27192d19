"""What `sink_tokens` counts a graph's node under, since it has no id.

That is its degree, a field of its graph, or what a function of the user's says. A heterogeneous graph has types of its
own, which a field or a function may split further.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from headwalk.engine.graphs import degrees
from headwalk.errors import InputError
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.hosts.pyg.node_types import is_heterogeneous
from headwalk.record import Tokens

By = str | Callable[[Any], Any]
_OWN_TYPES = "Pass a function that gives each node's type, such as by=lambda graph: graph.x[:, 0]."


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


def node_types(graphs: Any, tokens: Tokens, by: By | None) -> list[Any]:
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
