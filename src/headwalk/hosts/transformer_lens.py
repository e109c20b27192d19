"""TransformerLens's `TransformerBridge`, in raw or compatibility mode."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.geometry.ov import OVWeights
from headwalk.hosts.attention_function import FunctionSite
from headwalk.hosts.forward import ForwardInputs
from headwalk.hosts.generation import Generation, follow, token_ids
from headwalk.hosts.hooks import Hooks, hidden_state, shadow, with_hidden_state
from headwalk.hosts.huggingface import TransformersHost
from headwalk.hosts.linear_site import find_cache
from headwalk.hosts.masks import is_pairwise
from headwalk.hosts.pattern_site import Pairwise, PatternSite
from headwalk.hosts.projections import Layout, Projections, unwrapped
from headwalk.hosts.softmax_site import SoftmaxSite
from headwalk.hosts.tap import Site, Tap
from headwalk.hosts.visit import Visit
from headwalk.hosts.weights import affine_weights
from headwalk.record import Attention


def _part(module: Any, path: str) -> Any:
    """A registered submodule or None, without falling through to the wrapped module's attributes."""
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


def _split_heads(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.ndim == 4 else tensor.unflatten(-1, (-1, size)).transpose(1, 2)


class _Bridged(Site):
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


class BridgedFunctionSite(_Bridged, FunctionSite):
    """BERT, ViT and OPT, where the bridge leaves attention to transformers."""


class BridgedSoftmaxSite(_Bridged, SoftmaxSite):
    """Families outside the attention interface that the bridge leaves to transformers."""


class BridgeSite(_Bridged, PatternSite):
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

    def install(self, tap: Tap, hooks: Hooks) -> None:
        attn = self.module
        if _part(attn, "o") is None or _part(attn, self._VALUE[0]) is None:
            raise UnsupportedModelError(
                f"The bridge's {type(attn).__name__} has no v or o component. Pass the transformers model instead."
            )
        hooks.before(attn, partial(self._enter, tap))
        for name, paths in self._POINTS.items():
            for path in paths:
                self.keep(tap, hooks, _part(attn, path), name)
        hooks.enter_context(shadow(attn, "_update_kv_cache", partial(self._update_cache, tap)))
        self.wire(
            tap, hooks, None if self._is_native else attn.hook_attn_scores, attn.hook_pattern, attn.o.hook_in
        )
        hooks.after(unwrapped(attn.o), lambda args, output: self.finish(tap, output))
        # use_attn_result skips the projection module.
        hooks.before(attn.hook_out, lambda args, kwargs: self.finish(tap, args[0]))

    def _enter(self, tap: Tap, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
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

    def _update_cache(self, tap: Tap, update: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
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
        parts = (_part(self.module, name) for name in "qk")
        return (affine_weights(unwrapped(part)) for part in parts if part is not None)

    def read_values(self, visit: Visit) -> tuple[Tensor, OVWeights]:
        _, groups, _, size = visit.scratch["v"].shape
        projections = Projections(
            unwrapped(_part(self.module, self._VALUE[0])), self._VALUE[1], unwrapped(self.module.o)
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


def lens_generation(model: Any, options: dict) -> Generation:
    eos = options.get("eos_token_id")
    for source in (model.cfg, model.tokenizer):
        eos = getattr(source, "eos_token_id", None) if eos is None else eos
    return Generation(
        eos=token_ids(eos) if options.get("stop_at_eos", True) else (),
        cached=options.get("use_past_kv_cache", True)
        and getattr(getattr(model, "adapter", None), "supports_kv_cache", True),
        custom_stopping=bool(options.get("stopping_criteria") or options.get("stop_strings")),
    )


@torch.no_grad()
def name_convention(folded_norms: bool, W_O: Tensor, b_V: Tensor, b_O: Tensor) -> str:
    """Name what weight processing did, from its traces: TransformerLens does not record its options."""
    centred = W_O.float().mean(-1).abs().max() <= 1e-2 * W_O.float().std() / W_O.shape[-1] ** 0.5
    changes = {
        "norms folded": folded_norms,
        "outputs centred": bool(centred),
        "value biases folded": bool(not b_V.any() and b_O.any()),
    }
    return ", ".join(change for change, made in changes.items() if made) or "raw"


class BridgeHost(TransformersHost):
    library = "transformer_lens"

    def __init__(self, bridge: Any) -> None:
        try:
            module = bridge.original_model
        except AttributeError as error:
            raise UnsupportedModelError("This bridge has no local torch model to attach to.") from error
        super().__init__(bridge, module)
        self.name = getattr(module, "name_or_path", None) or self.name
        self.adds_bos = bool(bridge.cfg.default_prepend_bos)
        if self.config is None:
            self.context_length, self.vocabulary_size = bridge.cfg.n_ctx, bridge.cfg.d_vocab
        for index, site in enumerate(self.sites):
            assert isinstance(site, _Bridged)
            site.later_blocks = tuple(
                later.block for later in self.sites[index + 1 :] if later.stack is site.stack
            )

    def classify(self, module: nn.Module) -> type[Site] | None:
        builds_pattern = getattr(type(module), "computes_attention_itself", None)
        if builds_pattern or (
            builds_pattern is False and getattr(unwrapped(module), "accepts_pattern_fn", False)
        ):
            return BridgeSite if _part(module, "kv_b_proj") is None else LatentBridgeSite
        return BridgedFunctionSite if super().classify(module) else None

    def classify_by_hand(self, module: nn.Module) -> type[Site] | None:
        return BridgedSoftmaxSite if super().classify_by_hand(module) else None

    def tokenizer(self) -> Any:
        return self.model.tokenizer

    def trailing_pad(self) -> int | None:
        # The bridge pads a batch of strings on the right, and a causal model needs no mask for that.
        tokenizer = self.model.tokenizer
        is_causal = getattr(self.model.adapter, "supports_causal_loss", False)
        return tokenizer.pad_token_id if tokenizer is not None and is_causal else None

    def read_inputs(self, stack: nn.Module, args: tuple, kwargs: dict) -> ForwardInputs:
        inputs = super().read_inputs(stack, args, kwargs)
        if inputs.ids is None and self.config is None and args and not args[0].is_floating_point():
            return replace(inputs, ids=args[0])
        return inputs

    def convention(self) -> str:
        if not self.model._weights_processed:
            return "raw"
        block = self.sites[-1].block
        gain = getattr(_part(block, "ln1"), "weight", None)
        folded = gain is not None and bool((gain == gain.flatten()[0]).all())
        try:
            b_V = affine_weights(unwrapped(_part(block, "attn.v")))[1]
            W_O, b_O = affine_weights(unwrapped(_part(block, "attn.o")))
        except (NotApplicableError, AttributeError):
            return "processed"
        return name_convention(folded, W_O, b_V, b_O)

    def attach_extras(self, stack: ExitStack) -> None:
        super().attach_extras(stack)
        for method in ("generate", "generate_stream"):
            stack.enter_context(follow(self.model, method, partial(lens_generation, self.model)))

    def run(self, batch: Mapping[str, Any]) -> Any:
        rest = self.with_decoder_inputs(batch) if self.has_decoder else dict(batch)
        if self.has_decoder and "decoder_input_ids" not in rest:
            return super().run(rest)
        first = next(
            (
                name
                for name in ("input_ids", "tokens", "pixel_values", "input_features", "input")
                if name in rest
            ),
            None,
        )
        if first is None:
            raise UnsupportedModelError(
                f"A bridge's batch needs input_ids or pixel_values; got {list(rest)}."
            )
        if "use_cache" in vars(self.config or self):
            rest["use_cache"] = False
        return self.model(rest.pop(first), **rest)


def factored_matrix(left: Tensor, right: Tensor) -> Any:
    try:
        from transformer_lens import FactoredMatrix
    except ImportError as error:
        raise UnsupportedModelError(
            "FactoredMatrix needs TransformerLens: pip install transformer-lens."
        ) from error
    return FactoredMatrix(left, right)
