"""The observer behind `capture`, which turns each layer's record into a `Connection`.

A record points to the model's own tensors, which a cache, an optimiser or the model itself may go on to overwrite. So
the recorder copies it, unless gradients are wanted. Each decoding step holds the keys and values of all the steps
before it, and copying those every time would take memory quadratic in the length. So they share one `_CacheCopy`.
"""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk.captures import Connection
from headwalk.captures.files import with_qk
from headwalk.captures.origin import Origin
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import AttentionCall, EdgeSet, Tokens, Visibility
from headwalk.record.attention import BlockScores
from headwalk.record.autograd import relaid
from headwalk.record.axes import Axes, as_it_is, map_tensors
from headwalk.record.edge_lists import EdgeList
from headwalk.record.tables import compact
from headwalk.tap import Forward, Observer, Sublayer
from headwalk.tap.query_key import fixed_qk
from headwalk.tap.verdicts import read_together
from headwalk.transport.frames import Frame
from headwalk.transport.ov import Factors, OVWeights

T = TypeVar("T")
_SPARE_SLOTS = 32
# Nothing writes over these, and the layers of a call may share them.
_HEADWALKS_OWN = dict.fromkeys((Tokens, Visibility, EdgeSet, EdgeList, BlockScores, Frame), as_it_is)
# The tensors on which a user may call `retain_grad()`.
_RETAINABLE = ("q", "k", "v", "x", "state")


def _copy(tensor: Tensor) -> Tensor:
    # A broadcast mask stays a broadcast.
    return compact(tensor).detach().clone().expand(tensor.shape)


def _copied(record: T, **given: Any) -> T:
    """The model, a cache or an optimiser may go on to overwrite the tensors that a record points to."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor, name: str, axes: Axes) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = _copy(tensor)
        return copies[id(tensor)]

    return map_tensors(record, copy, handlers=_HEADWALKS_OWN, **given)


def _with_gradients(call: AttentionCall) -> AttentionCall:
    """Hosts hand over views of the model's tensors, and the loss's gradient passes those by."""

    def retainable(tensor: Tensor, name: str, axes: Axes) -> Tensor:
        return relaid(tensor, as_it_is) if name in _RETAINABLE else tensor

    return map_tensors(call, retainable, ("batch",), _HEADWALKS_OWN)


def _by_key(call: AttentionCall) -> dict[str, Tensor]:
    """The tensors that a decoding step shares with the steps before it. Their keys run along dimension -2."""
    parts = {"k": call.attention.k, "v": call.v, "x": None if call.source_tokens is None else call.x}
    return {name: part.detach() for name, part in parts.items() if part is not None}


def _point(connection: Connection, name: str, tensor: Tensor) -> None:
    """Make one of a connection's `_by_key` tensors this one."""
    call = connection._call
    change: dict[str, Any] = (
        {"attention": replace(call.attention, k=tensor)} if name == "k" else {name: tensor}
    )
    connection._call = replace(call, **change)


