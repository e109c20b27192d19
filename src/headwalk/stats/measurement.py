"""What a statistic is given for one call of one layer.

All the statistics share one pass over the layer's attention, the sweep. A `Measurement` holds the record, that sweep,
and whatever else they share. Each statistic gets it `through` the rows that this statistic adds up. So no statistic has
to know about padding, `queries=` or `max_rows`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor

from headwalk.engine.basis import Basis
from headwalk.engine.edge_sample import EdgeSample, Weigh
from headwalk.engine.reductions import RowSums, WalkProducts
from headwalk.engine.rewrites import only_keys
from headwalk.engine.scales import Scales, newest_scales, real_gate
from headwalk.engine.sweep import Sweep
from headwalk.engine.tiles import Tile
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import AttentionCall, upload
from headwalk.record.axes import end_to_end
from headwalk.record.facts import SAMPLED_EDGES, SAMPLED_ROWS, Fact
from headwalk.record.hashing import mix
from headwalk.record.key_sets import KeySet
from headwalk.record.stacks import stacked
from headwalk.select import Selection, keys_for_rows, misjudged_rows, sought
from headwalk.stats.earlier_keys import EarlierStatesError, KeyTable
from headwalk.stats.rows import RowChoice, Weighting, sampled_weights
from headwalk.transport.precision import float64_device, fp64

T = TypeVar("T")
_EVERY_ROW = RowChoice(None)


def _remembered(memo: dict[Hashable, Any], name: Hashable, make: Callable[[], T]) -> T:
    """The name must hold everything that the value depends on."""
    if name not in memo:
        memo[name] = make()
    return memo[name]


@dataclass(frozen=True, eq=False)
class AcrossLayers:
    """What the layers of one forward call share, if they have the same tokens."""

    input_numbers: Int[Tensor, "batch"]
    # What the report should say about how this call was measured.
    facts: set[Fact] = field(default_factory=set)
    # False for a call that adds rows to inputs which have some already, as a decoding step does.
    opens_inputs: bool = True
    memo: dict[Hashable, Any] = field(default_factory=dict)
    # A layer leaves its walk and its keys' slots here for the next one, which takes them away.
    walks: dict[Hashable, tuple[WalkProducts, Int[Tensor, "key"]]] = field(default_factory=dict)

    def of_stack(self, layers: int) -> "AcrossLayers":
        """Stacks of one size have tables of their own, with each input once for each layer."""
        return _remembered(
            self.memo,
            ("stack", layers),
            lambda: replace(self, input_numbers=self.input_numbers.repeat(layers), memo={}),
        )


@dataclass(frozen=True, eq=False)
class Measurement:
    """What `Statistic.plan_sums` is given: one layer's call, seen through the rows that the statistic adds up.

    Users are promised only `layer`, `query_positions`, `key_positions`, `row_sums` and `total`.
    """

    call: AttentionCall
    sweep: Sweep
    layer: int
    module: str
    # The rows that count at all, on the CPU.
    counted: Bool[Tensor, "batch new"]
    forward: AcrossLayers
    # The layer before, if it is measured too, and whether the layer after is.
    previous: int | None = None
    has_next: bool = False
    # By name, `[batch, key, ...]` tables that last for as long as the cache does. None if they are not being kept.
    earlier_keys: dict[str, KeyTable] | None = None
    choice: RowChoice = _EVERY_ROW
    # Set where examples are kept. A statistic puts each row's own value here, `[batch, ..., query]`, by key.
    row_scores: dict[str, Tensor] | None = None
    # Set where `call` is a stack of these. `layer` and `previous` are then the first's, and `has_next` the last's.
    stack: Sequence["Measurement"] = ()
    # Every view of the layer shares these two. The second has the reductions of `row_sums` that are yet to be filled.
    _memo: dict[Hashable, Any] = field(default_factory=dict)
    _waiting: list[RowSums] = field(default_factory=list)

    @classmethod
    def of_stack(cls, layers: Sequence["Measurement"]) -> "Measurement":
        first, call = layers[0], stacked([at.call for at in layers])
        return cls(
            call,
            Sweep(call.attention, first.sweep.backend),
            first.layer,
            first.module,
            call.tokens.counted,
            first.forward.of_stack(len(layers)),
            first.previous,
            layers[-1].has_next,
            stack=layers,
        )

    @property
    def each_layer(self) -> Sequence["Measurement"]:
        return self.stack or [self]

    @property
    def layer_of_each_input(self) -> Int[np.ndarray, "batch 1"]:
        return np.repeat([[at.layer] for at in self.each_layer], len(self.each_layer[0].counted), 0)

    def through(self, choice: RowChoice) -> "Measurement":
        """For these rows. Its call and sweep may hold just those, or a sample of them."""
        if choice.visits_all or self.call.attention.edges is not None:
            choice = RowChoice(choice.queries, visits_all=True)
        elif self.call.tokens.by_step:
            choice = RowChoice(choice.queries)
        if choice.queries is None and choice.max_rows is None:
            return self
        at = replace(self, choice=choice)
        only = at.weighting.only
        return at if only is None else at._of_part(only, lambda: only.call(self.call))

    def _of_part(self, name: Hashable, make: Callable[[], AttentionCall]) -> "Measurement":
        """For a part of the call, with a sweep that runs when this one does."""
        part = self.in_layer(name, make)
        return replace(self, call=part, sweep=self.in_layer(part, lambda: self.sweep.beside(part.attention)))

    def run_sweep(self) -> None:
        self.forward.facts.update(Fact("backend", name) for name in self.sweep.run())
        while self._waiting:
            # The function may refer to its `Measurement`, and that cycle would keep the layer's tensors alive.
            del self._waiting.pop().terms

    @property
    def query_positions(self) -> Int[Tensor, "batch query"]:
        call = self.call
        name = "query positions", call.tokens, self.weighting
        return self.once(name, lambda: upload(call.query_positions, call.v.device))

    @property
    def key_positions(self) -> Int[Tensor, "batch key"]:
        call = self.call
        name = "key positions", call.key_layout
        return self.once(name, lambda: upload(call.key_positions, call.v.device))

    @property
    def key_slots(self) -> Int[Tensor, "key"]:
        """On the CPU. Layers with the same keys get the same tensor."""
        return self.once(("key slots", self.call.key_layout), lambda: self.call.key_slots)

    def row_sums(
        self,
        function: Callable[[Tile], Tensor],
        *,
        shape: tuple[int, ...] | None = None,
        additive: bool = False,
    ) -> Callable[[], Float[Tensor, "batch *shape query"]]:
        """Have the sweep call `function` on each tile. Call the result afterwards, for all the rows' values.

        `function` gives `[batch, *shape, row]`, and `shape` defaults to the number of heads. On a sparse layer a tile
        holds separate edges, whose values are added up. That needs `additive`: each value is a sum over the row's keys.
        """
        attention = self.call.attention
        if attention.edges is not None and not additive:
            raise NotApplicableError(
                "it is sparse, so its tiles hold separate edges and not whole rows. If the function given to row_sums "
                "is a sum over keys, pass additive=True; otherwise write update, and read connection.pattern()"
            )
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
        self._waiting.append(reduction)

        def read() -> Tensor:
            if reduction in self._waiting:
                raise InputError(
                    "The sweep has not run yet. Read row_sums' result inside the function that plan_sums returns."
                )
            return reduction.sums.movedim(1, -1)

        return read

    def total(self, per_row: Float[Tensor, "batch *middle query"]) -> Float[Tensor, "inputs *middle"]:
        """The float64 sum over the chosen rows. Under a sample, each input is followed by its replicates."""
        weighting, shape = self.weighting, per_row.shape
        device = float64_device(per_row.device)
        # Padding may hold NaN, which a zero weight would not cancel.
        if not weighting.has_every_row:
            mask = self._uploaded("mask", per_row.device, lambda: self.rows)
            per_row = per_row.where(mask.view(shape[0], *[1] * (len(shape) - 2), -1), 0)
        if weighting.sets == 1:
            return per_row.to(device).sum(-1, dtype=torch.float64)
        table = per_row.to(device).double().reshape(shape[0], -1, shape[-1])
        weights = self._uploaded("double", device, lambda: weighting.weights)
        return (weights @ table.mT).reshape(-1, *shape[1:-1])

    # The rows and keys.

    @cached_property
    def weighting(self) -> Weighting:
        return _remembered(self.forward.memo, self.choice, self._weigh)

    def _weigh(self) -> Weighting:
        rows, tokens = self.counted, self.call.tokens
        queries, max_rows, visits_all = self.choice
        if queries is not None:
            slots, lookups = queries.choose(self.each_layer[0].call.tokens)
            self.note(*lookups, *misjudged_rows(lookups))
            rows = rows & self._in_each_layer(slots[:, tokens.past :])
        most = int(rows.sum(-1).max())
        if max_rows is not None and most > max_rows:
            self.note(SAMPLED_ROWS)
            return Weighting.of_only(sampled_weights(rows, max_rows, self.row_seeds()))
        # A large part of the rows is cheaper to take from the sweep that the other statistics share.
        if queries is not None and not visits_all and 2 * most <= rows.shape[1]:
            return Weighting.of_only(rows[:, None].double())
        return Weighting(rows[:, None].double())

    def _in_each_layer(self, table: Tensor) -> Tensor:
        return end_to_end([table] * len(self.each_layer))

    @property
    def rows(self) -> Bool[Tensor, "batch query"]:
        """Those that count, on the CPU."""
        return self.weighting.mask

    @property
    def row_mask(self) -> Bool[Tensor, "batch query"]:
        """The same on the layer's device."""
        return self._uploaded("mask", self.call.v.device, lambda: self.rows)

    @property
    def row_weights(self) -> Float[Tensor, "batch set query"]:
        return self._uploaded("single", self.call.v.device, self.weighting.weights.float)

    @cached_property
    def row_count(self) -> Float[Tensor, "inputs"]:
        device = float64_device(self.call.v.device)
        return self._uploaded("count", device, lambda: self.weighting.weights.sum(-1).flatten())

    def _uploaded(self, name: str, device: torch.device, make: Callable[[], Tensor]) -> Tensor:
        """A table that depends only on the rows."""
        return _remembered(self.forward.memo, (name, device, self.weighting), lambda: upload(make(), device))

    @property
    def new_keys(self) -> Bool[Tensor, "batch slot"]:
        """The keys' tokens that no earlier call of these inputs has counted. On the CPU."""
        tokens, opens = self.call.key_tokens, self.forward.opens_inputs
        # Cross-attention sees the same ones at every decoding step.
        if self.call.source_tokens is not None or not tokens.past:
            return tokens.real & opens
        return torch.cat([tokens.real[:, : tokens.past] & opens, tokens.counted], 1)

    @property
    def new_key_count(self) -> Float[Tensor, "inputs"]:
        """It adds up to each input's number of keys."""
        return self.per_input(("new keys", self.call.key_tokens), lambda: self.new_keys.sum(-1))

    @property
    def is_first(self) -> Float[Tensor, "batch key"]:
        """1 at each input's first token, if the call holds that key."""
        call = self.call
        name = "is first", call.key_layout, call.attention.dtype
        return self.once(
            name, lambda: upload(call.key_positions == 0, call.v.device).to(call.attention.dtype)
        )

    def by_slot(self, per_key: Float[Tensor, "*lead key"]) -> Float[Tensor, "*lead slot"]:
        """Put keys back at their own slots, which differ once the cache has dropped some."""
        return self.call.by_slot(fp64(per_key))

    def choose_keys(self, selection: Selection, label: str | None = None) -> Bool[Tensor, "batch slot"]:
        """With a `label`, the selection as a whole must choose something before the run ends."""
        slots, lookups = selection.choose(self.each_layer[0].call.key_tokens)
        self.note(*lookups)
        if label is not None:
            self.note(*sought(label, slots))
        return self._in_each_layer(slots)

    def key_set(self, keys: Selection) -> KeySet:
        """What `keys=` chooses for each row. It must choose something before the run ends."""
        self.choose_keys(keys.in_any_zone, f"keys={keys}")
        return keys_for_rows(keys, self.call, self.choose_keys)

    def of_keys(self, keys: Selection | None) -> "Measurement":
        """With the edges to all other keys left out, and the rest as they were."""
        if keys is None:
            return self
        name = "keys", keys, self.sweep
        return self._of_part(name, lambda: only_keys(self.call, self.key_set(keys), self.layer))

    # Work that is shared with other layers, statistics and decoding steps.

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Something that the layers of a forward call share, if they are on one device."""
        return _remembered(self.forward.memo, (name, self.call.v.device), make)

    def in_layer(self, name: Hashable, make: Callable[[], T]) -> T:
        """Something that the statistics of this layer share."""
        return _remembered(self._memo, name, make)

    def per_input(self, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """A `[batch, ...]` table from the CPU, laid out as `total`'s results. It is made once for a forward call."""
        sets = self.weighting.sets
        return self.once(
            (name, sets), lambda: upload(make().double().repeat_interleave(sets, 0), self.row_count.device)
        )

    def with_earlier_keys(
        self, name: str, make_new: Callable[[], Tensor], make_all: Callable[[], Tensor] | None = None
    ) -> Tensor:
        """A per-token tensor for all of the call's keys, from this call's part and those of earlier calls.

        `make_all` serves where those were not kept, for a tensor that follows from the cached values.
        """

        def make() -> Tensor:
            new, layers = make_new(), self.each_layer
            cached = self.call.v.shape[2] - new.shape[1]
            if cached <= 0:
                whole = new if self.each_layer[0].earlier_keys is None else new.clone()
            elif (earlier := self._earlier_keys(name, cached)) is not None:
                whole = torch.cat([earlier, new], 1)
            elif make_all is not None:
                whole = make_all()
            else:
                raise EarlierStatesError
            if layers[0].earlier_keys is not None and self.call.unknown_keys is None:
                for at, part in zip(layers, whole.chunk(len(layers)), strict=True):
                    assert at.earlier_keys is not None
                    at.earlier_keys[name] = KeyTable(part, self.key_slots)
            return whole

        return self.in_layer(("all keys", name), make)

    def _earlier_keys(self, name: str, count: int) -> Tensor | None:
        tables = [(at.earlier_keys or {}).get(name) for at in self.each_layer]
        if self.call.unknown_keys is not None or None in tables:
            return None
        slots = self.key_slots[:count]
        parts = [table.at(slots) for table in tables if table is not None]
        return None if any(part is None for part in parts) else end_to_end(parts)

    # For statistics of transports.

    def basis(self, name: str) -> Basis:
        """Ask for it before `of_keys`, since a norm after the sublayer sees all the keys."""

        def make() -> Basis:
            basis = Basis(self.call, name)
            width = str(self.call.each_weights()[0].W_V.shape[1])
            self.note(Fact("basis", name), *(Fact("width", width, at.layer) for at in self.each_layer))
            return basis

        return self.in_layer(("basis", name, self.call), make)

    @property
    def scales(self) -> Scales:
        call = self.call

        def make() -> Scales:
            by_key = None
            if call.value_scale is not None:
                newest = call.value_scale.shape[1]
                by_key = self.with_earlier_keys("scales", lambda: newest_scales(call, newest))
            return Scales(real_gate(call), by_key)

        return self.in_layer(("scales", call), make)

    def row_seeds(self, *labels: int | np.ndarray) -> UInt64[np.ndarray, "batch query"]:
        """One for each row, whichever batch its input is in."""
        inputs = self.call.tokens.content_hash
        if inputs is None:
            inputs = self.forward.input_numbers.numpy()
        return mix(*labels, inputs[:, None], self.call.query_positions.numpy())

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
        strata = self.rows.shape[1] if self.call.tokens.by_step else max(strata, self.choice.max_rows or 0)
        seeds = self.row_seeds(seed, self.layer)
        return EdgeSample(self.sweep, self.rows, seeds, strata, draws, weigh, sets, underflows)

    # For the report.

    def note(self, *facts: Fact) -> None:
        self.forward.facts.update(facts)

    def show_tokens(self, per_row: dict[str, Tensor]) -> None:
        """For the keys that are a mean or a maximum over rows: each row's own value, `[batch, ..., query]`."""
        if self.row_scores is not None:
            self.row_scores.update(per_row)


def described(value: object) -> str:
    """For a message about what a user's function returned."""
    return f"of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
