"""The observer behind `watch`: it runs the statistics on each layer's calls."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor, nn

from headwalk.engine.backends import Backend
from headwalk.engine.sweep import Sweep
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError, warn
from headwalk.record import AttentionCall, Packing, Tokens
from headwalk.record.unpacking import unpacked
from headwalk.run.accumulator import Totals
from headwalk.run.examples import BestTokens
from headwalk.run.open_batches import BatchSums, Books
from headwalk.run.protocol import NODE_TYPES, facts_of
from headwalk.stats import Statistic
from headwalk.stats.measurement import Fact, Measurement
from headwalk.stats.sampling import with_shifts
from headwalk.stats.sums import Sums
from headwalk.tap import Forward, Observer, Sublayer
from headwalk.tap.checks import not_finite
from headwalk.tap.flags import joined
from headwalk.transport.precision import no_autocast

# transformers returns a cache by default, used or not. States are kept for it only up to this size,
# unless the caller has asked for the cache.
_UNASKED_HISTORY_BYTES = 2**26
# From this length on, exact statistics cost a good part of the forward call.
_LONG_INPUT = 4096
_UNCACHED_LOOP = (
    "Each call holds the one before and one more token, as in a decoding loop with no cache, so early tokens would "
    "count many times. Decode outside the block, and measure one call on the finished text. If each prefix is meant "
    "as an input, pass them to hw.profile."
)


class _Prompt(NamedTuple):
    """A stack's latest call that continued no cache."""

    ids: Tensor | None
    # `Meter.next_numbers` then, which tells one of `profile`'s batches from the next.
    numbers: Tensor | None
    # Whether it was the call before and one more token. Two such calls may be a minimal pair; three are a loop.
    continues: bool


class _Edits(NamedTuple):
    """The edits that a call ran under."""

    descriptions: tuple[str, ...]
    objects: list[object]

    def are_same_objects(self, other: "_Edits") -> bool:
        return bool(self.objects) and list(map(id, self.objects)) == list(map(id, other.objects))

    def __str__(self) -> str:
        return "; ".join(self.descriptions) or "no edit"


@dataclass(eq=False)
class _Measuring:
    """One forward call under way, or one part of it. It counts only if all of its layers run."""

    batch: BatchSums
    tokens: Tokens
    # Packed rows are measured in parts, each of some documents of like length.
    documents: Packing | None = None
    sums: dict[tuple[int, int], Sums] = field(default_factory=dict)
    # What the layers share, for each node set that is only part of the tokens, or else under None.
    shared: dict[Tokens | None, dict[Any, Any]] = field(default_factory=dict)
    facts: set[Fact] = field(default_factory=set)
    skipped: dict[tuple[int, int], str] = field(default_factory=dict)
    # The layers whose sums are not all finite.
    suspects: list[int] = field(default_factory=list)
    best: dict[tuple[int, str], BestTokens] = field(default_factory=dict)


