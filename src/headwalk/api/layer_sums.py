"""From layers' records to each statistic's sums.

`measure_layers` lets every statistic plan, runs their one sweep, and collects the sums. It keeps nothing and does not
wait for the device. What happens to the sums afterwards is the `Meter`'s business.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, UInt64
from torch import Tensor

from headwalk.engine.sweep import Backend
from headwalk.errors import NotApplicableError
from headwalk.record import Tokens, upload
from headwalk.record.facts import LEFT_OUT, Fact
from headwalk.stats import Statistic
from headwalk.stats.earlier_keys import EarlierStatesError
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import Sums, add_sums


@dataclass(frozen=True, eq=False)
class Options:
    """What is to be measured and kept. These are the arguments of `watch`."""

    stats: list[Statistic]
    backend: Backend
    per_input: bool = False
    max_rows: int | None = None
    examples: int | None = None


class BestTokens(NamedTuple):
    """Each input's highest-scoring tokens so far. There are at most `size` ranks."""

    scores: Float[Tensor, "batch *cell rank"]
    slots: Int[Tensor, "batch *cell rank"]
    size: int

    @classmethod
    def among(cls, scores: Tensor, slots: Tensor, size: int) -> "BestTokens":
        scores = scores.nan_to_num(-torch.inf, neginf=-torch.inf)
        scores, order = scores.sort(dim=-1, descending=True, stable=True)
        slots = slots.expand_as(order).gather(-1, order[..., :size])
        return cls(scores[..., :size].clone(), slots, size)

    @classmethod
    def of_rows(cls, at: Measurement, scores: Float[Tensor, "batch *cell query"], size: int) -> "BestTokens":
        tokens = at.call.tokens
        shape = (len(scores), *[1] * (scores.ndim - 2), -1)
        every = torch.arange(tokens.past, tokens.slots, device="cpu").expand(tokens.size, -1)
        slots = at.once(("slots", at.weighting), lambda: upload(at.call.of_queries(every), scores.device))
        return cls.among(scores.where(at.row_mask.view(shape), -torch.inf), slots.view(shape), size)

    @classmethod
    def of_keys(cls, scores: Float[Tensor, "batch *cell slot"], size: int) -> "BestTokens":
        slots = torch.arange(scores.shape[-1], device=scores.device)
        return cls.among(scores.where(scores > 0, -torch.inf), slots, size)

    def chunk(self, count: int) -> list["BestTokens"]:
        parts = zip(self.scores.chunk(count), self.slots.chunk(count), strict=True)
        return [BestTokens(scores, slots, self.size) for scores, slots in parts]

    def then(self, later: "BestTokens") -> "BestTokens":
        scores = torch.cat([self.scores, later.scores], -1)
        return self.among(scores, torch.cat([self.slots, later.slots], -1), self.size)


@dataclass(frozen=True, eq=False)
class LayerSums:
    """What one layer has given for some inputs. A statistic goes by its place in `Options.stats`."""

    heads: int
    sums: dict[int, Sums] = field(default_factory=dict)
    # Why a statistic does not apply.
    skipped: dict[int, str] = field(default_factory=dict)
    # Only for examples: the queries' tokens and the keys', and by key the best tokens so far.
    tokens: tuple[Tokens, Tokens] | None = None
    best: dict[str, BestTokens] = field(default_factory=dict)

    def then(self, later: "LayerSums") -> "LayerSums":
        """With those of later decoding steps."""
        sums = {index: add_sums(self.sums.get(index, {}), new) for index, new in later.sums.items()}
        best = {key: self.best[key].then(new) for key, new in later.best.items() if key in self.best}
        return replace(later, sums=sums, best=self.best | later.best | best)

    def of_rows(self, take: Callable[[Tensor], Tensor], tokens: Callable[[Tokens], Tokens]) -> "LayerSums":
        return replace(
            self,
            sums={
                index: {name: take(part) for name, part in own.items()} for index, own in self.sums.items()
            },
            tokens=None if self.tokens is None else (tokens(self.tokens[0]), tokens(self.tokens[1])),
            best={
                key: BestTokens(take(own.scores), take(own.slots), own.size) for key, own in self.best.items()
            },
        )


