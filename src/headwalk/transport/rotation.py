"""A rotary embedding, as a turn of each token's pairs of features. It is fitted to q and k, not read from the model."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor


class Turn(NamedTuple):
    """Each token's pairs of features are multiplied, as complex numbers, by `real + i imaginary`."""

    # The first feature of each pair, and then the second of each.
    order: Int[Tensor, "d_head"]
    real: Float[Tensor, "token pair"]
    imaginary: Float[Tensor, "token pair"]

    def at(self, tokens: slice | Tensor) -> "Turn":
        return Turn(self.order, self.real[tokens], self.imaginary[tokens])

    def transposed(self) -> "Turn":
        return self._replace(imaginary=-self.imaginary)

    def applied(self, vectors: Float[Tensor, "token any d_head"]) -> Float[Tensor, "token any d_head"]:
        first, second = vectors[..., self.order].chunk(2, -1)
        real, imaginary = self.real[:, None].to(vectors), self.imaginary[:, None].to(vectors)
        turned = torch.cat([first * real - second * imaginary, second * real + first * imaginary], -1)
        return turned[..., self.order.argsort()]


def fitted_turn(order: Tensor, before: Float[Tensor, "token any d_head"], after: Tensor) -> Turn:
    """By least squares over the heads."""
    (a, b), (c, d) = (table[..., order].chunk(2, -1) for table in (before, after))
    size = (a * a + b * b).sum(1).clamp(min=torch.finfo(before.dtype).tiny)
    return Turn(order, (a * c + b * d).sum(1) / size, (a * d - b * c).sum(1) / size)


def pairings(size: int) -> Iterator[Tensor | None]:
    """None; the first half of the rotated features with the second, for each number of those; and neighbours."""
    yield None
    if size % 2:
        return
    features = torch.arange(size, device="cpu")
    for rotated in range(size, -1, -2):
        halves, neighbours = features[:rotated].view(2, rotated // 2), features[rotated:].view(-1, 2).T
        yield torch.cat([halves, neighbours], 1).flatten()
