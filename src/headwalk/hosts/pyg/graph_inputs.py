"""Finds the graphs among a model's arguments, and lays their nodes out as a padded batch.

PyG joins a batch into one large graph, and a vector says which graph each node is in. headwalk gives each graph a row
instead, as it does each text, so a node's place in its graph is its slot. Where padding would far outweigh the nodes,
sparse layers keep PyG's one row, and each graph is a document in it.
"""

from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record import Packing
from headwalk.record.edge_lists import EdgeList, Graph
from headwalk.record.tokens import all_real
from headwalk.tap import ForwardInputs
from headwalk.tap.current_batch import CURRENT_BATCH
from headwalk.tap.introspection import is_a

_NOT_LABELS = ("batch", "ptr", "edge_index", "y", "n_id", "e_id")
# Packed graphs are measured in several groups, which costs more than a little padding does.
_MOST_SLOTS_PER_NODE = 3
_FEW_SLOTS = 2**12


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


def graph_sizes(batch: Int[Tensor, "node"] | None, nodes: int, graphs: int = 0) -> Int[Tensor, "batch"]:
    """From each node's graph, or None for a single graph."""
    batch = torch.zeros(nodes, dtype=torch.long, device="cpu") if batch is None else batch.cpu()
    if (batch.diff() < 0).any() or (batch < 0).any():
        raise InputError("The batch vector must be sorted, with each graph's nodes together.")
    return batch.bincount(minlength=max(graphs, 1))


def real_nodes(sizes: Int[Tensor, "batch"]) -> Bool[Tensor, "batch slot"]:
    """There is always a slot, even with no node to fill it."""
    return torch.arange(max(1, int(sizes.max())), device="cpu") < sizes[:, None]


def _packed(sizes: Int[Tensor, "batch"]) -> Packing | None:
    """None where padding adds little."""
    nodes = int(sizes.sum())
    if len(sizes) == 1 or len(sizes) * int(sizes.max()) <= max(_FEW_SLOTS, _MOST_SLOTS_PER_NODE * nodes):
        return None
    stops = sizes.cumsum(0)
    return Packing((1, nodes), torch.zeros_like(sizes), stops - sizes, stops)


def require_nodes(sizes: Int[Tensor, "batch"]) -> None:
    if not sizes.all():
        raise InputError("Every graph needs at least one node.")


def padded(nodes: Tensor, real: Bool[Tensor, "batch slot"]) -> Tensor:
    if real.numel() == len(nodes):
        return nodes.unflatten(0, real.shape).clone(memory_format=torch.contiguous_format)
    return nodes.new_zeros(*real.shape, *nodes.shape[1:]).index_put((real.to(nodes.device),), nodes)


def edge_list(
    edge_index: Int[Tensor, "2 edge"],
    real: Bool[Tensor, "batch slot"],
    sending: Bool[Tensor, "batch key"] | None = None,
    packing: Packing | None = None,
) -> EdgeList:
    """From senders in the first row and receivers in the second, each numbered through the batch.

    `sending` is given where the senders are another set of nodes.
    """
    places = []
    for nodes, table in zip(edge_index, (real if sending is None else sending, real), strict=True):
        own = table.to(edge_index.device).nonzero()
        if len(nodes) and not 0 <= int(nodes.min()) <= int(nodes.max()) < len(own):
            raise InputError(f"edge_index names a node outside the batch's {len(own)}.")
        places.append([column.contiguous().index_select(0, nodes) for column in own.T])
    (their_graphs, senders), (graphs, receivers) = places
    if packing is None:
        crosses = their_graphs != graphs
    else:
        first_node = packing.spans[0, 0].to(senders.device)
        crosses = first_node[senders] != first_node[receivers]
    if crosses.any():
        message = "An edge joins two graphs of the batch, so they are not separate inputs."
        if sending is not None:
            message += " Between two sets of nodes, a layer needs add_self_loops=False."
        raise UnsupportedModelError(message)
    return EdgeList(graphs, receivers, senders, real.shape[1], None if sending is None else sending.shape[1])


