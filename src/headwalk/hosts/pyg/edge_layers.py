"""Sublayers that attend along an edge list: PyG's attention layers, and a user's own."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import dropout

from headwalk.engine.sparse import edge_weights, gathered, sent_values
from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.hosts.arguments import with_hidden_state
from headwalk.hosts.pyg.graph_inputs import edge_list, padded
from headwalk.hosts.pyg.node_types import node_sets
from headwalk.hosts.torch.module_layers import TorchDraft, TorchSublayer
from headwalk.record import Attention, Visibility
from headwalk.tap import Arguments, Draft, ValueOrigin
from headwalk.tap.checks import rounding, tolerance
from headwalk.tap.random_projections import project
from headwalk.transport.precision import at_least_fp32, no_autocast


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

    def value_origin(self, draft: TorchDraft) -> ValueOrigin:
        raise NotImplementedError

    def locate(self, draft: TorchDraft, adjacency: Any, senders: int, receivers: int | None) -> None:
        """Settle the layer's node sets, as `node_sets` finds them."""
        draft.node_set = None
        whole = draft.forward.tokens(*self.nodes(draft).shape)
        sending, draft.node_set = node_sets(whole, self.name, adjacency, senders, receivers)
        draft.sending = None if receivers is None else sending

    def edit_argument(
        self, draft: Draft, point: Literal["residual", "x"], args: tuple, kwargs: dict
    ) -> tuple[Tensor | None, Arguments]:
        """A node's state may come as one of a pair, for the senders and the receivers. Both are edited."""
        assert isinstance(draft, TorchDraft)
        first, *others = (*args, *kwargs.values(), None)
        is_pair = isinstance(first, tuple | list) and len(first) == 2
        states = first if is_pair else (first, first)
        is_typed = (graph := draft.forward.inputs.graph) is not None and bool(graph.node_types)
        if not isinstance(states[0], Tensor) or not (is_pair or is_typed):
            return super().edit_argument(draft, point, args, kwargs)
        try:
            self.locate(draft, others[0], len(states[0]), self.receiver_count(states, args, kwargs))
        except UnsupportedModelError:
            return draft.edit_state(point, None), (args, kwargs)
        if not is_pair:
            return super().edit_argument(draft, point, args, kwargs)
        laid_out, receiving = (None, None) if states[1] is None else self.edited(draft, point, states[1])
        sending = (
            receiving if states[0] is states[1] else self.edited(draft, point, states[0], draft.sending)[1]
        )
        return laid_out, with_hidden_state(args, kwargs, (sending, receiving))

    def receiver_count(self, states: Sequence[Any], args: tuple, kwargs: dict) -> int | None:
        """None where the receivers are the senders."""
        return None if states[1] is states[0] or states[1] is None else len(states[1])

    def attend(
        self, draft: TorchDraft, given: EdgeCall, own_z: Float[Tensor, "node head d_head"]
    ) -> Float[Tensor, "node head d_head"]:
        """Record the call, check it against the layer's own z, and return the z that the edits ask for."""
        real = self.nodes(draft)
        source = draft.sending
        key_real = real if source is None else source.real
        for side, own in (("senders", source), ("receivers", draft.node_set)):
            if own is not None and own.whole is not None and own.node_type is None:
                draft.forward.note(
                    f"The {side} of layer {draft.layer} are not known to be one type of the graph's nodes. Its "
                    "scores and positions refer to the rows of its own states, which may be a sample or copies."
                )
        z = self.lay_out(draft, own_z.flatten(1))[0].unflatten(2, own_z.shape[1:])
        v = draft.relaid(given.values, lambda values: padded(values, key_real).transpose(1, 2))
        edges = edge_list(given.edge_index, real, None if source is None else key_real, draft.forward.packing)
        visibility = Visibility(real, key_real, irregular_counts=edges.degrees(len(real)))
        attention = Attention(visibility, edges=edges, edge_scores=given.scores)

        def value_origin() -> ValueOrigin:
            if given.edge_values is not None:
                raise NotApplicableError("its values depend on the edge, so they are not x W_V")
            return self.value_origin(draft)

        of_edges = {"edge_values": given.edge_values, "describe_edges": given.describe_edges}
        plain = draft.start(attention, v, value_origin, self.dropout, source_tokens=source, **of_edges)
        if not self.dropout:
            self._check_reproduced(draft, v, given.edge_values, z)
        wanted = draft.edit()
        if wanted is not plain:
            pattern = draft.edited_pattern = edge_weights(wanted.attention).pattern
            sent = sent_values(attention, wanted.v, wanted.edge_values)
            z = gathered(attention, dropout(pattern, self.dropout), sent).to(z.dtype)
        final = draft.attended(z)
        return own_z if wanted is plain and final is z else final[real.to(z.device)]

    @torch.no_grad()
    def _check_reproduced(self, draft: Draft, v: Tensor, edge_values: Tensor | None, z: Tensor) -> None:
        """For every node and head, along one random direction. That takes two numbers for each edge, not a vector."""

        def along_and_size(vectors: Tensor) -> Tensor:
            size = at_least_fp32(vectors).abs().amax(-1) * vectors.shape[-1] ** 0.5
            return torch.stack([project(vectors), size], -1)

        attention = draft.call.attention
        scores = attention.source
        reach = scores.nan_to_num(0, 0, 0).abs().amax() if scores.numel() else 0
        relative, absolute = 4 * (tolerance(z) + rounding(z) * reach), 1e-3 * tolerance(z)
        with no_autocast(z.device):
            extra = None if edge_values is None else along_and_size(edge_values)
            sent = sent_values(attention, along_and_size(v), extra)
            expected, size = gathered(attention, edge_weights(attention).pattern, sent).unbind(-1)
            error = (expected - project(z)).abs()
        draft.refuse_if(
            (error > relative * size + absolute * size.amax()).any(),
            f"Layer {self.layer} ({self.name}) does not sum its neighbours' values under a softmax: another aggr, "
            "a subclass, an explainer or a hook changes it. Use hw.EdgeAttention inside it instead.",
        )
