"""Sublayers that write attention out by hand, as BLOOM, Falcon, GPT-J and users' own models do.

No function or module marks the attention in such a layer. So its `forward` runs under a `Listener`, which hears every
torch call. It looks for `scaled_dot_product_attention`, or else for a softmax and the product of that pattern with the
values. What it hears also shows how the layer lays out its states, and whether its heads share k and v.
"""

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from headwalk.engine.attending import full_pattern
from headwalk.engine.sparse import is_scored
from headwalk.errors import UnsupportedModelError
from headwalk.hosts.arguments import hidden_state, with_every_use
from headwalk.hosts.finding.einsums import WeightMap, as_product, weight_maps
from headwalk.hosts.finding.linears import linears, output_width, unwrapped
from headwalk.hosts.finding.recognising import FUSED, PRODUCTS
from headwalk.hosts.transformers.function_layers import RecordedKernelCall
from headwalk.hosts.transformers.linear_layers import LinearDraft, LinearSublayer
from headwalk.record import Attention
from headwalk.tap import Arguments, Draft, Wiring, ZCheck, shadow
from headwalk.tap.checks import tolerance
from headwalk.tap.introspection import named_arguments, named_parts
from headwalk.tap.masks import read_pairwise
from headwalk.tap.threads import IN_A_HOOK, PerThread
from headwalk.transport.ov import per_head

# For each layer, how many groups its k and v were seen to be copies of.
_GROUPS: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
# The layers that were seen to hold their states as `[pos, batch, d]`.
_POSITION_FIRST: WeakSet[nn.Module] = WeakSet()
_SOURCE = re.compile(
    r"k|keys?|kv|key_value_states|context|ctx|memory|mem|enc\w*|src|source|cond\w*|y|xa|cross_attention_states"
)
_GROUP_COUNT = re.compile(r"(kv|key_value|local)_?heads?$|query_groups$")
_NO_PRODUCT = (
    "ran no softmax over its keys whose result then multiplies its values, as dense attention does; it may attend in "
    "blocks or windows, or in a kernel of its own"
)
_SUMS = {"add", "add_", "__add__", "__iadd__"}
_SCALINGS = {"mul", "mul_", "__mul__", "__imul__"}
_HEARD = {FUSED, "softmax", "dropout", "linear", *PRODUCTS, *_SUMS, *_SCALINGS}


def sdpa_by_hand(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, dropout: float, scaling: Any, is_causal: bool
) -> Any:
    if k.shape[1] not in (1, q.shape[1]):
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    return scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal and mask is None, scale=scaling
    ).transpose(1, 2), None


def _batch_of(draft: LinearDraft, by_query: Tensor) -> int:
    """With three dimensions, the heads may be folded into the batch."""
    state = draft.attention_input
    if by_query.ndim != 3 or state is None:
        return len(by_query) if by_query.ndim > 2 else 1
    batch = state.shape[0] if state.shape[1] == by_query.shape[1] else state.shape[1]
    return len(by_query) if len(by_query) % batch else batch


def _by_head(tensor: Tensor, batch: int) -> Tensor:
    return tensor if tensor.ndim == 4 else tensor.reshape(batch, -1, *tensor.shape[-2:])


# By attention module.
_SCALES: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()


@torch.no_grad()
def _scale_of(module: nn.Module, attention: Attention) -> float:
    """The usual one, unless the scores are the bare product, as in GPT-Neo. Only a layer's first call waits."""
    q, k, scores = attention.q, attention.k, attention.given_scores
    assert q is not None and k is not None and scores is not None
    if module not in _SCALES:
        row, query = divmod(int(attention.visibility.edge_counts.argmax()), q.shape[2])
        own = scores[row, :, query].float()
        products = (per_head(k[row], len(own)).float() @ q[row, :, query, :, None].float())[..., 0]
        gaps, sizes = (table.where(is_scored(own), 0).abs().amax() for table in (own - products, products))
        _SCALES[module] = 1.0 if gaps < tolerance(q, scores) * sizes else q.shape[3] ** -0.5
    return _SCALES[module]


