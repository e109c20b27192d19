"""Builds, edits and checks the record of one layer's call. Every host goes through these steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.geometry.ov import OVWeights
from headwalk.hosts.checks import require_finite, tolerance
from headwalk.hosts.forward import Forward
from headwalk.hosts.value_path import ValuePath
from headwalk.record import Attention, AttentionCall
from headwalk.record.edit_step import EditStep, HeadOutputs
from headwalk.record.gradients import relaid
from headwalk.record.transforms import require_no_transform

S = TypeVar("S", bound=Tensor | None)


class Visit:
    def __init__(
        self,
        forward: Forward,
        module: nn.Module,
        layer: int,
        steps: list[EditStep],
        deliver: Callable[[AttentionCall], None] | None,
        needs_weights: bool = False,
        keeps_gradients: bool = False,
    ) -> None:
        self.forward = forward
        self.module = module
        self.layer = layer
        self.steps = steps
        self.needs_weights = needs_weights or any(step.needs_weights for step in steps)
        self.keeps_gradients = keeps_gradients and torch.is_grad_enabled()
        self.residual: Tensor | None = None
        self.attention_input: Tensor | None = None
        self.call: AttentionCall | None = None
        # Whatever the site has seen of this call so far.
        self.scratch: dict[Any, Any] = {}
        self._deliver = deliver
        self._path: ValuePath | None = None
        self._attended = False

    def relaid(self, source: Tensor, lay_out: Callable[[Tensor], Tensor]) -> Tensor:
        """A copy of one of the model's tensors in the record's layout."""
        return relaid(source, lay_out) if self.keeps_gradients else lay_out(source)

    def edit_state(self, site: Literal["residual", "attention_input"], state: S) -> S:
        edited: Any = state
        for step in self.steps:
            if getattr(type(step), site) is not getattr(EditStep, site):
                if edited is None or edited.ndim != 3:
                    raise UnsupportedModelError(
                        f"Layer {self.layer} is not given one state for each token as its first argument, so a "
                        f"token's {site.replace('_', ' ')} cannot be edited."
                    )
                edited = getattr(step, site)(edited, self.forward.tokens(*edited.shape[:2]))
        if site == "attention_input" and edited is not None and edited.ndim == 3:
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
        call = AttentionCall(
            attention,
            tokens,
            v,
            state if fields.get("source_tokens") is None else None,
            residual,
            dropout=dropout,
            query_state=state,
            **fields,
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

    def edit(self, *sites: Literal["scores", "pattern", "values"]) -> AttentionCall:
        assert self.call is not None
        for site in sites:
            for step in self.steps:
                self.call = getattr(step, site)(self.call)
        return self.call

    def refuse_transport(self, reason: str) -> None:
        assert self.call is not None
        self.call = self.call.without_transport(reason)

    def attended(self, z: HeadOutputs) -> HeadOutputs:
        """Take the heads' outputs, and give back what the output projection should get."""
        assert self.call is not None
        if self._deliver is not None:
            require_finite(z, self.call.attention.visibility, self.layer)
        for step in self.steps:
            z = step.z(z, self.call)
        for step in self.steps:
            self.call = step.recorded(self.call)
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
        if (
            output is not None
            and output.shape[:-1] == self.call.tokens.counted.shape
            and not self.call.dropout
        ):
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
        self.scratch.clear()
        deliver(call)

    def leave(self) -> None:
        if self.steps and not self._attended:
            raise UnsupportedModelError(
                f"Layer {self.layer} ran without calling its attention function, so it could not be edited. "
                "It was skipped, or it took a fused path that headwalk cannot see."
            )
        self.finish(None)


def _differs(earlier: Tensor, now: Tensor) -> bool:
    # Latent attention rebuilds its values at every step, with different rounding.
    return bool(((earlier - now).abs() > tolerance(now) * earlier.abs().amax()).any())
