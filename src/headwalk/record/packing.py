"""Several documents in one row of a batch, and the way to lay them out as rows of their own."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from headwalk.record.uploads import upload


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

    def apart(self, packed: Tensor, dim: int = 1) -> Tensor:
        """A row for each document, from a tensor whose slots run along `dim`."""
        rows, slots = upload(self.rows, packed.device), upload(self.slots, packed.device)
        return packed.movedim(dim, 1)[rows[:, None] % len(packed), slots].movedim(1, dim)

    def pairs_apart(
        self, packed: Shaped[Tensor, "b h query key"]
    ) -> Shaped[Tensor, "document h width width"]:
        rows, slots = upload(self.rows % len(packed), packed.device), upload(self.slots, packed.device)
        return packed.movedim(1, -1)[rows[:, None, None], slots[:, :, None], slots[:, None]].movedim(-1, 1)

    def joined(self, apart: Shaped[Tensor, "document width"]) -> Shaped[Tensor, "batch slot"]:
        """The inverse of `apart`, with zeros between the documents."""
        places = self.rows[:, None].expand_as(self.slots)[self.inside], self.slots[self.inside]
        return apart.new_zeros(self.shape).index_put(places, apart[self.inside])
