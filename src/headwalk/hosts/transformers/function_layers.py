"""Sublayers that call one of transformers' attention functions: eager, sdpa, flash or flex.

The function is looked up on every call through `ALL_ATTENTION_FUNCTIONS.get_interface`. Shadowing that
lookup leaves the model's config and kernel alone, and a module that is not attached passes straight through.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, no_type_check
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad

from headwalk.engine.dense import full_pattern
from headwalk.engine.recompute import recomputed_z
from headwalk.errors import UnsupportedModelError
from headwalk.hosts.projections import unwrapped
from headwalk.hosts.transformers.kernels import autocast_inputs, ignored_keywords, kernel_name
from headwalk.hosts.transformers.linear_layers import LinearBuilder, LinearSublayer
from headwalk.record import Attention, AttentionCall, upload
from headwalk.tap import CallBuilder, Wiring, shadow, shared
from headwalk.tap.checks import differs_from_z, layout, rounding, rounding_matters
from headwalk.tap.kernel_edits import KernelInputs, edited_inputs, kernel_passes, whole_edges
from headwalk.tap.packed_rows import PACKING_ARGUMENTS

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_ATTACHED: WeakValueDictionary[int, "FunctionSublayer"] = WeakValueDictionary()
# The ways of calling each layer that have passed their first check.
_VERIFIED: WeakKeyDictionary[nn.Module, set[Any]] = WeakKeyDictionary()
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
_CHANGED_KEYS = (
    " Or the cache was changed between decoding steps. To do that, call the model in a loop of your own, whose "
    "steps are measured one at a time."
)


def calls_attention_function(module: nn.Module) -> bool:
    kind: type = type(module)
    return _registry_user(kind) is not None


@cache
def _registry_user(kind: type) -> Any:
    """The `forward` that names the registry of attention functions."""
    forwards = (inspect.unwrap(vars(base).get("forward", len)) for base in kind.__mro__)
    return next(
        (f for f in forwards if _REGISTRY in getattr(getattr(f, "__code__", None), "co_names", ())), None
    )


class FunctionSublayer(LinearSublayer):
    builder: Callable[[], Any]

    def install(self, wiring: Wiring) -> None:
        super().install(wiring)
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        # A model's file may have a registry of its own.
        kind: type = type(unwrapped(self.module))
        registry = getattr(_registry_user(kind), "__globals__", {}).get(_REGISTRY, ALL_ATTENTION_FUNCTIONS)
        wiring.hooks.enter_context(shared((id(registry), "functions"), partial(_intercepting, registry)))
        _ATTACHED[id(self.module)], self.builder = self, partial(wiring.reach, "attention")
        wiring.hooks.callback(_ATTACHED.pop, id(self.module), None)

    def recorded(
        self, function: Any, builder: LinearBuilder, args: tuple, kwargs: dict
    ) -> "RecordedKernelCall":
        return RecordedKernelCall(function, self, builder, args, kwargs)


@contextmanager
def _intercepting(registry: Any) -> Iterator[None]:
    def look_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _wrapped(original(*args, **kwargs))

    with shadow(registry, "get_interface", look_up):
        yield


@no_type_check
def _wrapped(function):
    # nnsight's `.source` looks through a wrapper only if it calls one closed-over function by name.
    @no_type_check
    def attention(module, *args, **kwargs):
        kernel_call = _KernelCall.open(function, module, args, kwargs)
        if kernel_call.function is not function:
            return kernel_call.run()
        result = function(kernel_call.module, *kernel_call.args, **kernel_call.kwargs)
        return kernel_call.close(result)

    return attention


class _KernelCall:
    """One call of an attention function. This base class changes nothing."""

    def __init__(self, function: Any, module: Any, args: tuple, kwargs: dict) -> None:
        self.function, self.module, self.args, self.kwargs = function, module, args, kwargs

    @staticmethod
    def open(function: Callable[..., Any], module: Any, args: tuple, kwargs: dict) -> "_KernelCall":
        if (sublayer := _ATTACHED.get(id(module))) is None or (builder := sublayer.builder()) is None:
            return _KernelCall(function, module, args, kwargs)
        by_name = [name for name in ("query", "key", "value")[len(args) :] if name in kwargs]
        args, kwargs = (
            (*args, *map(kwargs.get, by_name)),
            {n: v for n, v in kwargs.items() if n not in by_name},
        )
        return sublayer.recorded(function, builder, args, kwargs)

    def run(self) -> Any:
        return self.close(self.function(self.module, *self.args, **self.kwargs))

    def close(self, result: Any) -> Any:
        return result


class RecordedKernelCall(_KernelCall):
    """One call of an attention function that a block cares about.

    Making it opens the record and puts the edits into the kernel's inputs. The caller then runs the kernel on
    `module`, `args` and `kwargs`. `close` checks the result, and recomputes z for edits that did not fit.
    """

    def __init__(
        self, function: Any, sublayer: LinearSublayer, builder: LinearBuilder, args: tuple, kwargs: dict
    ) -> None:
        super().__init__(function, sublayer.module, args, kwargs)
        if builder.call is not None:
            raise UnsupportedModelError(
                f"Layer {sublayer.layer} calls its attention function more than once, which gradient "
                "checkpointing cannot replay under an edit."
            )
        self.sublayer, self.builder = sublayer, builder
        self.kernel = kernel_name(function)
        self.is_eager = self.kernel.startswith("eager")
        self.dropout = float(kwargs.get("dropout") or 0.0)
        # The kernel may be given more features than the layer has.
        self.size: int = args[2].shape[3]
        # Further calls of the kernel, for the rows that other recipes lend.
        self._lent: list[tuple[Tensor, KernelInputs]] = []
        self.mask = args[3] if len(args) > 3 else kwargs.get("attention_mask")
        # What the kernel is about to compute, and what the edits ask for.
        q, k, v = args[:3] if self.is_eager else autocast_inputs(*args[:3])
        # A function of the user's own may round them or not, so it gets them as they were.
        self.may_not_round = self.kernel not in _FUSED and q is not args[0]
        # Rounding before the kernel has repeated k and v would change the last bits of their gradients.
        if not self.may_not_round and (builder.edits or builder.keeps_gradients):
            self.args = (q, k, v, *args[3:])
        self.computed = plain = self._record(q, k, v, self.mask)
        self.wanted = builder.edit("scores", "pattern", "values") if builder.edits else plain
        if self.wanted is not plain:
            self._edit_inputs()

    def _edit_inputs(self) -> None:
        q, k, v = self.args[:3]
        given = KernelInputs(self.module, q, k, v, self.mask)
        passes = kernel_passes(self.wanted)
        inputs: list[Any] = [edited_inputs(given, self.kernel, self.computed.attention, c) for _, c in passes]
        if any(edited is None for edited in inputs):
            return
        self.computed, self.module, self.args = (
            passes[0][1],
            inputs[0].module,
            (*inputs[0][1:], *self.args[4:]),
        )
        self._lent = [
            (rows, edited) for (rows, _), edited in zip(passes, inputs, strict=True) if rows is not None
        ]
        self.kwargs = {name: value for name, value in self.kwargs.items() if name != "attention_mask"}
        if any(edited.q.shape[3] > q.shape[3] for edited in inputs):
            self.kwargs["scaling"] = self.wanted.attention.scale

    def _own_features(self, z: Tensor) -> Tensor:
        is_widened = z.shape[-1] > self.size and self.args[2].shape[3] > self.size
        return z[..., : self.size].contiguous() if is_widened else z

    def _record(self, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> AttentionCall:
        ignored = ignored_keywords(self.function, (self.module, *self.args[:3]), self.kwargs)
        kwargs = {**self.kwargs, **dict.fromkeys(ignored)} if ignored else self.kwargs
        forward = self.builder.forward
        batch, heads, queries, size = q.shape
        tokens = forward.tokens(batch, queries, mask)
        if self.builder.source is not None:
            keys = k.shape[2]
            source_tokens, visibility, bias = forward.across(mask, tokens, keys)
        else:
            # A static cache hands over slots that are not filled yet.
            keys, source_tokens = min(k.shape[2], tokens.slots), None
            if keys < queries or k.shape[1] != v.shape[1] or (k.shape[2] > keys and not forward.has_cache):
                raise UnsupportedModelError(
                    f"Layer {self.sublayer.layer} has {queries} queries and {k.shape[2]} keys that are not the same "
                    "tokens, as with a learned prefix or pooled keys."
                )
            causal = kwargs.get("is_causal")
            causal = getattr(self.module, "is_causal", True) if causal is None else causal
            window = None if self.is_eager else kwargs.get("sliding_window")
            causal = bool(causal) and not self.is_eager
            visibility, bias = forward.visibility(mask, tokens, keys, causal, window)
        if (position_bias := kwargs.get("position_bias")) is not None:
            bias = position_bias[..., :keys] if bias is None else bias + position_bias[..., :keys]
        scale, softcap = kwargs.get("scaling"), kwargs.get("softcap")
        if keys < k.shape[2]:
            k, v = k[:, :, :keys], v[:, :, :keys]
        attention = Attention(
            visibility,
            q,
            k,
            scale=size**-0.5 if scale is None else float(scale),
            softcap=None if softcap is None else float(softcap),
            bias=None if bias is None else bias.expand(batch, heads, queries, keys),
            sink_logits=kwargs.get("s_aux"),
        )
        read_values = partial(self.sublayer.read_values, self.builder, v, heads, queries)
        return self.builder.start(attention, v, read_values, self.dropout, source_tokens=source_tokens)

    def close(self, result: Any) -> Any:
        z, weights, attention = result[0], result[1], self.wanted.attention
        z = self._own_features(z)
        has_pattern = isinstance(weights, Tensor) and weights.ndim == 4
        is_own = has_pattern and self.is_eager and self.computed is self.wanted and not self.dropout
        self.builder.verify(
            self._check,
            self._own_features(self._without_dropout()) if self.dropout else z,
            weights[..., : self.wanted.v.shape[2]] if is_own else None,
        )
        for rows, inputs in self._lent:
            lent = self.function(*inputs, *self.args[4:], **self.kwargs)[0][..., : self.size]
            z = torch.where(upload(rows, z.device).mT[..., None], lent, z)
        if self.computed is not self.wanted:
            z = z if self._lent else recomputed_z(attention, self.wanted.v, self.dropout).to(z.dtype)
            if has_pattern:
                weights = pad(full_pattern(attention), (0, weights.shape[3] - attention.shape[3])).to(weights)
        elif attention.dropped and has_pattern:
            weights = weights.masked_fill(whole_edges(attention.dropped, weights.shape[3]), 0)
        return self.builder.attended(z), weights, *result[2:]

    @torch.no_grad()
    def _without_dropout(self) -> Float[Tensor, "batch query head d"]:
        return self.function(self.module, *self.args, **{**self.kwargs, "dropout": 0.0})[0]

    def _check(self, builder: CallBuilder, z: Tensor, pattern: Tensor | None) -> None:
        """`builder` is this call's own, or that of a block of decoding steps which ends with this call."""
        assert builder.call is not None
        call = self.computed if builder is self.builder else builder.call
        attention, (batch, heads, queries, _) = call.attention, call.attention.shape
        given = {name for name, value in self.kwargs.items() if value is not None}
        unknown = sorted(given - _UNDERSTOOD - _HARMLESS - {"attention_mask", *PACKING_ARGUMENTS})
        refusal = self._refusal(call, unknown)
        if z.shape != (batch, queries, heads, call.v.shape[3]):
            raise UnsupportedModelError(refusal)
        way = (self.function, tuple(unknown), z.dtype, layout(attention.visibility))
        verified = _VERIFIED.setdefault(self.sublayer.module, set())
        # A keyword that holds a tensor could change any row of any call, and each decoding step is a call.
        is_each = call.tokens.by_step or any(isinstance(self.kwargs[name], Tensor) for name in unknown)
        rows: Any = "all" if is_each else "few" if way in verified else "first use"
        rounds_scores = self.is_eager or self.may_not_round or attention.row_scale is not None
        score_eps = rounding(attention.source, z) if rounds_scores else 0.0
        # Flex attention applies learned sinks afterwards, from a log-sum-exp that it has rounded.
        total_eps = rounding(call.v) if self.kernel == "flex" and attention.sink_logits is not None else 0.0
        builder.refuse_if(differs_from_z(attention, call.v, z, score_eps, rows, total_eps), refusal)
        if queries > 1 and way not in verified and not is_each:
            builder.forward.flags.when_passed(partial(verified.add, way))
        if pattern is not None and builder.deliver is not None:
            own = replace(attention, given_pattern=pattern)
            if attention.sink_logits is None:
                is_taken = builder.takes_hosts_pattern(z.device) or rounding_matters(attention, own)
            else:
                # Some models apply a learned sink to z, and hand over the pattern without it.
                is_taken = not builder.takes_hosts_pattern(z.device) and rounding_matters(attention, own)
                is_taken = is_taken and not differs_from_z(own, call.v, z, 0.0, "few").any()
            if is_taken:
                builder.call = replace(builder.call, attention=own)

    def _refusal(self, call: AttentionCall, unknown: list[str]) -> str:
        visibility = call.attention.visibility
        message = (
            f"Layer {self.sublayer.layer} ({self.sublayer.name}) does not compute softmax attention from its q, k "
            f"and mask: {getattr(self.function, '__name__', 'its attention function')} or a hook inside "
            "it changes the scores or the pattern."
        )
        if (
            more := self.args[1].shape[2] - call.v.shape[2]
        ) and not self.builder.forward.inputs.cache_is_overwritten:
            message = (
                f"Layer {self.sublayer.layer} ({self.sublayer.name}) attends to {more} keys that are not tokens, such "
                "as compressed or learned ones."
            )
        if unknown:
            message += f" It was also given {', '.join(unknown)}, which headwalk does not know."
        if self.mask is None and (visibility.padded or visibility.packing is not None):
            message += (
                " It was given no mask, though the batch is padded or packed: a function registered with "
                "AttentionInterface needs an entry in AttentionMaskInterface too."
            )
        return message + _CHANGED_KEYS * call.tokens.by_step
