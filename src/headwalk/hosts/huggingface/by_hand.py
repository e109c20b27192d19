"""Sublayers that write attention out by hand, as BLOOM, Falcon and GPT-J do.

While such a layer runs, a torch function mode looks for its call of `scaled_dot_product_attention`, or else
for its softmax and the product of that pattern with the values.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from headwalk.engine.dense import full_pattern
from headwalk.engine.recompute import recomputed_z
from headwalk.errors import UnsupportedModelError
from headwalk.hooks import CallBuilder, Wiring
from headwalk.hooks.checks import differs_from_z, rounding
from headwalk.hooks.masks import read_pairwise
from headwalk.hosts.huggingface.attention_function import RecordedKernelCall
from headwalk.hosts.huggingface.sublayer import LinearBuilder, LinearSublayer
from headwalk.hosts.projections import unwrapped
from headwalk.record import Attention

_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm"}


@cache
def _mentions_softmax(kind: type) -> bool:
    members = (
        member for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member)
    )
    names = {
        name
        for member in members
        for name in getattr(inspect.unwrap(member), "__code__", member.__code__).co_names
    }
    return kind.__name__.endswith("Attention") and bool(
        names & {"softmax", "Softmax", "scaled_dot_product_attention"}
    )


def computes_softmax(module: nn.Module) -> bool:
    kind: type = type(module)
    return _mentions_softmax(kind) and not isinstance(module, nn.MultiheadAttention)


class SoftmaxSublayer(LinearSublayer):
    def install(self, wiring: Wiring) -> None:
        super().install(wiring)
        wiring.around(self.module, "forward", self._forward)

    def _forward(
        self, builder: LinearBuilder, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with _Listener(self, builder) as listener:
            result = forward(*args, **kwargs)
        return listener.with_edited_pattern(result)

    def not_softmax(self) -> str:
        return f"Layer {self.layer} ({self.name}) is not softmax self-attention: its z is not its pattern times v."

    def check(self, builder: CallBuilder, z: Tensor, pattern: Tensor | None) -> None:
        assert builder.call is not None
        attention, rows = builder.call.attention, "all" if builder.call.tokens.by_step else "few"
        wrong = differs_from_z(attention, builder.call.v, z, rounding(attention.source, z), rows)  # type: ignore[arg-type]
        builder.refuse_if(wrong, self.not_softmax())

    def grouped(self, tensor: Tensor) -> Tensor:
        """Falcon copies each KV group's k and v to all of its heads."""
        groups = getattr(unwrapped(self.module), "num_kv_heads", None)
        return tensor[:, :: tensor.shape[1] // groups] if groups and tensor.shape[1] > groups else tensor


def sdpa_by_hand(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, dropout: float, scaling: Any, is_causal: bool
) -> Any:
    if k.shape[1] not in (1, q.shape[1]):
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    return scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal and mask is None, scale=scaling
    ).transpose(1, 2), None


class _Listener(TorchFunctionMode):
    def __init__(self, sublayer: SoftmaxSublayer, builder: LinearBuilder) -> None:
        super().__init__()
        self._sublayer, self._builder, self._done = sublayer, builder, False
        self._factors: list[Tensor] = []
        self._scores: Tensor | None = None
        self._dropout = 0.0
        self._edited: Attention | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if self._done:
            return function(*args, **kwargs)
        if name == "scaled_dot_product_attention":
            self._done = True
            return self._fused(*args, **kwargs)
        result = function(*args, **kwargs)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if name == "softmax" and result.ndim in (3, 4):
            self._scores = tensors[0]
        elif name == "dropout" and self._scores is not None and kwargs.get("training"):
            self._dropout = float(kwargs["p"])
        elif name in _PRODUCTS and self._scores is None:
            self._factors = tensors[-2:]
        elif name in _PRODUCTS and self._scores is not None and tensors[0].numel() == self._scores.numel():
            self._done = True
            return self._attended(self._scores, tensors[1], result)
        return result

    def _fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        sublayer, options = self._sublayer, {"dropout": dropout_p, "scaling": scale, "is_causal": is_causal}
        args = query, sublayer.grouped(key), sublayer.grouped(value), attn_mask
        call = RecordedKernelCall(sdpa_by_hand, sublayer, self._builder, args, options)
        return call.close(sdpa_by_hand(call.module, *call.args, **call.kwargs))[0].transpose(1, 2)

    def _attended(self, scores: Tensor, values: Tensor, result: Tensor) -> Tensor:
        sublayer, builder = self._sublayer, self._builder
        assert builder.attention_input is not None
        batch = len(builder.attention_input)

        def by_head(tensor: Tensor) -> Tensor:
            return tensor.reshape(batch, -1, *tensor.shape[-2:])

        scores, z = by_head(scores), by_head(result).transpose(1, 2)
        _, heads, queries, width = scores.shape
        # Only the scores show every mask that the layer has applied.
        tokens = builder.forward.tokens(batch, queries, scores)
        keys = min(width, tokens.slots)
        real = tokens.real[:, tokens.past :], tokens.real[:, -keys:]
        visibility = read_pairwise(scores.detach(), *real, tokens.packing)[0]
        attention = Attention(visibility, given_scores=scores[..., :keys])
        v = sublayer.grouped(by_head(values))[:, :, :keys]
        if [factor.shape[-1 - (i == 0)] for i, factor in enumerate(self._factors)] == [queries, width]:
            q, k = by_head(self._factors[0]), sublayer.grouped(by_head(self._factors[1]).mT)[:, :, :keys]
            attention = replace(attention, q=q, k=k, scale=q.shape[3] ** -0.5)
        if builder.source is not None:
            raise UnsupportedModelError(sublayer.not_softmax())
        plain = builder.start(
            attention, v, partial(sublayer.read_values, builder, v, heads, queries), self._dropout
        )
        if not self._dropout:
            builder.verify(sublayer.check, z)
        if (wanted := builder.edit("scores", "pattern", "values")) is not plain:
            self._edited = wanted.attention
            z = recomputed_z(wanted.attention, wanted.v, self._dropout).to(z.dtype)
        return builder.attended(z).transpose(1, 2).reshape(result.shape).contiguous()

    def with_edited_pattern(self, result: Any) -> Any:
        if self._edited is None or self._scores is None or not isinstance(result, tuple):
            return result
        shape, edited = self._scores.shape, self._edited

        def swapped(part: Any) -> Any:
            if not isinstance(part, Tensor) or part.shape != shape:
                return part
            return pad(full_pattern(edited), (0, shape[-1] - edited.shape[3])).view(shape).to(part)

        return result[0], *map(swapped, result[1:])
