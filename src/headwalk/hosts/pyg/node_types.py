"""Graphs with several types of node: heterogeneous ones, and bipartite ones.

`typed_inputs` finds such graphs among a model's arguments, and lays their node types side by side in one padded batch.
A sparse layer then sees only one or two of those types, and `node_sets` works out which.
"""

import re
from collections.abc import Mapping
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.pyg.graph_inputs import (
    data_among,
    edge_ends,
    graph_sizes,
    is_adjacency,
    is_graph_batch,
    is_sparse_matrix,
    padded,
    real_nodes,
    require_nodes,
    unmarked_batch,
)
from headwalk.record import Tokens
from headwalk.record.edge_lists import Graph
from headwalk.record.tokens import all_real
from headwalk.tap import ForwardInputs
from headwalk.tap.introspection import is_a

Relations = dict[tuple[str, str, str], Any]
# The node types of a bipartite graph, and the names that PyG's guides give their features.
_SIDES = ("source", "target")
_PAIRED_FIELDS = (("x_s", "x_t"), ("x_src", "x_dst"))
_TO_TARGET = ("source", "to", "target")


class _Nodes(NamedTuple):
    size: int
    features: Any
    batch: Int[Tensor, "node"] | None


def is_heterogeneous(data: Any) -> bool:
    return is_a(data, "torch_geometric", "HeteroData")


def _adjacency(fields: Mapping[str, Any]) -> Any:
    return next((value for name, value in fields.items() if is_adjacency(name) and value is not None), None)


def _paired_names(fields: Any) -> tuple[str, ...]:
    return next((pair for pair in _PAIRED_FIELDS if "x" not in fields and all(n in fields for n in pair)), ())


def node_count(graph: Any) -> int:
    return sum(len(graph[name]) for name in _paired_names(graph)) or graph.num_nodes or 0


def model_fields(data: Any, parameters: tuple[str, ...]) -> dict[str, Any]:
    """A batch's attributes, under each name that a model's parameter might have for them."""
    is_typed = is_heterogeneous(data)
    # The first store holds what belongs to the whole graph, such as its label.
    typed = {name for store in data.stores[1:] for name in store} if is_typed else ()
    fields = data.stores[0].to_dict() | {name: data.collect(name) for name in typed}
    if pair := _paired_names(fields):
        fields["x"] = tuple(fields[name] for name in pair)
    if "edge_index" not in fields and (adjacency := _adjacency(fields)) is not None:
        fields["edge_index"] = adjacency
    by_type = {f"{name}_dict": value for name, value in fields.items() if is_typed}
    if by_type.keys() & parameters:
        # Such a model names its dicts, so a plain name means the one tensor, as with edge_label_index.
        fields |= {name: next(iter(fields[name].values())) for name in typed if len(fields[name]) == 1}
    return fields | by_type


def _of_data(data: Any) -> tuple[dict[str, _Nodes], Relations]:
    if is_heterogeneous(data):
        nodes = {
            name: _Nodes(store.num_nodes or 0, store.get("x"), store.get("batch"))
            for name, store in data.node_items()
        }
        return nodes, {relation: _adjacency(store) for relation, store in data.edge_items()}

    def batch_of(name: str) -> Tensor | None:
        return torch.repeat_interleave(data._slice_dict[name].diff()) if is_graph_batch(data) else None

    sides = zip(_SIDES, _paired_names(data), strict=False)
    nodes = {side: _Nodes(len(data[name]), data[name], batch_of(name)) for side, name in sides}
    return nodes, {_TO_TARGET: _adjacency(data.to_dict())}


def _of_arguments(named: dict[str, Any]) -> tuple[dict[str, _Nodes], Relations]:
    def by_type(value: Any) -> dict[str, Tensor]:
        if isinstance(value, tuple | list) and len(value) == 2:
            value = dict(zip(_SIDES, value, strict=True))
        if not isinstance(value, Mapping):
            return {}
        parts = ((name, part) for name, part in value.items() if isinstance(name, str))
        return {name: part for name, part in parts if isinstance(part, Tensor) and part.ndim}

    if (adjacency := _adjacency(named)) is None:
        return {}, {}
    if pair := _paired_names(named):
        batches = tuple(named.get(f"{name}_batch") for name in pair)
        named = {"x": tuple(named[name] for name in pair), "batch": batches}
    elif not isinstance(adjacency, Mapping):
        # Any other pair is not the states of two node sets.
        state = next(iter(named.values()))
        is_bipartite = isinstance(state, tuple | list) and len(state) == 2 and state[0] is not state[1]
        named = named if is_bipartite else {}
    batches_by_type = next((by_type(value) for name, value in named.items() if name.startswith("batch")), {})
    features: dict[str, Tensor] = {}
    for value in named.values():
        for name, part in by_type(value).items():
            features.setdefault(name, part)
    nodes = {name: _Nodes(len(part), part, batches_by_type.get(name)) for name, part in features.items()}
    return nodes, dict(adjacency) if isinstance(adjacency, Mapping) else {_TO_TARGET: adjacency}


