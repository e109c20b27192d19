"""The observer behind `watch`, which follows each forward call from its first layer to the totals.

`begin` refuses a call whose tokens could not each be counted once. `observe_layers` measures the layers as they come,
with `measure_layers`. Nothing counts until the call has ended and its checks have passed. `complete` then hands its
sums to `OpenBatches`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor, nn

from headwalk.api.layer_sums import BatchSums, LayerSums, Options, measure_layers
from headwalk.api.open_batches import OpenBatches
from headwalk.api.report import NODE_TYPES, layers_run, left_out, skip_reasons
from headwalk.engine.sweep import Sweep
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError, warn
from headwalk.record import AttentionCall, Packing, Tokens
from headwalk.record.facts import Fact
from headwalk.record.reindexing import unpacked
from headwalk.record.stacks import runs_to_stack
from headwalk.run.accumulator import Totals
from headwalk.run.protocol import facts_of
from headwalk.run.sheet import numbered
from headwalk.stats.earlier_keys import KeyTable
from headwalk.stats.measurement import AcrossLayers, Measurement
from headwalk.tap import Forward, Observer, Sublayer, Verdict
from headwalk.tap.checks import not_finite
from headwalk.tap.verdicts import joined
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


@dataclass(frozen=True, eq=False)
class _Part:
    """One forward call under way. Packed rows are measured in several parts, each of some inputs of like length."""

    opens_inputs: bool
    batch: BatchSums
    packing: Packing | None
    # A heterogeneous graph has one for each set of nodes. Any other call has one, under None.
    shared: dict[Tokens | None, AcrossLayers] = field(default_factory=dict)
    # The layers whose sums are not all finite.
    suspects: list[int] = field(default_factory=list)


class Meter(Observer):
    """A `Probe` owns it, and makes reports from its totals."""

    takes_packed_rows = True

    def __init__(self, sublayers: list[Sublayer], options: Options, may_skip: bool) -> None:
        """With `may_skip`, a statistic that does not apply to a layer is skipped there, and not refused."""
        super().__init__(sublayers)
        self.options = options
        self._may_skip = may_skip
        stats = options.stats
        calls_update = any(stat._has_update for stat in stats)
        self.needs_weights = calls_update or any(stat._needs_weights for stat in stats)
        self.needs_residual = calls_update or any(stat._needs_residual for stat in stats)
        self.streams = self.takes_late_checks = not calls_update
        self._unsettled = [s for stat in stats for s in stat._selections() if s.may_change_its_mind]
        # Cleared once it has been said, and by callers that have no such option.
        self.suggests_max_rows = options.max_rows is None
        self.notes: list[str] = []
        self.unfinished_calls = 0
        self.unfinished_layers: list[int] = []
        # Numbers for the next batch's inputs, where the caller knows better than a running count.
        self.next_numbers: Tensor | None = None

        self.batches = OpenBatches(options)
        # As in `Totals`.
        self._skipped: dict[tuple[int, int], str] = {}
        self._unmeasured: dict[str, str] = {}
        # The layers and statistics that have given sums.
        self._measured: set[tuple[int, int]] = set()
        self._first_stack = sublayers[0].stack
        self._may_loop = self.takes_all or any(sublayer.run for sublayer in sublayers)
        self._followed = {sublayer.previous for sublayer in sublayers}
        # By stack: how many inputs it has counted.
        self._counts: dict[nn.Module, int] = {}
        # By stack, of its latest prompt: the ids, `next_numbers`, and whether it was the one before and one more token.
        self._prompts: dict[nn.Module, tuple[Tensor | None, Tensor | None, bool]] = {}
        # By stack, and by whether the call added to earlier inputs: the first call's edits, in words and as objects.
        self._edits: dict[tuple[nn.Module, bool], tuple[tuple[str, ...], list[object]]] = {}
        self._parts: WeakKeyDictionary[Forward, list[_Part]] = WeakKeyDictionary()

    def totals(self, take: bool = False) -> Totals:
        """Everything so far. With `take`, the open batches end here and the totals start afresh."""
        self.catch_up()
        totals = self.batches.take() if take else self.batches.totals()
        return replace(totals, skipped=dict(self._skipped), unmeasured=dict(self._unmeasured))

    def follow(self, totals: Totals) -> None:
        """Go on as if these totals had been measured and taken."""
        self.batches = OpenBatches(self.options, totals.examples)
        self._skipped = dict(totals.skipped)
        self._unmeasured = dict(totals.unmeasured)
        # A run that skipped a default statistic goes on doing so, though its statistics may now have to be named.
        self._may_skip |= bool(totals.skipped)
        # A module that runs several times in a call is a new layer each time.
        looped = [sublayer for sublayer in self.sublayers.values() if sublayer.stride and not sublayer.run]
        for first in looped:
            for run, layer in (divmod(layer, first.stride) for layer in layers_run(totals)):
                if layer == first.layer and first.in_run(run).key not in self.sublayers:
                    self.offer(first.in_run(run))
        self._counts = {sublayer.stack: totals.lengths.total() for sublayer in self.sublayers.values()}

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            warn(message)

    # Before a call is measured.

    def begin(self, forward: Forward) -> None:
        generation, inputs = forward.generation, forward.inputs
        if generation is not None and (generation.uncountable or not generation.cached):
            raise UnsupportedModelError(
                f"hw.watch cannot count each token once under {generation.uncountable or 'uncached generate'}. "
                "Use greedy, sampled or beam decoding with the cache on, or profile the finished text."
            )
        batch = self.batches.of(forward.history)
        hides_end = generation and (
            generation.custom_stopping or (generation.eos and inputs.ids is inputs.outer_ids is None)
        )
        # A beam search says where each of its sequences ends.
        is_search = generation is not None and generation.beams is not None
        if hides_end and not is_search and batch is not None and len(batch.numbers) > 1:
            raise UnsupportedModelError(
                "hw.watch cannot see where each row of this batch ends, because generate has custom stopping "
                "criteria or runs on embeddings. Generate one input at a time."
            )
        inputs.require_within_context()
        self.batches.close(finished_only=True)

    def can_join(self, step: Tokens, following: Tokens) -> bool:
        return all(
            torch.equal(selection.choose(step).slots, selection.choose(following).slots[:, : step.slots])
            for selection in self._unsettled
        )

    def _require_same_edits(self, forward: Forward, goes_on: bool, edits: tuple[str, ...]) -> None:
        if forward.stack not in self._counts:
            # Any earlier call failed, and left nothing to mix with.
            self._edits.pop((forward.stack, False), None)
        first, objects = self._edits.setdefault((forward.stack, goes_on), (edits, forward.edits))
        if first == edits:
            return
        if objects and list(map(id, objects)) == list(map(id, forward.edits)):
            self.note("An edit changed between calls, as in training, and the means cover all of its states.")
        else:
            before, now = ("; ".join(own) or "no edit" for own in (first, edits))
            raise InputError(
                f"This block has measured calls under {before}, and this one runs under {now}, so its means would "
                "mix them. Open one hw.watch for each. To give each input an edit of its own, use hw.each."
            )

    def _require_no_loop(self, stack: nn.Module, tokens: Tokens) -> None:
        earlier, numbers, continued = self._prompts.get(stack, (None, None, False))
        # Other numbers mean another of `profile`'s batches.
        continues = numbers is self.next_numbers and _continues(earlier, tokens.known_ids)
        # Two such calls may be a minimal pair; three are a loop.
        if continues and continued:
            raise UnsupportedModelError(_UNCACHED_LOOP)
        self._prompts[stack] = tokens.known_ids, self.next_numbers, continues

    def _prompt_numbers(self, stack: nn.Module, tokens: Tokens) -> Int[Tensor, "input"]:
        """Each input's place in the run."""
        if not tokens.real.any(-1).all():
            raise InputError("A row of the batch is all padding: its attention_mask has no 1. Leave it out.")
        return numbered(len(tokens.prompt_lengths), self.next_numbers, self._counts.get(stack, 0))

    def _new_parts(
        self, forward: Forward, sublayer: Sublayer, tokens: Tokens, earlier: BatchSums | None
    ) -> list[_Part]:
        """`earlier` holds the inputs that this call adds to, if it does."""
        if not tokens.past:
            self._require_no_loop(forward.stack, tokens)
        numbers = self._prompt_numbers(forward.stack, tokens) if earlier is None else earlier.numbers
        is_apart = sublayer.is_tower and not forward.inputs.is_companion
        holds_inputs = is_apart or forward.stack is self._first_stack

        def part(numbers: Tensor, packing: Packing | None) -> _Part:
            own = tokens if packing is None else tokens.of_documents(packing)
            hashes = None if own.past else own.content_hash
            batch = BatchSums(numbers, own.counted.sum(-1), own.slots, hashes, holds_inputs)
            return _Part(earlier is None, batch, packing)

        if tokens.packing is None:
            return [part(numbers, None)]
        return [
            part(numbers[chosen], tokens.packing.only(chosen)) for chosen in tokens.packing.of_like_length()
        ]

    # At each layer.

    def observe_layers(
        self, forward: Forward, layers: Sequence[tuple[Sublayer, AttentionCall]], edits: tuple[str, ...]
    ) -> None:
        if forward.is_trial:
            return
        if forward not in self._parts:
            sublayer, call = layers[0]
            tokens = call.tokens.whole or call.tokens
            earlier = self.batches.going_on(forward.history, tokens.past, forward.cache.start.moved_rows)
            self._require_same_edits(forward, earlier is not None, edits)
            self._parts[forward] = self._new_parts(forward, sublayer, tokens, earlier)
        for part in self._parts[forward]:
            each = []
            with torch.no_grad():
                for sublayer, call in layers:
                    part.batch.facts.update(facts_of(call, edits))
                    each.append(self._measurement(forward, sublayer, unpacked(call, part.packing), part))
                for stack in runs_to_stack(
                    each, attrgetter("call"), lambda at, then: then.previous == at.layer
                ):
                    with no_autocast(stack[0].call.attention.device):
                        self._measure(forward, stack, part)

    def _measurement(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, part: _Part
    ) -> Measurement:
        number, batch = sublayer.layer, part.batch
        if call.tokens.node_type or call.key_tokens.node_type:
            ends = (tokens.node_type or "other" for tokens in (call.key_tokens, call.tokens))
            batch.facts.add(Fact(NODE_TYPES, " to ".join(ends), number))
        if call.attention.edges is not None and not call.attention.visibility.edge_counts.any(-1).all():
            self.note(
                "A graph has no edge in some layer, so it is left out of that layer's edge means and drift."
            )
        nodes = None if call.tokens.whole is None else call.tokens
        if nodes not in part.shared:
            part.shared[nodes] = AcrossLayers(batch.numbers, batch.facts, part.opens_inputs)
        layer = Measurement(
            call,
            Sweep(call.attention, self.options.backend),
            number,
            sublayer.name,
            call.tokens.counted,
            part.shared[nodes],
            previous=forward.previous.get(number, sublayer.previous),
            has_next=self._may_loop or number in self._followed,
            earlier_keys=self._earlier_keys(forward, number, call) if part.packing is None else None,
        )
        if self.suggests_max_rows and call.tokens.new >= _LONG_INPUT and call.attention.edges is None:
            self._suggest_max_rows(layer)
        return layer

    def _measure(self, forward: Forward, stack: list[Measurement], part: _Part) -> None:
        results, tables = measure_layers(self.options, stack, self._skipped)
        numbers = [at.layer for at in stack]
        for number, own in zip(numbers, results, strict=True):
            part.batch.layers[number] = own
            self._require_skippable(number, own)
        if tables:
            forward.verdicts.append(
                Verdict(not_finite(joined(tables).sum()), partial(part.suspects.extend, numbers))
            )

    def _earlier_keys(self, forward: Forward, layer: int, call: AttentionCall) -> dict[str, KeyTable] | None:
        size = 0 if call.x is None else call.x.numel() * 4 * len(self.sublayers)
        if not forward.cache.exists or (not call.tokens.open_ended and size > _UNASKED_HISTORY_BYTES):
            return None
        return self.batches.earlier_keys.setdefault(forward.history, {}).setdefault(layer, {})

    def _suggest_max_rows(self, layer: Measurement) -> None:
        for stat in self.options.stats:
            choice = stat._row_choice(layer.call, None)
            rows = 0 if choice.visits_all else int(layer.through(choice).rows.sum(-1).max())
            if rows >= _LONG_INPUT:
                self.suggests_max_rows = False
                warn(
                    f"Exact statistics over {rows} rows take time that grows with the square of the length. "
                    "max_rows=256 (--max-rows 256) estimates them in linear time, and reports its sampling error."
                )
                return

    def _require_skippable(self, layer: int, own: LayerSums) -> None:
        for index, reason in own.skipped.items():
            was_measured = (layer, index) in self._measured
            if was_measured or not self._may_skip:
                when = "no longer applies" if was_measured else "does not apply"
                raise NotApplicableError(
                    f"{type(self.options.stats[index]).__name__} {when} to layer {layer}: {reason}. Leave it out of "
                    "stats=, or the layer out of layers=."
                )

    # Once the call has ended.

    def complete(self, forward: Forward) -> None:
        if forward.is_trial:
            return
        parts = self._parts.pop(forward)
        self._unmeasured |= forward.passed_over
        for part in parts:
            if self.takes_late_checks:
                for key, reason in forward.no_transport.items():
                    if key in self.sublayers and self.sublayers[key].layer in part.batch.layers:
                        self._void_transport(part.batch, self.sublayers[key].layer, reason)
            for layer in part.suspects:
                self._require_finite(layer, part.batch.layers[layer])
        with self.batches.lock:
            for part in parts:
                self._count(forward, part)

    def _void_transport(self, batch: BatchSums, layer: int, reason: str) -> None:
        """The layer's checks, read only now, have shown that it has no transport."""
        own = batch.layers[layer]
        for index, stat in enumerate(self.options.stats):
            if index in own.sums:
                try:
                    own.sums[index] = stat._without_transport(own.sums[index], reason, layer, batch.facts)
                except NotApplicableError:
                    del own.sums[index]
                    own.skipped[index] = reason
        self._require_skippable(layer, own)

    def _require_finite(self, layer: int, own: LayerSums) -> None:
        for index, sums in own.sums.items():
            stat = self.options.stats[index]
            # `update` may return NaN to leave an input out.
            broken = (part.isinf() if stat._has_update else ~part.isfinite() for part in sums.values())
            if any(part.any() for part in broken):
                raise InputError(
                    f"{type(stat).__name__} met a non-finite activation or result (NaN or inf) at layer {layer}."
                )

    def _count(self, forward: Forward, part: _Part) -> None:
        batch = part.batch
        skipped: dict[tuple[int, int], str] = {}
        for layer, own in batch.layers.items():
            self._measured.update((layer, index) for index in own.sums)
            skipped |= {(layer, i): why for i, why in own.skipped.items() if (layer, i) not in self._skipped}
        self._skipped |= skipped
        for message in skip_reasons(self.options.stats, skipped).values():
            warn(message)
        for message in left_out(batch.facts).values():
            self.note(message)
        if forward.generation is not None and part.opens_inputs and self._waits_for_sequences(forward, batch):
            return
        if part.opens_inputs:
            self._number_after(forward.stack, batch.numbers)
            if forward.generation is not None and forward.cache.exists:
                batch = replace(batch, siblings=forward.generation.returned)
        stays_open = not part.opens_inputs or (forward.cache.exists and part.packing is None)
        self.batches.add(batch, forward.stack, forward.history if stays_open else None)

    def _number_after(self, stack: nn.Module, numbers: Int[Tensor, "input"]) -> None:
        self._counts[stack] = max(self._counts.get(stack, 0), int(numbers.max()) + 1)

    def _waits_for_sequences(self, forward: Forward, batch: BatchSums) -> bool:
        """An input is a sequence that `generate` returns. A beam's rows, or an encoder's, may be in none or several."""
        generation, stack = forward.generation, forward.stack
        assert generation is not None
        search = None
        if generation.beams is not None and forward.cache.exists:
            search = self.batches.begin_search(batch, forward.history)
            generation.beams.listeners.append(search.rank)
        elif generation.returned == 1 or not forward.inputs.has_other_side or forward.cache.exists:
            return False

        def count(in_all: int | None) -> None:
            if search is None:
                rows = torch.arange(len(batch.numbers), device="cpu").split(1)
                by_input = [[batch.of_rows(row)] * generation.returned for row in rows]
            else:
                by_input = search.best()
            each = generation.returned_for_each(len(by_input), in_all)
            returned = [sequence for own in by_input for sequence in own[:each]]
            numbers = numbered(len(returned), self.next_numbers, self._counts.get(stack, 0))
            returned = [replace(own, numbers=n) for own, n in zip(returned, numbers.split(1), strict=True)]
            with self.batches.lock:
                for start in range(0, len(returned), generation.returned):
                    self.batches.add_sequences(returned[start : start + generation.returned])
                self._number_after(stack, numbers)

        generation.at_end.append(count)
        return True

    def abandon(self, forward: Forward, missing: list[int]) -> None:
        self._parts.pop(forward, None)
        self.unfinished_calls += 1
        self.unfinished_layers = missing


def _continues(earlier: Int[Tensor, "rows slot"] | None, ids: Int[Tensor, "batch more"] | None) -> bool:
    """Whether these are the earlier ids and one more, perhaps cropped to a window."""
    if earlier is None or ids is None or len(earlier) != len(ids):
        return False
    kept = ids.shape[1] - 1
    if kept < 1 or earlier.shape[1] - kept not in (0, 1):
        return False
    return torch.equal(earlier[:, -kept:], ids[:, :-1]) and not torch.equal(earlier, ids)
