"""What is known of a batch's inputs, beyond which of its slots are real. `Tokens` points to each of these.

`Packing` says where the documents lie when a row holds several, and `GivenLayout` where each slot was in the batch that
the user gave. `Images` says which tokens stand for an image. `RunInputs` describes the run that it belongs to.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record.tables import TokenIndex, gathered


@dataclass(frozen=True, eq=False)
class Packing:
    """Each document is a run of slots in one row. They are in reading order, and on the CPU."""

    shape: tuple[int, int]
    rows: Int[Tensor, "document"]
    starts: Int[Tensor, "document"]
    stops: Int[Tensor, "document"]

    @classmethod
    def of(cls, real: Bool[Tensor, "batch slot"], opens: Bool[Tensor, "batch slot"]) -> "Packing | None":
        """A document begins at each real slot in `opens`. None if no row holds more than one."""
        rows, slots = real.nonzero().T
        first = opens[real] | (rows != rows.roll(1))
        first[:1] = True
        if first.sum() == real.any(-1).sum():
            return None
        return cls((len(real), real.shape[1]), rows[first], slots[first], slots[first.roll(-1)] + 1)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def widths(self) -> Int[Tensor, "document"]:
        return self.stops - self.starts

    def only(self, chosen: Int[Tensor, "n"] | slice) -> "Packing":
        return replace(self, rows=self.rows[chosen], starts=self.starts[chosen], stops=self.stops[chosen])

    def of_like_length(self) -> list[Int[Tensor, "..."]]:
        """The documents' numbers, in groups that padding makes at most twice as large."""
        halvings = (self.widths.max() / self.widths).log2().floor()
        return [(halvings == level).nonzero()[:, 0] for level in halvings.unique()]

    @cached_property
    def inside(self) -> Bool[Tensor, "document width"]:
        return torch.arange(int(self.widths.max()), device="cpu") < self.widths[:, None]

    @cached_property
    def slots(self) -> Int[Tensor, "document width"]:
        """Past a document's end, its last slot repeats."""
        return self.starts[:, None] + self.inside.cumsum(1) - 1

    @cached_property
    def spans(self) -> Int[Tensor, "2 batch slot"]:
        """The first slot of each slot's document, and one past its last. Padding between documents stands alone."""
        own = torch.arange(self.shape[1], device="cpu").expand(self.shape)
        latest = [
            torch.zeros_like(own).index_put((self.rows, self.starts), ends).cummax(1).values
            for ends in (self.starts, self.stops)
        ]
        return torch.where(own < latest[1], torch.stack(latest), torch.stack([own, own + 1]))

    @cached_property
    def index(self) -> TokenIndex:
        """Gives each document a row of its own."""
        return TokenIndex(self.rows[:, None], self.slots)

    def apart(self, packed: Tensor, dim: int = 1) -> Tensor:
        """A row for each document, from a tensor whose slots run along `dim`."""
        return self.index.of(packed, dim)

    def pairs_apart(
        self, packed: Shaped[Tensor, "b h query key"]
    ) -> Shaped[Tensor, "document h width width"]:
        return gathered(packed, {2: self.index, 3: self.index})

    def joined(self, apart: Shaped[Tensor, "document width"]) -> Shaped[Tensor, "batch slot"]:
        """The inverse of `apart`, with zeros between the documents."""
        places = self.rows[:, None].expand_as(self.slots)[self.inside], self.slots[self.inside]
        return apart.new_zeros(self.shape).index_put(places, apart[self.inside])


class GivenLayout(NamedTuple):
    """Where each slot was in the batch as the user gave it, before its padding was moved or it was cut."""

    # Counted through all the rows.
    slots: Int[Tensor, "batch slot"]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, like: Tensor) -> "GivenLayout":
        return cls(torch.arange(like.numel(), device="cpu").view(like.shape), tuple(like.shape))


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
    # Whether the layers read pixels, even where the patches' layout is unknown.
    is_vision_model: bool = False


@dataclass(eq=False)
class RunInputs:
    """How many inputs there are, and what spells their tokens. A stream's size is known only once it has ended."""

    tokenizer: Callable[[], Any] = lambda: None
    size: int | None = None
    # What the inputs are, for a message.
    unit: str = "inputs"
    _claims: set[int] = field(default_factory=set)
    _ambiguous_sizes: dict[int, str] = field(default_factory=dict)

    def require_size(self, entries: int, highest: int) -> None:
        """For a list with one entry for each input, of which number `highest` is wanted now."""
        self._claims.add(entries)
        if highest >= entries or self.size not in (None, entries):
            found = f"more than {entries}" if self.size is None else self.size
            raise InputError(
                f"hw.each was given {entries} entries, but there are {found} {self.unit}. It needs one for each, "
                "with None where it should choose nothing. Edits from knockouts() use it, unless given input=."
            )

    def refuse_size(self, size: int, message: str) -> None:
        """For a selection that would be ambiguous among so many inputs. Of a stream, `close` tells."""
        self._ambiguous_sizes[size] = message
        if size == self.size:
            raise InputError(message)

    def close(self, size: int) -> None:
        self.size = size
        if size in self._ambiguous_sizes:
            raise InputError(self._ambiguous_sizes[size])
        for entries in sorted(self._claims):
            self.require_size(entries, -1)
