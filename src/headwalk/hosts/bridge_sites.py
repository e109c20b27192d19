"""The attention layers of TransformerLens's `TransformerBridge`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from headwalk.errors import UnsupportedModelError
from headwalk.geometry.ov import OVWeights
from headwalk.hosts.attention_function import FunctionSite
from headwalk.hosts.hooks import Hooks, hidden_state, shadow, with_hidden_state
from headwalk.hosts.linear_site import find_cache
from headwalk.hosts.masks import is_pairwise
from headwalk.hosts.pattern_site import Pairwise, PatternSite
from headwalk.hosts.projections import Layout, Projections, unwrapped
from headwalk.hosts.site import Site, Visits
from headwalk.hosts.softmax_site import SoftmaxSite
from headwalk.hosts.visit import Visit
from headwalk.hosts.weights import affine_weights
from headwalk.record import Attention


def part_of(module: Any, path: str) -> Any:
    """A registered submodule or None, without falling through to the wrapped module's attributes."""
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


def _split_heads(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.ndim == 4 else tensor.unflatten(-1, (-1, size)).transpose(1, 2)


class Bridged(Site):
    later_blocks: tuple[nn.Module, ...] = ()

    def is_live(self) -> bool:
        # With start_at_layer, the bridge still runs the earlier blocks, on a placeholder.
        return all(vars(block).get("_start_at_layer_idx") is None for block in self.later_blocks)

    def enter_block(self, visit: Visit, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        # The block named by start_at_layer swaps its argument for this.
        if (start := vars(self.block).get("_start_residual")) is None:
            return super().enter_block(visit, args, kwargs)
        vars(self.block)["_start_residual"] = visit.edit_state("residual", start)
        return None


class BridgedFunctionSite(Bridged, FunctionSite):
    """BERT, ViT and OPT, where the bridge leaves attention to transformers."""


class BridgedSoftmaxSite(Bridged, SoftmaxSite):
    """Families outside the attention interface that the bridge leaves to transformers."""


class BridgeSite(Bridged, PatternSite):
    module: Any
    # Where each tensor passes. Of several HookPoints, the last to fire has its final value.
    _POINTS: ClassVar[dict[str, tuple[str, ...]]] = {
        "x": ("v.hook_in",),
        "q": ("q.hook_out", "hook_q_normed", "hook_rot_q"),
        "k": ("k.hook_out",),
        "v": ("v.hook_out",),
        "gate": ("hook_q_gate", "hook_gate"),
    }
    _VALUE: ClassVar[tuple[str, Layout]] = "v", "last"

    @property
    def _is_native(self) -> bool:
        return not self.module.computes_attention_itself

    def install(self, tap: Visits, hooks: Hooks) -> None:
        attn = self.module
        if part_of(attn, "o") is None or part_of(attn, self._VALUE[0]) is None:
            raise UnsupportedModelError(
                f"The bridge's {type(attn).__name__} has no v or o component. Pass the transformers model instead."
            )
        hooks.before(attn, partial(self._enter, tap))
        for name, paths in self._POINTS.items():
            for path in paths:
                self.keep(tap, hooks, part_of(attn, path), name)
        hooks.enter_context(shadow(attn, "_update_kv_cache", partial(self._update_cache, tap)))
        self.wire(
            tap, hooks, None if self._is_native else attn.hook_attn_scores, attn.hook_pattern, attn.o.hook_in
        )
        hooks.after(unwrapped(attn.o), lambda args, output: self.finish(tap, output))
        # use_attn_result skips the projection module.
        hooks.before(attn.hook_out, lambda args, kwargs: self.finish(tap, args[0]))

    def _enter(self, tap: Visits, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        visit, x = tap.visit(self), hidden_state(args, kwargs)
        if visit is None or x is None:
            return None
        visit.scratch["cache"] = find_cache(args, kwargs)
        visit.forward.saw_cache(visit.scratch["cache"])
        visit.scratch["mask"] = kwargs.get("attention_mask")
        # With per-head inputs, v.hook_in does not fire and this stands.
        edited = visit.scratch["x"] = visit.edit_state("attention_input", x)
        if edited is x:
            return None
        if any(getattr(self.module.config, flag, False) for flag in ("use_split_qkv_input", "use_attn_in")):
            raise UnsupportedModelError(
                "use_split_qkv_input and use_attn_in bypass the attention input. Turn them off to edit it."
            )
        return with_hidden_state(args, kwargs, edited)

    def _update_cache(self, tap: Visits, update: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        k, v = update(*args, **kwargs)
        if (visit := tap.visit(self)) is not None:
            visit.scratch.update(k=k, v=v)
        return k, v

    def has_alibi(self) -> bool:
        return getattr(self.module.config, "positional_embedding_type", None) == "alibi"

    def dropout(self) -> float:
        inner = unwrapped(self.module)
        rate = getattr(inner, "attn_dropout", getattr(inner, "attention_dropout", 0.0))
        if isinstance(rate, nn.Dropout):
            return rate.p if rate.training else 0.0
        return float(rate) if self.module.training else 0.0

    def describe(self, visit: Visit, scores: Pairwise) -> tuple[Attention, Tensor]:
        inner, seen = unwrapped(self.module), visit.scratch
        batch, heads, queries, width = scores.shape
        mask = seen["mask"]
        if self._is_native and is_pairwise(mask):
            raise UnsupportedModelError("A boot_native model takes only a [batch, pos] attention_mask here.")
        tokens = visit.forward.tokens(batch, queries, mask)
        keys = min(width, tokens.slots)
        causal = bool(getattr(inner, "causal", True) if self._is_native else self.module.is_causal)
        padding_only = is_pairwise(mask) and mask.shape[2] == 1 < queries
        visibility, bias = visit.forward.visibility(None if padding_only else mask, tokens, keys, causal)
        size = seen["k"].shape[-1] if seen["k"].ndim == 4 else self.module.config.d_head
        q, k, v = (_split_heads(seen[name], size) for name in "qkv")
        seen["v"] = v = v[:, :, :keys]
        seen["heads"] = heads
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

    def read_values(self, visit: Visit) -> tuple[Tensor, OVWeights]:
        _, groups, _, size = visit.scratch["v"].shape
        projections = Projections(
            unwrapped(part_of(self.module, self._VALUE[0])), self._VALUE[1], unwrapped(self.module.o)
        )
        return visit.scratch["x"], projections.read(groups, visit.scratch["heads"], size)


class LatentBridgeSite(BridgeSite):
    """DeepSeek's attention, whose values come from a latent."""

    _POINTS: ClassVar[dict[str, tuple[str, ...]]] = {
        "x": ("kv_b_proj.hook_in",),
        "q": ("hook_q",),
        "k": ("hook_k",),
        "v": ("hook_v",),
    }
    _VALUE = "kv_b_proj", "interleaved"

    def describe(self, visit: Visit, scores: Pairwise) -> tuple[Attention, Tensor]:
        if (cache := visit.scratch["cache"]) is not None:
            kept = cache.layers[unwrapped(self.module).layer_idx]
            visit.scratch.update(k=kept.keys, v=kept.values)
        return super().describe(visit, scores)
