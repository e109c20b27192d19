"""Decoding steps wait for each other, since one row costs nearly as much to measure as many do. They are then joined
into one entry for each layer, as if they had been a prompt (`layer_steps.py`).

A step joins those that wait only if it ran in the same way, on the same cache and weights. Otherwise they are shown
first, from what they have kept, and the step is then shown at once. So a change is measured as it would be one step at
a time, and any refusal of it is prompt.
"""

import copy
import threading
from collections.abc import Hashable, Iterator
from functools import cache, cached_property
from itertools import groupby, pairwise

import torch

from headwalk.record import Tokens
from headwalk.record.reindexing import joined_tokens, joined_visibility
from headwalk.tap.checksums import Checksums
from headwalk.tap.clients import Observer
from headwalk.tap.decoding import History
from headwalk.tap.entry import Entry
from headwalk.tap.forward import Forward
from headwalk.tap.layer_steps import LayerSteps, StepRow, can_be_joined, joined_edges, row_of
from headwalk.tap.queue import Queue
from headwalk.tap.random_projections import project_ahead
from headwalk.tap.verdicts import read_together
from headwalk.tap.verifying import check_edited
from headwalk.transport.precision import no_autocast

MAX_STEPS = 64
MAX_STEP_BYTES = 2**28
# Larger copies of the cache and the weights are kept off the device.
MAX_COPY_BYTES = 2**28


class Step(Queue):
    """The queue of a decoding step. It shows nothing itself: it keeps each layer's row, and then joins its history."""

    # Set as it ends.
    tokens: Tokens
    _checksums: Checksums

    def __init__(
        self, forward: Forward, observers: list[Observer], edits: tuple[str, ...], is_exposed: bool
    ) -> None:
        """It `is_exposed` if any of the user's code can run between two steps."""
        super().__init__(forward, observers, edits)
        self.edits = edits
        self.thread = threading.get_ident()
        self.is_exposed = is_exposed
        self.in_inference_mode = torch.is_inference_mode_enabled()
        earlier = forward.history.steps
        # All by each layer's key. The steps that wait share the first.
        self.layers: dict[Hashable, LayerSteps] = earlier[-1].layers if earlier else {}
        self.rows: dict[Hashable, StepRow] = {}
        # The kind of device and the dtype, which sets how much rounding a check allows.
        self.autocast: dict[Hashable, tuple[str, torch.dtype | None]] = {}
        self._own: dict[Hashable, Entry] = {}

    def add(self, entry: Entry) -> None:
        key, device = entry.key, entry.call.v.device.type
        self._own[key] = entry
        self.rows[key] = row_of(entry)
        self.autocast[key] = (
            device,
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
        )
        if key in self.layers:
            self.layers[key].add(entry, self.rows[key])

    def end(self) -> list[int]:
        entries, self._own = self._own, {}
        if not self.rows or any(keys - self.rows.keys() for keys in self._waiting.values()):
            # An observer that misses no layer has not been shown the step either, and so may not count it.
            self._waiting = {o: keys - self.rows.keys() or keys for o, keys in self._waiting.items()}
            return super().end()
        history = self.forward.history
        with history.lock, torch.no_grad():
            assert history.tokens is not None
            self.tokens = history.tokens
            try:
                self._join(history, entries)
            except BaseException:
                self.withdraw()
                raise
        return []

    def _join(self, history: History, entries: dict[Hashable, Entry]) -> None:
        check_edited(self.forward)
        cache_may_change = self.is_exposed or self.forward.edits_vectors
        is_alone = not all(can_be_joined(entry.call) for entry in entries.values())
        if not is_alone:
            self._checksums = Checksums(entries, self.rows, cache_may_change, self.is_exposed)
            is_alone = self._stands_out(history.steps[-1] if history.steps else None)
        if is_alone:
            drain_steps(history)
        if not history.steps:
            self.layers = {key: LayerSteps(entry, self.rows[key]) for key, entry in entries.items()}
            if not is_alone and (cache_may_change or self.forward.inputs.cache_is_overwritten):
                self._keep_copies()
        history.steps.append(self)
        if is_alone or len(history.steps) >= history.steps[0].capacity:
            drain_steps(history)

    def _keep_copies(self) -> None:
        if self.is_exposed:
            self.project_weights(self.forward)
        for layer in self.layers.values():
            layer.keep_copies(self.is_exposed, MAX_COPY_BYTES / len(self.layers))

    @property
    def _way_of_running(self) -> object:
        kinds = [(key, row.kind) for key, row in self.rows.items()]
        return kinds, self.autocast, self.in_inference_mode

    def _stands_out(self, earlier: "Step | None") -> bool:
        """Whether it differs from the step before, or has failed a check already. This may wait for the device."""
        if earlier is not None:
            if self._way_of_running != earlier._way_of_running or not self._checksums.agree_with(
                earlier._checksums
            ):
                return True
            del earlier._checksums
        return any(
            flag.any() for flag in read_together([verdict.failed for verdict in self.forward.verdicts])
        )

    def project_weights(self, forward: Forward) -> None:
        """All the layers' together, with one wait."""
        weighed = (layer.latest.module for layer in self.layers.values() if layer.latest.needs.weights)
        project_ahead(dict.fromkeys(weighed), forward.projected)

    @cached_property
    def capacity(self) -> float:
        """How many steps like this one may wait."""
        size = sum(
            tensor.nbytes for row in self.rows.values() for tensor in row.tensors if tensor is not None
        )
        return min(MAX_STEPS, MAX_STEP_BYTES / size)

    def flush(self) -> None:
        drain_steps(self.forward.history)


