"""The attention layers of TransformerLens's `TransformerBridge`.

A bridge wraps each part of a transformers model. For most families it computes the attention itself, so the scores and
the pattern pass HookPoints. For the rest it leaves that to transformers, and the layer is followed as usual.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.arguments import hidden_state, with_hidden_state
from headwalk.hosts.block_layers import BlockSublayer
from headwalk.hosts.finding.linears import Layout, Projections, affine_weights, unwrapped
from headwalk.hosts.lens.pattern_layers import LensDraft, Pairwise, PatternSublayer
from headwalk.hosts.lens.points import keeping, part_of
from headwalk.hosts.transformers.function_layers import FunctionSublayer
from headwalk.hosts.transformers.linear_layers import find_cache
from headwalk.hosts.transformers.softmax_layers import SoftmaxSublayer
from headwalk.record import Attention
from headwalk.tap import Arguments, Draft, ValueOrigin, Wiring
from headwalk.tap.masks import is_pairwise


def _split_heads(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.ndim == 4 else tensor.unflatten(-1, (-1, size)).transpose(1, 2)


class Bridged(BlockSublayer):
    later_blocks: tuple[nn.Module, ...] = ()

    @property
    def running_block(self) -> nn.Module:
        return getattr(self.block, "original_component", self.block)

    def is_live(self) -> bool:
        # With start_at_layer, the bridge still runs the earlier blocks, on a placeholder.
        return all(vars(block).get("_start_at_layer_idx") is None for block in self.later_blocks)

    def enter_block(self, draft: Draft, args: tuple, kwargs: dict) -> Arguments | None:
        # The block named by start_at_layer swaps its argument for this.
        if (start := vars(self.block).get("_start_residual")) is None:
            return super().enter_block(draft, args, kwargs)
        vars(self.block)["_start_residual"] = draft.edit_state("residual", start)
        return None


class BridgedFunctionSublayer(Bridged, FunctionSublayer):
    """BERT, ViT and OPT, where the bridge leaves attention to transformers."""


class BridgedSoftmaxSublayer(Bridged, SoftmaxSublayer):
    """Families outside the attention interface that the bridge leaves to transformers."""


class BridgeSublayer(Bridged, PatternSublayer):
    """A layer whose attention the bridge computes itself, so that its scores and pattern pass HookPoints."""

    module: Any
    # Where each tensor passes. Of several HookPoints, the last to fire has its final value.
    _POINTS: ClassVar[dict[str, tuple[str, ...]]] = {
        "x": ("v.hook_in",),
        "q": ("q.hook_out", "hook_q_normed", "hook_rot_q"),
        "k": ("k.hook_out",),
        "v": ("v.hook_out",),
        "gate": ("hook_q_gate", "hook_gate"),
    }
    query_key_points: ClassVar = {"q": _POINTS["q"], "k": ("k.hook_out", "hook_k_normed", "hook_rot_k")}
    _VALUE: ClassVar[tuple[str, Layout]] = "v", "last"

    @property
    def _is_native(self) -> bool:
        return not self.module.computes_attention_itself

    def install(self, wiring: Wiring) -> None:
        attn = self.module
        if part_of(attn, "o") is None or part_of(attn, self._VALUE[0]) is None:
            raise UnsupportedModelError(
                f"The bridge's {type(attn).__name__} has no v or o component. Pass the transformers model instead."
            )
        wiring.entering(attn, self._enter)
        points = {path: keeping(wiring, name) for name, paths in self._POINTS.items() for path in paths}
        # use_attn_result skips the projection module.
        points["hook_out"] = lambda point: wiring.before(
            point, lambda draft, args, kwargs: ((self._finish(draft, args[0]), *args[1:]), kwargs)
        )
        wiring.around(attn, "_update_kv_cache", self._update_cache)
        self.wire(
            wiring, None if self._is_native else "hook_attn_scores", "hook_pattern", "o.hook_in", points
        )
        wiring.after(unwrapped(attn.o), lambda draft, args, output: self._finish(draft, output))

    def _finish(self, draft: LensDraft, output: Tensor) -> Tensor:
        output = draft.edit_output(output)
        gate = None if draft.z is None else draft.gate
        draft.finish(output, None if gate is None else gate.reshape(*draft.z.shape[:3], -1).sigmoid())
        return output

    def _enter(self, draft: LensDraft, args: tuple, kwargs: dict) -> Arguments | None:
        draft.cache = find_cache(args, kwargs)
        self.follow_query_key_hooks(draft, has_cache=draft.cache is not None)
        if (x := hidden_state(args, kwargs)) is None:
            return None
        draft.forward.cache.saw(draft.cache)
        draft.mask = kwargs.get("attention_mask")
        # With per-head inputs, v.hook_in does not fire and this stands.
        edited = draft.x = draft.edit_state("x", x)
        if edited is x:
            return None
        if any(getattr(self.module.config, flag, False) for flag in ("use_split_qkv_input", "use_attn_in")):
            raise UnsupportedModelError(
                "use_split_qkv_input and use_attn_in bypass the attention input. Turn them off to edit it."
            )
        return with_hidden_state(args, kwargs, edited)

    def _update_cache(
        self, draft: LensDraft, update: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        draft.k, draft.v = update(*args, **kwargs)
        return draft.k, draft.v

    def has_alibi(self) -> bool:
        return getattr(self.module.config, "positional_embedding_type", None) == "alibi"

    def dropout(self) -> float:
        inner = unwrapped(self.module)
        rate = getattr(inner, "attn_dropout", getattr(inner, "attention_dropout", 0.0))
        if isinstance(rate, nn.Dropout):
            return rate.p if rate.training else 0.0
        return float(rate) if self.module.training else 0.0

    def describe(self, draft: LensDraft, scores: Pairwise) -> tuple[Attention, Tensor]:
        inner = unwrapped(self.module)
        mask = draft.mask
        batch, heads, queries, width = scores.shape
        if self._is_native and is_pairwise(mask):
            raise UnsupportedModelError("A boot_native model takes only a [batch, pos] attention_mask here.")
        tokens = draft.forward.tokens(batch, queries, mask)
        keys = min(width, tokens.slots)
        causal = bool(getattr(inner, "causal", True) if self._is_native else self.module.is_causal)
        padding_only = is_pairwise(mask) and mask.shape[2] == 1 < queries
        visibility, bias = draft.forward.visibility(None if padding_only else mask, tokens, keys, causal)
        size = draft.k.shape[-1] if draft.k.ndim == 4 else self.module.config.d_head
        q, k, v = (_split_heads(part, size) for part in (draft.q, draft.k, draft.v))
        draft.v = v = v[:, :, :keys]
        draft.heads = heads
        attention = Attention(
            visibility,
            scale=float(getattr(inner, "scaling", size**-0.5)),
            softcap=getattr(inner, "attn_logit_softcapping", None),
            bias=None if bias is None else bias.expand(batch, heads, queries, keys),
            sink_logits=getattr(inner, "sinks", None),
        )
        if q.shape == (batch, heads, queries, size) and k.shape[2:] == (width, size):
            attention = replace(attention, q=q, k=k[:, :, :keys])
        return attention, v

    def affine_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        parts = (part_of(self.module, name) for name in "qk")
        return (affine_weights(unwrapped(part)) for part in parts if part is not None)

    def value_origin(self, draft: LensDraft) -> ValueOrigin:
        _, groups, _, size = draft.v.shape
        projections = Projections(
            unwrapped(part_of(self.module, self._VALUE[0])), self._VALUE[1], unwrapped(self.module.o)
        )
        return ValueOrigin(draft.x, partial(projections.read, groups, draft.heads, size))


class LatentBridgeSublayer(BridgeSublayer):
    """DeepSeek's attention, whose values come from a latent."""

    _POINTS: ClassVar = {
        "x": ("kv_b_proj.hook_in",),
        "q": ("hook_q",),
        "k": ("hook_k",),
        "v": ("hook_v",),
    }
    query_key_points: ClassVar = {"q": _POINTS["q"], "k": _POINTS["k"]}
    _VALUE = "kv_b_proj", "interleaved"

    def describe(self, draft: LensDraft, scores: Pairwise) -> tuple[Attention, Tensor]:
        if (cache := draft.cache) is not None:
            kept = cache.layers[unwrapped(self.module).layer_idx]
            draft.k, draft.v = kept.keys, kept.values
        return super().describe(draft, scores)

    def value_origin(self, draft: LensDraft) -> ValueOrigin:
        values = super().value_origin(draft)
        state = draft.attention_input
        is_latent = state is not None and state.shape[2] != values.x.shape[-1]
        return values._replace(state=state) if is_latent else values
