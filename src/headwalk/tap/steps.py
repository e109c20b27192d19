"""The steps of `generate` wait for each other, since one row costs nearly as much to measure as many do. They are then
joined into one entry for each layer, as if they had been a prompt.

Each step's record points at the whole cache, so keeping many records would keep many caches. A step therefore leaves
only copies of its own row. The keys and values are kept once for all the steps.
"""

import copy
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall, Tokens, Visibility
from headwalk.record.axes import cat
from headwalk.record.reindexing import joined_tokens, joined_visibility
from headwalk.tap.clients import Observer
from headwalk.tap.decoding import History
from headwalk.tap.entry import Entry
from headwalk.tap.forward import Forward
from headwalk.tap.queue import Queue, copies
from headwalk.tap.random_projections import Unprojected, project_weights
from headwalk.transport.precision import no_autocast

MAX_STEPS = 64
MAX_STEP_BYTES = 2**28


class StepTensors(NamedTuple):
    """All that differs between one step's entry and the next's, but for k and v."""

    q: Float[Tensor, "batch head query d_key"] | None
    bias: Float[Tensor, "batch head query key"] | None
    given_scores: Float[Tensor, "batch head query key"] | None
    given_pattern: Float[Tensor, "batch head query key"] | None
    pattern: Float[Tensor, "batch head query key"] | None
    x: Float[Tensor, "batch query d_in"] | None
    state: Float[Tensor, "batch query d_state"] | None
    residual: Float[Tensor, "batch query d_model"] | None
    stream: Float[Tensor, "batch query d_stream"] | None
    output: Float[Tensor, "batch query d_out"] | None
    value_scale: Float[Tensor, "batch query group"] | None
    gate: Float[Tensor, "batch query head d_gate"] | None
    z: Float[Tensor, "batch query head d_head"] | None


class StepRow(NamedTuple):
    """What one step leaves of one layer."""

    tensors: StepTensors
    visibility: Visibility
    key_slots: range
    # Two steps can be joined only if these are equal.
    kind: Hashable


class LayerSteps:
    """What one layer's queued steps share: k and v for all the slots that they saw, and the latest entry.

    A cache that only grows holds all those slots, so its latest tensors serve. If it drops keys or is written over,
    they are the tensors of the last step before that, and each later step's newest key.
    """

    def __init__(self, first: Entry) -> None:
        # For each kind of row, the last entry that left one.
        self.latest: dict[Hashable, Entry] = {}
        # As the model ran, since it sets how much rounding a check allows.
        device = first.call.v.device.type
        self.autocast = (
            device,
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
        )
        self._is_overwritten = first.forward.inputs.cache_is_overwritten
        self._first_slot = first.call.first_key_slot
        # Those of v, and of k where the scores come from it.
        self._pieces: list[list[Tensor]] = []

    def add(self, entry: Entry) -> StepRow:
        call, attention, evidence = entry.call, entry.call.attention, entry.evidence
        # The host's own scores serve in place of q and k, unless they have been capped.
        uses_q_and_k = attention.given_scores is None or attention.softcap is not None
        slots = range(call.first_key_slot, call.key_tokens.slots)
        self._keep_keys(call, slots, attention.k if uses_q_and_k else None)
        the_models = copies(
            attention.q if uses_q_and_k else None,
            attention.bias,
            attention.given_scores,
            attention.given_pattern,
            evidence.pattern,
            # In cross-attention x is the encoder's, and the same in every step.
            call.x if entry.needs.weights and call.source_tokens is None else None,
            call.state,
            call.residual,
            entry.stream,
            evidence.output,
        )
        tensors = StepTensors._make([*the_models, call.value_scale, evidence.gate, evidence.z])
        absent = tuple([tensor is None for tensor in tensors])
        kind = entry.key, absent, attention.scale, attention.softcap, call.dropout, call.no_transport
        self.latest[kind] = entry
        return StepRow(tensors, attention.visibility, slots, kind)

    def _keep_keys(self, call: AttentionCall, slots: range, k: Tensor | None) -> None:
        parts = [call.v] if k is None else [call.v, k]
        if not self._pieces:
            self._pieces = [[part.clone() if self._is_overwritten else part] for part in parts]
        elif call.source_tokens is not None:
            return
        elif self._is_overwritten or slots.start > self._first_slot:
            for pieces, part in zip(self._pieces, parts, strict=False):
                pieces.append(part[:, :, -1:].clone())
        else:
            self._pieces = [[part] for part in parts]

    def joined(self, forward: Forward, rows: Sequence[StepRow], visibility: Visibility) -> Entry:
        """The entry that the layer would have left, had these steps been one call."""
        last = self.latest[rows[0].kind]
        start, stop = rows[0].key_slots.start, rows[-1].key_slots.stop
        margins = [(row.key_slots.start - start, stop - row.key_slots.stop) for row in rows]
        whole = cat([row.tensors for row in rows], "query", key_margins=margins)
        caches = (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2) for pieces in self._pieces)
        v, *k = (cache[:, :, start - self._first_slot : stop - self._first_slot] for cache in caches)
        evidence = replace(
            last.evidence, z=whole.z, pattern=whole.pattern, gate=whole.gate, output=whole.output
        )
        no_transport = last.call.no_transport
        if evidence.read_weights is not None:
            try:
                evidence.take_weights(evidence.read_weights(), last.module, forward)
            except NotApplicableError as reason:
                no_transport = str(reason)
        attention = replace(
            last.call.attention,
            visibility=visibility,
            q=whole.q,
            k=k[0] if k else None,
            bias=whole.bias,
            given_scores=whole.given_scores,
            given_pattern=whole.given_pattern,
        )
        call = replace(
            last.call,
            attention=attention,
            tokens=forward.tokens(*visibility.query_real.shape),
            v=v,
            x=whole.x if last.call.source_tokens is None else last.call.x,
            state=whole.state,
            query_state=None,
            value_scale=whole.value_scale,
            residual=whole.residual,
            weights=evidence.weights,
            no_transport=no_transport,
        )
        forward.follow_cache(last.key, call)
        return last.with_record(forward, call, evidence, whole.stream)


