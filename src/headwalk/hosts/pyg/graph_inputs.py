"""Finds the graphs among a model's arguments, and lays their nodes out as a padded batch."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record.edge_lists import EdgeList, Graph
from headwalk.tap import ForwardInputs
from headwalk.tap.current_batch import EXPECTED
from headwalk.tap.introspection import is_a

_NOT_LABELS = ("batch", "ptr", "edge_index", "y", "n_id", "e_id")


def is_graph(value: Any) -> bool:
    return is_a(value, "torch_geometric", "BaseData")


def is_graph_batch(value: Any) -> bool:
    return is_a(value, "torch_geometric", "Batch")


def is_adjacency(name: str) -> bool:
    return "edge_index" in name or name.startswith("adj")


def is_sparse_matrix(value: Any) -> bool:
    return (isinstance(value, Tensor) and value.layout != torch.strided) or is_a(
        value, "torch_sparse", "SparseTensor"
    )


def edge_ends(adjacency: Any) -> tuple[Int[Tensor, "2 edge"], Tensor | None]:
    """Senders and receivers, and any features that a sparse matrix holds. PyG takes its rows for the receivers."""
    if not is_sparse_matrix(adjacency):
        return (adjacency.as_tensor() if hasattr(adjacency, "as_tensor") else adjacency).long(), None
    from torch_geometric.utils import to_edge_index

    ends, values = to_edge_index(adjacency)
    return ends.flip(0), values


def real_nodes(batch: Int[Tensor, "node"], graphs: int = 0) -> Bool[Tensor, "batch slot"]:
    """From each node's graph. There is always a slot, even with no node to fill it."""
    if ((batch := batch.cpu()).diff() < 0).any() or (batch < 0).any():
        raise InputError("The batch vector must be sorted, with each graph's nodes together.")
    sizes = batch.bincount(minlength=max(graphs, 1))
    return torch.arange(max(1, int(sizes.max())), device="cpu") < sizes[:, None]


def require_nodes(real: Bool[Tensor, "batch slot"]) -> None:
    if not real.any(1).all():
        raise InputError("Every graph needs at least one node.")


def padded(nodes: Tensor, real: Bool[Tensor, "batch slot"]) -> Tensor:
    return nodes.new_zeros(*real.shape, *nodes.shape[1:]).index_put((real.to(nodes.device),), nodes)


def edge_list(
    edge_index: Int[Tensor, "2 edge"],
    real: Bool[Tensor, "batch slot"],
    sending: Bool[Tensor, "batch key"] | None = None,
) -> EdgeList:
    """From senders in the first row and receivers in the second, each numbered through the batch.

    `sending` is given where the senders are another set of nodes.
    """
    places = []
    for nodes, table in zip(edge_index, (real if sending is None else sending, real), strict=True):
        own = table.to(edge_index.device).nonzero()
        if len(nodes) and not 0 <= int(nodes.min()) <= int(nodes.max()) < len(own):
            raise InputError(f"edge_index names a node outside the batch's {len(own)}.")
        places.append(own[nodes].T.contiguous())
    (their_graphs, senders), (graphs, receivers) = places
    if (their_graphs != graphs).any():
        raise UnsupportedModelError(
            "An edge joins two graphs of the batch, so they are not separate inputs."
            + " Between two sets of nodes, a layer needs add_self_loops=False." * (sending is not None)
        )
    return EdgeList(graphs, receivers, senders, real.shape[1], None if sending is None else sending.shape[1])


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
    matrix = next((v for name, v in named.items() if is_adjacency(name) and is_sparse_matrix(v)), None)
    if edge_index is None and matrix is not None:
        edge_index, entries = edge_ends(matrix)
        tensors |= {} if entries is None else {"edge_entries": entries}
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


def unmarked_batch(edge_index: Int[Tensor, "2 edge"], sizes: list[int], parameter: str) -> str | None:
    """The error for nodes that lie as a batch's do, in unlinked runs. `sizes` counts the nodes of each type.

    The components of one graph, such as Cora's, are mixed up with each other.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    edges, nodes, earlier = edge_index.cpu(), sum(sizes), None
    links, own = edges, torch.arange(nodes, device="cpu")
    while True:
        matrix = sparse.coo_array(
            (torch.ones(links.shape[1], device="cpu").numpy(), tuple(links.numpy())), shape=(nodes, nodes)
        )
        count, found = connected_components(matrix, directed=False)
        parts = torch.from_numpy(found).long()
        if count in (1, earlier):
            break
        # Join each node to the next of its type, wherever a component lies on both sides.
        earlier, spans = count, []
        for places, part in zip(own.split(sizes), parts.split(sizes), strict=True):
            last = own.new_zeros(count).scatter_reduce(0, part, places, "amax")
            spans.append(places[last[part].cummax(0).values > places])
        spanned = torch.cat(spans)
        links = torch.cat([edges, torch.stack([spanned, spanned + 1])], 1)
    if len(parts[edges[0, edges[0] != edges[1]]].unique()) < 2:
        return None
    return (
        "The nodes fall into runs that no edge joins, as in a batch of graphs, and there is no batch vector. "
        f"Use hw.profile, or attach to a module whose forward takes the Data object or a parameter named {parameter}, "
        "all zeros for one graph."
    )


def data_among(named: dict[str, Any]) -> Any:
    return next((value for value in (*named.values(), EXPECTED.value.payload) if is_graph(value)), None)


def graph_inputs(named: dict[str, Any]) -> ForwardInputs | None:
    """For graphs with one type of node. None if the call is not on graphs."""
    data = data_among(named)
    parts = _parts(named, None, False) if data is None else _parts(data.to_dict(), data.num_nodes, True)
    if parts is None:
        return None
    real = real_nodes(
        torch.zeros(parts.nodes, dtype=torch.long, device="cpu") if parts.batch is None else parts.batch
    )
    require_nodes(real)
    node_labels, graph, ambiguity = padded(_labels(parts.node_parts, parts.nodes), real), None, None
    if parts.edge_index is None:
        graph = Graph(None, node_labels)
    else:
        edges = edge_list(edge_ends(parts.edge_index)[0].cpu(), real)
        types = parts.edge_types
        types = types.cpu().long() if types is not None and types.shape == (len(edges),) else None
        graph = Graph(edges, node_labels, _labels(parts.edge_parts, len(edges)), types)
        if parts.batch is None and not parts.is_whole:
            ambiguity = unmarked_batch(parts.edge_index, [parts.nodes], "batch")
    return ForwardInputs(content=node_labels, mask=real, graph=graph, ambiguity=ambiguity)