@dataclass(eq=False)
class _CacheCopy:
    """One layer's k or v for a run of slots. Each call's record holds a view of it."""

    name: str
    buffer: Tensor
    slots: range
    users: list[tuple[Connection, range]] = field(default_factory=list)
    # For v: the value scales of its newest slots.
    scales: Tensor | None = None

    def add_scales(self, connection: Connection, slots: range) -> None:
        """Give a decoding step the scales of the cached values too."""
        call = connection._call
        earlier = self.scales
        self.scales = new = call.value_scale
        if earlier is not None and new is not None and new.shape[1] == slots.stop - self.slots.stop:
            self.scales = torch.cat([earlier, new], 1)[:, -len(slots) :]
            connection._call = replace(call, value_scale=self.scales)

    def _view(self, start: int, stop: int) -> Tensor:
        return self.buffer[..., start - self.slots.start : stop - self.slots.start, :]

    def can_take(self, given: Tensor, slots: range) -> bool:
        """Whether `given` has the form of these keys, and follows on from them."""
        forms = {(t.shape[:-2], t.shape[-1], t.dtype, t.device) for t in (given, self.buffer)}
        return len(forms) == 1 and self.slots.start <= slots.start <= self.slots.stop <= slots.stop

    def differs_from(self, given: Tensor, slots: range) -> Bool[Tensor, ""]:
        """Whether the keys that both hold have changed."""
        old, new = self._view(slots.start, self.slots.stop), given[..., : self.slots.stop - slots.start, :]
        # Padding may hold NaN.
        return ((old != new) & ((old == old) | (new == new))).any()

    def add(self, connection: Connection, given: Tensor, slots: range) -> None:
        """Take the slots of `given` that are new, and point the connection at its own."""
        known = self.slots.stop
        with torch.inference_mode(False):
            if slots.stop - self.slots.start > self.buffer.shape[-2]:
                self._grow(slots.stop - self.slots.start)
            if slots.stop > known:
                self._view(known, slots.stop).copy_(given[..., known - slots.start :, :])
        self.slots = range(self.slots.start, slots.stop)
        self.users.append((connection, slots))
        _point(connection, self.name, self._view(slots.start, slots.stop))

    def _grow(self, size: int) -> None:
        old = self._view(self.slots.start, self.slots.stop)
        shape = *old.shape[:-2], size + max(_SPARE_SLOTS, size // 16), old.shape[-1]
        self.buffer = torch.empty(shape, dtype=old.dtype, device=old.device)
        self._view(self.slots.start, self.slots.stop).copy_(old)
        for user, own in self.users:
            _point(user, self.name, self._view(own.start, own.stop))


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
        self.keeps_gradients = grad
        self._origin = origin
        self.connections: dict[int, Connection] = {}
        self.needs_weights = self.needs_residual = not lean
        self._final: Tensor | None = None
        self.unfinished_layers: list[int] = []
        self._partial: WeakKeyDictionary[Forward, dict[Sublayer, AttentionCall]] = WeakKeyDictionary()
        self._weights: dict[int, OVWeights] = {}
        self._qk: dict[int, Factors] = {}
        self._qk_by_generation: WeakKeyDictionary[object, dict[Sublayer, Factors | str]] = WeakKeyDictionary()
        # For each cache's history: by layer and tensor.
        self._cached: WeakKeyDictionary[object, dict[tuple[int, str], _CacheCopy]] = WeakKeyDictionary()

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
        given: dict[str, Any] = {"query_state": None, "read_qk": None}
        # A cache's tensors stay as they are until the next call, so `complete` can compare them with those it has.
        if call.tokens.past:
            given |= _by_key(call)
            given["attention"] = _copied(call.attention, k=given.pop("k", None))
        if not self.needs_weights:
            given |= {"x": None, "state": None}
        if call.weights is not None:
            given["weights"] = self._copied_weights(sublayer.layer, call.weights)
        return _copied(call, **given)

    def _copied_weights(self, layer: int, weights: OVWeights) -> OVWeights:
        """Weights that share a memo hold the same matrices, so one copy of those serves many calls."""
        kept = self._weights.get(layer)
        if kept is not None and kept.memo is weights.memo:
            return _copied(weights, W_V=kept.W_V, W_O=kept.W_O)
        self._weights[layer] = _copied(weights)
        return self._weights[layer]

    def _kept_qk(self, forward: Forward, sublayer: Sublayer, call: AttentionCall) -> Factors | str:
        """W_Q and W_K, or why there are none. They are read once in a `generate`, and kept once until they change."""
        known = (
            {} if forward.generation is None else self._qk_by_generation.setdefault(forward.generation, {})
        )
        if sublayer in known:
            return known[sublayer]
        qk: Factors | str
        try:
            qk = fixed_qk(sublayer.affine_maps, call)
            kept = self._qk.get(sublayer.layer)
            if kept is not None and torch.equal(kept.A, qk.A) and torch.equal(kept.B, qk.B):
                qk = kept
            self._qk[sublayer.layer] = qk
        except NotApplicableError as reason:
            qk = str(reason)
        # What a prompt of one token cannot show, the next step can.
        if call.query_positions.max() > 0:
            known[sublayer] = qk
        return qk

    def complete(self, forward: Forward) -> None:
        connections = {}
        calls = self._partial.pop(forward)
        if forward.is_trial:
            return
        for sublayer, call in calls.items():
            if sublayer.key in forward.no_transport:
                call = call.without_transport(forward.no_transport[sublayer.key])
            if self.needs_weights and not self.keeps_gradients:
                call = with_qk(call, self._kept_qk(forward, sublayer, call))
            connections[sublayer.layer] = Connection(
                call, sublayer.layer, sublayer.name, _origin=self._origin
            )
        if not self.keeps_gradients and (forward.cache.exists or forward.inputs.past):
            self._share(self._cached.setdefault(forward.history, {}), connections)
        final, self._final = self._final, None
        if final is not None and forward.packing is not None:
            final = forward.packing.apart(final)
        self.keep(forward, connections, final)

    def keep(self, forward: Forward, connections: dict[int, Connection], final: Tensor | None) -> None:
        self.connections.update(connections)

    def _share(self, shared: dict[tuple[int, str], _CacheCopy], connections: dict[int, Connection]) -> None:
        """Point the connections at the copies of the cache. One whose keys have changed since is begun afresh."""
        parts, differences = {}, {}
        for layer, connection in connections.items():
            call = connection._call
            slots = call.key_range
            for name, part in _by_key(call).items():
                parts[layer, name] = connection, part, slots
                if (layer, name) in shared and shared[layer, name].can_take(part, slots):
                    differences[layer, name] = shared[layer, name].differs_from(part, slots)
        has_changed = dict(zip(differences, read_together(list(differences.values())), strict=True))
        for (layer, name), (connection, part, slots) in parts.items():
            if has_changed.get((layer, name), True):
                # A prompt's tensors have been copied already.
                shared[layer, name] = _CacheCopy(
                    name, _copy(part) if connection._call.tokens.past else part, slots
                )
            if name == "v":
                shared[layer, name].add_scales(connection, slots)
            shared[layer, name].add(connection, part, slots)

    def abandon(self, forward: Forward, missing: list[int]) -> None:
        self._partial.pop(forward, None)
        self.unfinished_layers = missing
