"""Each batch's sums as its tokens come, and the totals that it joins once no more can."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor, nn

from headwalk.record import Tokens
from headwalk.results.examples import Examples
from headwalk.run.accumulator import Totals, check_keys, input_facts
from headwalk.run.examples import BatchExamples, BestTokens
from headwalk.run.finishing import layer_values
from headwalk.stats import Statistic
from headwalk.stats.measurement import LATEST, SAMPLED_EDGES, SAMPLED_ROWS, Fact
from headwalk.stats.sampling import Repeats
from headwalk.stats.sums import Sums, add_sums
from headwalk.tap.cache_history import History


@dataclass(eq=False)
class BatchSums:
    """Inputs whose totals may still grow, for as long as their cache lives."""

    stack: nn.Module
    numbers: Int[Tensor, "batch"]
    lengths: Int[Tensor, "batch"]
    history: weakref.ref
    # False where another stack's batch holds the same inputs, as an encoder's does a decoder's.
    holds_inputs: bool
    slots: int = 0
    sums: dict[tuple[int, int], Sums] = field(default_factory=dict)
    heads: dict[int, int] = field(default_factory=dict)
    facts: set[Fact] = field(default_factory=set)
    # For each input, how many before it drew the same sample.
    repeats: list[int] | None = None
    # For examples: each layer's queries and keys, and by layer and key the best tokens so far.
    tokens: dict[int, tuple[Tokens, Tokens]] = field(default_factory=dict)
    best: dict[tuple[int, str], BestTokens] = field(default_factory=dict)


def _new_examples(now: Examples, before: Examples) -> Examples:
    """Without the entries that `before` has. A later batch's inputs have other numbers."""
    rankings = dict(now.rankings)
    for place in rankings.keys() & before.rankings.keys():
        entries, earlier = rankings[place].entries.copy(), before.rankings[place].entries
        entries[np.isin(entries[..., 1], earlier[np.isfinite(earlier[..., 0]), 1]), 0] = -np.inf
        rankings[place] = rankings[place]._replace(entries=entries)
    return Examples(now.size, rankings)


class Books:
    """A `Meter`'s totals, and the batches that are still open because their cache lives.

    The meter gives each finished call to `extend`. A prompt's batch then goes to `keep_open` if decoding may continue
    it, and otherwise to `add`. What an open batch needs is kept in its cache's `History`, under this object.
    """

    def __init__(
        self, stats: Sequence[Statistic], per_input: bool, may_sample: bool, examples: int | None
    ) -> None:
        self._stats, self._per_input = stats, per_input
        self._may_sample, self._examples = may_sample, examples
        # Under `attach`, several threads may run the model at once.
        self.lock = threading.RLock()
        self.follow(Totals())

    def follow(self, earlier: Totals) -> None:
        self._totals, self._open, self._repeats = (
            Totals(examples=earlier.examples),
            list[BatchSums](),
            Repeats(),
        )
        self._taken_examples = earlier.examples

    def take(self) -> Totals:
        """Close every batch, and start the totals afresh."""
        before = self._taken_examples
        self.close()
        totals = self._totals
        # The best examples so far stay, so that only those that beat them are spelled out.
        self._totals, self._taken_examples = Totals(examples=totals.examples), totals.examples
        if totals.examples is None or before is None:
            return totals
        return replace(totals, examples=_new_examples(totals.examples, before))

    def extend(
        self,
        batch: BatchSums,
        tokens: Tokens,
        sums: dict[tuple[int, int], Sums],
        facts: set[Fact],
        best: dict[tuple[int, str], BestTokens],
    ) -> None:
        """Add one forward call to its batch."""
        sums = {at: add_sums(batch.sums[at], new) if at in batch.sums else new for at, new in sums.items()}
        lengths = batch.lengths + tokens.counted.sum(-1)
        facts = {fact for fact in batch.facts if not fact.kind.startswith(LATEST)} | facts
        if batch.holds_inputs:
            facts |= input_facts(tokens)
        for at, new in best.items():
            batch.best[at] = batch.best[at].then(new, self._examples or 0) if at in batch.best else new
        batch.sums, batch.lengths, batch.slots, batch.facts = sums, lengths, tokens.slots, facts
        if (
            batch.repeats is None
            and tokens.content_hash is not None
            and facts & {SAMPLED_ROWS, SAMPLED_EDGES}
        ):
            batch.repeats = self._repeats.count(batch.stack, tokens.content_hash)

    def add(self, batch: BatchSums) -> None:
        self._totals = self._with(self._totals, batch)

    def keep_open(self, batch: BatchSums, history: History) -> None:
        names = {(type(stat), stat.prefix) for stat in self._stats}
        are_built_in = all(stat._is_streamed for stat in self._stats)
        may_clash = not are_built_in or len(names) < len(self._stats) or any(prefix for _, prefix in names)
        if may_clash and not self._totals.tallies and not self._open:
            self._with(self._totals, batch)  # A clash of keys should fail now, not at the report.
        history.state[self, "batch"] = batch
        self._open.append(batch)

    def batch_of(self, history: History) -> BatchSums:
        return history.state[self, "batch"]

    def is_open(self, history: History, slots: int) -> bool:
        """Whether a batch of so many slots is open for this cache."""
        batch = history.state.get((self, "batch"))
        return batch is not None and batch.slots == slots and batch in self._open

    def memory(self, history: History, layer: int) -> dict[Any, Any]:
        """For what a layer's statistics keep from one decoding step to the next."""
        return history.state.setdefault((self, layer), {})

    def close(self, finished_only: bool = False) -> None:
        """Add the open batches to the totals: all of them, or those whose cache is gone."""
        with self.lock:
            for batch in list(self._open):
                if (history := batch.history()) is None or not finished_only:
                    still_open = [other for other in self._open if other is not batch]
                    self._totals, self._open = self._with(self._totals, batch), still_open
                    if history is not None:
                        for key in [key for key in history.state if key[0] is self]:
                            del history.state[key]

    def totals(self) -> Totals:
        """With the open batches as they stand."""
        with self.lock:
            return reduce(self._with, self._open, self._totals)

    def _with(self, totals: Totals, batch: BatchSums) -> Totals:
        layers = layer_values(self._stats, batch.sums, batch.heads, self._may_sample, batch.repeats)
        for columns in {layers[layer].columns for layer in layers.keys() - totals.columns.keys()}:
            check_keys([column.key for column in columns])
        lengths = batch.lengths.tolist() if batch.holds_inputs else []
        totals = totals.plus(layers, lengths, batch.facts, batch.numbers if self._per_input else None)
        if not self._examples:
            return totals
        best = batch.best | {
            (layer, self._stats[index].prefix + key): BestTokens.of_keys(scores, self._examples)
            for (layer, index), sums in batch.sums.items()
            if self._stats[index]._is_streamed
            for key, scores in self._stats[index]._by_key(sums).items()
        }
        found = BatchExamples(batch.numbers, batch.lengths, batch.tokens, layers, best)
        return replace(totals, examples=found.added_to(totals.examples or Examples(self._examples)))
