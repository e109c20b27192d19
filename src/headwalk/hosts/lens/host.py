"""TransformerLens's two kinds of model.

A `HookedTransformer`, from TransformerLens 3, is the library's own implementation, and its config says all there is to
know. A `TransformerBridge` rewrites a transformers model in place, so its host is that of transformers with some
changes. Either may have had its weights processed, which `Folding` describes.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.files import base_name
from headwalk.hosts.base import Embeddings, Folding, Host, Sizes
from headwalk.hosts.finding.layers import link_by_role
from headwalk.hosts.finding.linears import affine_weights, unwrapped
from headwalk.hosts.generating import follow, token_ids
from headwalk.hosts.lens.bridge_sublayers import (
    Bridged,
    BridgedFunctionSublayer,
    BridgedSoftmaxSublayer,
    BridgeSublayer,
    LatentBridgeSublayer,
)
from headwalk.hosts.lens.hooked_layers import HookedSublayer
from headwalk.hosts.lens.past import HookedPastCache
from headwalk.hosts.lens.points import part_of
from headwalk.hosts.past import Past, has_only_libraries_parts
from headwalk.hosts.refusals import require_version
from headwalk.hosts.transformers.calls import CallReader
from headwalk.hosts.transformers.host import TransformersHost
from headwalk.tap import ForwardInputs, Hooks, Sublayer, Tap, shadow
from headwalk.tap.decoding import GENERATION, Generation
from headwalk.tap.marks import Cached
from headwalk.tap.padding import PadTokens
from headwalk.tap.threads import PerThread
from headwalk.transport.ov import is_absent


def _generation(model: Any, options: dict) -> Generation:
    eos = options.get("eos_token_id")
    for source in (model.cfg, model.tokenizer):
        eos = getattr(source, "eos_token_id", None) if eos is None else eos
    return Generation(
        eos=token_ids(eos) if options.get("stop_at_eos", True) else (),
        cached=options.get("use_past_kv_cache", True)
        and getattr(getattr(model, "adapter", None), "supports_kv_cache", True),
        custom_stopping=bool(options.get("stopping_criteria") or options.get("stop_strings")),
    )


def _follow_generate(model: Any, stack: ExitStack) -> None:
    for method in ("generate", "generate_stream"):
        stack.enter_context(follow(model, method, partial(_generation, model)))


@torch.no_grad()
def _folding_of(folded_norms: bool, W_O: Tensor, b_V: Tensor, b_O: Tensor, had_value_bias: bool) -> Folding:
    """What weight processing did, from its traces: TransformerLens does not record its options."""
    centred = W_O.float().mean(-1).abs().max() <= 1e-2 * W_O.float().std() / W_O.shape[-1] ** 0.5
    changes = {
        Folding.NORMS_FOLDED: folded_norms,
        Folding.OUTPUTS_CENTRED: centred,
        Folding.VALUE_BIASES_FOLDED: (had_value_bias or folded_norms) and not b_V.any() and b_O.any(),
    }
    return Folding(sum(change.value for change, made in changes.items() if made))


def factored_matrix(left: Tensor, right: Tensor) -> Any:
    try:
        from transformer_lens import FactoredMatrix
    except ImportError as error:
        raise UnsupportedModelError(
            "FactoredMatrix needs TransformerLens: pip install transformer-lens."
        ) from error
    return FactoredMatrix(left, right)


def _named(method: Callable[..., Any], model: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    return inspect.signature(method).bind_partial(model, *args, **kwargs).arguments


class HookedHost(Host):
    library = "transformer_lens"

    def __init__(self, model: Any) -> None:
        cfg = model.cfg
        super().__init__(model, model, cfg.model_name)
        blocks = enumerate(model.blocks)
        self.sublayers = link_by_role(
            [HookedSublayer(n, f"blocks.{n}.attn", b.attn, b, model) for n, b in blocks]
        )
        # Every block has one attention layer, and nothing else attends.
        self.unmeasured = {}
        self.context_length = cfg.n_ctx
        self.vocabulary_size = cfg.d_vocab
        self.pad_tokens = PadTokens.of(model.tokenizer)
        self.adds_bos = bool(cfg.default_prepend_bos)
        # generate embeds its tokens itself, and passes only their states.
        self._embedded: WeakKeyDictionary[Generation, list[Tensor]] = WeakKeyDictionary()

    def bracket(self, stack: nn.Module, hooks: Hooks, tap: Tap) -> None:
        # generate and run_with_hooks call `forward` directly, which fires no hook on the model itself.
        model, kind = self.model, type(self.model)
        pending = PerThread[dict | None](None)

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            named = _named(kind.forward, model, args, kwargs)
            output = None
            try:
                if named.get("start_at_layer") is None:
                    pending.value = named
                else:
                    tap.begin(
                        partial(self._inputs, named, self._ids_of_states(named), named.get("attention_mask"))
                    )
                output = original(*args, **kwargs)
                return output
            finally:
                pending.value = None
                tap.end(output)

        def get_residual(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # By now strings are tokens, and the model has worked out its mask.
            if pending.value is not None:
                given = _named(kind.get_residual, model, args, kwargs)
                tap.begin(
                    partial(self._inputs, pending.value, given.get("tokens"), given.get("attention_mask"))
                )
            return original(*args, **kwargs)

        def embedded(args: tuple, output: Tensor) -> None:
            if (generation := GENERATION.value) is not None:
                self._embedded.setdefault(generation, []).append(args[0])

        hooks.enter_context(shadow(model, "forward", forward))
        hooks.enter_context(shadow(model, "get_residual", get_residual))
        hooks.after(model.embed, embedded)

    def _ids_of_states(self, named: dict[str, Any]) -> Tensor | None:
        parts = None if GENERATION.value is None else self._embedded.get(GENERATION.value)
        return torch.cat(parts, 1)[:, -named["input"].shape[1] :] if parts else named.get("tokens")

    def _read_cache(self, cache: Any) -> dict[int, Cached]:
        entries = enumerate(getattr(cache, "entries", ()))
        return {layer: Cached(own.past_keys, own.past_values, tokens_first=True) for layer, own in entries}

    def _inputs(self, named: dict[str, Any], ids: Tensor | None, mask: Tensor | None) -> ForwardInputs:
        cache, tokenizer = named.get("past_kv_cache"), self.model.tokenizer
        pads_unmasked = tokenizer is not None and self.model.cfg.attention_dir == "causal" and cache is None
        return ForwardInputs(
            ids=ids,
            content=named["input"] if ids is None else None,
            mask=mask,
            cache=cache,
            past=0 if cache is None else cache[named.get("start_at_layer") or 0].past_keys.shape[1],
            read_cache=self._read_cache,
            eos=token_ids(getattr(tokenizer, "eos_token_id", None)),
            trailing_pad=tokenizer.pad_token_id if pads_unmasked else None,
            context_length=self.context_length,
            pad_tokens=self.pad_tokens,
            missing_mask="attention_mask" if mask is None else None,
        )

    def attach_extras(self, stack: ExitStack) -> None:
        _follow_generate(self.model, stack)

    def sizes(self, sublayer: Sublayer) -> Sizes:
        return Sizes(self.model.cfg.n_heads, self.model.cfg.d_model, self.model.cfg.d_head)

    def settings(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self.model.cfg).items() if name not in ("device", "n_devices")
        }

    def tokenizer(self) -> Any:
        return self.model.tokenizer

    def embeddings(self) -> Embeddings:
        return Embeddings(self.model.W_E, self.model.W_U, self.model.b_U)

    def logit_cap(self) -> float | None:
        cap = self.model.cfg.output_logits_soft_cap
        return cap if cap > 0 else None

    def folding(self) -> Folding:
        attn, cfg = self.model.blocks[-1].attn, self.model.cfg
        if cfg.load_in_4bit:
            return Folding.NOTHING
        had_value_bias = cfg.original_architecture != "GPTNeoForCausalLM"
        is_folded = cfg.normalization_type in ("LNPre", "RMSPre")
        return _folding_of(is_folded, attn.W_O, attn.b_V, attn.b_O, had_value_bias)

    def run(self, batch: Mapping[str, Any]) -> Any:
        tokens = next((batch[name] for name in ("input_ids", "tokens", "input") if name in batch), None)
        if tokens is None:
            raise UnsupportedModelError(f"A HookedTransformer's batch needs input_ids; got {list(batch)}.")
        return self.model(tokens, attention_mask=batch.get("attention_mask"), past_kv_cache=batch.get("past"))

    def head(self) -> nn.Module | None:
        return self.model.unembed

    @property
    def takes_a_past(self) -> bool:
        return has_only_libraries_parts(self.module)

    def going_on_from(self, past: Past, fields: Mapping[str, Tensor]) -> dict[str, Any]:
        cfg = self.model.cfg
        ids = fields["input_ids"]
        mask = fields.get("attention_mask", torch.ones_like(ids))
        cache = HookedPastCache(past, mask, cfg.n_key_value_heads or cfg.n_heads, cfg.d_head)
        return {"input_ids": ids[:, past.length :], "attention_mask": mask[:, past.length :], "past": cache}


class _BridgeCallReader(CallReader):
    def ids_among(self, args: tuple, named: dict[str, Any]) -> Tensor | None:
        """A model of TransformerLens's own has no config, and another name for its ids."""
        ids = super().ids_among(args, named)
        if ids is None and self._config is None and args and not args[0].is_floating_point():
            return args[0]
        return ids

    def trailing_pad(self) -> int | None:
        # The bridge pads a batch of strings on the right, and a causal model needs no mask for that.
        bridge = self.host.model
        is_causal = getattr(bridge.adapter, "supports_causal_loss", False)
        return bridge.tokenizer.pad_token_id if bridge.tokenizer is not None and is_causal else None


