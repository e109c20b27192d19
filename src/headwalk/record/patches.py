"""What is known of the images among a call's tokens."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Shaped
from torch import Tensor


@dataclass(frozen=True)
class Patches:
    """One image's tokens: some that the model adds, and then a grid of patches, row by row."""

    # The added tokens' names, such as "cls" and "register 0".
    added: tuple[str, ...]
    rows: int
    columns: int
    # In pixels, down and across: a cell's size, and where the first cell begins.
    step: tuple[int, int]
    origin: tuple[float, float] = (0, 0)

    @property
    def tokens(self) -> int:
        return len(self.added) + self.rows * self.columns

    def merged(self, side: int) -> "Patches":
        """With a token for each square of patches, and no others."""
        step = self.step[0] * side, self.step[1] * side
        return Patches((), self.rows // side, self.columns // side, step, self.origin)

    def name(self, position: int) -> str:
        if position < len(self.added):
            return self.added[position]
        return "patch {},{}".format(*divmod(position - len(self.added), self.columns))


class Picture(NamedTuple):
    """An image as the model got it."""

    pixels: Shaped[Tensor, "channel height width"]
    patches: Patches

    @property
    def fits(self) -> bool:
        """Whether the grid covers the pixels, to within a cell."""
        grid = self.patches
        sides = zip(self.pixels.shape[1:], (grid.rows, grid.columns), grid.step, grid.origin, strict=True)
        return all((size - 2 * start) // step == cells for size, cells, step, start in sides)


@dataclass(frozen=True)
class Images:
    """A language model has `token_ids`, and a vision model has `patches`. With neither, `unknown` says why."""

    # The ids that stand for an image's features among a language model's tokens.
    token_ids: tuple[int, ...] = ()
    # Those, and any that stand for video or sound. None of them is a word.
    placeholders: tuple[int, ...] = ()
    patches: Patches | None = None
    unknown: str | None = None
