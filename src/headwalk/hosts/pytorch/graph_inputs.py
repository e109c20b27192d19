"""Finds the graphs among a model's arguments, and lays their nodes out as a padded batch."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.hooks import ForwardInputs
from headwalk.hooks.expected import EXPECTED
from headwalk.hooks.introspection import is_a
from headwalk.record.edges import EdgeList, Graph

_NOT_LABELS = ("batch", "ptr", "edge_index", "y", "n_id", "e_id")


def is_graph(value: Any) -> bool:
    return is_a(value, "torch_geometric", "BaseData")


def padded(nodes: Tensor, real: Bool[Tensor, "batch slot"]) -> Tensor:
    return nodes.new_zeros(*real.shape, *nodes.shape[1:]).index_put((real.to(nodes.device),), nodes)


def edge_list(edge_index: Int[Tensor, "2 edge"], real: Bool[Tensor, "batch slot"]) -> EdgeList:
    """From senders in the first row and receivers in the second, numbered through the batch."""
    graph_of, slot_of = real.to(edge_index.device).nonzero().T
    senders, receivers = edge_index[0], edge_index[1]
    if edge_index.numel() and not 0 <= int(edge_index.min()) <= int(edge_index.max()) < len(graph_of):
        raise InputError(f"edge_index names a node outside the batch's {len(graph_of)}.")
    if (graph_of[senders] != graph_of[receivers]).any():
        raise UnsupportedModelError("An edge joins two graphs of the batch, so they are not separate inputs.")
    return EdgeList(graph_of[receivers], slot_of[receivers], slot_of[senders], real.shape[1])


@dataclass(frozen=True)
class _Parts:
    nodes: int
    batch: Tensor | None
    edge_index: Tensor | None
    node_parts: list[Tensor]
    edge_parts: list[Tensor]
    edge_types: Tensor | None
    # Whether it is known that a missing batch vector means a single graph.
    is_whole: bool


def _parts(named: dict[str, Any], nodes: int | None, is_whole: bool) -> _Parts | None:
    tensors = {
        name: value
        for name, value in named.items()
        if isinstance(value, Tensor) and value.ndim and value.layout == torch.strided
    }
    edge_index = next(
        (t for name, t in tensors.items() if "edge_index" in name and t.ndim == 2 and len(t) == 2), None
    )
    vectors = {name: t for name, t in tensors.items() if t.ndim == 1 and t.dtype == torch.long}
    batch = next((t for name, t in vectors.items() if name.startswith("batch")), None)
    rest = {
        n: t for n, t in tensors.items() if n not in _NOT_LABELS and t is not batch and t is not edge_index
    }
    edges = None if edge_index is None else edge_index.shape[1]
    of_edges = [t for name, t in rest.items() if name.startswith("edge_") and len(t) == edges]
    others = [t for name, t in rest.items() if not name.startswith("edge_")]
    if nodes is None:
        if batch is None and (edge_index is None or not others):
            return None
        nodes = len(others[0] if batch is None else batch)
    of_nodes = [t for t in others if len(t) == nodes]
    return _Parts(nodes, batch, edge_index, of_nodes, of_edges, tensors.get("edge_type"), is_whole)


def _labels(parts: list[Tensor], count: int) -> Tensor:
    columns = (part.detach().cpu().double().reshape(count, part.shape[1:].numel()) for part in parts)
    return torch.cat([torch.zeros(count, 0, dtype=torch.float64, device="cpu"), *columns], 1)


def _components(edge_index: Tensor, nodes: int) -> int:
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    ends = tuple(edge_index.cpu().numpy())
    return connected_components(
        sparse.coo_array((ends[0] * 0 + 1, ends), shape=(nodes, nodes)), directed=False
    )[0]


def graph_inputs(named: dict[str, Any]) -> ForwardInputs | None:
    """None if the call is not on graphs."""
    data = next((value for value in (*named.values(), EXPECTED.value.payload) if is_graph(value)), None)
    if data is not None and hasattr(type(data), "node_types"):
        raise UnsupportedModelError(
            "Heterogeneous graphs are not supported. Convert them with to_homogeneous()."
        )
    parts = _parts(named, None, False) if data is None else _parts(data.to_dict(), data.num_nodes, True)
    if parts is None:
        return None
    batch = (
        torch.zeros(parts.nodes, dtype=torch.long, device="cpu") if parts.batch is None else parts.batch.cpu()
    )
    if not parts.nodes or (batch.diff() < 0).any() or batch[0] < 0 or not (sizes := batch.bincount()).all():
        raise InputError("Every graph needs at least one node, and the batch vector must be sorted.")
    real = torch.arange(int(sizes.max()), device="cpu") < sizes[:, None]
    node_labels, graph, warning = padded(_labels(parts.node_parts, parts.nodes), real), None, None
    if parts.edge_index is None:
        graph = Graph(None, node_labels)
    else:
        edges = edge_list(parts.edge_index.cpu(), real)
        types = parts.edge_types
        types = types.cpu().long() if types is not None and types.shape == (len(edges),) else None
        graph = Graph(edges, node_labels, _labels(parts.edge_parts, len(edges)), types)
        if parts.batch is None and not parts.is_whole and _components(parts.edge_index, parts.nodes) > 1:
            warning = (
                "The model was given no batch vector, so this disconnected graph counts as one input. If it is a "
                "batch, use hw.profile, or give the model a parameter named batch."
            )
    return ForwardInputs(content=node_labels, mask=real, graph=graph, warning=warning)