def drain_steps(history: History) -> None:
    with history.lock:
        steps, history.steps = history.steps, []
        if not steps:
            return
        cuts = [index for index in range(1, len(steps)) if not _can_join(steps[index - 1], steps[index])]
        try:
            with torch.inference_mode(steps[0].in_inference_mode), torch.no_grad():
                for start, stop in pairwise([0, *cuts, len(steps)]):
                    _show_joined(steps[start:stop])
        finally:
            # Only now, so that a reader in another thread waits for them.
            for step in steps:
                step.withdraw()


def _can_join(step: Step, following: Step) -> bool:
    return all(observer.can_join(step.tokens, following.tokens) for observer in step.observers)


def _show_joined(steps: list[Step]) -> None:
    last = steps[-1]
    forward = copy.copy(last.forward)
    forward.known_tokens = joined_tokens([step.tokens for step in steps])
    forward.verdicts = [verdict for step in steps for verdict in step.forward.verdicts]
    if not last.is_exposed:
        last.project_weights(forward)
    queue = Queue(forward, last.observers, last.edits)
    # Layers share a few masks and edge sets.
    visibility_of, edges_of = cache(joined_visibility), cache(joined_edges)

    def joined(key: Hashable) -> Entry:
        rows = [step.rows[key] for step in steps]
        slots = tuple([row.key_slots for row in rows])
        visibility = visibility_of(tuple([row.visibility for row in rows]), slots)
        edges = tuple(edges_of(own, slots) for own in zip(*(row.edge_sets for row in rows), strict=True))
        return last.layers[key].joined(forward, rows, visibility, edges)

    try:
        for (device, dtype), keys in groupby(last.rows, last.autocast.__getitem__):
            with no_autocast(torch.device(device)) if dtype is None else torch.autocast(device, dtype):
                for entries in _held_together(map(joined, keys)):
                    queue.drain(*entries)
        queue.finish()
    finally:
        queue.abandon(failed=True)


def _held_together(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    """As many layers at a time as fit the budget. Weights that have to be computed or fetched are held for one."""
    held: list[Entry] = []
    size = 0
    for entry in entries:
        held.append(entry)
        size += 2 * entry.call.v.nbytes
        if (weights := entry.call.weights) is not None:
            size += weights.W_V.nbytes + weights.W_O.nbytes
        if size > MAX_STEP_BYTES or not entry.evidence.weights_persist:
            yield held
            held, size = [], 0
    yield held
