"""The one place where work is put off. Each layer's `Entry` goes into a `Queue`, which decides when to drain.

An entry is checked and shown at once, unless all its observers only add up rows and one of these holds:

- It is of a short prompt on a CPU. Each layer's weights push headwalk's code out of the processor's caches, so it is
  faster to deal with several layers in a row.
- It is of a step of `generate`. One row costs nearly as much to measure as many do, so the steps are kept, and then
  joined into one entry for each layer, as if they had been a prompt.

An entry also waits while the rest of its block is surveyed, on a layer's first call. Whatever waits holds copies of
the tensors that the model might change, within a budget, and is drained before anyone reads a result.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall, Visibility
from headwalk.record.axes import cat
from headwalk.record.gradients import outside_checkpoints
from headwalk.record.joining import joined_tokens, joined_visibility
from headwalk.tap.clients import Observer
from headwalk.tap.delivery import Delivery, check
from headwalk.tap.entry import Entry
from headwalk.tap.forward import Forward
from headwalk.tap.random_projections import Unprojected, project_weights, weight_marks
from headwalk.transport.ov import is_absent

# Entries of q, or of the host's own scores: in one layer of a prompt, and in all those that wait. More would lose
# the gain to page faults.
SMALL_CALL = 2**17
PROMPT_BUDGET = 2**19
MAX_STEPS = 64
MAX_STEP_BYTES = 2**28

# The layers' entries in one decoding step.
Step = list[Entry]


class Queue:
    """The entries of one forward call that are not yet shown; or, if it `holds_steps`, of many decoding steps.

    The `Tap` calls `begin` and `end` round each call, and the drafts `add` their entries in between.
    """

    def __init__(
        self, first: Forward, observers: list[Observer], stack: nn.Module, holds_steps: bool
    ) -> None:
        self.observers = observers
        self.generation = first.generation
        self.holds_steps = holds_steps
        # Those of the call under way, and of the steps that have ended.
        self.entries: list[Entry] = []
        self.steps: list[Step] = []
        self.awaits_block_end = False
        self._stack = stack
        self._history = first.history
        self._delivery: Delivery | None = None
        self._thread = threading.get_ident()
        self._caches: dict[Hashable, _LayerCache] = {}
        self._size = 0
        self._step_bytes = 0
        if holds_steps and self.generation is not None:
            self.generation.on_end.append(self.flush)

    def begin(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._history.queue = self
        for observer in self.observers:
            observer.queues[self] = None

    def add(self, entry: Entry) -> None:
        if self.holds_steps:
            if entry.key not in self._caches:
                self._caches[entry.key] = _LayerCache(entry)
            self.entries.append(_as_step(entry, self._caches[entry.key]))
        elif self._has_room_for(entry):
            self.entries.append(_with_copies(entry))
        else:
            self.drain(entry)

    def _has_room_for(self, entry: Entry) -> bool:
        assert self._delivery is not None
        call, evidence = entry.call, entry.evidence
        # An observer's last layer drains the queue, so that it can end the forward call there.
        if not entry.needs.streams or entry.key in self._delivery.last_keys:
            return False
        if (
            evidence.is_edited
            or not evidence.weights_last
            or call.dropout
            or call.attention.edges is not None
        ):
            return False
        source = call.attention.source
        self._size += source.numel()
        return source.is_cpu and source.numel() <= SMALL_CALL and self._size <= PROMPT_BUDGET

    def add_until_block_end(self, entry: Entry) -> None:
        """Its frame is known only once the rest of the block has shown what becomes of the output. By then the model
        may have changed its states in place, or let go of weights that it had fetched.
        """
        self.drain()
        with outside_checkpoints():
            check(entry)
        call, evidence = entry.call, entry.evidence
        if not entry.needs.gradients and call.weights is not None:
            copy = _Copier()
            parts = {name: getattr(call.weights, name) for name in ("W_V", "b_V", "W_O", "b_O")}
            weights = replace(
                call.weights, **{n: copy(part) for n, part in parts.items() if not is_absent(part)}
            )
            evidence.output = copy(evidence.output)
            entry.call = replace(call, weights=weights, **copy.of(call, "x", "state", "residual", "output"))
        self.entries.append(entry)
        self.awaits_block_end = True

    def drain(self, *newest: Entry) -> None:
        """Show the entries of the call under way, and then any that has not waited. After an error, drop the rest."""
        assert self._delivery is not None
        for entry in (*self._take(), *newest):
            self._delivery.show(entry)

    def _take(self) -> list[Entry]:
        entries, self.entries = self.entries, []
        self._size = 0
        self.awaits_block_end = False
        for entry in entries:
            projected = entry.evidence.projected
            if (
                projected is None
                or entry.evidence.is_checked
                or projected.marks == weight_marks(entry.module)
            ):
                continue
            entry.call = entry.call.without_transport(
                "a hook changed its weights later in the same forward call"
            )
        return entries

    def end(self) -> list[int]:
        """The call has ended, or has been cut short. Returns the layers that observers waited for in vain."""
        delivery, entries = self._delivery, self._take()
        assert delivery is not None
        try:
            if self.holds_steps:
                ran = {entry.key for entry in entries}
                if ran and all(keys <= ran for keys in delivery.waiting.values()):
                    self._add_step(entries)
                    return []
                # None of the observers has been shown the step, so none may count it.
                delivery.waiting = {
                    observer: keys - ran or keys for observer, keys in delivery.waiting.items()
                }
                entries = []
            delivery.finish(entries)
            return delivery.abandon()
        finally:
            with self._history.lock:
                self._delivery = None
                self._retire_if_empty()

    def _add_step(self, step: Step) -> None:
        with self._history.lock:
            if not self.steps:
                self._step_bytes = sum(
                    row.nbytes for entry in step for row in _rows(entry) if row is not None
                )
            self.steps.append(step)
            if len(self.steps) >= MAX_STEPS or len(self.steps) * self._step_bytes >= MAX_STEP_BYTES:
                self._drain_steps()

    def flush(self) -> None:
        """Complete all that can be completed, because someone is about to read a result."""
        with self._history.lock:
            try:
                self._drain_steps()
            finally:
                self._retire_if_empty()
        # To another thread, a call that is still running does not count yet.
        if threading.get_ident() == self._thread and self._delivery is not None and self._delivery.ready:
            self._delivery.finish(self._take())

    def _retire_if_empty(self) -> None:
        if self.steps or self._delivery is not None:
            return
        self._caches.clear()
        if self._history.queue is self:
            self._history.queue = None
        for observer in self.observers:
            observer.queues.pop(self, None)

    @torch.no_grad()
    def _drain_steps(self) -> None:
        steps, self.steps = self.steps, []
        if not steps:
            return
        kinds = [[_kind(entry) for entry in step] for step in steps]
        tokens = [step[0].call.tokens for step in steps]
        cuts = [
            index
            for index in range(1, len(steps))
            if kinds[index - 1] != kinds[index]
            or not all(observer.can_join(tokens[index - 1], tokens[index]) for observer in self.observers)
        ]
        for start, stop in pairwise([0, *cuts, len(steps)]):
            self._show_joined(steps[start:stop])

    def _show_joined(self, steps: list[Step]) -> None:
        tokens = joined_tokens([step[0].call.tokens for step in steps])
        forward = Forward.of_steps([step[0].forward for step in steps], tokens)
        forward.projected = forward.projected | project_weights(_unprojected(steps[-1], forward))
        delivery = Delivery(forward, self.observers, self._stack)
        # Layers share a few masks.
        visibilities: dict[tuple[Visibility, ...], Visibility] = {}
        try:
            for entries in zip(*steps, strict=True):
                cache = self._caches[entries[0].key]
                own = tuple(entry.call.attention.visibility for entry in entries)
                if own not in visibilities:
                    visibilities[own] = joined_visibility(own, [_key_slots(entry.call) for entry in entries])
                with cache.autocast():
                    delivery.show(_joined(forward, entries, visibilities[own], cache))
            delivery.finish()
        finally:
            delivery.abandon(failed=True)


class _Copier:
    """Copies each tensor once, since a layer's x, stream and residual may be the same one."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, tensor.detach().clone()
        return self._copies[id(tensor)][1]

    def of(self, record: object, *names: str) -> dict[str, Any]:
        return {name: self(tensor) for name in names if (tensor := getattr(record, name)) is not None}