class Listener(TorchFunctionMode):
    """Open while one `SoftmaxSublayer` runs. It records each attention that it hears, and returns the edited z."""

    def __init__(self, sublayer: Any, given: Tensor | None) -> None:
        super().__init__()
        self._sublayer = sublayer
        self._given = given
        # The output projection's result, once it has run.
        self.projected: Tensor | None = None
        self.added_its_input = self.gated_its_output = False
        self._factors: list[Tensor] = []
        self._scores: Tensor | None = None
        self._dropout = 0.0
        self._edited: tuple[torch.Size, Attention, Draft] | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name not in _HEARD or IN_A_HOOK.value:
            return function(*args, **kwargs)
        if name == FUSED:
            return self._fused(partial(function, *args, **kwargs), *args, **kwargs)
        result = function(*args, **kwargs)
        given = (
            part
            for value in (*args, *kwargs.values())
            for part in (value if isinstance(value, list | tuple) else [value])
        )
        tensors = [value for value in given if isinstance(value, Tensor)]
        if name in _SUMS:
            self.added_its_input |= any(part is self._given for part in tensors)
        elif name in _SCALINGS:
            is_gate = len(tensors) == 2 and min(part.ndim for part in tensors) > 1
            self.gated_its_output |= is_gate and any(part is self.projected for part in tensors)
        elif name == "linear":
            result = self._sublayer.heard_linear(*tensors[:3], result=result)
        elif (
            name == "einsum" and len(tensors) == 2 and any(isinstance(part, nn.Parameter) for part in tensors)
        ):
            result = self._sublayer.heard_projection(args[0], tensors, result)
        elif name == "softmax":
            if result.ndim > 1:
                self._scores = tensors[0]
        elif name == "dropout":
            if self._scores is not None and kwargs.get("training"):
                self._dropout = float(kwargs["p"])
        elif self._scores is None:
            self._factors = [] if name == "einsum" else tensors[-2:]
        elif len(tensors) == 2 and tensors[0].numel() == self._scores.numel():
            scores = self._scores.reshape(tensors[0].shape)
            shape = self._scores.shape
            self._scores = None
            if name != "einsum":
                result = self._attended(scores, tensors[1], result, shape)
            elif (product := as_product(args[0])) is not None:
                laid_out = product.result(result)
                z = self._attended(product.pattern(scores), product.values(tensors[1]), laid_out, shape)
                result = result if z is laid_out else product.back(z)
            self._factors = []
            self._dropout = 0.0
        return result

    def _fused(
        self,
        as_given: Callable[[], Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        sublayer = self._sublayer
        shape = (*query.shape[:-1], value.shape[-1])
        if (draft := sublayer.attending()) is None:
            return as_given()
        batch = _batch_of(draft, query)
        q, k, v = (_by_head(part, batch) for part in (query, key, value))
        if attn_mask is not None:
            if is_causal:
                ahead = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
                attn_mask = attn_mask.masked_fill(
                    ahead, -torch.inf if attn_mask.is_floating_point() else False
                )
            if query.ndim != 4:
                attn_mask = _by_head(attn_mask.expand(*shape[:-1], k.shape[2]), batch)
            attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
        sublayer.learn_layout(draft, draft.given, batch, q.shape[2], v)
        if not sublayer.accepts(draft, q.shape[2], k, v, attn_mask, is_causal):
            return as_given()
        options = {"dropout": dropout_p, "scaling": scale, "is_causal": is_causal}
        call = RecordedKernelCall(
            sdpa_by_hand, sublayer, draft, (q, *sublayer.grouped(k, v, q.shape[2]), attn_mask), options
        )
        if draft.takes_part:
            return call.run()[0].transpose(1, 2).reshape(shape)
        # Another layout may take another kernel, and so change the last bits.
        own = as_given()
        call.close((_by_head(own, batch).transpose(1, 2), None))
        return own

    def _attended(self, scores: Tensor, values: Tensor, result: Tensor, shape: torch.Size) -> Tensor:
        sublayer = self._sublayer
        if (draft := sublayer.attending()) is None:
            return result
        batch = _batch_of(draft, scores)
        by_head = partial(_by_head, batch=batch)
        scores = by_head(scores)
        z = by_head(result).transpose(1, 2)
        v = by_head(values)
        queries, width = scores.shape[2:]
        sublayer.learn_layout(draft, draft.given, batch, queries, v)
        factors = self._factors
        has_factors = len(factors) == 2 and factors[0].shape[-2] == queries and factors[1].shape[-1] == width
        k = by_head(factors[1]).mT if has_factors else None
        if not sublayer.accepts(draft, queries, k, v, scores):
            return result
        # Only the scores show every mask that the layer has applied.
        tokens = draft.forward.tokens(batch, queries, scores)
        keys = min(width, tokens.slots) if draft.source is None else width
        if draft.source is None:
            source = None
            real = tokens.real[:, tokens.past :], draft.forward.cache.key_real(tokens, keys)
            visibility = read_pairwise(scores.detach(), *real, tokens.packing)[0]
        else:
            source, visibility, _ = draft.forward.across(scores.detach(), tokens, keys)
        attention = Attention(visibility, given_scores=scores[..., :keys])
        if k is not None:
            q = by_head(factors[0])
            k, v = sublayer.grouped(k, v, queries)
            attention = replace(attention, q=q, k=k[:, :, :keys])
            attention = replace(attention, scale=_scale_of(sublayer.module, attention))
        else:
            v = sublayer.grouped(v, v, queries)[1]
        sublayer.start(draft, attention, v[:, :, :keys], self._dropout, source)
        if not self._dropout:
            name = f"Layer {sublayer.layer} ({sublayer.name})"
            draft.verify(
                ZCheck(f"{name} is not softmax self-attention: its z is not its pattern times v."), z
            )
        own = z
        z, edited = draft.edit_after_the_fact(z)
        if edited is not None:
            self._edited = shape, edited, draft
        return result if z is own else z.transpose(1, 2).reshape(result.shape).contiguous()

    def with_edited_pattern(self, result: Any) -> Any:
        if self._edited is None or not isinstance(result, tuple):
            return result
        shape, edited, draft = self._edited

        def swapped(part: Any) -> Any:
            if not isinstance(part, Tensor) or part.shape != shape:
                return part
            pattern = draft.in_cache_order(full_pattern(edited))
            return pad(pattern, (0, shape[-1] - pattern.shape[3])).view(shape).to(part)

        return result[0], *map(swapped, result[1:])


_LISTENER = PerThread[Listener | None](None)


class SoftmaxSublayer(LinearSublayer):
    """Its `forward` runs under a `Listener`, which hears the attention among the torch calls and opens the record."""

    def install(self, wiring: Wiring) -> None:
        super().install(wiring)
        wiring.hooks.enter_context(shadow(self.module, "forward", self._forward))

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.wiring.forward() is None and self.wiring.draft() is None:
            return forward(*args, **kwargs)
        with Listener(self, hidden_state(args, kwargs)) as listener, _LISTENER.set_to(listener):
            result = forward(*args, **kwargs)
        self.heard_all(listener, result)
        if (draft := self.wiring.draft()) is not None and not draft.is_started:
            draft.forward.passed_over.setdefault(self.name_in(draft), _NO_PRODUCT)
        return listener.with_edited_pattern(result)

    def source_among(self, args: tuple, kwargs: dict) -> Tensor | None:
        x = hidden_state(args, kwargs)
        named = named_arguments(self.module, args, kwargs)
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

    def _after_linear(self, place: int, draft: Any, args: tuple, result: Any) -> Any:
        # This may measure the layer, and each of those many torch calls would pass through the listener.
        is_listening = isinstance(_get_current_function_mode(), Listener)
        with _pop_mode_temporarily() if is_listening else nullcontext():
            edited = super()._after_linear(place, draft, args, result)
        if draft.is_finished and _LISTENER.value is not None:
            _LISTENER.value.projected = result if edited is None else edited
        return edited

    def _draft_for_projections(self) -> Any:
        draft = self.wiring.draft()
        return draft if draft is not None and (draft.needs.weights or draft.awaits_output_edit) else None

    def heard_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, result: Tensor
    ) -> Tensor:
        """A layer may use a linear module's weight with a bias of its own, and so never call that module."""
        if bias is None or (draft := self._draft_for_projections()) is None:
            return result
        for place, linear in enumerate(self.candidates):
            if linear._parameters.get("weight") is weight and linear._parameters.get("bias") is None:
                output = result.detach() - bias.detach()
                if (edited := self._after_linear(place, draft, (x,), output)) is not None:
                    result = result + (edited - output)
        return result

    def own_linears(self) -> list[nn.Module]:
        return super().own_linears() or list(weight_maps(self.module))

    def heard_projection(self, equation: str, operands: list[Tensor], result: Tensor) -> Tensor:
        if (draft := self._draft_for_projections()) is None:
            return result
        for place, linear in enumerate(self.candidates):
            if isinstance(linear, WeightMap) and (heard := linear.heard(equation, operands, result)):
                taken, output, back = heard
                if (edited := self._after_linear(place, draft, (taken,), output)) is not None:
                    result = result + back(edited - output)
        return result

    def as_rows(self, states: Tensor) -> Tensor:
        if states.ndim != 3:
            return states
        if self._has_features_first:
            return states.mT
        return states.transpose(0, 1) if self.is_position_first else states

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
        if v is not None and draft.edits_at("x", "residual"):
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

    def grouped(self, k: Tensor, v: Tensor, queries: int) -> tuple[Tensor, Tensor]:
        """A layer may copy each KV group's k and v to all of its heads."""
        if self.module not in _GROUPS:
            counts = [n for name, n in vars(unwrapped(self.module)).items() if _GROUP_COUNT.search(name)]
            # The heads that a projection of v alone, of k and v, or of all three would have.
            for heads in (output_width(linear) // v.shape[3] for linear in linears(self.module)):
                counts += heads, heads // 2, (heads - v.shape[1]) // 2
            _GROUPS[self.module] = next((n for n in counts if _are_copies(k, n) and _are_copies(v, n)), 0)
        step = v.shape[1] // (_GROUPS[self.module] or v.shape[1])
        earlier = None if (forward := self.wiring.forward()) is None else forward.cache.start.tokens
        has_lost_some = step > 1 and earlier is not None and v.shape[2] - queries < earlier.slots
        if has_lost_some and not _are_copies(v, _GROUPS[self.module]):
            raise UnsupportedModelError(
                f"Layer {self.layer} caches a copy of each KV head for every head that reads it, and those copies no "
                "longer hold the same tokens. Evict alike in all the heads of a group."
            )
        return (k[:, ::step], v[:, ::step]) if step > 1 else (k, v)

    def accepts(
        self,
        draft: LinearDraft,
        queries: int,
        k: Tensor | None,
        v: Tensor,
        mask: Tensor | None,
        is_causal: bool = False,
    ) -> bool:
        """Whether this is attention that the layer's record can describe. `mask` may be the scores themselves."""
        if draft.source is not None:
            return True
        forward, keys = draft.forward, v.shape[2]
        if keys < queries or (keys > queries and not forward.cache.exists and not forward.inputs.past):
            raise self.other_keys(queries, keys)
        return True


def _are_copies(part: Tensor, groups: Any) -> bool:
    if not isinstance(groups, int) or not 0 < groups < part.shape[1] or part.shape[1] % groups:
        return False
    by_group = part.unflatten(1, (groups, -1)).nan_to_num()
    return bool(part.any()) and torch.equal(by_group, by_group[:, :, :1].expand_as(by_group))
