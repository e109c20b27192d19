"""What one layer's decoding steps keep while they wait, and how that becomes one entry.

Each step's record points at the whole cache, so keeping many records would keep many caches. A step therefore leaves
only copies of its own row. What the steps share is kept once: the tensors with an entry for each key, such as k and v,
and those that last from step to step, such as the weights.

Where something could change what they share, that is kept as a copy, and each step checks that it read the same
(`checksums.py`).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import NotApplicableError
from headwalk.record import Attention, AttentionCall, EdgeSet, Visibility, upload
from headwalk.record.axes import as_it_is, cat, map_tensors, take
from headwalk.record.key_sets import lengths_of, zones_of
from headwalk.tap.entry import Entry, copies
from headwalk.tap.forward import Forward
from headwalk.tap.random_projections import projection_of
from headwalk.transport.frames import Frame
from headwalk.transport.ov import OVWeights, is_absent

ByKey = Float[Tensor, "batch _group _key _d"]


class StepTensors(NamedTuple):
    """All that differs between one step's entry and the next's, but for what has an entry for each key."""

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
    row_scale: Float[Tensor, "batch head query"] | None


class StepRow(NamedTuple):
    """What one step leaves of one layer."""

    tensors: StepTensors
    # The masked ones, and then the dropped.
    edge_sets: tuple[EdgeSet, ...]
    visibility: Visibility
    key_slots: range
    # Two steps can be joined only if these are equal.
    kind: object


class Lasting(NamedTuple):
    """What each step of a layer reads, and none of them changes."""

    weights: OVWeights | None
    # The record's, which an edit may have changed.
    edited_weights: OVWeights | None
    no_transport: str | None
    frame: Frame | str
    sink_logits: Float[Tensor, "head"] | None
    gain: Float[Tensor, "head d_head"] | None
    # In cross-attention, x is the encoder's.
    source: Float[Tensor, "batch key d_in"] | None


def _uses_q_and_k(attention: Attention) -> bool:
    """The host's own scores serve in their place, unless they have been capped."""
    return attention.given_scores is None or attention.softcap is not None


def can_be_joined(call: AttentionCall) -> bool:
    """An edit's method, a recipe that lends rows, and learned routes each belong to their one step."""
    return not call.attention.rewrites and call.attention.block_scores is None and call.routes is None


def row_of(entry: Entry) -> StepRow:
    call, attention, evidence = entry.call, entry.call.attention, entry.evidence
    the_models = copies(
        attention.q if _uses_q_and_k(attention) else None,
        attention.bias,
        attention.given_scores,
        attention.given_pattern,
        evidence.pattern,
        call.x if entry.needs.weights and call.source_tokens is None else None,
        call.state,
        call.residual,
        entry.stream,
        evidence.output,
    )
    tensors = StepTensors(*the_models, call.value_scale, evidence.gate, evidence.z, attention.row_scale)  # type: ignore[call-arg]
    edge_sets = attention.masked + attention.dropped
    v = call.v
    kind = (
        [tensor is None for tensor in tensors],
        (attention.scale, attention.softcap, call.dropout, call.no_transport, evidence.z_check),
        (
            len(attention.masked),
            [(edges.rows.shape, lengths_of(zones_of(edges.keys))) for edges in edge_sets],
        ),
        (v.shape[1], v.dtype, v.device, can_be_joined(call)),
        (id(call.held_slots), call.unknown_keys),
    )
    return StepRow(tensors, edge_sets, attention.visibility, call.key_range, kind)


def by_key(entry: Entry) -> list[ByKey]:
    """v, and k if the scores come from it."""
    attention, v = entry.call.attention, entry.call.v
    return [v, attention.k] if attention.k is not None and _uses_q_and_k(attention) else [v]


def lasting_of(entry: Entry) -> Lasting:
    """As the model has it now."""
    call, evidence = entry.call, entry.evidence
    weights, no_transport, frame = evidence.weights, call.no_transport, call.frame
    if evidence.read_weights is not None:
        try:
            weights = evidence.read_weights()
        except NotApplicableError as reason:
            no_transport = str(reason)
    if weights is not None and entry.surroundings is not None:
        frame = entry.surroundings.frame(entry, None)
    edited = None if call.weights is evidence.weights else call.weights
    source = None if call.source_tokens is None else call.x
    return Lasting(weights, edited, no_transport, frame, call.attention.sink_logits, evidence.gain, source)


def with_each_tensor(lasting: Lasting, change: Callable[[Tensor], Tensor]) -> Lasting:
    """A frame is left alone, since it holds copies already."""

    def changed(tensor: Tensor, *_: Any) -> Tensor:
        return tensor if is_absent(tensor) else change(tensor)

    return map_tensors(lasting, changed, handlers={Frame: as_it_is})