@dataclass(frozen=True, eq=False)
class BatchSums:
    """What one forward call has given for some inputs; or a prompt and its decoding steps so far."""

    numbers: Int[Tensor, "batch"]
    # How many of each input's tokens have counted, and how many slots the cache has for them.
    lengths: Int[Tensor, "batch"]
    slots: int
    # Of each prompt's token ids, where it has any.
    hashes: UInt64[np.ndarray, "batch"] | None
    # False where another stack's batch holds the same inputs, as an encoder's does a decoder's.
    holds_inputs: bool
    layers: dict[int, LayerSums] = field(default_factory=dict)
    facts: set[Fact] = field(default_factory=set)
    # For each input, how many before it drew the same sample.
    repeats: list[int] | None = None
    is_continued: bool = False
    # How many rows in a run come from one prompt, as with `num_return_sequences`.
    siblings: int = 1

    def then(self, later: "BatchSums") -> "BatchSums":
        """With a later decoding step, in which some layers may not have run."""
        layers = self.layers | {
            number: self.layers[number].then(new) if number in self.layers else new
            for number, new in later.layers.items()
        }
        return replace(
            self,
            lengths=self.lengths + later.lengths,
            slots=later.slots,
            layers=layers,
            facts=self.facts | later.facts,
            is_continued=True,
        )

    def of_rows(self, rows: Int[Tensor, "chosen"]) -> "BatchSums":
        rows_on, tokens = cache(partial(upload, rows)), cache(partial(Tokens.of_rows, rows=rows))

        def take(table: Tensor) -> Tensor:
            return table.index_select(0, rows_on(table.device))

        return replace(
            self,
            numbers=self.numbers[rows],
            lengths=self.lengths[rows],
            hashes=None if self.hashes is None else self.hashes[rows.numpy()],
            layers={number: own.of_rows(take, tokens) for number, own in self.layers.items()},
            repeats=None if self.repeats is None else [self.repeats[row] for row in rows.tolist()],
        )


def measure_layers(
    options: Options, layers: Sequence[Measurement], skipped: Container[tuple[int, int]] = ()
) -> tuple[list[LayerSums], list[Tensor]]:
    """Each layer's sums, and the tables that hold them all. The layers must be able to share a stack.

    `skipped` holds the layers and places of statistics that are not to be tried again.
    """
    call = layers[0].call
    tokens = (call.tokens, call.key_tokens) if options.examples else None
    results = [LayerSums(call.attention.shape[1], tokens=tokens) for _ in layers]
    wanted = [[i for i in range(len(options.stats)) if (at.layer, i) not in skipped] for at in layers]
    together = []
    # The Triton kernels take one layer at a time.
    if len(layers) > 1 and options.backend.choice != "triton":
        together = [
            i for i in wanted[0] if all(i in own for own in wanted) and options.stats[i]._stacks(call)
        ]

    tables = _measure(options, together, Measurement.of_stack(layers), results) if together else []
    for at, own, result in zip(layers, wanted, results, strict=True):
        if apart := [index for index in own if index not in together]:
            tables += _measure(options, apart, at, [result])
    return results, tables


def _measure(
    options: Options, places: list[int], whole: Measurement, results: list[LayerSums]
) -> list[Tensor]:
    """Enters these statistics' sums in the result of each layer of `whole`."""
    planned: dict[int, tuple[Measurement, Callable[[], Sums]]] = {}
    for index in places:
        stat = options.stats[index]
        at = whole.through(stat._row_choice(whole.call, options.max_rows))
        if options.examples:
            at = replace(at, row_scores={})
        try:
            planned[index] = at, stat._start(at)
        except EarlierStatesError:
            whole.note(*(Fact(LEFT_OUT, type(stat).__name__, layer.layer) for layer in whole.each_layer))
        except NotApplicableError as reason:
            for result in results:
                result.skipped[index] = str(reason)

    whole.run_sweep()

    tables: list[Tensor] = []
    for index, (at, collect) in planned.items():
        sums = collect()
        tables += sums.values()
        by_layer = zip(*[table.chunk(len(results)) for table in sums.values()], strict=True)
        for result, parts in zip(results, by_layer, strict=True):
            result.sums[index] = dict(zip(sums, parts, strict=True))
        if options.examples and at.row_scores:
            for key, scores in at.row_scores.items():
                best = BestTokens.of_rows(at, scores, options.examples).chunk(len(results))
                for result, own in zip(results, best, strict=True):
                    result.best[options.stats[index].prefix + key] = own
    return tables
