"""A matrix product kept as its two factors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import InputError
from headwalk.hosts.lens.host import factored_matrix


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
        A, B = self.A.to(dtype), self.B.to(dtype) @ matrix.to(dtype)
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