def joined_edges(steps: Sequence[EdgeSet], slots: Sequence[range]) -> EdgeSet:
    """Of steps that agree on which keys are chosen. `slots` are those of each step's keys."""
    # Each key is taken from the first step that saw it.
    seen = [slots[0].start, *(own.stop for own in slots[:-1])]
    parts = [
        take(step, {"key": slice(stop - own.start, None)})
        for step, own, stop in zip(steps, slots, seen, strict=True)
    ]
    return cat(parts, "query", "key", takes_whole_heads=False)


class LayerSteps:
    """What one layer's waiting steps share.

    A cache that only grows holds all the slots that they saw, so its latest tensors serve. If it drops keys, is written
    over or could be changed, they are the tensors of the last step before that, and each later step's newest key.
    """

    def __init__(self, entry: Entry, row: StepRow) -> None:
        self.latest = entry
        self._kind = row.kind
        self._slots = row.key_slots
        self._first = by_key(entry)
        self._newest: list[list[ByKey]] = []
        self._has_copies = False
        self._lasting: Lasting | None = None
        self._projected = entry.evidence.projected

    def keep_copies(self, of_lasting: bool, budget: float) -> None:
        """More than `budget` bytes are kept in the host's memory."""
        tensors = list(self._first)
        lasting = self._settled(self.latest.forward) if of_lasting else None
        if lasting is not None and lasting.weights is not None:
            tensors += [lasting.weights.W_V, lasting.weights.W_O]
        device = "cpu" if sum(tensor.nbytes for tensor in tensors) > budget else None

        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device or tensor.device, copy=True)

        self._first = [copy(part) for part in self._first]
        self._lasting = None if lasting is None else with_each_tensor(lasting, copy)
        self._has_copies = True

    def _settled(self, forward: Forward) -> Lasting:
        """With the memo of what has been derived from these weights."""
        entry = self.latest
        lasting = lasting_of(entry)
        self._projected = entry.evidence.projected
        if lasting.weights is None or self._projected is not None:
            return lasting
        self._projected = projection_of(entry.module, lasting.weights, forward.projected)
        return lasting._replace(weights=replace(lasting.weights, memo=self._projected.memo))

    def add(self, entry: Entry, row: StepRow) -> None:
        if row.kind != self._kind:
            return
        self.latest = entry
        if row.key_slots.stop == self._slots.stop:
            return
        if self._has_copies or row.key_slots.start > self._slots.start:
            self._newest.append(copies(*(part[:, :, -1:] for part in by_key(entry))))
        else:
            self._first = by_key(entry)
        self._slots = range(self._slots.start, row.key_slots.stop)

    def joined(
        self, forward: Forward, rows: Sequence[StepRow], visibility: Visibility, edges: tuple[EdgeSet, ...]
    ) -> Entry:
        """The entry that the layer would have left, had these steps been one call."""
        last = self.latest
        device = last.call.v.device
        start, stop = rows[0].key_slots.start, rows[-1].key_slots.stop
        margins = [(row.key_slots.start - start, stop - row.key_slots.stop) for row in rows]
        whole = cat([row.tensors for row in rows], "query", key_margins=margins)
        slots = slice(start - self._slots.start, stop - self._slots.start)
        pieces = zip((upload(part, device) for part in self._first), *self._newest, strict=True)
        v, *k = ((torch.cat(own, 2) if self._newest else own[0])[:, :, slots] for own in pieces)
        if self._lasting is None:
            lasting = self._settled(forward)
        else:
            lasting = with_each_tensor(self._lasting, lambda tensor: upload(tensor, device))
        evidence = replace(
            last.evidence,
            z=whole.z,
            pattern=whole.pattern,
            gate=whole.gate,
            gain=lasting.gain,
            output=whole.output,
            weights=lasting.weights,
            projected=self._projected,
            weights_persist=self._projected is None or bool(self._projected.marks),
        )
        masks = len(last.call.attention.masked)
        attention = replace(
            last.call.attention,
            visibility=visibility,
            q=whole.q,
            k=k[0] if k else None,
            bias=whole.bias,
            sink_logits=lasting.sink_logits,
            given_scores=whole.given_scores,
            given_pattern=whole.given_pattern,
            row_scale=whole.row_scale,
            masked=edges[:masks],
            dropped=edges[masks:],
        )
        call = replace(
            last.call,
            attention=attention,
            tokens=forward.tokens(*visibility.query_real.shape),
            v=v,
            x=whole.x if lasting.source is None else lasting.source,
            state=whole.state,
            query_state=None,
            value_scale=whole.value_scale,
            residual=whole.residual,
            frame=lasting.frame,
            stream=None if whole.stream is None else whole.stream.to(device),
            weights=lasting.edited_weights or lasting.weights,
            no_transport=lasting.no_transport,
        )
        if not evidence.is_edited:
            forward.verdicts += forward.cache.verdicts(last.layer, call)
        entry = last.with_record(forward, call, evidence, whole.stream)
        # The record has its frame already.
        entry.surroundings = None
        return entry
