"""Builds, edits and checks the record of one layer's call. Every host goes through these steps."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

from jaxtyping import Float
from torch import Tensor, nn

from headwalk.engine.rewrites import edited_samples, require_repeatable
from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.geometry.ov import OVWeights
from headwalk.hooks.checks import require_finite, tolerance
from headwalk.hooks.forward import Forward
from headwalk.hooks.value_path import ValuePath
from headwalk.record import Attention, AttentionCall, Tokens
from headwalk.record.gradients import relaid
from headwalk.record.transforms import require_no_transform

S = TypeVar("S", bound=Tensor | None)


State = Float[Tensor, "batch query d"]
HeadOutputs = Float[Tensor, "batch query head d_head"]
# Changes a record so that it describes what an edit did to z.
Amend = Callable[[AttentionCall], AttentionCall]


class LayerEdit(NamedTuple):
    """One edit at one layer of one forward call. An `Editor` makes it, and a `CallBuilder` calls it at `points`."""

    points: Collection[str]
    needs_weights: bool
    state: Callable[[str, State, Tokens], State]
    record: Callable[[str, AttentionCall], AttentionCall]
    z: Callable[[HeadOutputs, AttentionCall], tuple[HeadOutputs, Amend]]


@dataclass(eq=False)
class CallBuilder:
    """Builds, edits and checks the record of one sublayer in one forward call.

    The `Tap` makes one as the block is entered. The host's hooks then call, in order: `edit_state` for the residual
    and for x, `start` with the attention, `edit` for scores, pattern and values, `attended` with z, and `finish`
    with the output, which hands the record to the observers.
    """

    forward: Forward
    module: nn.Module
    layer: int
    edits: list[LayerEdit]
    # None where no observer wants this layer.
    _deliver: Callable[[AttentionCall], None] | None
    needs_weights: bool = False
    keeps_gradients: bool = False
    residual: Tensor | None = None
    attention_input: Tensor | None = None
    call: AttentionCall | None = None
    _path: ValuePath | None = None
    _attended: bool = False

    def __post_init__(self) -> None:
        self.needs_weights |= any(edit.needs_weights for edit in self.edits)

    def edits_at(self, point: str) -> list[LayerEdit]:
        return [edit for edit in self.edits if point in edit.points]

    def relaid(self, source: Tensor, lay_out: Callable[[Tensor], Tensor]) -> Tensor:
        """A copy of one of the model's tensors in the record's layout."""
        return relaid(source, lay_out) if self.keeps_gradients else lay_out(source)

    def edit_state(self, point: Literal["residual", "x"], state: S) -> S:
        edited: Any = state
        for edit in self.edits_at(point):
            if edited is None or edited.ndim != 3:
                raise UnsupportedModelError(
                    f"Layer {self.layer} is not given one state for each token as its first argument, so a "
                    f"token's {'attention input' if point == 'x' else point} cannot be edited."
                )
            edited = edit.state(point, edited, self.forward.tokens(*edited.shape[:2]))
        if point == "x" and edited is not None and edited.ndim == 3:
            self.attention_input = edited
        return edited

    def start(
        self,
        attention: Attention,
        v: Float[Tensor, "batch group key d_head"],
        read_values: Callable[[], tuple[Tensor, OVWeights]],
        dropout: float = 0.0,
        **fields: Any,
    ) -> AttentionCall:
        """Open the record. `read_values` gives x and the weights, or raises `NotApplicableError`."""
        tokens = self.forward.tokens(attention.shape[0], attention.shape[2])
        if tokens.packing is not None and fields.get("source_tokens") is not None:
            raise UnsupportedModelError(
                f"Layer {self.layer} is cross-attention from packed rows, so each document's keys are unknown. "
                "Use a padded batch."
            )
        # Under a device map, a hook sees a layer's arguments before they are moved to its device.
        state, residual = (
            None if part is None else part.to(v.device) for part in (self.attention_input, self.residual)
        )
        own_x = state if fields.get("source_tokens") is None else None
        call = AttentionCall(
            attention, tokens, v, own_x, residual, dropout=dropout, query_state=state, **fields
        )
        self._check_cache_order(call)
        if self.needs_weights:
            require_no_transform("An edit that reads the weights")
            try:
                x, weights = read_values()
                x = x.to(v.device)
                self._path = ValuePath(self.module, weights, attention.visibility)
                call = replace(call, x=x, weights=self._path.weights)
                self._path.check_values(x, v[:, :, -x.shape[1] :])
            except NotApplicableError as reason:
                self._path = None
                call = replace(call, no_transport=str(reason))
        self.call = call
        return call

    def _check_cache_order(self, call: AttentionCall) -> None:
        if self._deliver is None or not self.forward.has_cache or call.source_tokens is not None:
            return
        newest = self.forward.history.newest_values
        earlier, index = newest.get(self.module), call.v.shape[2] - call.tokens.new - 1
        if earlier is not None and index >= 0 and _differs(earlier, call.v[:, :, index]):
            raise UnsupportedModelError(
                "The cache changed between two decoding steps: it was reordered (as in beam search), edited "
                "or quantised. Its rows can no longer be matched to their inputs."
            )
        newest[self.module] = call.v[:, :, -1].detach().clone()

    def edit(self, *points: Literal["scores", "pattern", "values"]) -> AttentionCall:
        assert self.call is not None
        for point in points:
            for edit in self.edits_at(point):
                self.call = edit.record(point, self.call)
        return self.call

    def refuse_transport(self, reason: str) -> None:
        assert self.call is not None
        self.call = self.call.without_transport(reason)

    def attended(self, z: HeadOutputs) -> HeadOutputs:
        """Take the heads' outputs, and give back what the output projection should get."""
        assert self.call is not None
        if self._deliver is not None:
            require_finite(z, self.call.attention.visibility, self.layer)
            if (attention := self.call.attention).rewrites:
                require_repeatable(attention, edited_samples(attention))
        given = self.call
        for edit in self.edits_at("z"):
            z, amend = edit.z(z, given)
            self.call = amend(self.call)
        if self._path is not None and self._deliver is not None:
            self._path.expect_output(z)
        self._attended = True
        return z

    @property
    def awaits_output(self) -> bool:
        return self._attended and self._deliver is not None

    def finish(self, output: Tensor | None) -> None:
        """Close the record with the output projection's result, and hand it to the observers."""
        if not self.awaits_output:
            return
        assert self.call is not None and self._deliver is not None
        shape = self.call.tokens.counted.shape
        if output is not None and output.shape[:-1] == shape and not self.call.dropout:
            self.call = replace(self.call, output=output.to(self.call.v.device))
        if self._path is not None:
            try:
                self._path.check_output(output)
            except NotApplicableError as reason:
                if output is not None and output.ndim == 3:
                    require_finite(output[:, :, None], self.call.attention.visibility, self.layer)
                self.refuse_transport(str(reason))
        call, deliver = self.call, self._deliver
        self.call = self._deliver = self._path = None
        deliver(call)

    def leave(self) -> None:
        if self.edits and not self._attended:
            raise UnsupportedModelError(
                f"Layer {self.layer} ran without calling its attention function, so it could not be edited. "
                "It was skipped, or it took a fused path that headwalk cannot see."
            )
        self.finish(None)


def _differs(earlier: Tensor, now: Tensor) -> bool:
    # Latent attention rebuilds its values at every step, with different rounding.
    return bool(((earlier - now).abs() > tolerance(now) * earlier.abs().amax()).any())
