"""Sublayers that write attention out by hand, as BLOOM, Falcon, GPT-J and users' own models do.

No function or module marks the attention in such a layer. So its `forward` runs under a `Listener`, which hears every
torch call. What it hears also shows how the layer lays out its states, and whether its heads share k and v.
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.finding.einsums import WeightMap, weight_maps
from headwalk.hosts.finding.linears import linears, output_width, unwrapped
from headwalk.hosts.transformers.linear_layers import LinearDraft, LinearSublayer
from headwalk.hosts.transformers.listener import Listener
from headwalk.tap import Arguments, Draft, Wiring, ZCheck, hidden_state, shadow
from headwalk.tap.attaching import with_every_use
from headwalk.tap.introspection import named_arguments, named_parts
from headwalk.tap.threads import PerThread

# For each layer, how many groups its k and v were seen to be copies of.
_GROUPS: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
# The layers that were seen to hold their states as `[pos, batch, d]`.
_POSITION_FIRST: WeakSet[nn.Module] = WeakSet()
_SOURCE = re.compile(
    r"k|keys?|kv|key_value_states|context|ctx|memory|mem|enc\w*|src|source|cond\w*|y|xa|cross_attention_states"
)
_LISTENER = PerThread[Listener | None](None)
_GROUP_COUNT = re.compile(r"(kv|key_value|local)_?heads?$|query_groups$")
_NO_PRODUCT = (
    "ran no softmax over its keys whose result then multiplies its values, as dense attention does; it may attend in "
    "blocks or windows, or in a kernel of its own"
)


class SoftmaxSublayer(LinearSublayer):
    """Its `forward` runs under a `Listener`, which hears the attention among the torch calls and opens the record."""

    def install(self, wiring: Wiring) -> None:
        super().install(wiring)

        def forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            is_wanted = wiring.forward() is not None or wiring.draft() is not None
            return self._listened_to(original, args, kwargs) if is_wanted else original(*args, **kwargs)

        wiring.hooks.enter_context(shadow(self.module, "forward", forward))

    def _listened_to(self, forward: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        with Listener(self, hidden_state(args, kwargs)) as listener, _LISTENER.set_to(listener):
            result = forward(*args, **kwargs)
        self.heard_all(listener, result)
        if (draft := self.wiring.draft()) is not None and not draft.is_started:
            draft.forward.passed_over.setdefault(self.name_in(draft), _NO_PRODUCT)
        return listener.with_edited_pattern(result)

    def source_among(self, args: tuple, kwargs: dict) -> Tensor | None:
        x, named = hidden_state(args, kwargs), named_arguments(self.module, args, kwargs)
        others = (value for name, value in list(named.items())[1:] if _SOURCE.fullmatch(name))
        states = (
            value for value in others if isinstance(value, Tensor) and value.ndim == 3 and value is not x
        )
        return next(
            (value for value in states if x is None or value.shape != x.shape or not value.equal(x)), None
        )

    def with_state(self, args: tuple, kwargs: dict, state: Tensor) -> Arguments:
        return with_every_use(args, kwargs, hidden_state(args, kwargs), state)

    def name_in(self, draft: Draft) -> str:
        return self.in_run((draft.layer - self.layer) // max(1, self.stride)).name

    def heard_all(self, listener: Listener, result: Any) -> None:
        if listener.gated_its_output and (forward := self.wiring.forward()) is not None:
            forward.note(
                "An attention module gates the result of its output projection. Outputs, transports and energies "
                "describe it before that gate."
            )

    def _after_linear(self, place: int, draft: LinearDraft, args: tuple, result: Any) -> None:
        super()._after_linear(place, draft, args, result)
        if draft.is_finished and _LISTENER.value is not None:
            _LISTENER.value.projected = result

    def heard_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, result: Tensor) -> None:
        """A layer may use a linear module's weight with a bias of its own, and so never call that module."""
        if bias is None or (draft := self.wiring.draft()) is None or not draft.needs.weights:
            return
        for place, linear in enumerate(self.candidates):
            if linear._parameters.get("weight") is weight and linear._parameters.get("bias") is None:
                self._after_linear(place, draft, (x,), result.detach() - bias.detach())

    def own_linears(self) -> list[nn.Module]:
        return super().own_linears() or list(weight_maps(self.module))

    def heard_projection(self, equation: str, operands: list[Tensor], result: Tensor) -> None:
        if (draft := self.wiring.draft()) is None or not draft.needs.weights:
            return
        for place, linear in enumerate(self.candidates):
            if isinstance(linear, WeightMap) and (heard := linear.heard(equation, operands, result)):
                self._after_linear(place, draft, heard[:1], heard[1])

    def as_rows(self, states: Tensor) -> Tensor:
        if states.ndim != 3:
            return states
        if self._has_features_first:
            return states.mT
        return states.transpose(0, 1) if self.module in _POSITION_FIRST else states

    def as_given(self, rows: Tensor, like: Tensor) -> Tensor:
        return self.as_rows(rows)

    @cached_property
    def _has_features_first(self) -> bool:
        return isinstance(next(linears(self.module), None), nn.Conv1d)

    def learn_layout(
        self, draft: LinearDraft, state: Tensor | None, batch: int, length: int, v: Tensor | None = None
    ) -> None:
        if state is None or state.shape[:2] != (length, batch) or self._has_features_first:
            return
        # Where the two sizes are equal, only v's layout in memory shows which came first.
        is_position_first = batch != length or (v is not None and batch > 1 and v.stride(0) < v.stride(2))
        if self.module in _POSITION_FIRST or not is_position_first:
            return
        _POSITION_FIRST.update(part for part in named_parts(self.stack) if type(part) is type(self.module))
        if v is not None and (draft.edits_at("x", "residual")):
            raise UnsupportedModelError(
                f"Layer {self.layer} holds its states as [pos, batch, d], which showed only after they had been "
                "edited. That is known now, so run the call again."
            )
        draft.outputs = {place: self.as_rows(output) for place, output in draft.outputs.items()}
        draft.lay_out_states(self.as_rows, "attention_input", "residual", "source")

    @property
    def is_position_first(self) -> bool:
        return self.module in _POSITION_FIRST

    def enter_block(self, draft: Any, args: tuple, kwargs: dict) -> Arguments | None:
        if (ids := draft.forward.inputs.ids) is not None:
            self.learn_layout(draft, hidden_state(args, kwargs), *ids.shape)
        return super().enter_block(draft, args, kwargs)

    @property
    def z_check(self) -> ZCheck:
        return ZCheck(
            f"Layer {self.layer} ({self.name}) is not softmax self-attention: its z is not its pattern times v."
        )

    def grouped(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A layer may copy each KV group's k and v to all of its heads."""
        if self.module not in _GROUPS:
            counts = [n for name, n in vars(unwrapped(self.module)).items() if _GROUP_COUNT.search(name)]
            # The heads that a projection of v alone, of k and v, or of all three would have.
            for heads in (output_width(linear) // v.shape[3] for linear in linears(self.module)):
                counts += heads, heads // 2, (heads - v.shape[1]) // 2
            _GROUPS[self.module] = next((n for n in counts if _are_copies(k, n) and _are_copies(v, n)), 0)
        step = v.shape[1] // (_GROUPS[self.module] or v.shape[1])
        return (k[:, ::step], v[:, ::step]) if step > 1 else (k, v)

    def accepts(self, draft: LinearDraft, batch: int, queries: int, keys: int, mask: Tensor | None) -> bool:
        """Whether this is attention that the layer's record can describe. `mask` may be the scores themselves."""
        if draft.source is not None:
            return True
        forward = draft.forward
        if keys < queries or (keys > queries and not forward.has_cache and not forward.inputs.past):
            raise UnsupportedModelError(
                f"Layer {self.layer} has {queries} queries and {keys} keys that are not the same tokens, as with a "
                "learned prefix or pooled keys."
            )
        if forward.inputs.past:
            forward.require_all_keys(forward.tokens(batch, queries, mask), keys)
        return True


def _are_copies(part: Tensor, groups: Any) -> bool:
    if not isinstance(groups, int) or not 0 < groups < part.shape[1] or part.shape[1] % groups:
        return False
    by_group = part.unflatten(1, (groups, -1)).nan_to_num()
    return bool(part.any()) and torch.equal(by_group, by_group[:, :, :1].expand_as(by_group))
