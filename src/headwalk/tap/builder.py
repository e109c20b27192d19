"""Builds, edits and checks the record of one layer's call. Every host goes through these steps."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from headwalk.engine.attending import with_row_values
from headwalk.engine.rewrites import edited_samples, require_repeatable
from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.record import Attention, AttentionCall, Tokens
from headwalk.record.gradients import outside_checkpoints, relaid
from headwalk.record.transforms import require_no_transform
from headwalk.tap.attaching import opened
from headwalk.tap.checks import require_finite, require_finite_z, tolerance
from headwalk.tap.forward import Forward
from headwalk.tap.random_projections import Sketch, sketch_of, weight_marks
from headwalk.tap.value_path import NOT_AFFINE_OUTPUT, NOT_AFFINE_VALUES, ValuePath, with_output_gain
from headwalk.transport.frames import Frame
from headwalk.transport.ov import OVWeights, is_absent

S = TypeVar("S", bound=Tensor | None)


State = Float[Tensor, "batch query d"]
HeadOutputs = Float[Tensor, "batch query head d_head"]
# Changes a record so that it describes what an edit did to z.
Amend = Callable[[AttentionCall], AttentionCall]
# It may raise `NotApplicableError`, and so may reading the weights.
ReadValues = Callable[[], "Values"]
# A host's own check of a builder's record, given the z and any pattern that the model computed.
Check = Callable[["CallBuilder", Tensor, Tensor | None], None]
_CHANGED_CACHE = (
    "The cache changed between two decoding steps: it was reordered (as in beam search), edited or quantised. Its "
    "rows can no longer be matched to their inputs."
)
# Points that only built-in edits have: "q" and "k" come before "scores", and "attended" just before "z".
_NEED_Q_AND_K = ("q", "k", "attended")
_CHANGED_WEIGHTS = ", or its weights changed between decoding steps (which a loop of your own may do)"


class Values(NamedTuple):
    """Where a call's values came from. The last two are as in the record."""

    x: Float[Tensor, "batch pos d_in"]
    read_weights: Callable[[], OVWeights]
    value_scale: Float[Tensor, "batch pos group"] | None = None
    state: Float[Tensor, "batch pos d_model"] | None = None


class LayerEdit(NamedTuple):
    """One edit at one layer of one forward call. An `Editor` makes it, and a `CallBuilder` calls it at `points`."""

    points: Collection[str]
    needs_weights: bool
    state: Callable[[str, State, Tokens], State]
    record: Callable[[str, AttentionCall], AttentionCall]
    z: Callable[[HeadOutputs, AttentionCall], tuple[HeadOutputs, Amend]]


@runtime_checkable
class FrameReader(Protocol):
    """Follows the parts round a sublayer. `hosts/surroundings.py` has the one there is."""

    def stream(self, builder: "CallBuilder") -> Tensor | None: ...

    def begins_survey(self, builder: "CallBuilder") -> bool: ...

    def frame(self, builder: "CallBuilder", output: Tensor | None) -> Frame | str: ...


def surroundings_key(module: nn.Module) -> Hashable:
    """The name under which an attention module's `FrameReader` is shared."""
    return id(module), "surroundings"


@dataclass(eq=False)
class Held:
    """What a decoding step's builder notes in place of checking, for its `DecodingBlock` to check later."""

    read_weights: Callable[[], OVWeights] | None = None
    check: Check | None = None
    checked_z: Tensor | None = None
    pattern: Tensor | None = None
    output: Tensor | None = None
    gate: Tensor | None = None
    gain: Tensor | None = None
    surroundings: FrameReader | None = None
    # Of tensors that the model might change before the layer ends.
    copies: dict[str, Tensor] = field(default_factory=dict)
    # Further `[batch, 1, ...]` tables of the step, which its block joins and hands to `take_held`.
    tables: dict[str, Tensor | None] = field(default_factory=dict)