class Step(Queue):
    """The queue of a decoding step. It shows nothing itself: it keeps each layer's row, and then joins its history."""

    # Set as it ends.
    tokens: Tokens

    def __init__(self, forward: Forward, observers: list[Observer]) -> None:
        super().__init__(forward, observers)
        earlier = forward.history.steps
        if not earlier and forward.generation is not None:
            forward.generation.histories.append(forward.history)
        # Both by each layer's key. All the steps that wait share the first.
        self.layers: dict[Hashable, LayerSteps] = earlier[-1].layers if earlier else {}
        self.rows: dict[Hashable, StepRow] = {}

    def add(self, entry: Entry) -> None:
        if entry.key not in self.layers:
            self.layers[entry.key] = LayerSteps(entry)
        self.rows[entry.key] = self.layers[entry.key].add(entry)

    def end(self) -> list[int]:
        if not self.rows or any(keys - self.rows.keys() for keys in self._waiting.values()):
            # An observer that misses no layer has not been shown the step either, and so may not count it.
            self._waiting = {o: keys - self.rows.keys() or keys for o, keys in self._waiting.items()}
            return super().end()
        history = self.forward.history
        with history.lock:
            assert history.tokens is not None
            self.tokens = history.tokens
            history.steps.append(self)
            if len(history.steps) >= history.steps[0].capacity:
                drain_steps(history)
        return []

    @cached_property
    def capacity(self) -> float:
        """How many steps like this one may wait."""
        size = sum(
            tensor.nbytes for row in self.rows.values() for tensor in row.tensors if tensor is not None
        )
        return min(MAX_STEPS, MAX_STEP_BYTES / size)

    def flush(self) -> None:
        drain_steps(self.forward.history)


@torch.no_grad()
def drain_steps(history: History) -> None:
    with history.lock:
        steps, history.steps = history.steps, []
        if not steps:
            return
        cuts = [index for index in range(1, len(steps)) if not _can_join(steps[index - 1], steps[index])]
        try:
            for start, stop in pairwise([0, *cuts, len(steps)]):
                _show_joined(steps[start:stop])
        finally:
            # Only now, so that a reader in another thread waits for them.
            for step in steps:
                step.withdraw()


def _can_join(step: Step, following: Step) -> bool:
    if [row.kind for row in step.rows.values()] != [row.kind for row in following.rows.values()]:
        return False
    return all(observer.can_join(step.tokens, following.tokens) for observer in step.observers)


def _show_joined(steps: list[Step]) -> None:
    last = steps[-1]
    forward = copy.copy(last.forward)
    forward.known_tokens = joined_tokens([step.tokens for step in steps])
    forward.verdicts = [verdict for step in steps for verdict in step.forward.verdicts]
    forward.projected = forward.projected | project_weights(_unprojected(last))
    queue = Queue(forward, last.observers)
    # Layers share a few masks.
    visibilities: dict[tuple[Visibility, ...], Visibility] = {}

    def joined(key: Hashable) -> Entry:
        rows = [step.rows[key] for step in steps]
        own = tuple([row.visibility for row in rows])
        if own not in visibilities:
            visibilities[own] = joined_visibility(own, [row.key_slots for row in rows])
        return last.layers[key].joined(forward, rows, visibilities[own])

    try:
        for (device, dtype), keys in groupby(last.rows, lambda key: last.layers[key].autocast):
            with no_autocast(torch.device(device)) if dtype is None else torch.autocast(device, dtype):
                for entries in _held_together(map(joined, keys)):
                    queue.drain(*entries)
        queue.finish()
    finally:
        queue.abandon(failed=True)


def _held_together(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    """As many layers at a time as fit the budget. Weights that had to be computed or fetched are held for one."""
    held: list[Entry] = []
    size = 0
    for entry in entries:
        held.append(entry)
        size += 2 * entry.call.v.nbytes
        if size > MAX_STEP_BYTES or not entry.evidence.weights_persist:
            yield held
            held, size = [], 0
    yield held


def _unprojected(step: Step) -> Iterator[Unprojected]:
    """The weights that must be projected afresh. The prompt's projection of plain parameters still stands."""
    for key, row in step.rows.items():
        entry = step.layers[key].latest[row.kind]
        known = step.forward.projected.get(entry.module)
        if entry.evidence.read_weights is not None and (known is None or not known.marks):
            with suppress(NotApplicableError):
                weights = entry.evidence.read_weights()
                yield Unprojected(entry.module, weights.W_V, weights.W_O, marks=None)
