"""PyG's `GATConv`, `GATv2Conv` and `TransformerConv`. None shows its scores, so they are rebuilt and checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from headwalk.errors import UnsupportedModelError
from headwalk.geometry.ov import OVWeights
from headwalk.hosts.base import Sizes
from headwalk.hosts.checks import tolerance
from headwalk.hosts.hooks import Hooks, hidden_state, shadow
from headwalk.hosts.site import Visits
from headwalk.hosts.sparse_site import EdgeCall, SparseSite
from headwalk.hosts.torch_site import in_signature_order
from headwalk.hosts.visit import Visit

_QUERY_AND_KEY = "receiver's query, sender's edge-adjusted key"


class ConvSite(SparseSite):
    """These layers have no W_O: their heads are concatenated or averaged. Root and skip terms are left out."""

    def value_layer(self) -> Any:
        raise NotImplementedError

    def edge_call(
        self, senders: Tensor, receivers: Tensor, given: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor | None, Callable[[], Tensor]]:
        """The scores, the nodes' values, the edges' own values, and the routing descriptor."""
        raise NotImplementedError

    def sizes(self) -> Sizes:
        heads, size = self.module.heads, self.module.out_channels
        return Sizes(heads, 0, size, (_QUERY_AND_KEY, 2 * heads * size))

    def install(self, tap: Visits, hooks: Hooks) -> None:
        for name, around in (
            ("forward", self._forward),
            ("edge_updater", self._edge_updater),
            ("propagate", self._propagate),
        ):
            hooks.enter_context(shadow(self.module, name, partial(around, tap)))
        for name in self.module._modules.keys() & {"lin_skip", "res"}:
            if (skip := getattr(self.module, name)) is not None:
                hooks.after(skip, partial(self._after_skip, tap))

    def _forward(self, tap: Visits, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (visit := self.arrive(tap)) is None:
            return forward(*args, **kwargs)
        if hidden_state(args, kwargs := in_signature_order(self.module, kwargs)) is None:
            raise UnsupportedModelError(
                f"Layer {self.layer} runs on a bipartite graph, which is not supported."
            )
        args, kwargs = self.edit_argument(visit, "attention_input", args, kwargs)[1]
        result = forward(*args, **kwargs)
        if isinstance(result, tuple) and (pattern := visit.scratch.get("edited pattern")) is not None:
            result = result[0], (result[1][0], pattern.to(result[1][1]))
        if visit.awaits_output:
            visit.finish(self._checked_output(visit, result[0] if isinstance(result, tuple) else result))
        return result

    def _checked_output(self, visit: Visit, result: Tensor) -> Tensor | None:
        """The heads' part of the layer's result, if the root or skip term is all the rest."""
        W_O, b_O = self._output_map(visit.scratch["z"])
        output = visit.scratch["z"].flatten(2) @ W_O.flatten(0, 1) + b_O
        with torch.no_grad():
            own, skip = output[self.nodes(visit).to(output.device)], visit.scratch.get("skip", 0)
            if own.shape == (result := result.to(own.device)).shape:
                size = (result.abs() + abs(skip) + b_O.abs()).amax(-1, keepdim=True)
                if not ((result - skip - own).abs() > 4 * tolerance(own, result) * size).any():
                    return output
        visit.refuse_transport(
            "its result is not its heads' output plus a skip term: a gate (beta=True) or a subclass changes it"
        )
        return None

    def _after_skip(self, tap: Visits, args: tuple, output: Tensor) -> None:
        if (visit := tap.visit(self)) is not None:
            visit.scratch["skip"] = output.detach()

    def _edge_updater(self, tap: Visits, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (visit := tap.visit(self)) is not None:
            visit.scratch["edge_attr"] = kwargs.get("edge_attr")
        return update(*args, **kwargs)

    def _propagate(
        self, tap: Visits, propagate: Callable[..., Any], edge_index: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if (visit := tap.visit(self)) is None:
            return propagate(edge_index, *args, **kwargs)
        sent = kwargs
        if visit.keeps_gradients and "x" in kwargs:
            # GAT's keys and values are one tensor. A copy gets the values' gradient alone.
            sent = {**kwargs, "x": (kwargs["x"][0].clone(), kwargs["x"][1])}
        z = propagate(edge_index, *args, **sent)
        if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
            raise UnsupportedModelError(
                f"Layer {self.layer} was given a sparse adjacency matrix. Pass edge_index."
            )
        ends = edge_index.as_tensor() if hasattr(edge_index, "as_tensor") else edge_index
        ends = ends if self.module.flow == "source_to_target" else ends.flip(0)
        scores, values, edge_values, describe = self.edge_call(
            ends[0], ends[1], {"edge_attr": visit.scratch.get("edge_attr"), **kwargs}
        )
        values, dropout = (
            values if sent is kwargs else sent["x"][0],
            float(self.module.dropout * self.module.training),
        )
        return self.attend(visit, EdgeCall(ends, scores, values, edge_values, describe, dropout), z)

    def _edge_term(self, given: dict[str, Any]) -> Tensor | None:
        features, module = given["edge_attr"], self.module
        if features is None or module.lin_edge is None:
            return None
        return module.lin_edge(features[:, None] if features.ndim == 1 else features).view(
            -1, module.heads, module.out_channels
        )

    def _output_map(self, like: Tensor) -> tuple[Tensor, Tensor]:
        heads, size, concat = self.module.heads, self.module.out_channels, self.module.concat
        identity = torch.eye(heads * size if concat else size, dtype=like.dtype, device=like.device)
        W_O, bias = (
            identity.view(heads, size, -1) if concat else identity.expand(heads, -1, -1) / heads,
            getattr(self.module, "bias", None),
        )
        return W_O, bias.to(like) if isinstance(bias, Tensor) else like.new_zeros(W_O.shape[2])

    def read_values(self, visit: Visit) -> tuple[Tensor, OVWeights]:
        assert visit.attention_input is not None
        layer, heads = self.value_layer(), self.module.heads
        W_V = layer.weight.unflatten(0, (heads, -1)).mT
        b_V = W_V.new_zeros(heads, W_V.shape[2]) if layer.bias is None else layer.bias.view(heads, -1)
        return visit.attention_input, OVWeights(W_V, b_V, *self._output_map(W_V))


class GATSite(ConvSite):
    def value_layer(self) -> Any:
        return self.module.lin_src if self.module.lin is None else self.module.lin

    def edge_call(
        self, senders: Tensor, receivers: Tensor, given: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor | None, Callable[[], Tensor]]:
        module, (keys, queries), edge = self.module, given["x"], self._edge_term(given)
        scores = (keys * module.att_src).sum(-1)[senders] + (queries * module.att_dst).sum(-1)[receivers]
        scores = scores if edge is None else scores + (edge * module.att_edge).sum(-1)

        def describe() -> Tensor:
            return torch.cat([queries[receivers], keys[senders] + (0 if edge is None else edge)], 1).flatten(
                1
            )

        return leaky_relu(scores, module.negative_slope), keys, None, describe


class GATv2Site(ConvSite):
    def sizes(self) -> Sizes:
        heads, size = self.module.heads, self.module.out_channels
        return Sizes(heads, 0, size, ("pre-activation sum", heads * size))

    def value_layer(self) -> Any:
        return self.module.lin_l

    def edge_call(
        self, senders: Tensor, receivers: Tensor, given: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor | None, Callable[[], Tensor]]:
        (left, right), edge = given["x"], self._edge_term(given)
        total = right[receivers] + left[senders]
        total = total if edge is None else total + edge
        return (
            (leaky_relu(total, self.module.negative_slope) * self.module.att).sum(-1),
            left,
            None,
            partial(total.flatten, 1),
        )


class TransformerConvSite(ConvSite):
    def value_layer(self) -> Any:
        return self.module.lin_value

    def edge_call(
        self, senders: Tensor, receivers: Tensor, given: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor | None, Callable[[], Tensor]]:
        queries, keys, edge = given["query"][receivers], given["key"][senders], self._edge_term(given)
        keys = keys if edge is None else keys + edge
        scores = (queries * keys).sum(-1) / self.module.out_channels**0.5
        return scores, given["value"], edge, lambda: torch.cat([queries, keys], 1).flatten(1)


SITES: dict[str, type[ConvSite]] = {
    "GATConv": GATSite,
    "GATv2Conv": GATv2Site,
    "TransformerConv": TransformerConvSite,
}
