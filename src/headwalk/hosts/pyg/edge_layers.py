"""Sublayers that attend along an edge list: PyG's attention layers, and a user's own."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import dropout

from headwalk.engine.sparse import edge_weights, gathered, sent_values
from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.hosts.pyg.graph_inputs import edge_list, padded
from headwalk.hosts.pyg.relations import node_sets
from headwalk.hosts.torch.module_layers import TorchBuilder, TorchSublayer
from headwalk.record import Attention, Visibility
from headwalk.tap import Arguments, CallBuilder, with_hidden_state
from headwalk.tap.builder import Values
from headwalk.tap.checks import rounding, tolerance


class EdgeCall(NamedTuple):
    """In PyG's layout: senders, then receivers, numbered through the batch."""

    edge_index: Int[Tensor, "2 edge"]
    scores: Float[Tensor, "edge head"]
    values: Float[Tensor, "node head d_head"]
    edge_values: Float[Tensor, "edge head d_head"] | None
    describe_edges: Callable[[], Tensor] | None


class SparseSublayer(TorchSublayer):
    """A subclass calls `locate` to settle its nodes, and then `attend` with what the layer computed on its edges."""

    is_sparse = True

    def read_values(self, builder: TorchBuilder) -> Values:
        raise NotImplementedError

    def locate(self, builder: TorchBuilder, adjacency: Any, senders: int, receivers: int | None) -> None:
        """Settle the layer's node sets, as `node_sets` finds them."""
        builder.node_set = None
        whole = builder.forward.tokens(*self.nodes(builder).shape)
        sending, builder.node_set = node_sets(whole, self.name, adjacency, senders, receivers)
        builder.sending = None if receivers is None else sending

    def edit_argument(
        self, builder: CallBuilder, point: Literal["residual", "x"], args: tuple, kwargs: dict
    ) -> tuple[Tensor | None, Arguments]:
        """A node's state may come as one of a pair, for the senders and the receivers. Both are edited."""
        assert isinstance(builder, TorchBuilder)
        first, *others = (*args, *kwargs.values(), None)
        is_pair = isinstance(first, tuple | list) and len(first) == 2
        states = first if is_pair else (first, first)
        is_typed = (graph := builder.forward.inputs.graph) is not None and bool(graph.node_types)
        if not isinstance(states[0], Tensor) or not (is_pair or is_typed):
            return super().edit_argument(builder, point, args, kwargs)
        try:
            self.locate(builder, others[0], len(states[0]), self.receiver_count(states, args, kwargs))
        except UnsupportedModelError:
            return builder.edit_state(point, None), (args, kwargs)
        if not is_pair:
            return super().edit_argument(builder, point, args, kwargs)
        laid_out, receiving = (None, None) if states[1] is None else self.edited(builder, point, states[1])
        sending = (
            receiving
            if states[0] is states[1]
            else self.edited(builder, point, states[0], builder.sending)[1]
        )
        return laid_out, with_hidden_state(args, kwargs, (sending, receiving))  # type: ignore[arg-type]

    def receiver_count(self, states: Sequence[Any], args: tuple, kwargs: dict) -> int | None:
        """None where the receivers are the senders."""
        return None if states[1] is states[0] or states[1] is None else len(states[1])

    def attend(
        self, builder: TorchBuilder, given: EdgeCall, own_z: Float[Tensor, "node head d_head"]
    ) -> Float[Tensor, "node head d_head"]:
        """Record the call, check it against the layer's own z, and return the z that the edits ask for."""
        real, source = self.nodes(builder), builder.sending
        key_real = real if source is None else source.real
        for side, own in (("senders", source), ("receivers", builder.node_set)):
            if own is not None and own.whole is not None and own.node_type is None:
                builder.forward.note(
                    f"The {side} of layer {builder.layer} are not known to be one type of the graph's nodes. Its "
                    "scores and positions refer to the rows of its own states, which may be a sample or copies."
                )
        z = self.lay_out(builder, own_z.flatten(1))[0].unflatten(2, own_z.shape[1:])
        v = builder.relaid(given.values, lambda values: padded(values, key_real).transpose(1, 2))
        edges = edge_list(given.edge_index, real, None if source is None else key_real)
        visibility = Visibility(real, key_real, irregular_counts=edges.degrees(len(real)))
        attention = Attention(visibility, edges=edges, edge_scores=given.scores)

        def read_values() -> Values:
            if given.edge_values is not None:
                raise NotApplicableError("its values depend on the edge, so they are not x W_V")
            return self.read_values(builder)

        of_edges = {"edge_values": given.edge_values, "describe_edges": given.describe_edges}
        plain = builder.start(attention, v, read_values, self.dropout, source_tokens=source, **of_edges)
        if not self.dropout:
            self._require_reproduced(attention, sent_values(attention, v, given.edge_values), z)
        wanted = builder.edit("scores", "pattern", "values")
        if wanted is not plain:
            pattern = builder.edited_pattern = edge_weights(wanted.attention).pattern
            sent = sent_values(attention, wanted.v, wanted.edge_values)
            z = gathered(attention, dropout(pattern, self.dropout), sent).to(z.dtype)
        builder.z = final = builder.attended(z)
        return own_z if wanted is plain and final is z else final[real.to(z.device)]

    @torch.no_grad()
    def _require_reproduced(self, attention: Attention, sent: Tensor, z: Tensor) -> None:
        pattern, scores = edge_weights(attention).pattern, attention.source
        size = gathered(attention, pattern, sent.abs().amax(-1, keepdim=True))
        reach = scores.nan_to_num(0, 0, 0).abs().amax() if scores.numel() else 0
        slack = 4 * (tolerance(z) + rounding(z) * reach) * size + 1e-3 * tolerance(z) * size.amax()
        if ((gathered(attention, pattern, sent) - z).abs() > slack).any():
            raise UnsupportedModelError(
                f"Layer {self.layer} ({self.name}) does not sum its neighbours' values under a softmax: another aggr, "
                "a subclass, an explainer or a hook changes it. Use hw.EdgeAttention inside it instead."
            )
