"""What a statistic is given for one call of one layer."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.sweep import Sweep
from headwalk.errors import UnsupportedModelError
from headwalk.geometry.precision import fp64
from headwalk.record import AttentionCall, Selection, upload
from headwalk.record.hashing import mix
from headwalk.stats.sampling import sampled_weights
from headwalk.stats.weighting import Weighting

# Per-input totals that add across decoding steps. A last dimension that runs over slots may grow.
Sums = dict[str, Tensor]
_CPU = torch.device("cpu")


class Fact(NamedTuple):
    """Something that a run noticed, and that its report should say. Facts are kept as a set, and in checkpoints."""

    kind: str
    value: str = ""
    layer: int = -1


SAMPLED_ROWS = Fact("sampled rows")


def values_of(kind: str, facts: Iterable[Fact]) -> list[str]:
    return sorted({fact.value for fact in facts if fact.kind == kind})


def add_sums(earlier: Sums, later: Sums) -> Sums:
    def added(old: Tensor, new: Tensor) -> Tensor:
        return (old if old.shape == new.shape else pad(old, (0, new.shape[-1] - old.shape[-1]))) + new

    return earlier | {
        name: added(earlier[name], new) if name in earlier else new for name, new in later.items()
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

    _weighting: Weighting | None = None

    def narrowed(
        self, queries: Selection | None, skips_rows: bool = False, max_rows: int | None = None
    ) -> "Measurement":
        """For the rows in `queries`. With `skips_rows`, its call and sweep may hold just those, or a sample of them."""
        skips_rows &= self.call.attention.edges is None
        max_rows = max_rows if skips_rows and not self.call.tokens.by_step else None
        skips_rows &= queries is not None or max_rows is not None
        if (key := ("weighting", queries, skips_rows, max_rows)) not in self.for_forward:
            self.for_forward[key] = self._weigh(queries, skips_rows, max_rows)
        weighting, call, sweep = self.for_forward[key], self.call, self.sweep
        if weighting.sets > 1:
            self.facts.add(SAMPLED_ROWS)
        if weighting.only is not None:
            if weighting not in self.for_call:
                part = weighting.only.call(call)
                self.for_call[weighting] = part, sweep.beside(part.attention)
            call, sweep = self.for_call[weighting]
        return replace(self, call=call, sweep=sweep, rows=weighting.mask(_CPU), _weighting=weighting)

    def _weigh(self, queries: Selection | None, skips_rows: bool, max_rows: int | None) -> Weighting:
        tokens = self.call.tokens
        rows = self.rows if queries is None else self.rows & queries.resolve(tokens)[:, tokens.past :]
        most = int(rows.sum(-1).max())
        if max_rows is not None and most > max_rows:
            return Weighting.of_only(sampled_weights(rows, max_rows, self._seeds()))
        # A large part of the rows is cheaper to take from the sweep that the other statistics share.
        is_small = skips_rows and queries is not None and 2 * most <= rows.shape[1]
        return (Weighting.of_only if is_small else Weighting)(rows[:, None].double())

    @property
    def weighting(self) -> Weighting:
        assert self._weighting is not None, "a statistic is given the result of `narrowed`"
        return self._weighting

    @property
    def row_mask(self) -> Bool[Tensor, "batch query"]:
        return self.weighting.mask(self.call.v.device)

    @property
    def row_count(self) -> Float[Tensor, "inputs"]:
        return self.weighting.count(self.call.v.device)

    def total(self, per_row: Float[Tensor, "batch *middle query"]) -> Float[Tensor, "inputs *middle"]:
        """The float64 sum over the chosen rows. Under a sample, each input is followed by its replicates."""
        return self.weighting.total(per_row)

    def per_input(self, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """A `[batch, ...]` table from the CPU, laid out as `total`'s results. It is made once for a forward call."""
        device = self.row_count.device
        if (key := (name, self.weighting.sets, device)) not in self.for_forward:
            self.for_forward[key] = upload(make().double().repeat_interleave(key[1], 0), device)
        return self.for_forward[key]

    def by_slot(self, per_key: Float[Tensor, "*lead key"]) -> Float[Tensor, "*lead slot"]:
        """Put keys back at their own slots, which differ once a sliding cache has dropped some."""
        first = self.call.first_key_slot
        return pad(fp64(per_key), (first, 0)) if first else fp64(per_key)

    def _seeds(self, *labels: int) -> UInt64[np.ndarray, "batch query"]:
        tokens = self.call.tokens
        inputs = self.input_numbers.numpy() if tokens.content_hash is None else tokens.content_hash
        return mix(*labels, inputs[:, None], self.call.query_positions.numpy())

    def row_seeds(self, seed: int) -> UInt64[np.ndarray, "batch query"]:
        return self._seeds(seed, self.layer)

    def with_earlier_keys(self, name: str, make_new: Callable[[], Tensor]) -> Tensor:
        """A per-token tensor for all of the call's keys, from this call's part and those of earlier calls."""
        if name in self.for_call:
            return self.for_call[name]
        keys, whole = self.call.v.shape[2], (new := make_new())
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
