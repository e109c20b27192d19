"""`HookedTransformer`, from TransformerLens 3."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.hosts.base import Embeddings, Folding, Host, Sizes
from headwalk.hosts.discovery import number_sublayers
from headwalk.hosts.lens.common import folding_of, follow_generate
from headwalk.hosts.lens.pattern_layers import LensBuilder, Pairwise, PatternSublayer
from headwalk.hosts.lens.points import hook_points, keeping
from headwalk.record import Attention
from headwalk.tap import Arguments, ForwardInputs, Hooks, Sublayer, Tap, Wiring, shadow
from headwalk.tap.builder import Values
from headwalk.tap.generate_call import GENERATION, token_ids
from headwalk.tap.padding import PadTokens
from headwalk.tap.threads import PerThread
from headwalk.transport.ov import OVWeights

_INPUTS = ("query_input", "key_input", "value_input")


class HookedSublayer(PatternSublayer):
    module: Any
    block: Any

    def install(self, wiring: Wiring) -> None:
        attn = self.module
        wiring.before(attn, self._enter)
        wiring.around(attn, "calculate_attention_scores", self._scores)
        self.wire(wiring, "hook_attn_scores", "hook_pattern", "hook_z", {"hook_v": keeping(wiring, "v")})
        wiring.after(attn, lambda builder, args, output: builder.finish(output))

    def read_residual(self, wiring: Wiring) -> None:
        hook_points(wiring, self.block, {"hook_resid_pre": keeping(wiring, "residual")})

    def _enter(self, builder: LensBuilder, args: tuple, kwargs: dict) -> Arguments | None:
        edited = {name: builder.edit_state("x", kwargs[name]) for name in _INPUTS}
        x, entry = edited["value_input"], kwargs.get("past_kv_cache_entry")
        # With per-head inputs, the value check shows whether the first stands for them all.
        builder.x, builder.past_values = x if x.ndim == 3 else x[:, :, 0], getattr(entry, "past_values", None)
        self.follow_query_key_hooks(builder, has_cache=entry is not None)
        return args, {**kwargs, **edited}

    def query_key_points(self) -> dict[str, tuple[str, ...]]:
        return {site: (f"hook_{site}", f"hook_rot_{site}") for site in "qk"}

    def _scores(self, builder: LensBuilder, calculate: Callable[..., Tensor], q: Tensor, k: Tensor) -> Tensor:
        builder.q, builder.k = q.transpose(1, 2), k.transpose(1, 2)
        return calculate(q, k)

    def describe(self, builder: LensBuilder, scores: Pairwise) -> tuple[Attention, Tensor]:
        attn, cfg, v, past = self.module, self.module.cfg, builder.v, builder.past_values
        if clip := getattr(cfg, "clip_qkv", None):
            v = v.clamp(-clip, clip)
        builder.v = v = (v if past is None else torch.cat([past, v], 1)).transpose(1, 2)
        tokens, causal = builder.forward.tokens(len(scores), scores.shape[2]), cfg.attention_dir == "causal"
        if not causal and not tokens.real.all():
            raise UnsupportedModelError(
                "A bidirectional HookedTransformer attends to padding whatever the mask says. Use batch_size=1."
            )
        window = cfg.window_size if causal and attn.attn_type == "local" else None
        attention = Attention(
            builder.forward.visibility(None, tokens, v.shape[2], causal, window)[0],
            builder.q,
            builder.k,
            scale=1 / float(attn.attn_scale),
            softcap=float(cfg.attn_scores_soft_cap) if cfg.attn_scores_soft_cap > 0 else None,
            sink_logits=attn.sinks if getattr(cfg, "use_attention_sinks", False) else None,
        )
        return attention, v

    def has_alibi(self) -> bool:
        return self.module.cfg.positional_embedding_type == "alibi"

    def _weight(self, name: str, groups: int | None = None) -> Tensor:
        if self.module.cfg.load_in_4bit:
            raise NotApplicableError("a projection is quantised (load_in_4bit)")
        grouped = getattr(self.module, f"_{name}", None)
        return (
            grouped if grouped is not None and groups in (None, len(grouped)) else getattr(self.module, name)
        )

    def read_values(self, builder: LensBuilder) -> Values:
        groups = builder.v.shape[1]

        def read() -> OVWeights:
            W_V, b_V, W_O, b_O = (self._weight(name, groups) for name in ("W_V", "b_V", "W_O", "b_O"))
            return OVWeights(W_V, b_V, W_O, b_O)

        return Values(builder.x, read)

    def affine_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        for name in "QK":
            yield self._weight(f"W_{name}").transpose(0, 1).flatten(1), self._weight(f"b_{name}").flatten()


def _named(method: Callable[..., Any], model: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    return inspect.signature(method).bind_partial(model, *args, **kwargs).arguments


class HookedHost(Host):
    library = "transformer_lens"

    def __init__(self, model: Any) -> None:
        cfg = model.cfg
        self.model = self.module = model
        blocks = enumerate(model.blocks)
        self.sublayers = number_sublayers(
            [HookedSublayer(n, f"blocks.{n}.attn", b.attn, b, model) for n, b in blocks]
        )
        self.name = cfg.model_name
        self.context_length, self.vocabulary_size = cfg.n_ctx, cfg.d_vocab
        self.pad_tokens = PadTokens.of(model.tokenizer)
        self.adds_bos = bool(cfg.default_prepend_bos)

    def bracket(self, stack: nn.Module, hooks: Hooks, tap: Tap) -> None:
        # generate and run_with_hooks call `forward` directly, which fires no hook on the model itself.
        model, kind, pending = self.model, type(self.model), PerThread[dict | None](None)

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            named, output = _named(kind.forward, model, args, kwargs), None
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
                generation.memory.setdefault((model, "ids"), []).append(args[0])

        hooks.enter_context(shadow(model, "forward", forward))
        hooks.enter_context(shadow(model, "get_residual", get_residual))
        hooks.after(model.embed, embedded)

    def _ids_of_states(self, named: dict[str, Any]) -> Tensor | None:
        """generate embeds its tokens itself, and passes only their states."""
        generation, new = GENERATION.value, named["input"].shape[1]
        parts = None if generation is None else generation.memory.get((self.model, "ids"))
        return torch.cat(parts, 1)[:, -new:] if parts else named.get("tokens")

    def _inputs(self, named: dict[str, Any], ids: Tensor | None, mask: Tensor | None) -> ForwardInputs:
        cache, tokenizer = named.get("past_kv_cache"), self.model.tokenizer
        pads_unmasked = tokenizer is not None and self.model.cfg.attention_dir == "causal" and cache is None
        return ForwardInputs(
            ids=ids,
            content=named["input"] if ids is None else None,
            mask=mask,
            cache=cache,
            past=0 if cache is None else cache[named.get("start_at_layer") or 0].past_keys.shape[1],
            eos=token_ids(getattr(tokenizer, "eos_token_id", None)),
            trailing_pad=tokenizer.pad_token_id if pads_unmasked else None,
            context_length=self.context_length,
            pad_tokens=self.pad_tokens,
            missing_mask="attention_mask" if mask is None else None,
        )

    def attach_extras(self, stack: ExitStack) -> None:
        follow_generate(self.model, stack)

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
        return cap if (cap := self.model.cfg.output_logits_soft_cap) > 0 else None

    def folding(self) -> Folding:
        attn, cfg = self.model.blocks[-1].attn, self.model.cfg
        if cfg.load_in_4bit:
            return Folding.NOTHING
        had_value_bias = cfg.original_architecture != "GPTNeoForCausalLM"
        is_folded = cfg.normalization_type in ("LNPre", "RMSPre")
        return folding_of(is_folded, attn.W_O, attn.b_V, attn.b_O, had_value_bias)

    def run(self, batch: Mapping[str, Any]) -> Any:
        tokens = next((batch[name] for name in ("input_ids", "tokens", "input") if name in batch), None)
        if tokens is None:
            raise UnsupportedModelError(f"A HookedTransformer's batch needs input_ids; got {list(batch)}.")
        return self.model(tokens, attention_mask=batch.get("attention_mask"))
