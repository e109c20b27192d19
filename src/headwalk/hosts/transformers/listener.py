"""Listens to the torch calls of a layer that writes attention out by hand.

It looks for `scaled_dot_product_attention`, or else for a softmax and the product of that pattern with the values.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from headwalk.engine.dense import full_pattern
from headwalk.hosts.finding.einsums import as_product
from headwalk.hosts.finding.recognising import FUSED, PRODUCTS
from headwalk.hosts.transformers.function_layers import RecordedKernelCall
from headwalk.hosts.transformers.linear_layers import LinearDraft
from headwalk.record import Attention
from headwalk.tap.masks import read_pairwise
from headwalk.tap.threads import IN_A_HOOK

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
        self._edited: tuple[torch.Size, Attention] | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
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
            self._sublayer.heard_linear(*tensors[:3], result=result)
        elif (
            name == "einsum" and len(tensors) == 2 and any(isinstance(part, nn.Parameter) for part in tensors)
        ):
            self._sublayer.heard_projection(args[0], tensors, result)
        elif name == "softmax":
            if result.ndim > 1:
                self._scores = tensors[0]
        elif name == "dropout":
            if self._scores is not None and kwargs.get("training"):
                self._dropout = float(kwargs["p"])
        elif self._scores is None:
            self._factors = [] if name == "einsum" else tensors[-2:]
        elif len(tensors) == 2 and tensors[0].numel() == self._scores.numel():
            scores, shape = self._scores.reshape(tensors[0].shape), self._scores.shape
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
        sublayer, shape = self._sublayer, (*query.shape[:-1], value.shape[-1])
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
        if not sublayer.accepts(draft, batch, q.shape[2], k.shape[2], attn_mask):
            return as_given()
        options = {"dropout": dropout_p, "scaling": scale, "is_causal": is_causal}
        call = RecordedKernelCall(
            sdpa_by_hand, sublayer, draft, (q, *sublayer.grouped(k, v), attn_mask), options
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
        scores, z, v = by_head(scores), by_head(result).transpose(1, 2), by_head(values)
        _, heads, queries, width = scores.shape
        sublayer.learn_layout(draft, draft.given, batch, queries, v)
        if not sublayer.accepts(draft, batch, queries, width, scores):
            return result
        # Only the scores show every mask that the layer has applied.
        tokens = draft.forward.tokens(batch, queries, scores)
        keys = min(width, tokens.slots) if draft.source is None else width
        if draft.source is None:
            source = None
            real = tokens.real[:, tokens.past :], tokens.real[:, -keys:]
            visibility = read_pairwise(scores.detach(), *real, tokens.packing)[0]
        else:
            source, visibility, _ = draft.forward.across(scores.detach(), tokens, keys)
        attention = Attention(visibility, given_scores=scores[..., :keys])
        if len(factors := self._factors) == 2 and (factors[0].shape[-2], factors[1].shape[-1]) == (
            queries,
            width,
        ):
            q = by_head(factors[0])
            k, v = sublayer.grouped(by_head(factors[1]).mT, v)
            attention = replace(attention, q=q, k=k[:, :, :keys], scale=q.shape[3] ** -0.5)
        else:
            v = sublayer.grouped(v, v)[1]
        v = v[:, :, :keys]
        origin = partial(sublayer.value_origin, draft, v, heads, queries)
        draft.start(attention, v, origin, self._dropout, source_tokens=source)
        if not self._dropout:
            draft.verify(sublayer.z_check, z)
        own = z
        z, edited = draft.edit_after_the_fact(z)
        if edited is not None:
            self._edited = shape, edited
        return result if z is own else z.transpose(1, 2).reshape(result.shape).contiguous()

    def with_edited_pattern(self, result: Any) -> Any:
        if self._edited is None or not isinstance(result, tuple):
            return result
        shape, edited = self._edited

        def swapped(part: Any) -> Any:
            if not isinstance(part, Tensor) or part.shape != shape:
                return part
            return pad(full_pattern(edited), (0, shape[-1] - edited.shape[3])).view(shape).to(part)

        return result[0], *map(swapped, result[1:])
