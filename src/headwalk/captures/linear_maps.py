"""Linear maps that a `Connection` hands out without ever writing them down as one matrix.

A head's OV map has low rank, so `Factored` keeps it as its two factors. A whole layer maps a field, which is one vector
of the model's width at each token, to another field. `Operator` applies that map by attending, tile by tile.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import checked
from headwalk.engine.attending import attend, attend_back
from headwalk.engine.messages import real_queries
from headwalk.engine.rewrites import require_repeatable
from headwalk.engine.scales import Scales, newest_scales
from headwalk.errors import HeadwalkError, InputError
from headwalk.hosts.lens.host import factored_matrix
from headwalk.record import AttentionCall
from headwalk.transport.ov import OVWeights
from headwalk.transport.precision import float64_device, no_autocast, widest


@dataclass(frozen=True, eq=False, repr=False)
class Factored:
    """The product `A @ B`, expanded only by `.AB`. Indexing selects along the leading dimensions, such as the heads.

    `@` with a matrix or another factored map, on either side, stays factored. With a vector it gives a tensor.
    """

    # So that an array on the left of `@` leaves it to this class.
    __array_ufunc__ = None

    A: Float[Tensor, "*lead left rank"]
    B: Float[Tensor, "*lead rank right"]

    @property
    def AB(self) -> Float[Tensor, "*lead left right"]:
        return self.A @ self.B

    @property
    def T(self) -> "Factored":
        return Factored(self.B.mT, self.A.mT)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.A.shape[:-1], self.B.shape[-1])

    def to_transformer_lens(self) -> Any:
        """The same product as TransformerLens's `FactoredMatrix`."""
        return factored_matrix(self.A, self.B)

    def __matmul__(self, other: Any) -> Any:
        if hasattr(type(other), "AB"):
            return self @ other.A @ other.B
        if not isinstance(other, Tensor | np.ndarray):
            return NotImplemented
        matrix = torch.as_tensor(other, device=self.B.device)
        if not matrix.ndim or matrix.shape[-min(2, matrix.ndim)] != self.shape[-1]:
            raise InputError(
                f"{self} cannot be multiplied with a tensor of shape {list(matrix.shape)} on that side."
            )
        dtype = torch.promote_types(self.B.dtype, matrix.dtype)
        A = self.A.to(dtype)
        B = self.B.to(dtype) @ matrix.to(dtype)
        if matrix.ndim == 1:
            return (A @ B[..., None])[..., 0]
        return Factored(A.expand(*B.shape[:-2], -1, -1), B)

    def __rmatmul__(self, other: Any) -> Any:
        if not isinstance(other, Tensor | np.ndarray):
            return NotImplemented
        if other.shape[-1:] != self.shape[-2:-1]:
            raise InputError(
                f"A tensor of shape {list(other.shape)} cannot be multiplied with {self} on that side."
            )
        return self.T @ other if other.ndim == 1 else (self.T @ other.swapaxes(-1, -2)).T

    def __getitem__(self, index: Any) -> "Factored":
        lead = index if isinstance(index, tuple) else (index,)
        if len(lead) > self.A.ndim - 2:
            raise InputError(
                f"Indexing selects among the {self.A.ndim - 2} leading dimensions of {self}. For entries, index .AB."
            )
        whole = (*lead, ..., slice(None), slice(None))
        return Factored(self.A[whole], self.B[whole])

    def __repr__(self) -> str:
        return f"Factored(shape={self.shape}, inner={self.A.shape[-1]})"


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """identity * I + forward * T + backward * T's adjoint, where (T f)_i = sum_j A_ij f_j O_ij.

    Call it on a `[batch, pos, d_model]` field. No (n d) x (n d) matrix is built, and padding maps to zero.
    """

    _call: AttentionCall
    _samples: list[Tensor]
    identity: float
    forward: float
    backward: float

    def __repr__(self) -> str:
        return f"Operator({self.identity:g} I {self.forward:+g} T {self.backward:+g} T^T)"

    @property
    def _weights(self) -> OVWeights:
        return self._call.transport_weights()

    @property
    def T(self) -> "Operator":
        return replace(self, forward=self.backward, backward=self.forward)

    @property
    def symmetric(self) -> "Operator":
        mean = (self.forward + self.backward) / 2
        return replace(self, forward=mean, backward=mean)

    @property
    def skew(self) -> "Operator":
        half = (self.forward - self.backward) / 2
        return replace(self, identity=0.0, forward=half, backward=-half)

    @checked
    def __call__(self, field: Tensor) -> Float[Tensor, "batch pos d_model"]:
        shape = (*self._call.tokens.real.shape, self._weights.W_O.shape[2])
        if field.shape != shape or not field.is_floating_point():
            raise InputError(
                f"A field is a float tensor of shape {list(shape)}, not {field.dtype} {list(field.shape)}."
            )
        return self._apply(field, None)

    def _apply(self, field: Tensor, row: int | None) -> Tensor:
        attention = self._call.attention
        ov = self._weights.ov()
        require_repeatable(attention, self._samples)
        with no_autocast(attention.device):
            field = real_queries(self._call, widest(field, attention.device))
            field = field.to(torch.promote_types(field.dtype, attention.dtype))
            V, U = ov.A.to(field), ov.B.to(field)
            result = self.identity * field
            scales = Scales.of(self._call)
            gate = 1 if scales.gate is None else scales.gate
            by_key = 1 if scales.by_key is None else scales.by_key.mT[..., None]
            if self.forward:
                z = gate * attend(attention, by_key * torch.einsum("bnd,hdk->bhnk", field, V), row)
                result = result + self.forward / len(U) * z.flatten(2) @ U.flatten(0, 1)
            if self.backward:
                sent = by_key * attend_back(attention, gate * torch.einsum("bnd,hkd->bnhk", field, U), row)
                result = result + self.backward / len(U) * torch.einsum("bhnk,hdk->bnd", sent, V)
        return result

    @checked
    def linear_operator(self, *, batch: int = 0) -> Any:
        """A SciPy `LinearOperator` on one input's real tokens, flattened token by token."""
        from scipy.sparse.linalg import LinearOperator

        real = self._call.tokens.real
        width = self._weights.W_O.shape[2]
        if not -len(real) <= batch < len(real):
            raise InputError(f"batch {batch} is out of range for a call with {len(real)} inputs.")
        row = batch % len(real)
        size = int(real[row].sum()) * width

        @torch.no_grad()
        def times(operator: "Operator", vector: np.ndarray) -> np.ndarray:
            if np.iscomplexobj(vector):
                return times(operator, vector.real) + 1j * times(operator, vector.imag)
            field = torch.zeros(*real.shape, width, dtype=torch.float64, device="cpu")
            field[row, real[row]] = torch.tensor(vector, dtype=torch.float64, device="cpu").view(-1, width)
            return operator._apply(field, row)[row].cpu().double()[real[row]].flatten().numpy()

        return LinearOperator(
            (size, size), lambda v: times(self, v), lambda v: times(self.T, v), dtype=np.float64
        )

    @checked
    def eigenvalues(self, count: int = 1, *, which: str = "magnitude", batch: int = 0) -> np.ndarray:
        """The most extreme first: by `"magnitude"`, or the `"largest"` or `"smallest"` by real part.

        They are real for a symmetric operator and otherwise complex. A causal propagator is far from normal,
        so its eigenvalues say little of how it acts; its symmetric part's say more.
        """
        from scipy.sparse.linalg import ArpackError, eigs, eigsh

        orders: dict[str, tuple[str, str, Any]] = {
            "magnitude": ("LM", "LM", np.abs),
            "largest": ("LR", "LA", np.real),
            "smallest": ("SR", "SA", lambda v: -v.real),
        }
        if which not in orders:
            raise InputError(f"which is 'magnitude', 'largest' or 'smallest', not {which!r}.")
        general, symmetric, extremity = orders[which]
        operator = self.linear_operator(batch=batch)
        size = operator.shape[0]
        if not 0 < count < size - 1:
            raise InputError(f"count must be from 1 to {size - 2} for an operator of size {size}.")
        solve, end = (eigsh, symmetric) if self.forward == self.backward else (eigs, general)
        options = {
            "v0": np.random.default_rng(0).standard_normal(size),
            "ncv": min(size, max(40, 2 * count + 1)),
        }
        device = self._call.attention.device
        accuracy = 1e-8 if float64_device(device) == device else 1e-5
        try:
            values = solve(
                operator, count, which=end, tol=accuracy, maxiter=200, return_eigenvectors=False, **options
            )
        except ArpackError as error:
            raise HeadwalkError(
                f"These eigenvalues did not converge; they may be too clustered. ({error})"
            ) from error
        return values[np.argsort(-extremity(values), kind="stable")]


def edge_transport(
    call: AttentionCall,
    weights: OVWeights,
    shares: Float[Tensor, "head"],
    omega: Float[Tensor, "receiver source"] | None,
    row: int,
    query: int,
    key: int,
) -> Factored:
    """O for one edge, from each head's share of its attention and any route."""
    left, right = weights.ov()
    if call.value_scale is not None:
        keys = call.v.shape[2]
        left = left * newest_scales(call, keys - key % keys)[row, 0, :, None, None]
    if call.routes is not None and omega is not None:
        left = left + call.routes.strength * torch.einsum("rs,sdk->rdk", omega, left)
    left = left * shares.to(left)[:, None, None]
    if call.gate is not None:
        left = left * call.gate[row, query, :, None].to(left)
    return Factored(left.transpose(0, 1).flatten(1), right.flatten(0, 1))