class BridgeHost(TransformersHost):
    """A bridge rewrites a transformers model in place, so this finds its layers as for that model."""

    library = "transformer_lens"
    reader_type = _BridgeCallReader

    def __init__(self, bridge: Any) -> None:
        require_version(
            "transformer-lens",
            "4.5",
            "A TransformerBridge",
            ", or pass a HookedTransformer or the transformers model",
        )
        try:
            module = bridge.original_model
        except AttributeError as error:
            raise UnsupportedModelError("This bridge has no local torch model to attach to.") from error
        super().__init__(bridge, module)
        self.name = base_name(str(getattr(module, "name_or_path", None) or self.name))
        self.adds_bos = bool(bridge.cfg.default_prepend_bos)
        if self.config is None:
            self.context_length = bridge.cfg.n_ctx
            self.vocabulary_size = bridge.cfg.d_vocab
        for index, sublayer in enumerate(self.sublayers):
            assert isinstance(sublayer, Bridged)
            sublayer.later_blocks = tuple(
                later.block for later in self.sublayers[index + 1 :] if later.stack is sublayer.stack
            )

    def classify(self, module: nn.Module) -> type[Sublayer] | None:
        builds_pattern = getattr(type(module), "computes_attention_itself", None)
        if builds_pattern or (
            builds_pattern is False and getattr(unwrapped(module), "accepts_pattern_fn", False)
        ):
            return BridgeSublayer if part_of(module, "kv_b_proj") is None else LatentBridgeSublayer
        return BridgedFunctionSublayer if super().classify(module) else None

    def classify_softmax(self, module: nn.Module) -> type[Sublayer] | None:
        return BridgedSoftmaxSublayer if super().classify_softmax(module) else None

    def tokenizer(self) -> Any:
        return self.model.tokenizer

    def embeddings(self) -> Embeddings:
        if self._pretrained:
            return super().embeddings()
        return Embeddings(self.model.W_E, *affine_weights(unwrapped(self.model.unembed)))

    def folding(self) -> Folding:
        if not self.model._weights_processed:
            return Folding.NOTHING
        block = self.sublayers[-1].block
        gain = getattr(part_of(block, "ln1"), "weight", None)
        folded = gain is not None and bool((gain == gain.flatten()[0]).all())
        try:
            b_V = affine_weights(unwrapped(part_of(block, "attn.v")))[1]
            W_O, b_O = affine_weights(unwrapped(part_of(block, "attn.o")))
        except (NotApplicableError, AttributeError):
            return Folding.PROCESSED
        return _folding_of(folded, W_O, b_V, b_O, had_value_bias=not is_absent(b_V))

    def attach_extras(self, stack: ExitStack) -> None:
        super().attach_extras(stack)
        _follow_generate(self.model, stack)

    def run(self, batch: Mapping[str, Any]) -> Any:
        rest = self.with_decoder_inputs(batch) if self.has_decoder else dict(batch)
        if self.has_decoder and "decoder_input_ids" not in rest:
            return super().run(rest)
        names = ("input_ids", "tokens", "pixel_values", "input_features", "input")
        if (first := next((name for name in names if name in rest), None)) is None:
            raise UnsupportedModelError(
                f"A bridge's batch needs input_ids or pixel_values; got {list(rest)}."
            )
        if "use_cache" in vars(self.config or self):
            rest["use_cache"] = False
        return self.model(rest.pop(first), **rest)
