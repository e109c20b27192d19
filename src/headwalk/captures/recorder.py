"""The observer behind `capture`. It copies each record, and keeps each cached key and value only once."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from headwalk.record import AttentionCall, EdgeSet, Tokens, Visibility
from headwalk.record.attention import BlockScores
from headwalk.record.autograd import relaid
from headwalk.record.axes import Axes, as_it_is, map_tensors
from headwalk.record.edge_lists import EdgeList
from headwalk.record.tables import compact
from headwalk.tap import Forward, Observer, Sublayer
from headwalk.tap.flags import read_together
from headwalk.tap.query_key import fixed_qk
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
        self._qk_readers: WeakKeyDictionary[object, dict[Sublayer, Callable[[], Factors]]] = (
            WeakKeyDictionary()
        )
        self._cached: WeakKeyDictionary[object, dict[tuple[int, str], _Shared]] = WeakKeyDictionary()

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

    def _kept_qk(self, forward: Forward, sublayer: Sublayer, call: AttentionCall) -> Callable[[], Factors]:
        known = {} if forward.generation is None else self._qk_readers.setdefault(forward.generation, {})
        with suppress(KeyError):
            return known[sublayer]
        try:
            new, kept = fixed_qk(sublayer.affine_maps, call), self._qk.get(sublayer.layer)
            if kept is None or not (torch.equal(kept.A, new.A) and torch.equal(kept.B, new.B)):
                kept = self._qk[sublayer.layer] = new
            read: Callable[[], Factors] = partial(Factors, kept.A, kept.B)
        except NotApplicableError as reason:
            read = partial(refuse_qk, str(reason))
        # What a prompt of one token cannot show, the next step can.
        if call.query_positions.max() > 0:
            known[sublayer] = read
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
            self._share(self._cached.setdefault(forward.history, {}), connections)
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