@dataclass(eq=False)
class CallBuilder:
    """Builds, edits and checks the record of one sublayer in one forward call.

    The `Tap` makes one as the block is entered. The host's hooks then call, in order: `edit_state` for the residual
    and for x, `start` with the attention, `edit` for scores, pattern and values, `verify` and `attended` with z,
    and `finish` with the output, which hands the record to the observers. Checks leave flags with the `Forward`.
    """

    forward: Forward
    module: nn.Module
    layer: int
    edits: list[LayerEdit]
    # None where no observer wants this layer.
    deliver: Callable[["CallBuilder", AttentionCall], None] | None
    # As the sublayer's. The module itself stands for its first run.
    key: Hashable = None
    is_optional: bool = False
    needs_weights: bool = False
    keeps_gradients: bool = False
    keeps_z: bool = False
    # As the observers' attributes of the same names.
    takes_late_checks: bool = True
    streams: bool = False
    # Whether its checks and its delivery go to the `Backlog`. `start` clears it if they cannot.
    postpones: bool = False
    # False for a run that began inside its block, where the stream has gone by.
    entered_block: bool = True
    held: Held | None = None
    # Its queries, where they are not all of the forward call's tokens.
    node_set: Tokens | None = None
    residual: Tensor | None = None
    attention_input: Tensor | None = None
    unedited_input: Tensor | None = None
    # What the pre-norm read.
    stream: Tensor | None = None
    call: AttentionCall | None = None
    # From `attended` until `finish`.
    z: Any = None
    _path: ValuePath | None = None
    _surroundings: FrameReader | None = None
    _attended: bool = False
    _copies: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # Set once the observers have the record. The host's later hooks then leave this builder alone.
    is_finished: bool = False

    def __post_init__(self) -> None:
        self.key = self.module if self.key is None else self.key
        self.keeps_gradients &= torch.is_grad_enabled()
        if self.edits and any(edit.needs_weights for edit in self.edits):
            self.needs_weights, self.takes_late_checks, self.streams = True, False, False
        if self.edits and any(map(self.edits_at, _NEED_Q_AND_K)):
            self.streams = False

    def takes_hosts_pattern(self, device: torch.device) -> bool:
        """Whether to describe the call by the host's own scores or pattern, rather than wait to learn if q and k do."""
        return self.streams and (self.held is not None or device.type != "cpu")

    def edits_at(self, point: str) -> list[LayerEdit]:
        return [edit for edit in self.edits if point in edit.points] if self.edits else []

    def relaid(self, source: Tensor, lay_out: Callable[[Tensor], Tensor]) -> Tensor:
        """A copy of one of the model's tensors in the record's layout."""
        return relaid(source, lay_out) if self.keeps_gradients else lay_out(source)

    def edit_state(self, point: Literal["residual", "x"], state: S, tokens: Tokens | None = None) -> S:
        """`tokens` are given for another set than the queries."""
        edited: Any = state
        for edit in self.edits_at(point):
            if edited is None or edited.ndim != 3:
                raise UnsupportedModelError(
                    f"Layer {self.layer} is not given one state for each token as its first argument, so a "
                    f"token's {'attention input' if point == 'x' else point} cannot be edited."
                )
            edited = edit.state(
                point, edited, tokens or self.node_set or self.forward.tokens(*edited.shape[:2])
            )
        if point == "x" and tokens is None and edited is not None and edited.ndim == 3:
            self.attention_input, self.unedited_input = edited, state
        return edited

    def start(
        self,
        attention: Attention,
        v: Float[Tensor, "batch group key d_head"],
        read_values: ReadValues,
        dropout: float = 0.0,
        **fields: Any,
    ) -> AttentionCall:
        """Open the record."""
        tokens = self.node_set or self.forward.tokens(*attention.visibility.query_real.shape)
        if tokens.packing is not None and fields.get("source_tokens") is not None:
            raise UnsupportedModelError(
                f"Layer {self.layer} is cross-attention from packed rows, so each document's keys are unknown. "
                "Use a padded batch."
            )
        # Under a device map, a hook sees a layer's arguments before they are moved to its device.
        state, residual = _beside(v, self.attention_input), _beside(v, self.residual)
        own_x = state if fields.get("source_tokens") is None else None
        call = AttentionCall(
            attention, tokens, v, own_x, residual=residual, dropout=dropout, query_state=state, **fields
        )
        self._postpone_if(
            self.postpones
            and not (self.held or self.edits or dropout or attention.edges is not None)
            and self.forward.backlog.has_room_for(attention)
        )
        self._check_cache_order(call)
        self.call = call
        if self.needs_weights:
            require_no_transform("An edit that reads the weights")
            if self._surroundings is None:
                self._surroundings = opened(surroundings_key(self.module))
                self.stream = None if self._surroundings is None else self._surroundings.stream(self)
            try:
                with outside_checkpoints():
                    self._read_values(call, read_values())
            except NotApplicableError as reason:
                self.refuse_transport(str(reason))
            if not self.takes_late_checks and self.edits:
                self._wait_for_checks()
        return self.call

    def _postpone_if(self, can: bool) -> None:
        self.postpones &= can
        if not self.postpones and self.held is None:
            self.forward.backlog.clear()

    def _soon(self, work: Callable[..., object], *tensors: Tensor | None) -> None:
        """`work(*tensors)`, now or from the backlog. The model may change the tensors in the meantime."""
        if self.postpones:
            for tensor in tensors:
                if tensor is not None and id(tensor) not in self._copies:
                    self._copies[id(tensor)] = tensor, tensor.detach().clone()
            self.forward.backlog.add(
                partial(work, *(t if t is None else self._copies[id(t)][1] for t in tensors))
            )
        else:
            with outside_checkpoints():
                work(*tensors)

    def _read_values(self, call: AttentionCall, values: Values) -> None:
        x, read_weights = values.x.to(call.v.device), values.read_weights
        if values.value_scale is not None or values.state is not None:
            call = replace(call, value_scale=_beside(x, values.value_scale), state=_beside(x, values.state))
        if self.held is not None:
            self.call, self.held.read_weights = call if x is call.x else replace(call, x=x), read_weights
            return
        weights, ahead = read_weights(), self.forward.sketches.get(self.module)
        sketch = sketch_of(self.module, weights, self.forward.sketches)
        # Weights that were fetched or changed for this layer may be gone once it has run.
        self._postpone_if(sketch is ahead and bool(sketch.marks))
        self._path = ValuePath(weights, sketch, call.attention.visibility)
        self.call = replace(call, x=x, weights=self._path.weights)
        self._soon(partial(self._check_values, self._path, sketch), x, call.state)

    def _check_values(self, path: ValuePath, sketch: Sketch, x: Tensor, state: Tensor | None) -> None:
        assert self.call is not None
        if self.postpones:
            self.call = replace(self.call, x=x, state=state)
            if sketch.marks != weight_marks(self.module):
                self.refuse_transport("a hook changed its weights later in the same forward call")
        wrong = path.wrong_values(x, self.call.v[:, :, -x.shape[1] :], self.call.value_scale)
        self.refuse_transport_if(wrong, NOT_AFFINE_VALUES)

    def _wait_for_checks(self) -> None:
        self.forward.flags.read()
        if (reason := self.forward.no_transport.get(self.key)) is not None:
            self.refuse_transport(reason)

    def _check_cache_order(self, call: AttentionCall) -> None:
        if self.deliver is None or self.held or not self.forward.has_cache or call.source_tokens is not None:
            return
        newest = self.forward.history.newest_values
        earlier, index = newest.get(self.key), call.v.shape[2] - call.tokens.new - 1
        if earlier is not None and index >= 0:
            self.refuse_if(_differs(earlier, call.v[:, :, index]), _CHANGED_CACHE)
        newest[self.key] = call.v[:, :, -1].detach().clone()

    def edit(self, *points: Literal["scores", "pattern", "values"]) -> AttentionCall:
        """Those of q and k come with the scores'."""
        assert self.call is not None
        for point in ("q", "k", *points) if "scores" in points else points:
            self.edit_at(point)
        return self.call

    def edit_at(self, point: str) -> AttentionCall:
        assert self.call is not None
        for edit in self.edits_at(point):
            before, self.call = self.call, edit.record(point, self.call)
            if point == "values" and before.row_values:
                others = [(rows, edit.record(point, replace(before, v=v)).v) for rows, v in before.row_values]
                self.call = replace(self.call, row_values=(*others, *self.call.row_values[len(others) :]))
        return self.call

    def refuse_transport(self, reason: str) -> None:
        assert self.call is not None
        self.call = self.call.without_transport(reason)

    def refuse_transport_if(self, failed: Bool[Tensor, "..."], reason: str) -> None:
        assert self.call is not None
        reason += _CHANGED_WEIGHTS * self.call.tokens.by_step
        self.forward.flags.add(failed, partial(self.forward.no_transport.setdefault, self.key, reason))

    def refuse_if(self, failed: Bool[Tensor, "..."], message: str) -> None:
        self.forward.flags.add(failed, partial(_refuse, message))

    def verify(self, check: Check, z: Tensor, pattern: Tensor | None = None) -> None:
        """Run a host's check now, or for a decoding step on its whole block."""
        if self.held is None:
            self._soon(partial(check, self), z, pattern)
        else:
            self.held.check, self.held.checked_z, self.held.pattern = check, z, pattern

    def attended(self, z: HeadOutputs) -> HeadOutputs:
        """Take the heads' outputs, and give back what the output projection should get."""
        assert self.call is not None
        z = with_row_values(z, self.call)
        if (held := self.held) is not None:
            held.copies["z"] = z.clone()
            if held.checked_z is not None and held.checked_z is not z:
                held.copies["checked z"] = held.checked_z.clone()
        elif self.deliver is not None:
            self._soon(self._check_z, z)
            if (attention := self.call.attention).rewrites:
                require_repeatable(attention, edited_samples(attention))
        given = self.call
        for edit in self.edits_at("attended") + self.edits_at("z"):
            z, amend = edit.z(z, given)
            self.call = amend(self.call)
        if self.keeps_z or given.row_values:
            self.call = replace(self.call, z=z if self.keeps_z and not given.dropout else None, row_values=())
        if self._path is not None and self.deliver is not None:
            self._soon(partial(self._take_z, self._path), z)
        self._attended, self.z = True, z if self.needs_weights else None
        return z

    def _take_z(self, path: ValuePath, z: HeadOutputs) -> None:
        assert self.call is not None
        path.expect_output(z)
        if self.streams and not self.call.dropout:
            self.call = replace(self.call, z=z)

    def _check_z(self, z: HeadOutputs) -> None:
        assert self.call is not None
        require_finite_z(self.forward.flags, z, self.call.attention.visibility, self.layer)

    @property
    def awaits_output(self) -> bool:
        return self._attended and self.deliver is not None and not self.is_finished

    def finish(
        self,
        output: Tensor | None,
        gate: Float[Tensor, "batch query head _"] | None = None,
        gain: Float[Tensor, "head d_head"] | None = None,
    ) -> None:
        """Close the record with the output projection's result, and hand it to the observers.

        The projection read z times any `gate`, and times any norm's `gain`.
        """
        if not self.awaits_output:
            return
        assert self.call is not None and self.deliver is not None
        fits = output is not None and output.shape[:-1] == self.call.attention.visibility.query_real.shape
        self.is_finished = True
        if self.held is not None:
            self.held.gate, self.held.gain, self.held.surroundings = gate, gain, self._surroundings
            self.held.tables["stream"] = self.stream
        elif gate is not None and self._path is not None:
            self._soon(partial(self._take_gate, self._path, gain), gate.to(self.call.v.device), self.z)
        is_readable = fits and self._path is not None and self._surroundings is not None
        if is_readable and self._surroundings is not None and self._surroundings.begins_survey(self):
            self._close_later(output)
        else:
            self._soon(self._close, output if fits else None, self.call.residual, self.stream)
        self._copies.clear()
        self.z = None

    def _take_gate(self, path: ValuePath, gain: Tensor | None, gate: Tensor, z: HeadOutputs) -> None:
        assert self.call is not None
        path.expect_output(z * gate if gain is None else z * gate * gain, coarsest=z)
        weights = self.call.weights
        if gain is not None and weights is not None:
            weights = with_output_gain(weights, gain)
        self.call = replace(self.call, gate=gate, weights=weights)

    def _close_later(self, output: Any) -> None:
        """Once the rest of the block has shown what becomes of the output. By then the model may have changed its
        states in place, or let go of weights that it had fetched.
        """
        assert self.call is not None and self.call.weights is not None
        residual, weights = self.call.residual, self.call.weights
        if not self.keeps_gradients:
            output, residual = (
                output.detach().clone(),
                None if residual is None else residual.detach().clone(),
            )
            parts = {name: getattr(weights, name) for name in ("W_V", "b_V", "W_O", "b_O")}
            copies = {name: part.detach().clone() for name, part in parts.items() if not is_absent(part)}
            self.call = replace(self.call, weights=replace(weights, **copies))
        self.forward.backlog.add(partial(self._close, output, residual, self.stream))

    def _close(self, output: Tensor | None, residual: Tensor | None, stream: Tensor | None) -> None:
        assert self.call is not None and self.deliver is not None
        if residual is not self.call.residual:
            self.call = replace(self.call, residual=residual)
        if self.held is not None:
            self.held.output = output
        else:
            with outside_checkpoints():
                self._take_output(output)
                if self._path is not None and self._surroundings is not None:
                    self.stream = stream
                    frame = self._surroundings.frame(self, output)
                    self.call = replace(self.call, frame=frame, stream=_beside(self.call.v, self.stream))
        call, deliver = self.call, self.deliver
        self.call = self.deliver = self._path = self.stream = None
        deliver(self, call)

    def _take_output(self, output: Tensor | None) -> None:
        assert self.call is not None
        if output is not None and not self.call.dropout:
            self.call = replace(self.call, output=output.to(self.call.v.device))
        if self._path is not None and output is None:
            self.refuse_transport("its output projection did not run, or gave no [batch, pos, d] result")
        elif self._path is not None and output is not None:
            wrong, sums = self._path.wrong_output(output)
            visibility = self.call.attention.visibility
            self.forward.flags.add(wrong, partial(require_finite, sums, output.dtype, visibility, self.layer))
            self.refuse_transport_if(wrong, NOT_AFFINE_OUTPUT)
        # Under dropout the output is rebuilt from the weights, which must be right.
        if not self.takes_late_checks or (self.call.dropout and self._path is not None):
            self._wait_for_checks()

    def take_held(self, held: Held, tables: dict[str, Tensor]) -> None:
        """Before `start`, for a block of decoding steps: the last step's notes, and all the steps' tables."""
        self._surroundings, self.stream = held.surroundings, tables.get("stream")

    def follow_on_from(self, earlier: "CallBuilder") -> None:
        """The module attends again without having been entered again."""
        self.residual, self.attention_input = earlier.residual, earlier.attention_input
        self.unedited_input = earlier.unedited_input

    def leave(self) -> None:
        if self.edits and not self._attended and not self.is_optional:
            raise UnsupportedModelError(
                f"Layer {self.layer} ran without calling its attention function, so it could not be edited. "
                "It was skipped, or it took a fused path that headwalk cannot see."
            )
        self.finish(None)


def _beside(other: Tensor, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or (tensor.is_cpu and other.is_cpu) else tensor.to(other.device)


def _refuse(message: str) -> None:
    raise UnsupportedModelError(message)


def _differs(earlier: Tensor, now: Tensor) -> Bool[Tensor, "..."]:
    # Latent attention rebuilds its values at every step, with different rounding.
    return ((earlier - now).abs() > tolerance(now) * earlier.abs().amax()).any()
