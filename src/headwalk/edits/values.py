"""Edits to what the heads carry. Each is an affine map of v, so the closed forms hold for edited weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import checked
from headwalk.edits.arguments import Labelled, unlabelled
from headwalk.edits.base import Edit, folded
from headwalk.edits.plan import Place, Plan
from headwalk.engine.scales import newest_scales
from headwalk.errors import InputError, NotApplicableError
from headwalk.hosts import Folding, Host
from headwalk.record import AttentionCall
from headwalk.transport.ov import is_absent, no_bias, per_head, singular_bases
from headwalk.transport.precision import at_least_fp32, no_autocast


def with_mapped_values(
    call: AttentionCall,
    name: Any,
    linear: Callable[[Tensor], Tensor],
    shift: Float[Tensor, "head d_head"] | None = None,
) -> AttentionCall:
    """v -> linear(v) + value_scale * shift, where `linear` acts on `[..., head, n, d_head]`. The weights follow."""
    heads = call.attention.shape[1]
    weights = call.weights

    def mapped(grouped: Tensor) -> Tensor:
        return linear(per_head(at_least_fp32(grouped), heads, dim=-3))

    with no_autocast(call.v.device):
        if weights is not None:
            b_V = mapped(weights.b_V[:, None])[:, 0]
            if shift is None and is_absent(weights.b_V):
                b_V = no_bias(b_V.numel(), b_V.dtype, b_V.device).view_as(b_V)
            weights = weights.with_values(name, mapped(weights.W_V), b_V if shift is None else b_V + shift)
        v = mapped(call.v)
        if shift is not None:
            scale = 1 if call.value_scale is None else newest_scales(call, v.shape[2]).mT[..., None]
            v = v + scale * shift[:, None]
        extra = call.edge_values
        extra = None if extra is None else mapped(extra.transpose(0, 1)).transpose(0, 1)
        return replace(call, v=v.to(call.v.dtype), weights=weights, edge_values=extra)


@checked
@dataclass(frozen=True, repr=False)
class LowRankOV(Edit):
    """Truncate the SVD of each chosen head's W_V W_O to `rank`, keeping the value bias.

    A gate or a norm on z still acts between the two factors, and plays no part in the SVD. For gradients, the kept
    subspace counts as a constant.
    """

    rank: int
    queries: None = field(default=None, init=False)
    _needs_weights = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank < 0:
            raise InputError(f"rank cannot be negative: {self.rank}.")

    def _own_points(self) -> tuple[str, ...]:
        return ("values",)

    def _changed_in(self, host: Host) -> Folding:
        return folded(host, Folding.NORMS_FOLDED | Folding.OUTPUTS_CENTRED)

    def _edit_record(self, place: Place, call: AttentionCall) -> AttentionCall:
        place.note(True)
        weights = call.weights
        size = call.v.shape[3]
        if self.rank >= size:
            return call
        if weights is None:
            raise NotApplicableError(f"LowRankOV does not apply to layer {place.layer}: {call.no_transport}.")
        with no_autocast(call.v.device):
            left, right = weights.derived(singular_bases)
            identity = torch.eye(size, dtype=left.dtype, device=left.device)
            chosen = place.heads(call).to(left.device)[:, None, None]
            projection = torch.where(chosen, left[:, :, : self.rank] @ right[:, : self.rank], identity)
            bias = per_head(at_least_fp32(weights.b_V), weights.heads)
            shift = None if is_absent(weights.b_V) else (bias[:, None] @ (identity - projection))[:, 0]
        try:
            return with_mapped_values(call, self, lambda v: v @ projection, shift)
        except NotApplicableError as reason:
            raise NotApplicableError(f"LowRankOV does not apply to layer {place.layer}: {reason}.") from None


@checked
@dataclass(frozen=True, repr=False)
class RouteHeads(Edit):
    """Add `matrix[r, s]` times head s's values to head r's, on every edge. The diagonal is ignored.

    Pretrained heads have unrelated value bases unless they share a KV group, so a hand-set route has no
    meaning in itself. The edit copies the matrix; gradients reach the original.
    """

    matrix: Tensor | np.ndarray | Iterable[Iterable[float]] | Labelled
    heads: None = field(default=None, init=False)
    queries: None = field(default=None, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        given = unlabelled(self.matrix)
        try:
            matrix = (
                given.clone()
                if isinstance(given, Tensor)
                else torch.tensor(np.array(given, dtype=float), device="cpu")
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"matrix must be an H x H array of numbers: {error}") from error
        if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
            raise InputError(f"matrix must be square, [head, head], not {list(matrix.shape)}.")
        if not matrix.isfinite().all():
            raise InputError("matrix holds a NaN or an infinity.")
        entries = tuple(map(tuple, matrix.tolist()))
        name = f"matrix {len(matrix)}x{len(matrix)}"
        self._set(matrix=Labelled.of(name, repr(entries).encode(), matrix, entries))

    def _own_points(self) -> tuple[str, ...]:
        return ("values",)

    def _changed_in(self, host: Host) -> Folding:
        return folded(host, Folding.VALUE_BIASES_FOLDED)

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        size = len(unlabelled(self.matrix))
        for sublayer in plan.sublayers:
            heads = host.sizes(sublayer).heads
            if heads != size:
                raise InputError(f"matrix is {size} x {size}, but layer {sublayer.layer} has {heads} heads.")
        return self

    def _crosses(self, groups: int) -> bool:
        """Whether a route joins heads of two KV groups."""
        assert isinstance(self.matrix, Labelled)
        entries = np.array(self.matrix.identity)
        group = np.arange(len(entries)) // (len(entries) // groups)
        return bool(entries[group[:, None] != group].any())

    def _edit_record(self, place: Place, call: AttentionCall) -> AttentionCall:
        place.note(True)
        if call.value_scale is not None and self._crosses(call.value_scale.shape[2]):
            call = call.without_transport("RouteHeads mixes values that a norm has scaled differently")
        matrix = unlabelled(self.matrix).to(call.v.device, call.attention.dtype)
        routes = matrix - torch.diag(matrix.diagonal())
        return with_mapped_values(
            call, self.matrix, lambda v: v + torch.einsum("rs,...snk->...rnk", routes.to(v), v)
        )
