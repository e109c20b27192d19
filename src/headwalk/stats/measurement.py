"""What a statistic is given for one call of one layer.

All the statistics share one pass over the layer's attention, the sweep. A `LayerCall` holds the record, that sweep,
and whatever else they share. Each statistic gets a `Measurement`, which is a view of it through the rows that this
statistic adds up. So no statistic has to know about padding, `queries=` or `max_rows`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.basis import Basis
from headwalk.engine.edge_sample import EdgeSample, Weigh
from headwalk.engine.reductions import RowSums, WalkProducts
from headwalk.engine.rewrites import only_keys
from headwalk.engine.scales import Scales, newest_scales, real_gate
from headwalk.engine.sweep import Sweep
from headwalk.engine.tiles import Tile
from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.record.facts import SAMPLED_EDGES, SAMPLED_ROWS, Fact
from headwalk.record.hashing import mix
from headwalk.select import Selection, misjudged_rows, sought
from headwalk.stats.rows import RowChoice, Weighting, sampled_weights
from headwalk.transport.precision import fp64

T = TypeVar("T")
_CPU = torch.device("cpu")


class Memo:
    """Values that are made once and then shared. A key holds everything that its value depends on."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = make()
        return self._values[key]


@dataclass(frozen=True, eq=False)
class AcrossLayers:
    """What the layers of one forward call share, if they have the same tokens."""

    input_numbers: Int[Tensor, "batch"]
    # What the report should say about how this call was measured.
    facts: set[Fact] = field(default_factory=set)
    memo: Memo = field(default_factory=Memo)
    # A layer leaves its walk here for the next one, which takes it away.
    walks: dict[Hashable, WalkProducts] = field(default_factory=dict)

    def choose(
        self, selection: Selection, tokens: Tokens, label: str | None = None
    ) -> Bool[Tensor, "batch slot"]:
        """With a `label`, the selection as a whole must choose something before the run ends."""
        slots, lookups = selection.choose(tokens)
        if label is not None:
            lookups = lookups | sought(label, slots)
        self.facts.update(lookups)
        return slots


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One call of one layer, with all that its statistics share."""

    call: AttentionCall
    sweep: Sweep
    number: int
    module: str
    # The rows that count at all, on the CPU.
    rows: Bool[Tensor, "batch query"]
    forward: AcrossLayers
    # The layer before, if it is measured too, and whether the layer after is.
    previous: int | None = None
    has_next: bool = False
    # By name, `[batch, key, ...]` tables that last for as long as the cache does. None if they are not being kept.
    earlier_keys: dict[str, Tensor] | None = None
    memo: Memo = field(default_factory=Memo)
    # The reductions of `Measurement.row_sums` that the sweep has yet to fill.
    waiting: list[RowSums] = field(default_factory=list)

    def through(self, choice: RowChoice) -> "Measurement":
        """For these rows. Its call and sweep may hold just those, or a sample of them."""
        if choice.visits_all or self.call.attention.edges is not None:
            choice = RowChoice(choice.queries, visits_all=True)
        elif self.call.tokens.by_step:
            choice = RowChoice(choice.queries)
        if choice.queries is None and choice.max_rows is None:
            # However they were asked for, these are the same rows.
            choice = RowChoice(None)
        weighting = self.forward.memo.get(choice, lambda: self._weigh(choice))
        only = weighting.only
        if only is None:
            return Measurement(self, self.call, self.sweep, weighting, choice.max_rows)
        call, sweep = self.memo.get(weighting, lambda: _beside(self.sweep, only.call(self.call)))
        return Measurement(self, call, sweep, weighting, choice.max_rows)

    def _weigh(self, choice: RowChoice) -> Weighting:
        rows, tokens = self.rows, self.call.tokens
        if choice.queries is not None:
            self.forward.facts.update(misjudged_rows(choice.queries.choose(tokens).lookups))
            rows = rows & self.forward.choose(choice.queries, tokens)[:, tokens.past :]
        most = int(rows.sum(-1).max())
        if choice.max_rows is not None and most > choice.max_rows:
            self.forward.facts.add(SAMPLED_ROWS)
            return Weighting.of_only(sampled_weights(rows, choice.max_rows, self.seeds(self.call)))
        # A large part of the rows is cheaper to take from the sweep that the other statistics share.
        if choice.queries is not None and not choice.visits_all and 2 * most <= rows.shape[1]:
            return Weighting.of_only(rows[:, None].double())
        return Weighting(rows[:, None].double())

    def seeds(self, call: AttentionCall, *labels: int) -> UInt64[np.ndarray, "batch query"]:
        """One for each of `call`'s rows, whichever batch its input is in."""
        inputs = call.tokens.content_hash
        if inputs is None:
            inputs = self.forward.input_numbers.numpy()
        return mix(*labels, inputs[:, None], call.query_positions.numpy())

    def run_sweep(self) -> None:
        self.forward.facts.update(Fact("backend", name) for name in self.sweep.run())
        while self.waiting:
            # The function may refer to its `Measurement`, and that cycle would keep the layer's tensors alive.
            del self.waiting.pop().terms


