"""What a statistic is given for one call of one layer."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.basis import Basis
from headwalk.engine.edge_sample import EdgeSample, Weigh
from headwalk.engine.keys import only_keys
from headwalk.engine.scales import Scales, newest_scales, real_gate
from headwalk.engine.sweep import Sweep
from headwalk.errors import UnsupportedModelError
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.record.hashing import mix
from headwalk.select.selection import Selection, misjudged_rows, sought
from headwalk.stats.sampling import sampled_weights
from headwalk.stats.weighting import Weighting
from headwalk.transport.precision import fp64

T = TypeVar("T")
_CPU = torch.device("cpu")
# A fact whose kind begins with this is dropped if the next decoding step does not repeat it.
LATEST = "so far: "


class Fact(NamedTuple):
    """Something that a run noticed, and that its report should say. Facts are kept as a set, and in checkpoints."""

    kind: str
    value: str = ""
    layer: int = -1


SAMPLED_ROWS, SAMPLED_EDGES = Fact("sampled rows"), Fact("sampled")


def values_of(kind: str, facts: Iterable[Fact]) -> list[str]:
    return sorted({fact.value for fact in facts if fact.kind == kind})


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
    # Set where examples are kept. It takes one statistic's values for each row, by key.
    takes_tokens: Callable[["Measurement", dict[str, Tensor]], None] | None = None

    _weighting: Weighting | None = None
    _max_rows: int | None = None

    def choose(
        self, selection: Selection, tokens: Tokens, label: str | None = None
    ) -> Bool[Tensor, "batch slot"]:
        """With a `label`, the selection as a whole must choose something before the run ends."""
        slots, lookups = selection.choose(tokens)
        lookups |= set() if label is None else sought(label, slots)
        self.facts.update(Fact(*lookup) for lookup in lookups)
        return slots

    def of_keys(self, keys: Selection | None) -> "Measurement":
        """With the edges to all other keys left out, and the rest as they were."""
        if keys is None:
            return self
        if (place := ("keys", keys, self.sweep)) not in self.for_call:
            chosen = self.choose(keys, self.call.key_tokens, f"keys={keys}")
            call = only_keys(self.call, chosen[:, self.call.first_key_slot :], self.layer)
            self.for_call[place] = call, self.sweep.beside(call.attention)
        return replace(self, call=self.for_call[place][0], sweep=self.for_call[place][1])

    def basis(self, name: str) -> Basis:
        """Ask for it before `of_keys`, since a norm after the sublayer sees all the keys."""
        if (place := ("basis", name, self.call)) not in self.for_call:
            self.for_call[place] = Basis(self.call, name)
        width = self.call.transport_weights(with_scales=True).W_V.shape[1]
        self.facts.update({Fact("basis", name), Fact("width", str(width), self.layer)})
        return self.for_call[place]

    def show_tokens(self, per_row: dict[str, Tensor]) -> None:
        """For the keys that are a mean or a maximum over rows: each row's own value, `[batch, ..., query]`."""
        if self.takes_tokens is not None:
            self.takes_tokens(self, per_row)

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
        return replace(
            self, call=call, sweep=sweep, rows=weighting.mask(_CPU), _weighting=weighting, _max_rows=max_rows
        )

    def _weigh(self, queries: Selection | None, skips_rows: bool, max_rows: int | None) -> Weighting:
        tokens = self.call.tokens
        if queries is not None:
            self.facts.update(Fact(*lookup) for lookup in misjudged_rows(queries.choose(tokens).lookups))
        rows = self.rows if queries is None else self.rows & self.choose(queries, tokens)[:, tokens.past :]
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

    @property
    def new_key_count(self) -> Float[Tensor, "inputs"]:
        """It adds up to each input's number of keys. Cross-attention sees the same ones at every decoding step."""
        tokens, are_new = self.call.key_tokens, self.call.source_tokens is None or not self.call.tokens.past
        counted = tokens.counted if tokens.past else tokens.real
        return self.per_input(("new keys", tokens), lambda: counted.sum(-1) * are_new)

    @property
    def is_first(self) -> Float[Tensor, "batch key"]:
        """1 at each input's first token, if the call holds that key."""
        call = self.call
        name = "is first", call.key_tokens, call.first_key_slot, call.attention.dtype
        return self.once(
            name, lambda: upload(call.key_positions == 0, call.v.device).to(call.attention.dtype)
        )

    def total(self, per_row: Float[Tensor, "batch *middle query"]) -> Float[Tensor, "inputs *middle"]:
        """The float64 sum over the chosen rows. Under a sample, each input is followed by its replicates."""
        return self.weighting.total(per_row)

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Something that the layers of a forward call share, if they are on one device."""
        if (key := (name, self.call.v.device)) not in self.for_forward:
            self.for_forward[key] = make()
        return self.for_forward[key]

    def per_input(self, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """A `[batch, ...]` table from the CPU, laid out as `total`'s results. It is made once for a forward call."""
        device, sets = self.row_count.device, self.weighting.sets
        return self.once((name, sets), lambda: upload(make().double().repeat_interleave(sets, 0), device))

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

    @property
    def scales(self) -> Scales:
        call = self.call
        if (place := ("scales", call)) not in self.for_call:
            by_key = None
            if (own := call.value_scale) is not None:
                by_key = self.with_earlier_keys("value scales", lambda: newest_scales(call, own.shape[1]))
            self.for_call[place] = Scales(real_gate(call), by_key)
        return self.for_call[place]

    def sample_edges(
        self,
        weigh: Weigh,
        strata: int = 128,
        draws: int = 4,
        seed: int = 0,
        sets: int = 1,
        underflows: bool = False,
    ) -> EdgeSample:
        """For sums under a vector gate, as `EdgeSample`.

        A decoding step is a stratum of its own, and so is a row that has a weight of its own.
        """
        self.facts.add(SAMPLED_EDGES)
        strata = self.rows.shape[1] if self.call.tokens.by_step else max(strata, self._max_rows or 0)
        return EdgeSample(self.sweep, self.rows, self.row_seeds(seed), strata, draws, weigh, sets, underflows)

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