def _with_copies(entry: Entry, **changes: Any) -> Entry:
    """With its own copies of the states, which later layers may write over, and any `changes` to its record."""
    copy, evidence = _Copier(), entry.evidence
    names = ("x", "state", "residual") if entry.needs.weights and "x" not in changes else ("residual",)
    entry.call = replace(entry.call, **copy.of(entry.call, *names), **changes)
    entry.stream = copy(entry.stream)
    evidence.output = copy(evidence.output)
    evidence.pattern = copy(evidence.pattern)
    return entry


class _LayerCache:
    """One layer's k and v, for all the slots that the queue's steps saw. The steps' own entries hold neither.

    A model's cache that only grows holds them all, so its latest tensors serve. If it drops keys or is written over,
    they are the tensors of the last step before that, and each later step's newest key.
    """

    def __init__(self, first: Entry) -> None:
        v = first.call.v
        self.no_values = v.new_empty(*v.shape[:2], 0, v.shape[3])
        # As the model ran, since it sets how much rounding a check allows.
        self.autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        if torch.is_autocast_enabled(kind := v.device.type):
            self.autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind))
        self._is_overwritten = first.forward.inputs.cache_is_overwritten
        self._first_slot = first.call.first_key_slot
        self._pieces: list[list[Tensor]] = []

    def add(self, call: AttentionCall, k: Tensor | None) -> None:
        parts = [call.v] if k is None else [call.v, k]
        if not self._pieces:
            self._pieces = [[part.clone() if self._is_overwritten else part] for part in parts]
        elif call.source_tokens is not None:
            return
        elif self._is_overwritten or call.first_key_slot > self._first_slot:
            for pieces, part in zip(self._pieces, parts, strict=False):
                pieces.append(part[:, :, -1:].clone())
        else:
            self._pieces = [[part] for part in parts]

    def between(self, start: int, stop: int) -> list[Float[Tensor, "batch group key _"]]:
        """v, and k where the scores come from it."""
        wholes = (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2) for pieces in self._pieces)
        return [whole[:, :, start - self._first_slot : stop - self._first_slot] for whole in wholes]


