"""What a statistic is given for one call of one layer."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor

from headwalk.engine.sweep import Sweep
from headwalk.errors import UnsupportedModelError
from headwalk.geometry.precision import fp64
from headwalk.record import AttentionCall, Selection
from headwalk.record.hashing import mix

# Per-input totals that add across decoding steps. A last dimension that runs over slots may grow.
Sums = dict[str, Tensor]


class Fact(NamedTuple):
    """Something that a run noticed, and that its report should say. Facts are kept as a set, and in checkpoints."""

    kind: str
    value: str = ""
    layer: int = -1


def values_of(kind: str, facts: Iterable[Fact]) -> list[str]:
    return sorted({fact.value for fact in facts if fact.kind == kind})


def add_sums(earlier: Sums, later: Sums) -> Sums:
    pad = torch.nn.functional.pad
    return {
        name: pad(earlier[name], (0, new.shape[-1] - earlier[name].shape[-1])) + new
        for name, new in later.items()
    }


@dataclass(frozen=True, eq=False)
class Measurement:
    """One layer's call, with the sweep that will run over it and the rows to average. The `Meter` makes it."""

    call: AttentionCall
    sweep: Sweep
    layer: int
    module: str
    rows: Bool[Tensor, "batch query"]
    input_numbers: Int[Tensor, "batch"]
    # The layer before, if it is measured too, and whether the layer after is.
    previous: int | None = None
    has_next: bool = False
    # Shared by the statistics: for this call, for this forward, and for as long as the cache lives.
    for_call: dict[Any, Any] = field(default_factory=dict)
    for_forward: dict[Any, Any] = field(default_factory=dict)
    for_decoding: dict[Any, Any] | None = None
    # What the report should say about how this batch was measured.
    facts: set[Fact] = field(default_factory=set)

    def narrowed(self, queries: Selection | None) -> "Measurement":
        if queries is None:
            return self
        tokens = self.call.tokens
        return replace(self, rows=self.rows & queries.resolve(tokens)[:, tokens.past :])

    @cached_property
    def row_mask(self) -> Bool[Tensor, "batch query"]:
        return self.rows.to(self.call.attention.device)

    @cached_property
    def row_count(self) -> Float[Tensor, "batch"]:
        return fp64(self.row_mask.sum(-1))

    def total(self, per_row: Float[Tensor, "batch *middle query"]) -> Float[Tensor, "batch *middle"]:
        """The float64 sum over the chosen rows."""
        mask = self.row_mask.to(per_row.device).view(len(per_row), *[1] * (per_row.ndim - 2), -1)
        return fp64(torch.where(mask, per_row, 0)).sum(-1)

    def by_slot(self, per_key: Float[Tensor, "*lead key"]) -> Float[Tensor, "*lead slot"]:
        """Put keys back at their own slots, which differ once a sliding cache has dropped some."""
        return torch.nn.functional.pad(fp64(per_key), (self.call.first_key_slot, 0))

    def row_seeds(self, seed: int) -> UInt64[np.ndarray, "batch query"]:
        tokens = self.call.tokens
        inputs = self.input_numbers.numpy() if tokens.content_hash is None else tokens.content_hash
        return mix(seed, self.layer, inputs[:, None], self.call.query_positions.numpy())

    def with_earlier_keys(self, name: str, new: Tensor) -> Tensor:
        """A per-token tensor for all of the call's keys, from this decoding step's part and the earlier ones'."""
        if name in self.for_call:
            return self.for_call[name]
        keys, whole = self.call.v.shape[2], new
        if keys > new.shape[1]:
            if self.for_decoding is None or name not in self.for_decoding:
                raise UnsupportedModelError(
                    "This call continues a cache, but the earlier tokens' states were not kept. Run the "
                    "prompt inside the same hw.watch block, with use_cache=True."
                )
            whole = torch.cat([self.for_decoding[name][:, new.shape[1] - keys :], new], 1)
        if self.for_decoding is not None:
            self.for_decoding[name] = whole.clone() if whole is new else whole
        self.for_call[name] = whole
        return whole
