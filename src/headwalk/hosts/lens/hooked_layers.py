"""The attention layers of `HookedTransformer`, from TransformerLens 3."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.hosts.lens.pattern_layers import LensDraft, Pairwise, PatternSublayer
from headwalk.hosts.lens.points import hook_points, keeping
from headwalk.record import Attention
from headwalk.tap import Arguments, ValueOrigin, Wiring
from headwalk.transport.ov import OVWeights

_INPUTS = ("query_input", "key_input", "value_input")


class HookedSublayer(PatternSublayer):
    module: Any
    query_key_points: ClassVar = {"q": ("hook_q", "hook_rot_q"), "k": ("hook_k", "hook_rot_k")}

    def install(self, wiring: Wiring) -> None:
        attn = self.module
        wiring.before(attn, self._enter)
        wiring.around(attn, "calculate_attention_scores", self._scores)
        self.wire(wiring, "hook_attn_scores", "hook_pattern", "hook_z", {"hook_v": keeping(wiring, "v")})
        wiring.after(attn, self._exit)

    def _exit(self, draft: LensDraft, args: tuple, output: Tensor) -> Tensor:
        output = draft.edit_output(output)
        draft.finish(output)
        return output

    def read_residual(self, wiring: Wiring) -> None:
        hook_points(wiring, self.block, {"hook_resid_pre": keeping(wiring, "residual")})

    def _enter(self, draft: LensDraft, args: tuple, kwargs: dict) -> Arguments | None:
        edited = {name: draft.edit_state("x", kwargs[name]) for name in _INPUTS}
        x = edited["value_input"]
        entry = kwargs.get("past_kv_cache_entry")
        # With per-head inputs, the value check shows whether the first stands for them all.
        draft.x = x if x.ndim == 3 else x[:, :, 0]
        draft.past_values = getattr(entry, "past_values", None)
        self.follow_query_key_hooks(draft, has_cache=entry is not None)
        return args, {**kwargs, **edited}

    def _scores(self, draft: LensDraft, calculate: Callable[..., Tensor], q: Tensor, k: Tensor) -> Tensor:
        draft.q, draft.k = q.transpose(1, 2), k.transpose(1, 2)
        return calculate(q, k)

    def describe(self, draft: LensDraft, scores: Pairwise) -> tuple[Attention, Tensor]:
        attn = self.module
        cfg = attn.cfg
        v = draft.v
        past = draft.past_values
        if clip := getattr(cfg, "clip_qkv", None):
            v = v.clamp(-clip, clip)
        draft.v = v = (v if past is None else torch.cat([past, v], 1)).transpose(1, 2)
        tokens = draft.forward.tokens(len(scores), scores.shape[2])
        causal = cfg.attention_dir == "causal"
        if not causal and not tokens.real.all():
            raise UnsupportedModelError(
                "A bidirectional HookedTransformer attends to padding whatever the mask says. Use batch_size=1."
            )
        window = cfg.window_size if causal and attn.attn_type == "local" else None
        attention = Attention(
            draft.forward.visibility(None, tokens, v.shape[2], causal, window)[0],
            draft.q,
            draft.k,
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

    def value_origin(self, draft: LensDraft) -> ValueOrigin:
        groups = draft.v.shape[1]

        def read() -> OVWeights:
            W_V, b_V, W_O, b_O = (self._weight(name, groups) for name in ("W_V", "b_V", "W_O", "b_O"))
            return OVWeights(W_V, b_V, W_O, b_O)

        return ValueOrigin(draft.x, read)

    def affine_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        for name in "QK":
            yield self._weight(f"W_{name}").transpose(0, 1).flatten(1), self._weight(f"b_{name}").flatten()