def _as_step(entry: Entry, cache: _LayerCache) -> Entry:
    """With copies of its one row, and with its keys and values left in the `cache`."""
    call, attention = entry.call, entry.call.attention
    # The host's own scores serve in place of q and k, unless they have been capped.
    uses_q_and_k = attention.given_scores is None or attention.softcap is not None
    cache.add(call, attention.k if uses_q_and_k else None)
    copy = _Copier()
    rows = copy.of(attention, "bias", "given_scores", "given_pattern")
    attention = replace(attention, q=copy(attention.q) if uses_q_and_k else None, k=None, **rows)
    changes: dict[str, Any] = {"attention": attention, "v": cache.no_values, "query_state": None}
    if not entry.needs.weights:
        changes["x"] = None
    elif call.source_tokens is not None:
        # It is the encoder's, and the same in every step.
        changes["x"] = call.x
    return _with_copies(entry, **changes)


class _Rows(NamedTuple):
    """The tensors of an entry that have a row for each decoding step."""

    q: Float[Tensor, "batch head query d_key"] | None
    bias: Float[Tensor, "batch head query key"] | None
    given_scores: Float[Tensor, "batch head query key"] | None
    given_pattern: Float[Tensor, "batch head query key"] | None
    x: Float[Tensor, "batch query d_in"] | None
    state: Float[Tensor, "batch query d_state"] | None
    value_scale: Float[Tensor, "batch query group"] | None
    residual: Float[Tensor, "batch query d_model"] | None
    z: Float[Tensor, "batch query head d_head"] | None
    pattern: Float[Tensor, "batch head query key"] | None
    gate: Float[Tensor, "batch query head d_gate"] | None
    output: Float[Tensor, "batch query d_out"] | None
    stream: Float[Tensor, "batch query d_stream"] | None


def _rows(entry: Entry) -> _Rows:
    call, attention, evidence = entry.call, entry.call.attention, entry.evidence
    x = call.x if call.source_tokens is None else None
    return _Rows(
        *(attention.q, attention.bias, attention.given_scores, attention.given_pattern),
        *(x, call.state, call.value_scale, call.residual),
        *(evidence.z, evidence.pattern, evidence.gate, evidence.output, entry.stream),
    )


def _kind(entry: Entry) -> Hashable:
    """Two steps can be joined only if these are equal."""
    call = entry.call
    absent = tuple([row is None for row in _rows(entry)])
    return entry.key, absent, call.attention.scale, call.attention.softcap, call.dropout, call.no_transport


def _key_slots(call: AttentionCall) -> range:
    slots = call.key_tokens.slots
    return range(slots - call.attention.visibility.key_real.shape[1], slots)


def _unprojected(step: Step, forward: Forward) -> Iterator[Unprojected]:
    """The weights that must be projected afresh. The prompt's projection of plain parameters still stands."""
    for entry in step:
        known = forward.projected.get(entry.module)
        if entry.evidence.read_weights is not None and (known is None or not known.marks):
            with suppress(NotApplicableError):
                weights = entry.evidence.read_weights()
                yield Unprojected(entry.module, weights.W_V, weights.W_O, marks=None)


def _joined(forward: Forward, steps: tuple[Entry, ...], visibility: Visibility, cache: _LayerCache) -> Entry:
    """The entry that a layer would have left, had these steps been one call."""
    last, slots = steps[-1], [_key_slots(entry.call) for entry in steps]
    start, stop = slots[0].start, slots[-1].stop
    margins = [(own.start - start, stop - own.stop) for own in slots]
    rows = cat([_rows(entry) for entry in steps], "query", key_margins=margins)
    v, *k = cache.between(start, stop)
    attention = replace(
        last.call.attention,
        visibility=visibility,
        q=rows.q,
        k=k[0] if k else None,
        bias=rows.bias,
        given_scores=rows.given_scores,
        given_pattern=rows.given_pattern,
    )
    evidence = replace(last.evidence, z=rows.z, pattern=rows.pattern, gate=rows.gate, output=rows.output)
    no_transport = last.call.no_transport
    if evidence.read_weights is not None:
        try:
            evidence.take_weights(evidence.read_weights(), last.module, forward)
        except NotApplicableError as reason:
            no_transport = str(reason)
    call = replace(
        last.call,
        attention=attention,
        tokens=forward.tokens(*visibility.query_real.shape),
        v=v,
        x=last.call.x if rows.x is None else rows.x,
        state=rows.state,
        value_scale=rows.value_scale,
        residual=rows.residual,
        weights=evidence.weights,
        no_transport=no_transport,
    )
    forward.follow_cache(last.key, call)
    entry = last.with_record(call, evidence, rows.stream)
    entry.forward = forward
    return entry
