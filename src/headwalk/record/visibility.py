"""Which keys each query may see, as a band plus padding rather than an n x n mask."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.record.packing import Packing


@dataclass(frozen=True, eq=False)
class Visibility:
    """Query i sits at key i + offset, and sees the real keys from `before` back to `after` ahead.

    `None` is no limit, so a causal layer has `after=0`. `irregular` narrows the band where a mask has
    no such form, and `packing` keeps each query to its own document.
    The padding masks and `irregular_counts` are on the CPU.
    """

    query_real: Bool[Tensor, "batch query"]
    key_real: Bool[Tensor, "batch key"]
    before: int | None = None
    after: int | None = None
    irregular: Bool[Tensor, "batch mask_head query key"] | None = None
    irregular_counts: Int[Tensor, "batch query"] | None = None
    packing: Packing | None = None
    _copies: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False, repr=False)

    @property
    def offset(self) -> int:
        return self.key_real.shape[1] - self.query_real.shape[1]

    @cached_property
    def padded(self) -> bool:
        return not bool(self.query_real.all() and self.key_real.all())

    @cached_property
    def key_ranges(self) -> tuple[Int[Tensor, "query"], Int[Tensor, "query"]]:
        """Each row's first key, and one past its last."""
        keys = self.key_real.shape[1]
        own = torch.arange(self.query_real.shape[1], device="cpu") + self.offset
        start = torch.zeros_like(own) if self.before is None else (own - self.before).clamp(0, keys)
        stop = torch.full_like(own, keys) if self.after is None else (own + self.after + 1).clamp(0, keys)
        return start, stop

    @cached_property
    def edge_counts(self) -> Int[Tensor, "batch query"]:
        if self.irregular_counts is not None:
            return self.irregular_counts
        start, stop = self.key_ranges
        running = torch.nn.functional.pad(self.key_real.cumsum(-1), (1, 0))
        if self.packing is None:
            return (running[:, stop] - running[:, start]) * self.query_real
        start, stop = (ends.clamp(*self.packing.spans) for ends in (start, stop))
        return (running.gather(1, stop) - running.gather(1, start)) * self.query_real

    def real_on(self, device: torch.device) -> tuple[Bool[Tensor, "batch query"], Bool[Tensor, "batch key"]]:
        if device not in self._copies:
            self._copies[device] = self.query_real.to(device), self.key_real.to(device)
        return self._copies[device]

    def key_span(self, rows: slice) -> slice:
        """The keys that any of these rows may see."""
        keys = self.key_real.shape[1]
        start = 0 if self.before is None else max(0, rows.start + self.offset - self.before)
        stop = keys if self.after is None else min(keys, rows.stop + self.offset + self.after)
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
        inside = self.band(rows, keys, device) & query_real[batch, rows, None] & key_real[batch, None, keys]
        if self.packing is None:
            return inside
        document = self.packing.spans[0, batch].to(device)
        return inside & (document[:, rows, None] == document[:, None, keys])

    def allowed(
        self, batch: slice, rows: slice, keys: slice, device: torch.device
    ) -> Bool[Tensor, "b h r c"]:
        allowed = self.real_band(batch, rows, keys, device)[:, None]
        if self.irregular is not None:
            allowed = allowed & self.irregular[batch, :, rows, keys].to(device)
        return allowed
