"""The observer behind `watch`: it turns each layer's calls into statistics and keeps the books."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor, nn

from headwalk.engine.backends import Backend
from headwalk.engine.sweep import Sweep
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError, warn
from headwalk.geometry.precision import no_autocast
from headwalk.hooks import Forward, Observer, Sublayer
from headwalk.record import AttentionCall, Packing, Tokens
from headwalk.record.unpacking import unpacked
from headwalk.runs.progress import Progress
from headwalk.runs.protocol import facts_of
from headwalk.runs.totals import Column, LayerValues, Totals, check_keys
from headwalk.stats import Statistic
from headwalk.stats.measurement import Fact, Measurement, Sums, add_sums

# transformers returns a cache by default, used or not. States are kept for it only up to this size,
# unless the caller has asked for the cache.
_UNASKED_HISTORY_BYTES = 2**26


@dataclass(eq=False)
class _Batch:
    """Inputs whose totals may still grow, for as long as their cache lives."""

    stack: nn.Module
    numbers: Int[Tensor, "batch"]
    lengths: Int[Tensor, "batch"]
    history: weakref.ref
    slots: int = 0
    sums: dict[tuple[int, int], Sums] = field(default_factory=dict)
    heads: dict[int, int] = field(default_factory=dict)
    facts: set[Fact] = field(default_factory=set)


@dataclass(eq=False)
class _Measuring:
    """One forward call under way, or one part of it. It counts only if all of its layers run."""

    batch: _Batch
    tokens: Tokens
    # Packed rows are measured in parts, each of some documents of like length.
    documents: Packing | None = None
    sums: dict[tuple[int, int], Sums] = field(default_factory=dict)
    shared: dict[Any, Any] = field(default_factory=dict)
    facts: set[Fact] = field(default_factory=set)
    skipped: dict[tuple[int, int], str] = field(default_factory=dict)


class Meter(Observer):
    """The observer that runs the statistics. A `Probe` owns it and makes reports from its `totals`.

    `observe` measures one layer into a `_Measuring`. `complete` adds that call to its `_Batch`, which joins the
    totals once its cache is gone and so no more tokens can follow.
    """

    takes_packed_rows = True

    def __init__(
        self,
        sublayers: list[Sublayer],
        stats: Sequence[Statistic],
        optional: bool,
        per_input: bool,
        backend: Backend,
    ) -> None:
        super().__init__(sublayers)
        self.stats, self.optional, self.per_input = list(stats), optional, per_input
        self.needs_weights = any(stat._needs_weights or not stat._is_streamed for stat in stats)
        self.backend = backend
        self.totals = Totals()
        # Why a default statistic was left out, by (layer, index in stats).
        self.skipped: dict[tuple[int, int], str] = {}
        self.notes: list[str] = []
        self.unfinished_calls = 0
        self.unfinished_layers: list[int] = []
        # Numbers for the next batch's inputs, where the caller knows better than a running count.
        self.next_numbers: Tensor | None = None
        self._first_stack = sublayers[0].stack
        self._followed = {sublayer.previous for sublayer in sublayers}
        self._counts: dict[nn.Module, int] = {}
        self._measured: set[tuple[int, int]] = set()
        self._open: list[_Batch] = []
        # Under `attach`, several threads may run the model at once.
        self._books = threading.RLock()
        self._measuring: WeakKeyDictionary[Forward, list[_Measuring]] = WeakKeyDictionary()

    def restore(self, progress: Progress) -> None:
        self.totals, self._open = progress.totals, []
        self.skipped, self.notes = dict(progress.skipped), list(progress.notes)
        self._counts = {
            sublayer.stack: progress.totals.lengths.total() for sublayer in self.sublayers.values()
        }

    def stacks_run(self, totals: Totals) -> set[nn.Module]:
        measured = totals.tallies.keys() | {layer for layer, _ in self.skipped}
        return {sublayer.stack for sublayer in self.sublayers.values() if sublayer.layer in measured}

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            warn(message)

    def begin(self, forward: Forward) -> None:
        generation, inputs = forward.generation, forward.inputs
        if generation is not None and (generation.uncountable or not generation.cached):
            raise UnsupportedModelError(
                f"hw.watch cannot count each token once under {generation.uncountable or 'uncached generate'}. "
                "Use greedy or sampled decoding with the cache on, or profile the finished text."
            )
        batch = forward.history.state.get((self, "batch"))
        if inputs.past and (batch is None or batch.slots != inputs.past or batch not in self._open):
            raise UnsupportedModelError(
                f"The cache holds {inputs.past} tokens that this block did not measure: it was filled outside the "
                "block, or copied or cropped since. Run the prompt inside the block. Prefix tuning is not supported."
            )
        forward.require_within_context()
        if inputs.warning:
            self.note(inputs.warning)
        self.close_batches(finished_only=True)

    def observe(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, edits: tuple[str, ...]
    ) -> None:
        if forward not in self._measuring:
            self._measuring[forward] = self._parts(forward, sublayer, call.tokens)
        for measuring in self._measuring[forward]:
            with torch.no_grad():
                part = unpacked(call, measuring.documents)
            self._measure(forward, sublayer, part, edits, measuring)

    def _parts(self, forward: Forward, sublayer: Sublayer, tokens: Tokens) -> list[_Measuring]:
        batch, packing = self._batch_for(forward, sublayer, tokens), tokens.packing
        if packing is None:
            return [_Measuring(batch, tokens)]
        return [
            _Measuring(
                _Batch(batch.stack, batch.numbers[chosen], batch.lengths[chosen], batch.history),
                tokens.of_documents(packing.only(chosen)),
                packing.only(chosen),
            )
            for chosen in packing.of_like_length()
        ]

    def _measure(
        self,
        forward: Forward,
        sublayer: Sublayer,
        call: AttentionCall,
        edits: tuple[str, ...],
        measuring: _Measuring,
    ) -> None:
        measuring.batch.heads[sublayer.layer] = call.attention.shape[1]
        measuring.facts |= facts_of(call, edits)
        if call.attention.edges is not None and not call.attention.visibility.edge_counts.any(-1).all():
            self.note(
                "A graph has no edge in some layer, so it is left out of that layer's edge means and drift."
            )
        measurement = Measurement(
            call,
            Sweep(call.attention, self.backend),
            sublayer.layer,
            sublayer.name,
            call.tokens.counted,
            measuring.batch.numbers,
            previous=sublayer.previous,
            has_next=sublayer.layer in self._followed,
            for_forward=measuring.shared,
            for_decoding=None if measuring.documents else self._decoding_memory(forward, sublayer, call),
            facts=measuring.facts,
        )
        with torch.no_grad(), no_autocast(call.attention.device):
            started = {index: self._start(index, measurement, measuring) for index in range(len(self.stats))}
            measuring.facts |= {Fact("backend", name) for name in measurement.sweep.run()}
            measuring.sums.update(
                {(sublayer.layer, i): collect() for i, collect in started.items() if collect}
            )

    def _batch_for(self, forward: Forward, sublayer: Sublayer, tokens: Tokens) -> _Batch:
        generation, size = forward.generation, len(tokens.prompt_lengths)
        hidden_end = generation and (
            generation.custom_stopping or (generation.eos and forward.inputs.ids is None)
        )
        if hidden_end and size > 1 and tokens.past:
            raise UnsupportedModelError(
                "hw.watch cannot see where each row of this batch ends, because generate has custom stopping "
                "criteria or runs on embeddings. Generate one input at a time."
            )
        if tokens.past:
            return forward.history.state[self, "batch"]
        if not tokens.real.any(-1).all():
            raise InputError("A row of the batch is all padding: its attention_mask has no 1. Leave it out.")
        count, numbers = self._counts.get(sublayer.stack, 0), self.next_numbers
        # forward= may run more inputs than a batch has, and then the next batch's own numbers are taken.
        if numbers is None or len(numbers) != size or numbers.min() < count:
            numbers = torch.arange(count, count + size, device="cpu")
        return _Batch(sublayer.stack, numbers, torch.zeros_like(numbers), weakref.ref(forward.history))

    def _decoding_memory(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall
    ) -> dict[Any, Any] | None:
        size = 0 if call.x is None else call.x.numel() * 4 * len(self.sublayers)
        if not forward.has_cache or (not call.tokens.open_ended and size > _UNASKED_HISTORY_BYTES):
            return None
        return forward.history.state.setdefault((self, sublayer.layer), {})

    def _start(
        self, index: int, measurement: Measurement, measuring: _Measuring
    ) -> Callable[[], Sums] | None:
        stat, place = self.stats[index], (measurement.layer, index)
        if place in self.skipped:
            return None
        try:
            return stat._start(measurement.narrowed(stat.queries))
        except NotApplicableError as reason:
            if self.optional and place not in self._measured:
                measuring.skipped[place] = str(reason)
                return None
            if not stat._is_streamed:
                raise
            when = "no longer applies" if place in self._measured else "does not apply"
            raise NotApplicableError(
                f"{type(stat).__name__} {when} to layer {measurement.layer}: {reason}. Leave it out of stats=, or the "
                "layer out of layers=."
            ) from None

    def complete(self, forward: Forward) -> None:
        parts = self._measuring.pop(forward)
        for measuring in parts:
            self._require_finite(measuring.sums)
        with self._books:
            for measuring in parts:
                self._count(forward, measuring)

    def _count(self, forward: Forward, measuring: _Measuring) -> None:
        batch, tokens = measuring.batch, measuring.tokens
        sums = {
            at: add_sums(batch.sums[at], new) if at in batch.sums else new
            for at, new in measuring.sums.items()
        }
        lengths = batch.lengths + tokens.counted.sum(-1)
        facts = batch.facts | measuring.facts
        batch.sums, batch.lengths, batch.slots, batch.facts = sums, lengths, tokens.slots, facts
        self._measured.update(sums)
        new = {place: reason for place, reason in measuring.skipped.items() if place not in self.skipped}
        self.skipped.update(new)
        for message in self.skip_reasons(new).values():
            warn(message)
        if tokens.past:
            return
        self._counts[batch.stack] = max(self._counts.get(batch.stack, 0), int(batch.numbers.max()) + 1)
        if forward.has_cache and measuring.documents is None:
            if not self.totals.tallies and not self._open:
                self._with(self.totals, batch)  # A clash of keys should fail now, not at the report.
            forward.history.state[self, "batch"] = batch
            self._open.append(batch)
        else:
            self.totals = self._with(self.totals, batch)

    def _require_finite(self, sums: dict[tuple[int, int], Sums]) -> None:
        by_device: dict[torch.device, list[tuple[int, int]]] = {}
        for place, parts in sums.items():
            by_device.setdefault(next(iter(parts.values())).device, []).append(place)
        for places in by_device.values():
            totals = torch.stack(
                [torch.cat([part.flatten() for part in sums[at].values()]).sum() for at in places]
            )
            for (layer, index), finite in zip(places, totals.isfinite().tolist(), strict=True):
                stat = self.stats[index]
                # A user's statistic may return NaN to leave an input out.
                if not finite and (
                    stat._is_streamed or any(p.isinf().any() for p in sums[layer, index].values())
                ):
                    raise InputError(
                        f"{type(stat).__name__} met a non-finite activation or result (NaN or inf) at layer {layer}."
                    )

    def abandon(self, forward: Forward, missing: list[int]) -> None:
        self._measuring.pop(forward, None)
        self.unfinished_calls += 1
        self.unfinished_layers = missing

    def skip_reasons(self, skipped: dict[tuple[int, int], str]) -> dict[str, str]:
        by_stat: dict[str, dict[str, list[int]]] = {}
        for (layer, index), reason in sorted(skipped.items()):
            by_stat.setdefault(type(self.stats[index]).__name__, {}).setdefault(reason, []).append(layer)
        return {
            name: " ".join(
                f"{name} was skipped in layers {layers}: {reason}." for reason, layers in reasons.items()
            )
            for name, reasons in by_stat.items()
        }

    def close_batches(self, finished_only: bool = False) -> None:
        with self._books:
            for batch in list(self._open):
                if (history := batch.history()) is None or not finished_only:
                    still_open = [other for other in self._open if other is not batch]
                    self.totals, self._open = self._with(self.totals, batch), still_open
                    if history is not None:
                        for key in [key for key in history.state if key[0] is self]:
                            del history.state[key]

    def current_totals(self) -> Totals:
        with self._books:
            return reduce(self._with, self._open, self.totals)

    def _with(self, totals: Totals, batch: _Batch) -> Totals:
        columns: dict[int, list[Column]] = {}
        values: dict[int, list[Tensor]] = {}
        for (layer, index), sums in batch.sums.items():
            stat = self.stats[index]
            for key, value in stat._finish(sums).items():
                shape = tuple(value.shape[1:])
                dims = _dimension_names(stat, key, shape, batch.heads[layer])
                columns.setdefault(layer, []).append((stat.prefix + key, dims, shape))
                values.setdefault(layer, []).append(value.reshape(len(value), -1))
        for layer in columns.keys() - totals.columns.keys():
            check_keys([column[0] for column in columns[layer]])
        layers = {layer: LayerValues(tuple(columns[layer]), torch.cat(values[layer], 1)) for layer in columns}
        lengths = batch.lengths.tolist() if batch.stack is self._first_stack else []
        return totals.plus(layers, lengths, batch.facts, batch.numbers if self.per_input else None)


def _dimension_names(stat: Statistic, key: str, shape: tuple[int, ...], heads: int) -> tuple[str, ...]:
    if key not in stat.dims:
        return (
            ("head",) if shape == (heads,) else tuple(f"{stat.prefix}{key}_dim{i}" for i in range(len(shape)))
        )
    if len(stat.dims[key]) != len(shape):
        raise InputError(
            f"{type(stat).__name__}.dims names {stat.dims[key]} for {key!r}, whose shape is {shape}."
        )
    return tuple(stat.dims[key])