def _checksums(nodes: _Nodes) -> Tensor:
    """They seed a graph's random choices. A copy of every feature would be costly on one large graph."""
    x = nodes.features
    if not isinstance(x, Tensor) or is_sparse_matrix(x) or not nodes.size:
        return torch.zeros(nodes.size, 1, dtype=torch.float64, device="cpu")
    first = x.detach().reshape(nodes.size, -1)[:, :16].cpu().double()
    return (first * torch.arange(1, first.shape[1] + 1, device="cpu")).sum(1, keepdim=True)


def _ambiguity(nodes: dict[str, _Nodes], relations: Relations) -> str | None:
    starts = dict(zip(nodes, accumulate((own.size for own in nodes.values()), initial=0), strict=False))
    ends = [
        edge_ends(adjacency)[0].cpu() + torch.tensor([[starts[sender]], [starts[receiver]]], device="cpu")
        for (sender, _, receiver), adjacency in relations.items()
        if sender in nodes and receiver in nodes
    ]
    sizes = [own.size for own in nodes.values()]
    parameter = "batch" if _TO_TARGET in relations else "batch_dict"
    return unmarked_batch(torch.cat(ends, 1), sizes, parameter) if ends else None


def typed_inputs(named: dict[str, Any]) -> ForwardInputs | None:
    """None unless the call is on graphs with several types of node."""
    data = data_among(named)
    nodes, relations = _of_arguments(named) if data is None else _of_data(data)
    if not nodes:
        return None
    vectors = [own.batch for own in nodes.values() if own.batch is not None]
    graphs = max((int(vector.max()) + 1 for vector in vectors if len(vector)), default=1)
    graphs = data.num_graphs if is_graph_batch(data) else graphs
    # Of a type with no batch vector, it is unknown which graph each node is in.
    nodes = {name: own for name, own in nodes.items() if own.batch is not None or graphs == 1}
    tables = [real_nodes(graph_sizes(own.batch, own.size, graphs)) for own in nodes.values()]
    real = torch.cat(tables, 1)
    require_nodes(real.sum(1))
    stops = accumulate(table.shape[1] for table in tables)
    slots = {name: slice(stop - t.shape[1], stop) for name, t, stop in zip(nodes, tables, stops, strict=True)}
    labels = torch.cat([padded(_checksums(own), t) for own, t in zip(nodes.values(), tables, strict=True)], 1)
    graph = Graph(None, labels, node_types=slots, relations={key: id(own) for key, own in relations.items()})
    ambiguity = None if data is not None or vectors else _ambiguity(nodes, relations)
    return ForwardInputs(content=labels, mask=real, graph=graph, ambiguity=ambiguity)


def relation_in(name: str) -> str | None:
    """The part of a module's name that `HeteroConv` or `to_hetero` has made from a relation."""
    return next((_plain(key) for key in name.split(".") if len(re.split("_{2,}", key.strip("_"))) > 2), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _count(tokens: Tokens) -> int:
    return int(tokens.real.sum())


def node_sets(
    whole: Tokens, name: str, adjacency: Any, senders: int, receivers: int | None
) -> tuple[Tokens, Tokens]:
    """The sending and the receiving set. `receivers` is None for a layer that was given the states of one set."""
    assert whole.graph is not None
    sets = list(whole.by_type.values()) or [whole]
    counts = senders, senders if receivers is None else receivers
    sides = [[own for own in sets if _count(own) == count] for count in counts]
    pairs = [(a, b) for a, b in product(*sides) if receivers is not None or a is b]
    relations = whole.graph.relations
    own_relation = relation_in(name)
    for known in (
        [relation for relation, given in relations.items() if given == id(adjacency)],
        [relation for relation in relations if _plain("_".join(relation)) == own_relation],
    ):
        ends = {(relation[0], relation[-1]) for relation in known}
        pairs = [(a, b) for a, b in pairs if (a.node_type, b.node_type) in ends] or pairs
    if len(pairs) == 1:
        return pairs[0]
    # One graph owns every node, so any set can be laid out, though its nodes cannot be followed between layers.
    if len(whole.prompt_lengths) == 1 and (whole.by_type or receivers is not None):
        sending, receiving = (
            side[0] if len(side) == 1 else whole.node_set(all_real(1, count))
            for side, count in zip(sides, counts, strict=True)
        )
        return sending, sending if receivers is None else receiving
    raise UnsupportedModelError(f"{name or 'The layer'} {_why_not(whole, senders, receivers, bool(pairs))}")


def _why_not(whole: Tokens, senders: int, receivers: int | None, is_ambiguous: bool) -> str:
    runs = f"runs on {senders} nodes" if receivers is None else f"sends from {senders} nodes to {receivers}"
    has = {name: _count(own) for name, own in whole.by_type.items()} or _count(whole)
    if is_ambiguous:
        return (
            f"{runs}, which fits several of the batch's types, {has}. Give it its relation's own edge_index."
        )
    if whole.by_type or receivers is not None:
        return (
            f"{runs} where the batch has {has}, so it is unknown which graph each is in. Pass HeteroData with "
            "these nodes as a type, or one graph at a time."
        )
    return (
        f"{runs} where the input has {has}. A sparse layer cannot follow pooling, or nodes that the model adds or "
        "drops. Add a virtual node to the data, or leave this layer out with layers=."
    )