class Meter(Observer):
    """The observer that runs the statistics. A `Probe` owns it and makes reports from its `current_totals`.

    `observe` measures one layer into a `_Measuring`. Once the call's checks have passed, `complete` enters that in
    the `Books`.
    """

    takes_packed_rows = True

    def __init__(
        self,
        sublayers: list[Sublayer],
        stats: Sequence[Statistic],
        optional: bool,
        per_input: bool,
        backend: Backend,
        max_rows: int | None = None,
        examples: int | None = None,
    ) -> None:
        super().__init__(sublayers)
        self.stats, self.optional, self.per_input = list(stats), optional, per_input
        self.needs_weights = any(stat._needs_weights or not stat._is_streamed for stat in stats)
        self.needs_residual = any(stat._needs_residual or not stat._is_streamed for stat in stats)
        self.backend, self.max_rows, self.examples = backend, max_rows, examples
        self._fickle = [s for stat in stats for s in stat._selections() if s.may_change_its_mind]
        self.streams = self.takes_late_checks = all(stat._is_streamed for stat in stats)
        # Cleared once it has been said, and by callers that have no such option.
        self.suggests_max_rows = max_rows is None
        self.books = Books(self.stats, per_input, max_rows is not None, examples)
        # Why a default statistic was left out, by (layer, index in stats).
        self.skipped: dict[tuple[int, int], str] = {}
        self.notes: list[str] = []
        self.unfinished_calls = 0
        self.unfinished_layers: list[int] = []
        # Numbers for the next batch's inputs, where the caller knows better than a running count.
        self.next_numbers: Tensor | None = None
        self._first_stack = sublayers[0].stack
        self._may_loop = self.takes_all or any(sublayer.run for sublayer in sublayers)
        # As `Forward.passed_over`.
        self.passed_over: dict[str, str] = {}
        self._followed = {sublayer.previous for sublayer in sublayers}
        self._counts: dict[nn.Module, int] = {}
        self._measured: set[tuple[int, int]] = set()
        self._prompts: dict[nn.Module, _Prompt] = {}
        # By stack, and by whether the call continued a cache: the edits of the first call.
        self._edits: dict[tuple[nn.Module, bool], _Edits] = {}
        self._measuring: WeakKeyDictionary[Forward, list[_Measuring]] = WeakKeyDictionary()

    def follow(self, totals: Totals) -> None:
        """Go on as if these totals had been measured and taken."""
        self.books.follow(totals)
        self.skipped = dict(totals.skipped)
        self.passed_over = dict(totals.unmeasured)
        # A run that skipped a default statistic goes on doing so, though its statistics may now have to be named.
        self.optional |= bool(totals.skipped)
        for first in [
            sublayer for sublayer in self.sublayers.values() if sublayer.stride and not sublayer.run
        ]:
            for run, layer in (divmod(layer, first.stride) for layer in self.layers_run(totals)):
                if layer == first.layer and first.in_run(run).key not in self.sublayers:
                    self.offer(first.in_run(run))
        self._counts = {sublayer.stack: totals.lengths.total() for sublayer in self.sublayers.values()}

    def take(self) -> Totals:
        """What has been measured since the last time."""
        self.catch_up()
        return replace(self.books.take(), skipped=dict(self.skipped), unmeasured=dict(self.passed_over))

    def layers_run(self, totals: Totals) -> set[int]:
        return totals.tallies.keys() | {layer for layer, _ in self.skipped}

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
        measured = inputs.past - len(forward.history.decoding_block or ())
        if inputs.past and not self.books.is_open(forward.history, measured):
            raise UnsupportedModelError(
                f"The cache holds {inputs.past} tokens that this block did not measure: it was filled outside the "
                "block, or copied or cropped since. Run the prompt inside the block. Prefix tuning is not supported."
            )
        hides_end = generation and (
            generation.custom_stopping or (generation.eos and inputs.ids is inputs.outer_ids is None)
        )
        if hides_end and inputs.past and len(self.books.batch_of(forward.history).numbers) > 1:
            raise UnsupportedModelError(
                "hw.watch cannot see where each row of this batch ends, because generate has custom stopping "
                "criteria or runs on embeddings. Generate one input at a time."
            )
        forward.inputs.require_within_context()
        self.books.close(finished_only=True)

    def can_join(self, step: Tokens, following: Tokens) -> bool:
        return all(
            torch.equal(s.choose(step).slots, s.choose(following).slots[:, : step.slots])
            for s in self._fickle
        )

    def observe(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, edits: tuple[str, ...]
    ) -> None:
        if forward.is_trial:
            return
        if forward not in self._measuring:
            tokens = call.tokens.whole or call.tokens
            self._require_same_edits(sublayer.stack, tokens, _Edits(edits, forward.edits))
            self._require_no_loop(sublayer.stack, tokens)
            self._measuring[forward] = self._parts(forward, sublayer, tokens)
        for measuring in self._measuring[forward]:
            with torch.no_grad(), no_autocast(call.attention.device):
                self._measure(forward, sublayer, unpacked(call, measuring.documents), edits, measuring)

    def _require_same_edits(self, stack: nn.Module, tokens: Tokens, edits: _Edits) -> None:
        if stack not in self._counts:
            # Any earlier call failed, and left nothing to mix with.
            self._edits.pop((stack, False), None)
        first = self._edits.setdefault((stack, tokens.past > 0), edits)
        if first.descriptions == edits.descriptions:
            return
        if first.are_same_objects(edits):
            self.note("An edit changed between calls, as in training, and the means cover all of its states.")
        else:
            raise InputError(
                f"This block has measured calls under {first}, and this one runs under {edits}, so its means would "
                "mix them. Open one hw.watch for each. To give each input an edit of its own, use hw.each."
            )

    def _require_no_loop(self, stack: nn.Module, tokens: Tokens) -> None:
        if tokens.past:
            return
        last = self._prompts.get(stack, _Prompt(None, None, False))
        continues = last.numbers is self.next_numbers and _continues(last.ids, tokens.known_ids)
        if continues and last.continues:
            raise UnsupportedModelError(_UNCACHED_LOOP)
        self._prompts[stack] = _Prompt(tokens.known_ids, self.next_numbers, continues)

    def _parts(self, forward: Forward, sublayer: Sublayer, tokens: Tokens) -> list[_Measuring]:
        batch, packing = self._batch_for(forward, sublayer, tokens), tokens.packing
        if packing is None:
            return [_Measuring(batch, tokens)]
        return [
            _Measuring(
                BatchSums(
                    batch.stack,
                    batch.numbers[chosen],
                    batch.lengths[chosen],
                    batch.history,
                    batch.holds_inputs,
                ),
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
        if self.examples:
            measuring.batch.tokens[sublayer.layer] = call.tokens, call.key_tokens
        measuring.facts |= facts_of(call, edits)
        if call.tokens.node_type or call.key_tokens.node_type:
            ends = (tokens.node_type or "other" for tokens in (call.key_tokens, call.tokens))
            measuring.facts.add(Fact(NODE_TYPES, " to ".join(ends), sublayer.layer))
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
            previous=forward.previous.get(sublayer.layer, sublayer.previous),
            has_next=self._may_loop or sublayer.layer in self._followed,
            for_forward=measuring.shared.setdefault(call.tokens.whole and call.tokens, {}),
            for_decoding=None if measuring.documents else self._decoding_memory(forward, sublayer, call),
            facts=measuring.facts,
        )
        started = {index: self._start(index, measurement, measuring) for index in range(len(self.stats))}
        measuring.facts |= {Fact("backend", name) for name in measurement.sweep.run()}
        sums = {(sublayer.layer, index): collect() for index, collect in started.items() if collect}
        if parts := [part for own in sums.values() for part in own.values()]:
            forward.flags.add(
                not_finite(joined(parts).sum()), partial(measuring.suspects.append, sublayer.layer)
            )
        measuring.sums.update(sums)

    def _batch_for(self, forward: Forward, sublayer: Sublayer, tokens: Tokens) -> BatchSums:
        size = len(tokens.prompt_lengths)
        if tokens.past:
            return self.books.batch_of(forward.history)
        if not tokens.real.any(-1).all():
            raise InputError("A row of the batch is all padding: its attention_mask has no 1. Leave it out.")
        count, numbers = self._counts.get(sublayer.stack, 0), self.next_numbers
        # forward= may run more inputs than a batch has, and then the next batch's own numbers are taken.
        if numbers is None or len(numbers) != size or numbers.min() < count:
            numbers = torch.arange(count, count + size, device="cpu")
        is_apart = sublayer.is_tower and not forward.inputs.is_companion
        holds_inputs = is_apart or sublayer.stack is self._first_stack
        return BatchSums(
            sublayer.stack, numbers, torch.zeros_like(numbers), weakref.ref(forward.history), holds_inputs
        )

    def _decoding_memory(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall
    ) -> dict[Any, Any] | None:
        size = 0 if call.x is None else call.x.numel() * 4 * len(self.sublayers)
        if not forward.has_cache or (not call.tokens.open_ended and size > _UNASKED_HISTORY_BYTES):
            return None
        return self.books.memory(forward.history, sublayer.layer)

    def _start(
        self, index: int, measurement: Measurement, measuring: _Measuring
    ) -> Callable[[], Sums] | None:
        stat, place, call = self.stats[index], (measurement.layer, index), measurement.call
        if place in self.skipped:
            return None
        skips_rows = stat._skips_rows(call)
        at = measurement.narrowed(stat.queries, skips_rows, stat._max_rows(call, self.max_rows))
        if self.examples:
            at = replace(at, takes_tokens=partial(_take_tokens, measuring, stat.prefix, self.examples))
        try:
            collect = stat._start(at)
        except NotApplicableError as reason:
            if not stat._is_streamed:
                raise
            self._skip(measuring, place, str(reason))
            return None
        is_long = call.tokens.new >= _LONG_INPUT and skips_rows and call.attention.edges is None
        if is_long and self.suggests_max_rows and (rows := int(at.rows.sum(-1).max())) >= _LONG_INPUT:
            self.suggests_max_rows = False
            warn(
                f"Exact statistics over {rows} rows take time that grows with the square of the length. "
                "max_rows=256 (--max-rows 256) estimates them in linear time, and reports its sampling error."
            )
        return collect if at.weighting.sets == 1 else lambda: with_shifts(collect())

    def _skip(self, measuring: _Measuring, place: tuple[int, int], reason: str) -> None:
        if not self.optional or place in self._measured:
            when = "no longer applies" if place in self._measured else "does not apply"
            raise NotApplicableError(
                f"{type(self.stats[place[1]]).__name__} {when} to layer {place[0]}: {reason}. Leave it out of "
                "stats=, or the layer out of layers=."
            ) from None
        measuring.skipped[place] = reason

    def complete(self, forward: Forward) -> None:
        if forward.is_trial:
            return
        parts = self._measuring.pop(forward)
        self.passed_over |= forward.passed_over
        void = {
            self.sublayers[m].layer: why for m, why in forward.no_transport.items() if m in self.sublayers
        }
        for measuring in parts:
            for layer, index in list(measuring.sums) if void else ():
                if layer in void and self.stats[index]._rests_on_transport:
                    self._skip(measuring, (layer, index), void[layer])
                    del measuring.sums[layer, index]
                elif layer in void:
                    measuring.sums[layer, index] = self.stats[index]._without_transport(
                        measuring.sums[layer, index], void[layer], layer, measuring.facts
                    )
            self._require_finite(measuring)
        with self.books.lock:
            for measuring in parts:
                self._count(forward, measuring)

    def _count(self, forward: Forward, measuring: _Measuring) -> None:
        batch, tokens = measuring.batch, measuring.tokens
        self.books.extend(batch, tokens, measuring.sums, measuring.facts, measuring.best)
        self._measured.update(measuring.sums)
        new = {place: reason for place, reason in measuring.skipped.items() if place not in self.skipped}
        self.skipped.update(new)
        for message in self.skip_reasons(new).values():
            warn(message)
        if tokens.past:
            return
        self._counts[batch.stack] = max(self._counts.get(batch.stack, 0), int(batch.numbers.max()) + 1)
        if forward.has_cache and measuring.documents is None:
            self.books.keep_open(batch, forward.history)
        else:
            self.books.add(batch)

    def _require_finite(self, measuring: _Measuring) -> None:
        for (layer, index), sums in measuring.sums.items() if measuring.suspects else ():
            stat = self.stats[index]
            # A user's statistic may return NaN to leave an input out.
            broken = (~part.isfinite() if stat._is_streamed else part.isinf() for part in sums.values())
            if layer in measuring.suspects and any(part.any() for part in broken):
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

    def current_totals(self) -> Totals:
        self.catch_up()
        return self.books.totals()


def _continues(earlier: Int[Tensor, "rows slot"] | None, ids: Int[Tensor, "batch more"] | None) -> bool:
    """Whether these are the earlier ids and one more, perhaps cropped to a window."""
    if earlier is None or ids is None or len(earlier) != len(ids):
        return False
    if (kept := ids.shape[1] - 1) < 1 or earlier.shape[1] - kept not in (0, 1):
        return False
    return torch.equal(earlier[:, -kept:], ids[:, :-1]) and not torch.equal(earlier, ids)


def _take_tokens(
    measuring: _Measuring, prefix: str, size: int, at: Measurement, per_row: dict[str, Tensor]
) -> None:
    for key, scores in per_row.items():
        measuring.best[at.layer, prefix + key] = BestTokens.of_rows(at, scores, size)
