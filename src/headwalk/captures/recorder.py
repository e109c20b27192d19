"""The observer behind `capture`. It copies each record, and keeps each cached key and value only once."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk.captures import Connection
from headwalk.captures.files import refuse_qk
from headwalk.captures.origin import Origin
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import Attention, AttentionCall
from headwalk.record.flat import compact
from headwalk.record.gradients import relaid_fields
from headwalk.tap import Forward, Observer, Sublayer
from headwalk.tap.flags import read_together
from headwalk.tap.query_key import fixed_qk
from headwalk.transport.ov import Factors, OVWeights

T = TypeVar("T")
_SPARE_SLOTS = 32


def _copy(tensor: Tensor) -> Tensor:
    # A broadcast mask stays a broadcast.
    return compact(tensor).detach().clone().expand(tensor.shape)


def _copied(record: T, *but: str) -> T:
    """The model, a cache or an optimiser may go on to overwrite the tensors that a record points to."""
    values = {f.name: getattr(record, f.name) for f in fields(record) if f.name not in but}  # type: ignore[arg-type]
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    copies = {key: _copy(tensor) for key, tensor in {id(t): t for t in tensors.values()}.items()}
    return replace(record, **{name: copies[id(t)] for name, t in tensors.items()})  # type: ignore[type-var]


def _copied_attention(attention: Attention, *but: str) -> Attention:
    rewrites: dict[str, Any] = {
        name: tuple(rewrite.with_lender(_copied_attention) for rewrite in getattr(attention, name))
        for name in ("score_rewrites", "pattern_rewrites")
    }
    return replace(_copied(attention, *but), **rewrites)


def _with_gradients(call: AttentionCall) -> AttentionCall:
    """Hosts hand over views of the model's tensors, and the loss's gradient passes those by."""

    attention = replace(call.attention, **relaid_fields(call.attention, lambda same: same, "q", "k"))
    return replace(call, attention=attention, **relaid_fields(call, lambda same: same, "v", "x", "state"))


def _by_key(call: AttentionCall) -> dict[str, Tensor]:
    """The tensors that a decoding step shares with the steps before it. Their keys run along dimension -2."""
    parts = {"k": call.attention.k, "v": call.v, "x": None if call.source_tokens is None else call.x}
    return {name: part.detach() for name, part in parts.items() if part is not None}


def _point(connection: Connection, name: str, tensor: Tensor) -> None:
    call, change = connection._call, dict[str, Any]({name: tensor})
    connection._call = replace(
        call, **({"attention": replace(call.attention, k=tensor)} if name == "k" else change)
    )


@dataclass(eq=False)
class _Shared:
    """One layer's k or v for a run of slots. Each call's record holds a view of it."""

    name: str
    buffer: Tensor
    slots: range
    users: list[tuple[Connection, range]] = field(default_factory=list)
    # For v: the value scales of its newest slots.
    scales: Tensor | None = None

    def add_scales(self, connection: Connection, slots: range) -> None:
        """Give a decoding step the scales of the cached values too."""
        call, earlier = connection._call, self.scales
        self.scales = new = call.value_scale
        if earlier is not None and new is not None and new.shape[1] == slots.stop - self.slots.stop:
            self.scales = torch.cat([earlier, new], 1)[:, -len(slots) :]
            connection._call = replace(call, value_scale=self.scales)

    def _view(self, start: int, stop: int) -> Tensor:
        return self.buffer[..., start - self.slots.start : stop - self.slots.start, :]

    def differs_from(self, given: Tensor, slots: range) -> Bool[Tensor, ""] | None:
        """Whether the keys that both hold have changed. None if `given` cannot follow on from these."""
        kinds = {(t.shape[:-2], t.shape[-1], t.dtype, t.device) for t in (given, self.buffer)}
        if len(kinds) > 1 or not self.slots.start <= slots.start <= self.slots.stop <= slots.stop:
            return None
        old, new = self._view(slots.start, self.slots.stop), given[..., : self.slots.stop - slots.start, :]
        # Padding may hold NaN.
        return ((old != new) & ((old == old) | (new == new))).any()

    def add(self, connection: Connection, given: Tensor, slots: range) -> None:
        size, known = slots.stop - self.slots.start, self.slots.stop
        with torch.inference_mode(False):
            if size > self.buffer.shape[-2]:
                old, shape = self._view(self.slots.start, known), self.buffer.shape
                self.buffer = torch.empty(
                    *shape[:-2],
                    size + max(_SPARE_SLOTS, size // 16),
                    shape[-1],
                    dtype=old.dtype,
                    device=old.device,
                )
                self._view(self.slots.start, known).copy_(old)
                for user, own in self.users:
                    _point(user, self.name, self._view(own.start, own.stop))
            if slots.stop > known:
                self._view(known, slots.stop).copy_(given[..., known - slots.start :, :])
        self.slots = range(self.slots.start, slots.stop)
        self.users.append((connection, slots))
        _point(connection, self.name, self._view(slots.start, slots.stop))


class Recorder(Observer):
    """`observe` copies each layer's record, and `complete` hands the call's connections and final stream to `keep`.

    A `lean` one keeps only what a patch needs.
    """

    takes_late_checks = keeps_z = True

    def __init__(
        self,
        sublayers: list[Sublayer],
        grad: bool = False,
        origin: Origin | None = None,
        lean: bool = False,
    ) -> None:
        super().__init__(sublayers)
        self.keeps_gradients, self._origin = grad, origin
        self.connections: dict[int, Connection] = {}
        self.needs_weights = self.needs_residual = not lean
        self._final: Tensor | None = None
        self.unfinished_layers: list[int] = []
        self._partial: WeakKeyDictionary[Forward, dict[Sublayer, AttentionCall]] = WeakKeyDictionary()
        self._weights: dict[int, OVWeights] = {}
        self._qk: dict[int, Factors] = {}

    def begin(self, forward: Forward) -> None:
        self._final = None
        forward.inputs.require_within_context()

    def saw_norm(self, args: tuple, output: Any) -> None:
        """A hook for the norms outside the blocks. One that runs after the layers is given the final stream."""
        if self.is_in_scope and self._partial and args:
            self._final = args[0] if self.keeps_gradients else args[0].detach().clone()

    def observe(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, edits: tuple[str, ...]
    ) -> None:
        if self.keeps_gradients and not call.attention.source.requires_grad and not torch.is_grad_enabled():
            raise InputError(
                f"grad=True, but layer {sublayer.layer} ran under no_grad or reentrant checkpointing."
            )
        kept = _with_gradients(call) if self.keeps_gradients else self._detached(sublayer, call)
        self._partial.setdefault(forward, {})[sublayer] = kept

    def _detached(self, sublayer: Sublayer, call: AttentionCall) -> AttentionCall:
        # A cache's tensors stay as they are until the next call, so `complete` can compare them with those it has.
        cached = tuple(_by_key(call)) if call.tokens.past else ()
        call = (
            replace(call, query_state=None)
            if self.needs_weights
            else replace(call, query_state=None, x=None, state=None)
        )
        weights, kept = call.weights, self._weights.get(sublayer.layer)
        if weights is not None:
            # Weights that share a memo hold the same matrices, so one copy serves many calls.
            if kept is not None and kept.memo is weights.memo:
                weights = _copied(replace(weights, W_V=kept.W_V, W_O=kept.W_O), "W_V", "W_O")
            else:
                weights = self._weights[sublayer.layer] = _copied(weights)
        return replace(
            _copied(call, *cached),
            attention=_copied_attention(call.attention, *cached),
            routes=None if call.routes is None else _copied(call.routes),
            weights=weights,
            read_qk=None,
        )

    def _kept_qk(self, forward: Forward, sublayer: Sublayer, call: AttentionCall) -> Callable[[], Factors]:
        known = {} if forward.generation is None else forward.generation.memory
        with suppress(KeyError):
            return known[self, sublayer]
        try:
            new, kept = fixed_qk(sublayer.affine_maps, call), self._qk.get(sublayer.layer)
            if kept is None or not (torch.equal(kept.A, new.A) and torch.equal(kept.B, new.B)):
                kept = self._qk[sublayer.layer] = new
            read: Callable[[], Factors] = partial(Factors, kept.A, kept.B)
        except NotApplicableError as reason:
            read = partial(refuse_qk, str(reason))
        # What a prompt of one token cannot show, the next step can.
        if call.query_positions.max() > 0:
            known[self, sublayer] = read
        return read

    def complete(self, forward: Forward) -> None:
        connections = {}
        calls = self._partial.pop(forward)
        if forward.is_trial:
            return
        for sublayer, call in calls.items():
            if sublayer.key in forward.no_transport:
                call = call.without_transport(forward.no_transport[sublayer.key])
            if self.needs_weights and not self.keeps_gradients:
                call = replace(call, read_qk=self._kept_qk(forward, sublayer, call))
            connections[sublayer.layer] = Connection(
                call, sublayer.layer, sublayer.name, _origin=self._origin
            )
        if not self.keeps_gradients and (forward.has_cache or forward.inputs.past):
            self._share(forward.history.state.setdefault((self, "keys"), {}), connections)
        final, self._final, packing = self._final, None, forward.packing
        self.keep(forward, connections, final if final is None or packing is None else packing.apart(final))

    def keep(self, forward: Forward, connections: dict[int, Connection], final: Tensor | None) -> None:
        self.connections.update(connections)

    def _share(self, shared: dict[tuple[int, str], _Shared], connections: dict[int, Connection]) -> None:
        parts: dict[tuple[int, str], tuple[Connection, Tensor, range]] = {}
        for layer, connection in connections.items():
            slots = range(connection._call.first_key_slot, connection._call.key_tokens.slots)
            parts |= {
                (layer, name): (connection, part, slots) for name, part in _by_key(connection._call).items()
            }
        flags = {at: shared[at].differs_from(*parts[at][1:]) for at in parts.keys() & shared.keys()}
        compared = {at: flag for at, flag in flags.items() if flag is not None}
        changed = dict(zip(compared, read_together(list(compared.values())), strict=True))
        for at, (connection, part, slots) in parts.items():
            if changed.get(at, True):
                shared[at] = _Shared(at[1], _copy(part) if connection._call.tokens.past else part, slots)
            if at[1] == "v":
                shared[at].add_scales(connection, slots)
            shared[at].add(connection, part, slots)

    def abandon(self, forward: Forward, missing: list[int]) -> None:
        self._partial.pop(forward, None)
        self.unfinished_layers = missing
