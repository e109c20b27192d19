"""Replaces heads' attention with their graphon, at any size."""

import copy
from dataclasses import KW_ONLY, replace
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import one_of
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError
from headwalk.geometry.graphons import blocks_of, kernel_logits
from headwalk.hosts import Host
from headwalk.interventions.base import Edit
from headwalk.interventions.fields import Labelled, built_in, not_offered, unlabelled
from headwalk.interventions.plan import Place, Plan
from headwalk.record import AttentionCall, Tokens
from headwalk.record.attention import BlockScores


def sort_key(order: str | Tensor, tokens: Tokens) -> Float[Tensor, "batch slot"]:
    if isinstance(order, Tensor):
        if order.shape == (int(tokens.real.sum()),):
            return order.new_zeros(tokens.real.shape).index_put((tokens.real,), order)
        if order.shape != tokens.real.shape:
            raise InputError(
                f"order has shape {list(order.shape)}, but needs one key for each token of {list(tokens.real.shape)}."
            )
        return order
    if order == "position":
        return tokens.positions.double()
    if tokens.graph is None or tokens.graph.edges is None:
        raise InputError("order='graph_degree' needs graphs with an edge_index.")
    return tokens.graph.edges.degrees(len(tokens.real)).double()


@runtime_checkable
class Kernels(Protocol):
    """The result of `graphons` or `estimate_graphon`."""

    protocol: Any
    kernel: Any


def _labelled(name: str, values: Any) -> Labelled:
    kept = torch.as_tensor(values, device="cpu").detach().double().clone()
    if not kept.isfinite().all():
        raise InputError(f"{name} holds a NaN or an infinity.")
    return Labelled.of(name, kept.numpy().tobytes(), kept)


@built_in
class GraphonAttention(Edit):
    """Set the chosen heads' scores to logit(kernel), with tokens put into blocks by `order`.

    This gives the softmax of the symmetrised scores, which is not the model's own attention even where the
    kernel fits perfectly. Masks still apply.

    Args:
        graphon: From `graphons`, for this model's layers; or one kernel from `estimate_graphon`, for every head.
        order: `"graph_degree"`, `"position"`, or a key for each token, `[batch, pos]` or `[node]`. It should
            rise as the kernel's own order does. The default is the kernel's order, if that is one of these.
    """

    graphon: Kernels | Labelled
    _: KW_ONLY
    order: str | Tensor | np.ndarray | Labelled | None = None
    queries: None = not_offered()
    _logits: dict[int, Tensor] = not_offered()

    def __post_init__(self) -> None:
        if not isinstance(graphon := self.graphon, Labelled):
            if (order := self.order) is None and (order := graphon.protocol["order"]) in (
                "degree",
                "spectral",
            ):
                raise InputError(
                    f"The kernel is in {order} order, which needs all the scores. Pass order=, a key for each token."
                )
            own = tuple(graphon.kernel["layer"].values.tolist()) if "layer" in graphon.kernel.dims else None
            kernels = replace(_labelled("kernel", graphon.kernel.values.copy()), identity=own)
            self._set(graphon=kernels, order=order, layers=own if self.layers is None else self.layers)
        super().__post_init__()
        if isinstance(self.order, str):
            one_of(self.order, "order", "graph_degree", "position")
        else:
            self._set(order=_labelled("order", unlabelled(self.order)))

    @property
    def _kernel_layers(self) -> Any:
        """The layers that the graphon has kernels for, or None for one kernel that serves them all."""
        return cast(Labelled, self.graphon).identity

    def _own_points(self) -> tuple[str, ...]:
        return ("scores",)

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        kernels, own, logits = unlabelled(self.graphon), self._kernel_layers, {}
        for sublayer in plan.sublayers:
            layer, heads = sublayer.layer, host.sizes(sublayer).heads
            if own is not None and (layer not in own or kernels.shape[1] != heads):
                raise InputError(f"The graphon has no kernels for the {heads} heads of layer {layer}.")
            logits[layer] = kernel_logits(kernels if own is None else kernels[own.index(layer)]).expand(
                heads, -1, -1
            )
        return copy.copy(self)._set(_logits=logits)

    def _in_closed_form(self, place: Place, call: AttentionCall) -> AttentionCall:
        attention, tokens, layer, device = call.attention, call.tokens, place.layer, call.attention.device
        if attention.edges is not None or call.source_tokens is not None:
            raise NotApplicableError(
                f"GraphonAttention does not apply to layer {layer}: it is sparse or cross-attention."
            )
        if tokens.past or place.forward.generation is not None:
            raise UnsupportedModelError(
                "A token's block depends on the input's length, so GraphonAttention cannot decode."
            )
        if attention.block_scores is not None:
            raise InputError(f"Two GraphonAttention edits act on layer {layer}. Use one.")
        if attention.score_rewrites:
            raise InputError(
                f"GraphonAttention would overwrite {attention.score_rewrites[0].name}. Put it first."
            )
        place.note(True)
        logits, heads = self._logits[layer], place.heads(call).expand(attention.shape[1]).to(device)
        keys = sort_key(unlabelled(self.order), tokens)
        block_of = tokens.by_input(lambda each, key: blocks_of(key, each.real, logits.shape[-1]), keys)
        blocks = BlockScores(heads, logits.to(device, attention.dtype), block_of.to(device))
        # An earlier temperature acted on the scores that these replace.
        scale = None if attention.row_scale is None else attention.row_scale.masked_fill(heads[:, None], 1)
        return replace(call, attention=replace(attention, block_scores=blocks, row_scale=scale))
