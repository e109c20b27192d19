"""Edits to what the heads carry. Each is an affine map of v, so the closed forms hold for edited weights."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import HeadChoice, Indices, checked
from headwalk.errors import InputError, NotApplicableError
from headwalk.geometry.low_rank import singular_bases
from headwalk.geometry.ov import per_head
from headwalk.geometry.precision import at_least_fp32, no_autocast
from headwalk.hosts import Host
from headwalk.hosts.forward import Forward
from headwalk.interventions.base import NORMS, VALUE_BIASES, FixedEdit, Plan, PlannedStep
from headwalk.record import AttentionCall
from headwalk.record.edit_step import EditStep


def with_mapped_values(
    call: AttentionCall,
    name: Any,
    linear: Callable[[Tensor], Tensor],
    shift: Float[Tensor, "head d_head"] | None = None,
) -> AttentionCall:
    """v -> linear(v) + shift, where `linear` acts on `[..., head, n, d_head]`. The weights follow."""
    heads, weights = call.attention.shape[1], call.weights

    def mapped(grouped: Tensor, shifted: bool) -> Tensor:
        result = linear(per_head(at_least_fp32(grouped), heads, dim=-3))
        return result + shift[:, None] if shifted and shift is not None else result

    with no_autocast(call.v.device):
        if weights is not None:
            weights = weights.with_values(
                name, mapped(weights.W_V, False), mapped(weights.b_V[:, None], True)[:, 0]
            )
        extra = (
            None
            if call.edge_values is None
            else mapped(call.edge_values.transpose(0, 1), False).transpose(0, 1)
        )
        return replace(call, v=mapped(call.v, True).to(call.v.dtype), weights=weights, edge_values=extra)


class LowRankOV(FixedEdit):
    """Truncate the SVD of each chosen head's W_V W_O to `rank`, keeping the value bias.

    For gradients, the kept subspace counts as a constant.
    """

    rank: int

    @checked
    def __init__(self, rank: int, *, layers: Indices | None = None, heads: HeadChoice | None = None) -> None:
        if rank < 0:
            raise InputError(f"rank cannot be negative: {rank}.")
        self._freeze(layers, rank=rank, heads=heads)

    def _step(self, plan: Plan, forward: Forward, layer: int) -> EditStep:
        return _LowRankStep(plan, forward, layer)

    def _changed_by(self) -> tuple[str, ...]:
        return NORMS, VALUE_BIASES


class _LowRankStep(PlannedStep):
    needs_weights = True

    def values(self, call: AttentionCall) -> AttentionCall:
        self.note(True)
        rank, weights, size = self.edit.rank, call.weights, call.v.shape[3]
        if rank >= size:
            return call
        if weights is None:
            raise NotApplicableError(f"LowRankOV does not apply to layer {self.layer}: {call.no_transport}.")
        with no_autocast(call.v.device):
            left, right = weights.derived(singular_bases)
            identity = torch.eye(size, dtype=left.dtype, device=left.device)
            chosen = self.head_mask(call).to(left.device)[:, None, None]
            projection = torch.where(chosen, left[:, :, :rank] @ right[:, :rank], identity)
            bias = per_head(at_least_fp32(weights.b_V), weights.heads)
            shift = (bias[:, None] @ (identity - projection))[:, 0]
        return with_mapped_values(call, self.edit, lambda v: v @ projection, shift)


@dataclass(frozen=True, repr=False)
class _Matrix:
    entries: tuple[tuple[float, ...], ...]
    # Keeps the gradient's path to the tensor that was given.
    tensor: Tensor = field(compare=False)

    def __repr__(self) -> str:
        return (
            f"<matrix {len(self.entries)}x{len(self.entries)} {zlib.crc32(repr(self.entries).encode()):08x}>"
        )


class RouteHeads(FixedEdit):
    """Add `matrix[r, s]` times head s's values to head r's, on every edge. The diagonal is ignored.

    Pretrained heads have unrelated value bases unless they share a KV group, so a hand-set route has no
    meaning in itself. The edit copies the matrix; gradients reach the original.
    """

    matrix: _Matrix

    @checked
    def __init__(
        self, matrix: Tensor | np.ndarray | Iterable[Iterable[float]], *, layers: Indices | None = None
    ) -> None:
        try:
            tensor = (
                matrix.clone()
                if isinstance(matrix, Tensor)
                else torch.tensor(np.array(matrix, dtype=float), device="cpu")
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"matrix must be an H x H array of numbers: {error}") from error
        if tensor.ndim != 2 or len(tensor) != tensor.shape[1]:
            raise InputError(f"matrix must be square, [head, head], not {list(tensor.shape)}.")
        if not tensor.isfinite().all():
            raise InputError("matrix holds a NaN or an infinity.")
        self._freeze(layers, matrix=_Matrix(tuple(map(tuple, tensor.tolist())), tensor))

    def _plan(self, host: Host) -> Plan:
        plan, size = super()._plan(host), len(self.matrix.entries)
        for site in plan.sites:
            if (heads := host.sizes(site).heads) != size:
                raise InputError(f"matrix is {size} x {size}, but layer {site.layer} has {heads} heads.")
        return plan

    def _step(self, plan: Plan, forward: Forward, layer: int) -> EditStep:
        return _RouteStep(plan, forward, layer)

    def _changed_by(self) -> tuple[str, ...]:
        return (VALUE_BIASES,)


class _RouteStep(PlannedStep):
    def values(self, call: AttentionCall) -> AttentionCall:
        self.note(True)
        matrix = self.edit.matrix.tensor.to(call.v.device, call.attention.dtype)
        routes = matrix - torch.diag(matrix.diagonal())
        return with_mapped_values(
            call, self.edit.matrix.entries, lambda v: v + torch.einsum("rs,...snk->...rnk", routes.to(v), v)
        )