def _beside(sweep: Sweep, part: AttentionCall) -> tuple[AttentionCall, Sweep]:
    """A part of a call, and a sweep over it that runs when the whole call's does."""
    return part, sweep.beside(part.attention)


@dataclass(frozen=True, eq=False)
class Measurement:
    """What `Statistic.plan_sums` is given: one layer's call, seen through the rows that the statistic adds up.

    Users are promised only `layer`, `query_positions`, `key_positions`, `row_sums` and `total`.
    """

    shared: LayerCall
    call: AttentionCall
    sweep: Sweep
    weighting: Weighting
    max_rows: int | None
    # Set where examples are kept. A statistic puts each row's own value here, `[batch, ..., query]`, by key.
    row_scores: dict[str, Tensor] | None = None

    @property
    def layer(self) -> int:
        return self.shared.number

    @property
    def query_positions(self) -> Int[Tensor, "batch query"]:
        call = self.call
        name = "query positions", call.tokens, self.weighting
        return self.once(name, lambda: upload(call.query_positions, call.v.device))

    @property
    def key_positions(self) -> Int[Tensor, "batch key"]:
        call = self.call
        name = "key positions", call.key_tokens, call.first_key_slot
        return self.once(name, lambda: upload(call.key_positions, call.v.device))

    def row_sums(
        self, function: Callable[[Tile], Tensor], *, shape: tuple[int, ...] | None = None
    ) -> Callable[[], Float[Tensor, "batch *shape query"]]:
        """Have the sweep call `function` on each tile. Call the result afterwards, for all the rows' values.

        `function` gives `[batch, *shape, row]`, and `shape` defaults to the number of heads. On a sparse layer a tile
        holds separate edges, whose values are added up, so each value must be a sum over the row's keys.
        """
        attention, waiting = self.call.attention, self.shared.waiting
        middle = (attention.shape[1],) if shape is None else tuple(shape)

        def terms(tile: Tile) -> Tensor:
            part = function(tile)
            batch, _, rows, _ = tile.pattern.shape
            if not isinstance(part, Tensor) or part.shape != (batch, *middle, rows):
                raise InputError(
                    f"The function given to row_sums must return a tensor of shape {[batch, *middle, rows]} for this "
                    f"tile, which is [batch, *shape, row], not {described(part)}."
                )
            return part.movedim(-1, 1)

        reduction = self.sweep.add(RowSums(attention, terms, *middle))
        waiting.append(reduction)

        def read() -> Tensor:
            if reduction in waiting:
                raise InputError(
                    "The sweep has not run yet. Read row_sums' result inside the function that plan_sums returns."
                )
            return reduction.sums.movedim(1, -1)

        return read

    def total(self, per_row: Float[Tensor, "batch *middle query"]) -> Float[Tensor, "inputs *middle"]:
        """The float64 sum over the chosen rows. Under a sample, each input is followed by its replicates."""
        return self.weighting.total(per_row)

    # The rows and keys.

    @property
    def rows(self) -> Bool[Tensor, "batch query"]:
        """Those that count, on the CPU."""
        return self.weighting.mask(_CPU)

    @property
    def row_mask(self) -> Bool[Tensor, "batch query"]:
        """The same on the layer's device."""
        return self.weighting.mask(self.call.v.device)

    @property
    def row_count(self) -> Float[Tensor, "inputs"]:
        return self.weighting.count(self.call.v.device)

    @property
    def new_key_count(self) -> Float[Tensor, "inputs"]:
        """It adds up to each input's number of keys. Cross-attention sees the same ones at every decoding step."""
        tokens = self.call.key_tokens
        are_new = self.call.source_tokens is None or not self.call.tokens.past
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

    def by_slot(self, per_key: Float[Tensor, "*lead key"]) -> Float[Tensor, "*lead slot"]:
        """Put keys back at their own slots, which differ once a sliding cache has dropped some."""
        first = self.call.first_key_slot
        return pad(fp64(per_key), (first, 0)) if first else fp64(per_key)

    def choose_keys(self, selection: Selection, label: str | None = None) -> Bool[Tensor, "batch slot"]:
        return self.shared.forward.choose(selection, self.call.key_tokens, label)

    def of_keys(self, keys: Selection | None) -> "Measurement":
        """With the edges to all other keys left out, and the rest as they were."""
        if keys is None:
            return self

        def make() -> tuple[AttentionCall, Sweep]:
            chosen = self.choose_keys(keys, f"keys={keys}")[:, self.call.first_key_slot :]
            return _beside(self.sweep, only_keys(self.call, chosen, self.layer))

        call, sweep = self.shared.memo.get(("keys", keys, self.sweep), make)
        return replace(self, call=call, sweep=sweep)

    # Work that is shared with other layers, statistics and decoding steps.

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Something that the layers of a forward call share, if they are on one device."""
        return self.shared.forward.memo.get((name, self.call.v.device), make)

    def per_input(self, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """A `[batch, ...]` table from the CPU, laid out as `total`'s results. It is made once for a forward call."""
        sets = self.weighting.sets
        return self.once(
            (name, sets), lambda: upload(make().double().repeat_interleave(sets, 0), self.row_count.device)
        )

    def with_earlier_keys(self, name: str, make_new: Callable[[], Tensor]) -> Tensor:
        """A per-token tensor for all of the call's keys, from this call's part and those of earlier calls."""

        def make() -> Tensor:
            new, kept = make_new(), self.shared.earlier_keys
            cached = self.call.v.shape[2] - new.shape[1]
            if cached <= 0:
                if kept is not None:
                    kept[name] = new.clone()
                return new
            if kept is None or name not in kept:
                raise UnsupportedModelError(
                    "This call continues a cache, but the earlier tokens' states were not kept. Run the "
                    "prompt inside the same hw.watch block, with use_cache=True."
                )
            kept[name] = torch.cat([kept[name][:, -cached:], new], 1)
            return kept[name]

        return self.shared.memo.get(("all keys", name), make)

    # For statistics of transports.

    def basis(self, name: str) -> Basis:
        """Ask for it before `of_keys`, since a norm after the sublayer sees all the keys."""

        def make() -> Basis:
            basis = Basis(self.call, name)
            width = self.call.transport_weights(with_scales=True).W_V.shape[1]
            self.note(Fact("basis", name), Fact("width", str(width), self.layer))
            return basis

        return self.shared.memo.get(("basis", name, self.call), make)

    @property
    def scales(self) -> Scales:
        call = self.call

        def make() -> Scales:
            if call.value_scale is None:
                return Scales(real_gate(call))
            newest = call.value_scale.shape[1]
            return Scales(
                real_gate(call), self.with_earlier_keys("scales", lambda: newest_scales(call, newest))
            )

        return self.shared.memo.get(("scales", call), make)

    def row_seeds(self, seed: int) -> UInt64[np.ndarray, "batch query"]:
        return self.shared.seeds(self.call, seed, self.layer)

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
        self.note(SAMPLED_EDGES)
        strata = self.rows.shape[1] if self.call.tokens.by_step else max(strata, self.max_rows or 0)
        return EdgeSample(self.sweep, self.rows, self.row_seeds(seed), strata, draws, weigh, sets, underflows)

    # For the report.

    def note(self, *facts: Fact) -> None:
        self.shared.forward.facts.update(facts)

    def show_tokens(self, per_row: dict[str, Tensor]) -> None:
        """For the keys that are a mean or a maximum over rows: each row's own value, `[batch, ..., query]`."""
        if self.row_scores is not None:
            self.row_scores.update(per_row)


def described(value: object) -> str:
    """For a message about what a user's function returned."""
    return f"of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