def _labels(features: list[Tensor], count: int) -> Tensor:
    """Side by side, those of the features that have a row for each of so many nodes or edges."""
    own = (part for part in features if len(part) == count)
    columns = (part.detach().cpu().reshape(count, part.shape[1:].numel()) for part in own)
    # The first, empty part makes them all float64.
    return torch.cat([torch.zeros(count, 0, dtype=torch.float64, device="cpu"), *columns], 1)


def unmarked_batch(edge_index: Int[Tensor, "2 edge"], sizes: list[int], parameter: str) -> str | None:
    """The error for nodes that lie as a batch's do, in unlinked runs. `sizes` counts the nodes of each type.

    The components of one graph, such as Cora's, are mixed up with each other.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    nodes = sum(sizes)
    own = torch.arange(nodes, device="cpu")
    edges = links = edge_index.cpu()
    earlier = None
    while True:
        matrix = sparse.coo_array(
            (torch.ones(links.shape[1], device="cpu").numpy(), tuple(links.numpy())), shape=(nodes, nodes)
        )
        count, found = connected_components(matrix, directed=False)
        parts = torch.from_numpy(found).long()
        if count in (1, earlier):
            break
        # Join each node to the next of its type, wherever a component lies on both sides.
        earlier = count
        spans = []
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
    return next((value for value in (*named.values(), CURRENT_BATCH.value.payload) if is_graph(value)), None)


def graph_inputs(named: dict[str, Any], may_pack: bool = False) -> ForwardInputs | None:
    """For graphs with one type of node, in a `Data` object or as loose arguments. None if the call is not on graphs.

    `may_pack` says that no layer is dense. A dense one pads the graphs itself.
    """
    data = data_among(named)
    fields = named if data is None else data.to_dict()
    tensors = {
        name: value
        for name, value in fields.items()
        if isinstance(value, Tensor) and value.ndim and value.layout == torch.strided
    }
    edge_index = next(
        (t for name, t in tensors.items() if "edge_index" in name and t.ndim == 2 and len(t) == 2), None
    )
    matrix = next((v for name, v in fields.items() if is_adjacency(name) and is_sparse_matrix(v)), None)
    if edge_index is None and matrix is not None:
        edge_index, entries = edge_ends(matrix)
        if entries is not None:
            tensors["edge_entries"] = entries
    vectors = {name: t for name, t in tensors.items() if t.ndim == 1 and t.dtype == torch.long}
    batch = next((t for name, t in vectors.items() if name.startswith("batch")), None)
    features = {
        n: t for n, t in tensors.items() if n not in _NOT_LABELS and t is not batch and t is not edge_index
    }
    of_edges = [t for name, t in features.items() if name.startswith("edge_")]
    of_nodes = [t for name, t in features.items() if not name.startswith("edge_")]

    nodes = None if data is None else data.num_nodes
    if nodes is None:
        if batch is None and (edge_index is None or not of_nodes):
            return None
        nodes = len(of_nodes[0] if batch is None else batch)
    sizes = graph_sizes(batch, nodes)
    require_nodes(sizes)
    packing = _packed(sizes) if may_pack else None
    real = real_nodes(sizes) if packing is None else all_real(*packing.shape)
    node_labels = padded(_labels(of_nodes, nodes), real)
    if edge_index is None:
        return ForwardInputs(content=node_labels, mask=real, graph=Graph(None, node_labels, packing=packing))

    edges = edge_list(edge_ends(edge_index)[0].cpu(), real, packing=packing)
    types = tensors.get("edge_type")
    types = types.cpu().long() if types is not None and types.shape == (len(edges),) else None
    graph = Graph(edges, node_labels, _labels(of_edges, len(edges)), types, packing=packing)
    # Only a `Data` object shows that a missing batch vector means a single graph.
    ambiguity = unmarked_batch(edge_index, [nodes], "batch") if batch is None and data is None else None
    return ForwardInputs(content=node_labels, mask=real, graph=graph, ambiguity=ambiguity)
