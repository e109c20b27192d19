"""PyG's `GATConv`, `GATv2Conv` and `TransformerConv`. None shows its scores, so they are rebuilt and checked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import leaky_relu

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.base import Sizes
from headwalk.hosts.pyg.edge_layers import EdgeCall, SparseSublayer
from headwalk.hosts.pyg.graph_inputs import edge_ends, is_sparse_matrix
from headwalk.hosts.torch.module_layers import TorchDraft
from headwalk.tap import ValueOrigin, Wiring
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_arguments
from headwalk.transport.ov import OVWeights

_QUERY_AND_KEY = "receiver's query, sender's edge-adjusted key"
# The vectors of a run of edges have so many numbers in all, which a CPU's cache holds.
_CPU_ELEMENTS = 2**17


def _in_runs(score: Callable[[slice], Tensor], edges: int, like: Tensor) -> Float[Tensor, "edge head"]:
    """Each edge's score, with no vector held for all of them. `like` is `[node, head, d]`."""
    step = max(1, _CPU_ELEMENTS // like.shape[1:].numel() if like.is_cpu else edges)
    return torch.cat([score(slice(start, start + step)) for start in range(0, max(1, edges), step)])


def _with_pattern(returned: Any, pattern: Float[Tensor, "edge head"]) -> Any:
    """What `return_attention_weights` gave, with the edited attention in it."""
    if not isinstance(returned, tuple):
        return returned.set_value(pattern, layout="coo")
    edges, own = returned
    # GAT's layers also put it into the sparse matrix that they return.
    if is_sparse_matrix(edges) and torch.equal(edge_ends(edges)[1], own):  # type: ignore[arg-type]
        if edges.layout == torch.sparse_coo:
            edges = torch.sparse_coo_tensor(edges.indices(), pattern.to(own), edges.shape).coalesce()
        else:
            edges = torch.sparse_csr_tensor(
                edges.crow_indices(), edges.col_indices(), pattern.to(own), edges.shape
            )
    return edges, pattern.to(own)


class ConvSublayer(SparseSublayer):
    """These layers have no W_O: their heads are concatenated or averaged. Root and skip terms are left out."""

    def value_layer(self) -> Any:
        raise NotImplementedError

    def edge_call(self, ends: Int[Tensor, "2 edge"], given: dict[str, Any]) -> EdgeCall:
        """What the layer computed along these edges, from the arguments of its `propagate`."""
        raise NotImplementedError

    def sizes(self) -> Sizes:
        heads, size = self.module.heads, self.module.out_channels
        return Sizes(heads, 0, size, (_QUERY_AND_KEY, 2 * heads * size))

    def receiver_count(self, states: Sequence[Any], args: tuple, kwargs: dict) -> int | None:
        if states[1] is not None:
            return super().receiver_count(states, args, kwargs)
        # GAT needs no state for its receivers.
        named = named_arguments(self.module, args, kwargs)
        if is_sparse_matrix(adjacency := named.get("edge_index")):
            return adjacency.size(0)  # type: ignore[union-attr]
        return (named.get("size") or (None, None))[1] or len(states[0])

    def install(self, wiring: Wiring) -> None:
        wiring.around(self.module, "forward", self._forward, "entry")
        wiring.around(self.module, "edge_updater", self._edge_updater)
        wiring.around(self.module, "propagate", self._propagate)
        for name in ("lin_skip", "res"):
            if (skip := self.module._modules.get(name)) is not None:
                wiring.after(skip, lambda draft, args, output: setattr(draft, "skip", output.detach()))
        if (beta := getattr(self.module, "lin_beta", None)) is not None:
            wiring.after(beta, lambda draft, args, output: setattr(draft, "beta", output.sigmoid()))

    def _forward(self, draft: TorchDraft, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.enter_layer(self.module, draft, args, kwargs)
        first, adjacency, *_ = *args, *kwargs.values()
        states = (first, first) if isinstance(first, Tensor) else first
        self.locate(draft, adjacency, len(states[0]), self.receiver_count(states, args, kwargs))
        if draft.sending is not None and self.module.flow != "source_to_target":
            raise UnsupportedModelError(
                f"Layer {self.layer} has two sets of nodes and flow='target_to_source', under which PyG mixes up "
                "their roles. Use the default flow, and flip edge_index."
            )
        draft.x = states[0]
        result = forward(*args, **kwargs)
        if not isinstance(result, tuple):
            return self._finish(draft, result)
        pattern = draft.edited_pattern
        return self._finish(draft, result[0]), result[1] if pattern is None else _with_pattern(
            result[1], pattern
        )

    def _finish(self, draft: TorchDraft, result: Tensor) -> Tensor:
        """The result after any edit of the output. The skip term is only added, so that edit may as well follow it."""
        output = gate = None
        if draft.awaits_output:
            gate = None if draft.beta is None else self.lay_out(draft, 1 - draft.beta)[0]
            output = self._checked_output(draft, result, gate)
        if draft.awaits_output_edit:
            rows, restore = self.lay_out(draft, result)
            edited = draft.edit_output(rows)
            output = None if output is None else output + (edited - rows)
            result = restore(edited)
        draft.finish(output, None if gate is None else gate[:, :, None].expand(-1, -1, self.module.heads, 1))
        return result

    def _checked_output(
        self, draft: TorchDraft, result: Tensor, gate: Float[Tensor, "batch node 1"] | None
    ) -> Tensor | None:
        """The heads' part of the layer's result, if the root or skip term is all the rest."""
        W_O, b_O = self._output_map(draft.z)
        output = draft.z.flatten(2) @ W_O.flatten(0, 1)
        output = (output if gate is None else gate * output) + b_O
        with torch.no_grad():
            own = output[self.nodes(draft).to(output.device)]
            skip = draft.skip if draft.beta is None else draft.beta * draft.skip
            if own.shape == (result := result.to(own.device)).shape:
                size = (result.abs() + abs(skip) + b_O.abs()).amax(-1, keepdim=True)
                if not ((result - skip - own).abs() > 4 * tolerance(own, result) * size).any():
                    return output
        draft.refuse_transport(
            "its result is not its heads' output plus a skip term: a subclass or a hook changes it"
        )
        return None

    def _edge_updater(
        self, draft: TorchDraft, update: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        draft.edge_attr = kwargs.get("edge_attr")
        return update(*args, **kwargs)

    def _propagate(
        self,
        draft: TorchDraft,
        propagate: Callable[..., Any],
        edge_index: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        sent = kwargs
        if draft.needs.gradients and "x" in kwargs:
            # GAT's keys and values are one tensor. A copy gets the values' gradient alone.
            sent = {**kwargs, "x": (kwargs["x"][0].clone(), kwargs["x"][1])}
        z = propagate(edge_index, *args, **sent)
        ends, entries = edge_ends(edge_index)
        ends = ends if self.module.flow == "source_to_target" else ends.flip(0)
        features = kwargs.get("edge_attr", draft.edge_attr)
        if (
            features is None
            and entries is not None
            and (entries.ndim > 1 or not isinstance(edge_index, Tensor))
        ):
            features = entries
        given = self.edge_call(ends, {**kwargs, "edge_attr": features})
        return self.attend(draft, given if sent is kwargs else given._replace(values=sent["x"][0]), z)

    def _edge_term(self, given: dict[str, Any]) -> Tensor | None:
        features = given["edge_attr"]
        module = self.module
        if features is None or module.lin_edge is None:
            return None
        features = features[:, None] if features.ndim == 1 else features
        return module.lin_edge(features).view(-1, module.heads, module.out_channels)

    def _output_map(self, like: Tensor) -> tuple[Tensor, Tensor]:
        heads, size, concat = self.module.heads, self.module.out_channels, self.module.concat
        identity = torch.eye(heads * size if concat else size, dtype=like.dtype, device=like.device)
        W_O = identity.view(heads, size, -1) if concat else identity.expand(heads, -1, -1) / heads
        bias = getattr(self.module, "bias", None)
        return W_O, bias.to(like) if isinstance(bias, Tensor) else like.new_zeros(W_O.shape[2])

    def value_origin(self, draft: TorchDraft) -> ValueOrigin:
        assert draft.x is not None
        x = draft.attention_input if draft.sending is None else None
        x = self.lay_out(draft, draft.x, draft.sending)[0] if x is None else x
        layer = self.value_layer()
        heads = self.module.heads
        W_V = layer.weight.unflatten(0, (heads, -1)).mT
        b_V = W_V.new_zeros(heads, W_V.shape[2]) if layer.bias is None else layer.bias.view(heads, -1)
        return ValueOrigin(x, lambda: OVWeights(W_V, b_V, *self._output_map(W_V)))


class GATSublayer(ConvSublayer):
    def value_layer(self) -> Any:
        return self.module.lin_src if self.module.lin is None else self.module.lin

    def edge_call(self, ends: Int[Tensor, "2 edge"], given: dict[str, Any]) -> EdgeCall:
        senders, receivers = ends
        module = self.module
        keys, queries = given["x"]
        edge = self._edge_term(given)
        scores = (keys * module.att_src).sum(-1).index_select(0, senders)
        if queries is not None:
            scores = scores + (queries * module.att_dst).sum(-1).index_select(0, receivers)
        scores = scores if edge is None else scores + (edge * module.att_edge).sum(-1)

        def describe() -> Tensor:
            sent = keys[senders] + (0 if edge is None else edge)
            return torch.cat(
                [torch.zeros_like(sent) if queries is None else queries[receivers], sent], 1
            ).flatten(1)

        return EdgeCall(ends, leaky_relu(scores, module.negative_slope), keys, None, describe)


class GATv2Sublayer(ConvSublayer):
    def sizes(self) -> Sizes:
        heads, size = self.module.heads, self.module.out_channels
        return Sizes(heads, 0, size, ("pre-activation sum", heads * size))

    def value_layer(self) -> Any:
        return self.module.lin_l

    def edge_call(self, ends: Int[Tensor, "2 edge"], given: dict[str, Any]) -> EdgeCall:
        left, right = given["x"]
        edge = self._edge_term(given)

        def total(run: slice) -> Tensor:
            both = right.index_select(0, ends[1, run]) + left.index_select(0, ends[0, run])
            return both if edge is None else both + edge[run]

        def score(run: slice) -> Tensor:
            return (leaky_relu(total(run), self.module.negative_slope) * self.module.att).sum(-1)

        scores = _in_runs(score, ends.shape[1], left)
        return EdgeCall(ends, scores, left, None, lambda: total(slice(None)).flatten(1))


class TransformerConvSublayer(ConvSublayer):
    def value_layer(self) -> Any:
        return self.module.lin_value

    def edge_call(self, ends: Int[Tensor, "2 edge"], given: dict[str, Any]) -> EdgeCall:
        edge = self._edge_term(given)

        def query_and_key(run: slice) -> tuple[Tensor, Tensor]:
            keys = given["key"].index_select(0, ends[0, run])
            return given["query"].index_select(0, ends[1, run]), keys if edge is None else keys + edge[run]

        def describe() -> Tensor:
            return torch.cat(query_and_key(slice(None)), 1).flatten(1)

        products = _in_runs(lambda run: torch.mul(*query_and_key(run)).sum(-1), ends.shape[1], given["key"])
        return EdgeCall(ends, products / self.module.out_channels**0.5, given["value"], edge, describe)


SUBLAYERS: dict[str, type[ConvSublayer]] = {
    "GATConv": GATSublayer,
    "GATv2Conv": GATv2Sublayer,
    "TransformerConv": TransformerConvSublayer,
}
