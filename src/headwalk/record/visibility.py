"""Which keys each query may see.

Nearly every mask is a band round the diagonal, less the padding. So that is what is kept, in place of an n x n table,
and the mask of any one tile is made when it is needed. The layers of a forward call that share a mask share one
`Visibility`, and with it the copies that it has sent to the device.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.record.axes import Unsaved, cat
from headwalk.record.inputs import Packing
from headwalk.record.tables import upload


@dataclass(frozen=True, eq=False)
class Visibility:
    """Query i sits at key i + offset, and sees the real keys from `before` back to `after` ahead.

    `None` is no limit, so a causal layer has `after=0`. `irregular` narrows the band where a mask has
    no such form, and `packing` keeps each query to its own document. Where the queries are a choice of
    rows, `own_keys` says where each sits. All but `irregular` are on the CPU.
    """

    query_real: Bool[Tensor, "batch query"]
    key_real: Bool[Tensor, "batch key"]
    before: int | None = None
    after: int | None = None
    irregular: Bool[Tensor, "batch mask_head query key"] | None = None
    irregular_counts: Int[Tensor, "batch query"] | None = None
    packing: Unsaved[Packing | None] = None
    own_keys: Unsaved[Int[Tensor, "batch query"] | None] = None
    # In a stack of layers, how many of the inputs each has. A tile then holds whole layers.
    layer_inputs: Unsaved[int | None] = None
    _copies: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict, init=False, repr=False)

    @property
    def offset(self) -> int:
        assert self.own_keys is None, "chosen rows have no one offset"
        return self.key_real.shape[1] - self.query_real.shape[1]

    @cached_property
    def padded(self) -> bool:
        return not bool(self.query_real.all() and self.key_real.all())

    @cached_property
    def own(self) -> Int[Tensor, "batch query"]:
        """The key that each query sits at. It never falls along a row."""
        if self.own_keys is not None:
            return self.own_keys
        return torch.arange(self.offset, self.key_real.shape[1], device="cpu").expand(self.query_real.shape)

    @property
    def key_ranges(self) -> tuple[Int[Tensor, "batch query"], Int[Tensor, "batch query"]]:
        """Each query's first key in the band, and one past its last."""
        own = self.own
        keys = self.key_real.shape[1]
        start = torch.zeros_like(own) if self.before is None else (own - self.before).clamp(0, keys)
        stop = torch.full_like(own, keys) if self.after is None else (own + self.after + 1).clamp(0, keys)
        if self.packing is not None:
            start, stop = (ends.clamp(*self.packing.spans) for ends in (start, stop))
        return start, stop

    @cached_property
    def edge_counts(self) -> Int[Tensor, "batch query"]:
        if self.irregular_counts is not None:
            return self.irregular_counts
        start, stop = self.key_ranges
        running = torch.nn.functional.pad(self.key_real.cumsum(-1), (1, 0))
        return (running.gather(1, stop) - running.gather(1, start)) * self.query_real

    @cached_property
    def _stacks(self) -> dict[int, "Visibility"]:
        return {}

    def of_stack(self, layers: int) -> "Visibility":
        """The same for each of these layers."""
        if layers not in self._stacks:
            self._stacks[layers] = cat([self] * layers, "batch", layer_inputs=len(self.query_real))
        return self._stacks[layers]

    def on(self, device: torch.device, table: str) -> Tensor:
        """One of this object's tables, contiguous and sent only once."""
        if (table, device) not in self._copies:
            self._copies[table, device] = upload(getattr(self, table).contiguous(), device)
        return self._copies[table, device]

    def real_on(self, device: torch.device) -> tuple[Bool[Tensor, "batch query"], Bool[Tensor, "batch key"]]:
        return self.on(device, "query_real"), self.on(device, "key_real")

    def without_padding(self, table: Tensor, side: Literal["query_real", "key_real"]) -> Tensor:
        """A `[batch, token, ...]` table of the newest queries or keys, with zeros where padding might hold NaN."""
        if not self.padded:
            return table
        real = self.on(table.device, side)[:, -table.shape[1] :]
        return torch.where(real.view(*real.shape, *[1] * (table.ndim - 2)), table, 0)

    def key_span(self, rows: slice, batch: slice = slice(None)) -> slice:
        """The keys that any of these rows may see."""
        keys = self.key_real.shape[1]
        if self.own_keys is None:
            first, last = rows.start + self.offset, rows.stop - 1 + self.offset
        else:
            first, last = map(int, self.own_keys[batch, rows].aminmax())
        start = 0 if self.before is None else max(0, first - self.before)
        stop = keys if self.after is None else min(keys, last + 1 + self.after)
        if self.packing is not None:
            firsts, ends = self.packing.spans[:, :, rows]
            start, stop = max(start, int(firsts.min())), min(stop, int(ends.max()))
        return slice(start, stop)

    def band(self, rows: slice, keys: slice, device: torch.device) -> Bool[Tensor, "row column"]:
        inside = torch.ones(rows.stop - rows.start, keys.stop - keys.start, dtype=torch.bool, device=device)
        diagonal = rows.start + self.offset - keys.start
        if self.after is not None:
            inside = inside.tril(diagonal + self.after)
        return inside if self.before is None else inside.triu(diagonal - self.before)

    def real_band(
        self, batch: slice, rows: slice, keys: slice, device: torch.device
    ) -> Bool[Tensor, "b r c"]:
        query_real, key_real = self.real_on(device)
        inside = query_real[batch, rows, None] & key_real[batch, None, keys]
        if self.own_keys is None:
            inside &= self.band(rows, keys, device)
        else:
            own = self.on(device, "own")[batch, rows, None]
            ahead = torch.arange(keys.start, keys.stop, device=device) - own
            if self.before is not None or self.after is not None:
                lowest = None if self.before is None else -self.before
                inside &= ahead == ahead.clamp(lowest, self.after)
        if self.packing is None:
            return inside
        document = upload(self.packing.spans[0, batch], device)
        return inside & (document[:, rows, None] == document[:, None, keys])

    def allowed(
        self, batch: slice, rows: slice, keys: slice, device: torch.device
    ) -> Bool[Tensor, "b h r c"]:
        allowed = self.real_band(batch, rows, keys, device)[:, None]
        if self.irregular is not None:
            allowed = allowed & upload(self.irregular[batch, :, rows, keys], device)
        return allowed
