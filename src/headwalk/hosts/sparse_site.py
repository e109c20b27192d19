"""Sites that attend along an edge list: PyG's attention layers, and a user's own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import dropout

from headwalk.engine.sparse import edge_weights, gathered, sent_values
from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.geometry.ov import OVWeights
from headwalk.hosts.checks import rounding, tolerance
from headwalk.hosts.graph_inputs import edge_list, padded
from headwalk.hosts.torch_site import TorchSite
from headwalk.hosts.visit import Visit
from headwalk.record import Attention, Visibility


class EdgeCall(NamedTuple):
    """In PyG's layout: senders, then receivers, numbered through the batch."""

    edge_index: Int[Tensor, "2 edge"]
    scores: Float[Tensor, "edge head"]
    values: Float[Tensor, "node head d_head"]
    edge_values: Float[Tensor, "edge head d_head"] | None
    describe_edges: Callable[[], Tensor] | None
    dropout: float


class SparseSite(TorchSite):
    is_sparse = True

    def read_values(self, visit: Visit) -> tuple[Tensor, OVWeights]:
        raise NotImplementedError

    def attend(
        self, visit: Visit, given: EdgeCall, own_z: Float[Tensor, "node head d_head"]
    ) -> Float[Tensor, "node head d_head"]:
        """Record the call, check it against the layer's own z, and return the z that the edits ask for."""
        real = self.nodes(visit)
        z = self.lay_out(visit, own_z.flatten(1))[0].unflatten(2, own_z.shape[1:])
        v = visit.relaid(given.values, lambda values: padded(values, real).transpose(1, 2))
        edges = edge_list(given.edge_index, real)
        attention = Attention(
            Visibility(real, real, irregular_counts=edges.degrees(len(real))),
            edges=edges,
            edge_scores=given.scores,
        )

        def read_values() -> tuple[Tensor, OVWeights]:
            if given.edge_values is not None:
                raise NotApplicableError("its values depend on the edge, so they are not x W_V")
            return self.read_values(visit)

        plain = visit.start(
            attention,
            v,
            read_values,
            given.dropout,
            edge_values=given.edge_values,
            describe_edges=given.describe_edges,
        )
        if not given.dropout:
            self._require_reproduced(attention, sent_values(attention, v, given.edge_values), z)
        wanted = visit.edit("scores", "pattern", "values")
        if wanted is not plain:
            pattern = edge_weights(wanted.attention).pattern
            visit.scratch["edited pattern"] = pattern
            z = gathered(
                attention,
                dropout(pattern, given.dropout),
                sent_values(attention, wanted.v, wanted.edge_values),
            ).to(z.dtype)
        visit.scratch["z"] = final = visit.attended(z)
        return own_z if wanted is plain and final is z else final[real.to(z.device)]

    @torch.no_grad()
    def _require_reproduced(self, attention: Attention, sent: Tensor, z: Tensor) -> None:
        pattern, scores = edge_weights(attention).pattern, attention.source
        size = gathered(attention, pattern, sent.abs().amax(-1, keepdim=True))
        reach = scores.nan_to_num(0, 0, 0).abs().amax() if scores.numel() else 0
        if (
            (gathered(attention, pattern, sent) - z).abs()
            > 4 * (tolerance(z) + rounding(z) * reach) * size + 1e-3 * tolerance(z) * size.amax()
        ).any():
            raise UnsupportedModelError(
                f"Layer {self.layer} ({self.name}) does not sum its neighbours' values under a softmax: another aggr, "
                "a subclass, an explainer or a hook changes it. Use hw.EdgeAttention inside it instead."
            )
