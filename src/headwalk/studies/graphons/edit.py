"""Replaces heads' attention with their graphon, at any size."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk._typing import checked, one_of
from headwalk.edits.arguments import Labelled, unlabelled
from headwalk.edits.base import Edit
from headwalk.edits.plan import Place, Plan
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError
from headwalk.hosts import Host
from headwalk.record import Attention, AttentionCall, EdgeSet, Rewrite, Tokens
from headwalk.record.attention import BlockScores
from headwalk.record.reindexing import unpacked
from headwalk.studies.graphons.matrices import (
    BY_SCORES,
    blocks_of,
    edge_weights_of,
    order_key,
    score_matrices,
)
from headwalk.studies.graphons.result import Graphon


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


class _Kernels(NamedTuple):
    kernel: Float[Tensor, "*lead r r"]
    # The mean score that was taken off before the sigmoid.
    centre: Float[Tensor, "*lead"]
    # The layers that it has kernels for, or None for one kernel that serves them all.
    layers: tuple[int, ...] | None

    def of_layer(self, layer: int, heads: int) -> tuple[Float[Tensor, "head r r"], Float[Tensor, "head"]]:
        if self.layers is None:
            return self.kernel.expand(heads, -1, -1), self.centre.expand(heads)
        if layer not in self.layers or self.kernel.shape[1] != heads:
            raise InputError(f"The graphon has no kernels for the {heads} heads of layer {layer}.")
        return self.kernel[self.layers.index(layer)], self.centre[self.layers.index(layer)].expand(heads)


def _labelled(name: str, values: Any) -> Labelled:
    kept = torch.as_tensor(values, device="cpu").detach().double().clone()
    if not kept.isfinite().all():
        raise InputError(f"{name} holds a NaN or an infinity.")
    return Labelled.of(name, kept.numpy().tobytes(), kept)


@torch.no_grad()
def _blocks_by_scores(
    call: AttentionCall, order: str, centre: Float[Tensor, "head"], blocks: int
) -> Int[Tensor, "batch head slot"]:
    """Sorts each head's tokens as `graphons` did, by the scores that the model would have used."""
    unedited = unpacked(replace(call, attention=replace(call.attention, masked=(), row_scale=None)))
    real = unedited.tokens.real
    found = torch.zeros(len(real), len(centre), real.shape[1], dtype=torch.long, device="cpu")
    for row, scores in enumerate(score_matrices(unedited)):
        if scores.size:
            key = order_key(edge_weights_of(scores, centre), order)
            found[row][:, real[row]] = blocks_of(key, torch.ones_like(key, dtype=torch.bool), blocks)
    if (packing := call.tokens.packing) is None:
        return found
    return torch.stack([packing.joined(of_head) for of_head in found.unbind(1)], 1)


def _scored_by_blocks(
    attention: Attention, logits: Float[Tensor, "head r r"], block_of: Int[Tensor, "batch head slot"]
) -> Attention:
    """A recipe whose scores are logits[block_i, block_j]. q is a row of the logits, and k picks out a column."""
    k = torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device)[block_of]
    return Attention(attention.visibility, k @ logits, k, masked=attention.masked)


@checked
@dataclass(frozen=True, repr=False)
class GraphonAttention(Edit):
    """Set the chosen heads' scores to logit(kernel), with tokens put into blocks by `order`.

    This gives the softmax of the symmetrised scores, which is not the model's own attention even where the
    kernel fits perfectly. Masks still apply.

    Args:
        graphon: From `graphons`, for this model's layers; or one kernel from `estimate_graphon`, for every head.
        order: The default is the kernel's own. It may be any order of `graphons`, or a key for each token,
            `[batch, pos]` or `[node]`, that rises as the kernel's own order does.
    """

    graphon: Graphon | Labelled
    _: KW_ONLY
    order: str | Tensor | np.ndarray | Labelled | None = None
    queries: None = field(default=None, init=False)

    def __post_init__(self) -> None:
        graphon = self.graphon
        if not isinstance(graphon, Labelled):
            order = graphon.protocol["order"] if self.order is None else self.order
            own = tuple(graphon.kernel["layer"].values.tolist()) if "layer" in graphon.kernel.dims else None
            kernels = _labelled("kernel", graphon.kernel.values.copy())
            centre = torch.tensor(graphon.data["centre"].values, dtype=torch.float64, device="cpu")
            kernels = replace(kernels, value=_Kernels(kernels.value, centre, own), identity=own)
            self._set(graphon=kernels, order=order, layers=own if self.layers is None else self.layers)
        super().__post_init__()
        if isinstance(self.order, str):
            one_of(self.order, "order", *BY_SCORES, "graph_degree", "position")
        else:
            self._set(order=_labelled("order", unlabelled(self.order)))

    def _own_points(self) -> tuple[str, ...]:
        return ("scores",)

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        plan.is_prepared = True
        for sublayer in plan.sublayers:
            # A graphon that does not fit is refused now, rather than in the first call.
            unlabelled(self.graphon).of_layer(sublayer.layer, host.sizes(sublayer).heads)
        return self

    def _edit_record(self, place: Place, call: AttentionCall) -> AttentionCall:
        attention, tokens = call.attention, call.tokens
        layer = place.layer
        device = attention.device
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
        kernel, centre = unlabelled(self.graphon).of_layer(layer, attention.shape[1])
        logits = torch.logit(kernel, eps=1e-12).to(device, attention.dtype)
        if isinstance(self.order, str) and self.order in BY_SCORES:
            return self._in_own_order(place, call, self.order, logits, centre)
        heads = place.heads(call).expand(attention.shape[1]).to(device)
        keys = sort_key(unlabelled(self.order), tokens)
        block_of = tokens.by_input(lambda each, key: blocks_of(key, each.real, logits.shape[-1]), keys)
        blocks = BlockScores(heads, logits, block_of.to(device))
        # An earlier temperature acted on the scores that these replace.
        scale = None if attention.row_scale is None else attention.row_scale.masked_fill(heads[:, None], 1)
        return replace(call, attention=replace(attention, block_scores=blocks, row_scale=scale))

    def _in_own_order(
        self, place: Place, call: AttentionCall, order: str, logits: Tensor, centre: Tensor
    ) -> AttentionCall:
        attention = call.attention
        try:
            block_of = _blocks_by_scores(call, order, centre, logits.shape[-1])
        except NotApplicableError as reason:
            raise NotApplicableError(
                f"Layer {place.layer} has no {order} order, since {reason}. Give GraphonAttention order='position', "
                "or a key for each token."
            ) from None
        lender = _scored_by_blocks(attention, logits, block_of.to(attention.device))
        edges = EdgeSet(place.rows(call), attention.visibility.key_real)
        rewrite = Rewrite(
            "GraphonAttention", place.layer, None, edges, call.query_positions, call.key_positions, lender
        )
        return replace(call, attention=replace(attention, score_rewrites=(rewrite,)))
