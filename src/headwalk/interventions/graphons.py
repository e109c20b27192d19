"""Replaces heads' attention with their graphon, at any size."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import HeadChoice, Indices, checked
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError
from headwalk.geometry.graphons import blocks_of, kernel_logits
from headwalk.hosts import Host
from headwalk.hosts.forward import Forward
from headwalk.interventions.base import FixedEdit, Plan, PlannedStep, one_of
from headwalk.record import AttentionCall, Tokens
from headwalk.record.attention import BlockScores
from headwalk.record.edit_step import EditStep
from headwalk.report.graphon import Graphon


def sort_key(order: str | Tensor, tokens: Tokens) -> Float[Tensor, "batch slot"]:
    if isinstance(order, Tensor):
        if order.shape == (int(tokens.real.sum()),):
            return torch.zeros(tokens.real.shape, dtype=torch.float64, device="cpu").index_put(
                (tokens.real,), order
            )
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


@dataclass(frozen=True, repr=False)
class _Array:
    """An array that is compared and printed by its checksum."""

    label: str
    values: Tensor = field(compare=False)

    @classmethod
    def of(cls, name: str, values: Tensor) -> "_Array":
        kept = values.detach().cpu().double().clone()
        return cls(f"<{name} {zlib.crc32(kept.numpy().tobytes()):08x}>", kept)

    def __repr__(self) -> str:
        return self.label


class GraphonAttention(FixedEdit):
    """Set the chosen heads' scores to logit(kernel), with tokens put into blocks by `order`.

    This gives the softmax of the symmetrised scores, which is not the model's own attention even where the
    kernel fits perfectly. Masks still apply.

    Args:
        graphon: From `graphons`, for this model's layers; or one kernel from `estimate_graphon`, for every head.
        order: `"graph_degree"`, `"position"`, or a key for each token, `[batch, pos]` or `[node]`. It should
            rise as the kernel's own order does. The default is the kernel's order, if that is one of these.
    """

    graphon: _Array
    order: str | _Array
    kernel_layers: tuple[int, ...] | None

    @checked
    def __init__(
        self,
        graphon: Graphon,
        *,
        order: str | Tensor | np.ndarray | None = None,
        layers: Indices | None = None,
        heads: HeadChoice | None = None,
    ) -> None:
        if order is None and (order := graphon.protocol["order"]) in ("degree", "spectral"):
            raise InputError(
                f"The kernel is in {order} order, which needs all the scores. Pass order=, a key for each token."
            )
        key = (
            one_of(order, "order", "graph_degree", "position")
            if isinstance(order, str)
            else _Array.of("order", torch.as_tensor(order, device="cpu"))
        )
        if isinstance(key, _Array) and not key.values.isfinite().all():
            raise InputError("order holds a NaN or an infinity.")
        own = tuple(graphon.data["layer"].values.tolist()) if "layer" in graphon.data.dims else None
        self._freeze(
            own if layers is None else layers,
            graphon=_Array.of("kernel", torch.tensor(graphon.kernel.values, device="cpu")),
            order=key,
            heads=heads,
            kernel_layers=own,
        )

    def _plan(self, host: Host) -> Plan:
        plan, kernels = super()._plan(host), self.graphon.values
        for site in plan.sites:
            heads = host.sizes(site).heads
            if self.kernel_layers is not None and (
                site.layer not in self.kernel_layers or kernels.shape[1] != heads
            ):
                raise InputError(f"The graphon has no kernels for the {heads} heads of layer {site.layer}.")
            own = kernels if self.kernel_layers is None else kernels[self.kernel_layers.index(site.layer)]
            plan.prepared[site.layer] = kernel_logits(own).expand(heads, -1, -1)
        return plan

    def _step(self, plan: Plan, forward: Forward, layer: int) -> EditStep:
        return _GraphonStep(plan, forward, layer)


class _GraphonStep(PlannedStep):
    def scores(self, call: AttentionCall) -> AttentionCall:
        attention, tokens, order = call.attention, call.tokens, self.edit.order
        if attention.edges is not None or call.source_tokens is not None:
            raise NotApplicableError(
                f"GraphonAttention does not apply to layer {self.layer}: it is sparse or cross-attention."
            )
        if tokens.past or self.forward.generation is not None:
            raise UnsupportedModelError(
                "A token's block depends on the input's length, so GraphonAttention cannot decode."
            )
        if attention.block_scores is not None:
            raise InputError(f"Two GraphonAttention edits act on layer {self.layer}. Use one.")
        self.note(True)
        logits, heads = (
            self.plan.prepared[self.layer],
            self.head_mask(call).expand(attention.shape[1]).to(attention.device),
        )
        keys = sort_key(order if isinstance(order, str) else order.values, tokens)
        block_of = tokens.by_input(lambda each, key: blocks_of(key, each.real, logits.shape[-1]), keys)
        blocks = BlockScores(
            heads, logits.to(attention.device, attention.dtype), block_of.to(attention.device)
        )
        # An earlier temperature acted on the scores that these replace.
        scale = None if attention.row_scale is None else attention.row_scale.masked_fill(heads[:, None], 1)
        return replace(call, attention=replace(attention, block_scores=blocks, row_scale=scale))
