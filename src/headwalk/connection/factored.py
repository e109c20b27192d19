"""A matrix product kept as its two factors."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from headwalk.hosts.lens.common import factored_matrix


@dataclass(frozen=True, eq=False, repr=False)
class Factored:
    """The product `A @ B`, expanded only by `.AB`. Indexing selects along the leading dimensions."""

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

    def __getitem__(self, index: Any) -> "Factored":
        lead = index if isinstance(index, tuple) else (index,)
        whole = (*lead, ..., slice(None), slice(None))
        return Factored(self.A[whole], self.B[whole])

    def __repr__(self) -> str:
        return f"Factored(shape={self.shape}, inner={self.A.shape[-1]})"
