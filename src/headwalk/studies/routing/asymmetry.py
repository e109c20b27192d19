"""What learned routes do on average, and how that differs by the type of an edge.

`RouteMoments` is an ordinary statistic, which `CrossHeadRouting.routes` passes to `profile`.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from headwalk._typing import checked
from headwalk.captures import Connection
from headwalk.engine.routing import route_moments
from headwalk.engine.sparse import edge_weights
from headwalk.errors import InputError
from headwalk.record import AttentionCall
from headwalk.record.call import EdgeRoutes
from headwalk.stats.base import Statistic
from headwalk.stats.keys import ANY, NOT_NEGATIVE, Key, Keys


def _edge_types(call: AttentionCall, count: int) -> Int[Tensor, "edge"]:
    """Each attention edge's type in the input graph. Self-loops that the layer added get `count`."""
    graph, mine = call.tokens.graph, call.attention.edges
    if call.tokens.node_type is not None:
        raise InputError(
            "In a heterogeneous model each relation is a layer, so leave out edge_types and choose by layer."
        )
    if mine is None or graph is None or graph.edges is None or graph.edge_types is None:
        raise InputError("edge_types needs sparse layers, and graphs with one edge_type for each edge.")
    given, types = graph.edges, graph.edge_types
    if ((types < 0) | (types >= count)).any():
        raise InputError(f"An edge_type is outside 0 to {count - 1}.")
    ends = torch.stack([mine.inputs, mine.receivers, mine.senders]).cpu()
    for kept in (slice(None), given.receivers != given.senders):
        theirs = torch.stack([given.inputs, given.receivers, given.senders])[:, kept]
        if torch.equal(ends[:, : theirs.shape[1]], theirs):
            return torch.nn.functional.pad(types[kept], (0, len(mine) - theirs.shape[1]), value=count)
    # A sparse matrix sorts the edges, and any self-loops among them.
    places, is_given = given.pairs.find(*ends)
    if len(given.pairs.codes) < len(given) or not (is_given | (ends[1] == ends[2])).all():
        raise InputError("The layer's edges are not the input graph's, so their types are unknown.")
    return types.new_full((len(given) + 1,), count).index_put((given.pairs.of_edge,), types)[places]


def _unweighted(omega: Float[Tensor, "*edge head head"], strength: float) -> Float[Tensor, "*edge head head"]:
    """I + strength Omega."""
    return torch.eye(omega.shape[-1], dtype=omega.dtype, device=omega.device) + strength * omega


def _by_type(call: AttentionCall, count: int) -> dict[str, Float[Tensor, "batch type receiver source"]]:
    types = _edge_types(call, count).to(call.v.device)
    edges, routes = call.attention.edges, call.routes
    assert edges is not None and isinstance(routes, EdgeRoutes)
    batch = call.attention.shape[0]
    # The last is for the self-loops that the layer added.
    all_types = count + 1

    def summed(per_edge: Tensor) -> Tensor:
        total = per_edge.new_zeros(batch, all_types, *per_edge.shape[1:])
        return total.index_put((edges.inputs, types), per_edge, accumulate=True)[:, :count]

    weight = edge_weights(call.attention).pattern[..., None]
    # Parallel edges of one type count as one.
    _, group, sizes = torch.unique(
        edges.pairs.of_edge * all_types + types, return_inverse=True, return_counts=True
    )
    number = summed(1 / sizes[group, None, None].to(weight))
    mass = summed(weight)
    return {
        "mean_route_by_type": summed(weight * routes.omega) / mass,
        "effective_route_by_type": summed(weight * _unweighted(routes.omega, routes.strength)) / number,
    }


class RouteMoments(Statistic):
    """The statistic behind `CrossHeadRouting.routes`, whose docstring defines its keys."""

    _question = "Which heads pass values to which?"
    _keys: ClassVar[Keys] = {
        "mean_route": Key("receiver, source", "The mean of Omega", "Mean route",
            "How much of a source head's values a receiver takes.",
            "Heads have unrelated bases, so its sign means nothing alone.", ANY),
        "mean_route_by_type": Key("edge type, receiver, source", "The same by edge type", "Mean route by edge type",
            "The same, over the edges of one type.", "It hides variation within a type.", ANY),
        "edge_specific": Key("receiver, source", "Its variance over a row's edges", "Variance of a route over edges",
            "Zero where a fixed mixing of heads would do the same.", "It does not show that the variation helps.",
            NOT_NEGATIVE),
        "effective_route": Key("receiver, source", "The mean over edges of D (I + strength Omega)", "Effective route",
            "How much of a source head's values an edge brings to a receiver, attention included.",
            "It shrinks as tokens have more edges to share their attention.", ANY),
        "effective_route_by_type": Key("edge type, receiver, source", "The same by edge type",
            "Effective route by edge type", "The same, over the edges of one type.",
            "Types differ even without routing if their receivers differ in degree.", ANY),
    }  # fmt: skip

    dims: Mapping[str, tuple[str, ...]] = {
        "mean_route": ("receiver", "source"),
        "edge_specific": ("receiver", "source"),
        "effective_route": ("receiver", "source"),
        "mean_route_by_type": ("edge_type", "receiver", "source"),
        "effective_route_by_type": ("edge_type", "receiver", "source"),
    }

    def __init__(self, edge_types: int | None) -> None:
        super().__init__()
        self.edge_types = edge_types

    def update(self, connection: Connection) -> Mapping[str, Tensor]:
        call = connection._call
        if call.routes is None:
            raise InputError(f"Layer {connection.layer} has no routing.")
        counts = call.attention.visibility.edge_counts.to(call.v.device) * connection.query_mask
        counts = counts[..., None, None]
        rows = counts > 0
        moments = route_moments(call.attention, call.routes)
        effective = moments.mass * _unweighted(moments.mean, call.routes.strength)
        values = {
            "mean_route": (moments.mean * rows).sum(1) / rows.sum(1),
            "edge_specific": (moments.variance * rows).sum(1) / rows.sum(1),
            "effective_route": (effective * rows).sum(1) / counts.sum(1),
        }
        return values if self.edge_types is None else values | _by_type(call, self.edge_types)


@checked
def route_asymmetry(a: xr.DataArray, b: xr.DataArray) -> xr.DataArray:
    """|a - b| / (|a| + |b|) for two mean routes, such as a relation's and its inverse's.

    It is 0 where they match or are both zero, and 1 where one is zero or their signs differ.
    Two entries of `effective_route_by_type` give the directional asymmetry of Ali et al.
    """
    size = abs(a) + abs(b)
    return (abs(a - b) / size.where(size != 0, 1)).rename("route_asymmetry")
