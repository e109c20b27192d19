"""Sublayers that call one of transformers' attention functions: eager, sdpa, flash or flex.

The function is looked up on every call through `ALL_ATTENTION_FUNCTIONS.get_interface`. Shadowing that
lookup leaves the model's config and kernel alone, and a module that is not attached passes straight through.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, no_type_check
from weakref import WeakValueDictionary

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.attending import full_pattern, recomputed_z
from headwalk.errors import UnsupportedModelError
from headwalk.hosts.arguments import PACKING_ARGUMENTS
from headwalk.hosts.finding.linears import unwrapped
from headwalk.hosts.finding.recognising import REGISTRY, registry_user
from headwalk.hosts.sharding import is_under_fsdp
from headwalk.hosts.transformers.kernels import (
    KernelInputs,
    autocast_inputs,
    edited_inputs,
    ignored_keywords,
    kernel_name,
    kernel_passes,
    whole_edges,
)
from headwalk.hosts.transformers.linear_layers import LinearDraft, LinearSublayer
from headwalk.record import Attention, AttentionCall, upload
from headwalk.tap import Wiring, ZCheck, shadow, shared

_ATTACHED: WeakValueDictionary[int, "FunctionSublayer"] = WeakValueDictionary()
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "position_bias", "dropout", "is_causal"}
_FUSED = ("sdpa", "flash", "flex")
_HARMLESS = {
    "position_ids",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "num_items_in_batch",
}
_KNOWN = {"attention_mask", *_UNDERSTOOD, *_HARMLESS, *PACKING_ARGUMENTS}
_CHANGED_KEYS = " Or something wrote into the cache during a decoding step, after this layer had read it."


class FunctionSublayer(LinearSublayer):
    def install(self, wiring: Wiring) -> None:
        super().install(wiring)
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        # A model's file may have a registry of its own.
        kind: type = type(unwrapped(self.module))
        registry = getattr(registry_user(kind), "__globals__", {}).get(REGISTRY, ALL_ATTENTION_FUNCTIONS)
        intercept = partial(shadow, registry, "get_interface", _look_up)
        wiring.hooks.enter_context(shared((id(registry), "functions"), intercept))
        _ATTACHED[id(self.module)] = self
        wiring.hooks.callback(_ATTACHED.pop, id(self.module), None)

    def recorded(self, function: Any, draft: LinearDraft, args: tuple, kwargs: dict) -> "RecordedKernelCall":
        return RecordedKernelCall(function, self, draft, args, kwargs)


def _look_up(get_interface: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _wrapped(get_interface(*args, **kwargs))


@no_type_check
def _wrapped(function):
    # nnsight's `.source` looks through a wrapper only if it calls one closed-over function by name.
    @no_type_check
    def attention(module, *args, **kwargs):
        recorded = _recorded(function, module, args, kwargs)
        if recorded is not None:
            if recorded.runs_itself or recorded.function is not function:
                return recorded.run()
            module, args, kwargs = recorded.module, recorded.args, recorded.kwargs
        result = function(module, *args, **kwargs)
        return result if recorded is None else recorded.close(result)

    return attention


def _recorded(function: Any, module: Any, args: tuple, kwargs: dict) -> "RecordedKernelCall | None":
    if (sublayer := _ATTACHED.get(id(module))) is None or (draft := sublayer.attending()) is None:
        return None
    by_name = [name for name in ("query", "key", "value")[len(args) :] if name in kwargs]
    others = {name: value for name, value in kwargs.items() if name not in by_name}
    return sublayer.recorded(function, draft, (*args, *map(kwargs.get, by_name)), others)


class RecordedKernelCall:
    """One call of an attention function that a client cares about.

    Making it opens the record and puts the edits into the kernel's inputs. The caller then runs the kernel on
    `module`, `args` and `kwargs`. `close` checks the result, and recomputes z for edits that did not fit.
    """

    # Whether the caller must leave the kernel to `run`.
    runs_itself = False

    def __init__(
        self, function: Any, sublayer: LinearSublayer, draft: LinearDraft, args: tuple, kwargs: dict
    ) -> None:
        if draft.is_started:
            raise UnsupportedModelError(
                f"Layer {sublayer.layer} calls its attention function more than once, which gradient "
                "checkpointing cannot replay under an edit."
            )
        self.sublayer = sublayer
        self.draft = draft
        self.function = function
        self.module: Any = sublayer.module
        self.args = args
        self.kwargs = kwargs
        self.kernel = kernel_name(function)
        self.is_eager = self.kernel.startswith("eager")
        self.dropout = float(kwargs.get("dropout") or 0.0)
        # The kernel may be given more features than the layer has.
        self.size: int = args[2].shape[3]
        # Further calls of the kernel, for the rows that other recipes lend.
        self._lent: list[tuple[Tensor, KernelInputs]] = []
        self.mask = args[3] if len(args) > 3 else kwargs.get("attention_mask")
        q, k, v = args[:3] if self.is_eager else autocast_inputs(*args[:3])
        # A function of the user's own may round them or not, so it gets them as they were.
        self.may_not_round = self.kernel not in _FUSED and q is not args[0]
        # Rounding before the kernel has repeated k and v would change the last bits of their gradients.
        if not self.may_not_round and draft.takes_part:
            self.args = (q, k, v, *args[3:])
        # What the kernel is about to compute, and what the edits ask for.
        self.computed = self._record(q, k, v)
        self.wanted = draft.edit()
        if self.wanted is not self.computed and draft.key_order is None:
            self._edit_inputs()

    def run(self) -> Any:
        return self.close(self.attend(self.module, *self.args, **self.kwargs))

    def attend(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        return self.function(module, *args, **kwargs)

    def _edit_inputs(self) -> None:
        q, k, v = self.args[:3]
        given = KernelInputs(self.module, q, k, v, self.mask)
        passes = kernel_passes(self.wanted)
        inputs: list[Any] = [edited_inputs(given, self.kernel, self.computed.attention, c) for _, c in passes]
        if any(edited is None for edited in inputs):
            return
        self.computed = passes[0][1]
        self.module = inputs[0].module
        self.args = (*inputs[0][1:], *self.args[4:])
        self._lent = [
            (rows, edited) for (rows, _), edited in zip(passes, inputs, strict=True) if rows is not None
        ]
        self.kwargs = {name: value for name, value in self.kwargs.items() if name != "attention_mask"}
        if any(edited.q.shape[3] > q.shape[3] for edited in inputs):
            self.kwargs["scaling"] = self.wanted.attention.scale

    def _own_features(self, z: Tensor) -> Tensor:
        is_widened = z.shape[-1] > self.size and self.args[2].shape[3] > self.size
        return z[..., : self.size].contiguous() if is_widened else z

    def _record(self, q: Tensor, k: Tensor, v: Tensor) -> AttentionCall:
        ignored = ignored_keywords(self.function, (self.module, *self.args[:3]), self.kwargs)
        kwargs = {**self.kwargs, **dict.fromkeys(ignored)} if ignored else self.kwargs
        forward = self.draft.forward
        batch, heads, queries, size = q.shape
        tokens = forward.tokens(batch, queries, self.mask)
        if self.draft.source is not None:
            keys = k.shape[2]
            source_tokens, visibility, bias = forward.across(self.mask, tokens, keys)
        else:
            # A static cache hands over slots that are not filled yet.
            keys = min(k.shape[2], tokens.slots)
            source_tokens = None
            if keys < queries or k.shape[1] != v.shape[1] or (k.shape[2] > keys and not forward.cache.exists):
                raise self.sublayer.other_keys(queries, k.shape[2])
            causal = kwargs.get("is_causal")
            causal = getattr(self.module, "is_causal", True) if causal is None else causal
            window = None if self.is_eager else kwargs.get("sliding_window")
            causal = bool(causal) and not self.is_eager
            visibility, bias = forward.visibility(self.mask, tokens, keys, causal, window)
        if (position_bias := kwargs.get("position_bias")) is not None:
            bias = position_bias[..., :keys] if bias is None else bias + position_bias[..., :keys]
        scale, softcap = kwargs.get("scaling"), kwargs.get("softcap")
        if keys < k.shape[2]:
            k, v = k[:, :, :keys], v[:, :, :keys]
        if (sink_logits := kwargs.get("s_aux")) is not None and is_under_fsdp(self.sublayer.module):
            sink_logits = sink_logits.clone()
        attention = Attention(
            visibility,
            q,
            k,
            scale=size**-0.5 if scale is None else float(scale),
            softcap=None if softcap is None else float(softcap),
            bias=None if bias is None else bias.expand(batch, heads, queries, keys),
            sink_logits=sink_logits,
        )
        return self.sublayer.start(self.draft, attention, v, self.dropout, source_tokens)

    def close(self, result: Any) -> Any:
        z = self._own_features(result[0])
        weights = result[1]
        attention = self.wanted.attention
        has_pattern = isinstance(weights, Tensor) and weights.ndim == 4
        is_own = has_pattern and self.is_eager and self.computed is self.wanted and not self.dropout
        check = self._z_check()
        batch, heads, queries, _ = self.args[0].shape
        if z.shape != (batch, queries, heads, self.computed.v.shape[3]):
            raise UnsupportedModelError(check.refusal)
        self.draft.verify(
            check,
            self._own_features(self._without_dropout()) if self.dropout else z,
            self.draft.in_record_order(weights)[..., : self.wanted.v.shape[2]] if is_own else None,
            self.computed,
        )
        for rows, inputs in self._lent:
            lent = self.attend(*inputs, *self.args[4:], **self.kwargs)[0][..., : self.size]
            z = torch.where(upload(rows, z.device).mT[..., None], lent, z)
        if self.computed is not self.wanted:
            z = z if self._lent else recomputed_z(attention, self.wanted.v, self.dropout).to(z.dtype)
            if has_pattern:
                pattern = self.draft.in_cache_order(full_pattern(attention))
                weights = pad(pattern, (0, weights.shape[3] - pattern.shape[3])).to(weights)
        elif attention.dropped and has_pattern:
            weights = weights.masked_fill(whole_edges(attention.dropped, weights.shape[3]), 0)
        return self.draft.attended(z), weights, *result[2:]

    @torch.no_grad()
    def _without_dropout(self) -> Float[Tensor, "batch query head d"]:
        return self.attend(self.module, *self.args, **{**self.kwargs, "dropout": 0.0})[0]

    def _z_check(self) -> ZCheck:
        attention = self.computed.attention
        unknown = [name for name in sorted(self.kwargs.keys() - _KNOWN) if self.kwargs[name] is not None]
        return ZCheck(
            self._refusal(unknown),
            between_steps=_CHANGED_KEYS,
            rounds_scores=self.is_eager or self.may_not_round or attention.row_scale is not None,
            # Flex attention applies learned sinks afterwards, from a log-sum-exp that it has rounded.
            rounds_totals=self.kernel == "flex" and attention.sink_logits is not None,
            way=(self.function, *unknown),
            every_row=any(isinstance(self.kwargs[name], Tensor) for name in unknown),
        )

    def _refusal(self, unknown: list[str]) -> str:
        visibility = self.computed.attention.visibility
        more = self.args[1].shape[2] - self.computed.v.shape[2]
        message = f"Layer {self.sublayer.layer} ({self.sublayer.name}) "
        if more > 0 and not self.draft.forward.inputs.cache_is_overwritten:
            message += f"attends to {more} keys that are not tokens, such as compressed or learned ones."
        else:
            name = getattr(self.function, "__name__", "its attention function")
            message += (
                f"does not compute softmax attention from its q, k and mask: {name} or a hook inside it changes the "
                "scores or the pattern."
            )
        if unknown:
            message += f" It was also given {', '.join(unknown)}, which headwalk does not know."
        if self.mask is None and (visibility.padded or visibility.packing is not None):
            message += (
                " It was given no mask, though the batch is padded or packed: a function registered with "
                "AttentionInterface needs an entry in AttentionMaskInterface too."
            )
        return message
