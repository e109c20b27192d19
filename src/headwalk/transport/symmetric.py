"""Symmetric matrices that are too large to hold, worked on a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import HeadwalkError

Part = Float[Tensor, "*lead rows columns"]
DIRECT_ELEMENTS = 2**22
_WIDTH = 4
_LARGEST_BASIS = 32
_MOST_PRODUCTS = 2000


@dataclass(frozen=True, eq=False)
class Symmetric:
    """`block(rows, columns)` is asked only for blocks on or below the diagonal, in float64 on the CPU."""

    size: int
    side: int
    block: Callable[[slice, slice], Part]

    @classmethod
    def of(cls, whole: Float[Tensor, "*lead n n"]) -> "Symmetric":
        return cls(whole.shape[-1], whole.shape[-1], lambda rows, columns: whole)

    @cached_property
    def whole(self) -> Float[Tensor, "*lead n n"] | None:
        """The matrices themselves, if they are one block."""
        return self.block(slice(0, self.size), slice(0, self.size)) if self.size <= self.side else None

    def mapped(self, function: Callable[[Part], Part]) -> "Symmetric":
        return replace(self, block=lambda rows, columns: function(self.block(rows, columns)))

    def blocks(self) -> Iterator[tuple[slice, slice, Part]]:
        """Every block. One above the diagonal is its mirror's transpose, and is not computed again."""
        spans = [slice(start, min(start + self.side, self.size)) for start in range(0, self.size, self.side)]
        for index, rows in enumerate(spans):
            for columns in spans[: index + 1]:
                part = self.block(rows, columns) if self.whole is None else self.whole
                yield rows, columns, part
                if columns != rows:
                    yield columns, rows, part.mT

    def times(self, vectors: Float[Tensor, "*#lead n m"]) -> Float[Tensor, "..."]:
        result = None
        for rows, columns, part in self.blocks():
            if result is None:
                result = part.new_zeros(*part.shape[:-2], self.size, vectors.shape[-1])
            result[..., rows, :] += part @ vectors[..., columns, :]
        assert result is not None
        return result

    def row_sums(self) -> Float[Tensor, "*lead n"]:
        return self.times(torch.ones(self.size, 1, dtype=torch.float64, device="cpu"))[..., 0]


def top_eigenvector(
    times: Callable[[Tensor], Tensor], like: Float[Tensor, "*lead n"]
) -> Float[Tensor, "*lead n"]:
    """Of a symmetric operator: directly if it is small, and otherwise by a restarted block Krylov method."""
    size = like.shape[-1]
    if like.numel() * size <= DIRECT_ELEMENTS or size <= _LARGEST_BASIS:
        return torch.linalg.eigh(times(torch.eye(size, dtype=like.dtype, device="cpu")))[1][..., -1]
    generator = torch.Generator().manual_seed(0)
    new = torch.randn(*like.shape, _WIDTH, generator=generator, dtype=like.dtype, device="cpu")
    basis = images = new[..., :0]
    for _ in range(_MOST_PRODUCTS):
        # Twice, since a block that lies almost within the basis is mostly rounding after the first.
        for _ in range(2):
            new = torch.linalg.qr(new - basis @ (basis.mT @ new)).Q
        basis, images = torch.cat([basis, new], -1), torch.cat([images, times(new)], -1)
        values, mixtures = torch.linalg.eigh(basis.mT @ images)
        best = basis @ mixtures[..., -_WIDTH:]
        new = images @ mixtures[..., -_WIDTH:] - best * values[..., None, -_WIDTH:]
        if (new[..., -1].norm(dim=-1) <= 1e-7 * values[..., -1].abs() + 1e-13).all():
            return best[..., -1]
        if basis.shape[-1] >= _LARGEST_BASIS:
            basis, images = (part @ mixtures[..., -_LARGEST_BASIS // 2 :] for part in (basis, images))
    raise HeadwalkError("The spectral order of a long input did not converge. Use order='degree'.")
