"""Attention that the user wrote by hand, in a model of no library's."""

import re
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.arguments import hidden_state
from headwalk.hosts.base import Sizes
from headwalk.hosts.finding.linears import input_width, linears
from headwalk.hosts.finding.norms import is_norm
from headwalk.hosts.transformers.linear_layers import LinearDraft
from headwalk.hosts.transformers.softmax_layers import Listener, SoftmaxSublayer
from headwalk.record import Attention, AttentionCall, Tokens
from headwalk.tap import Arguments, Draft, Wiring
from headwalk.tap.current_batch import CURRENT_BATCH
from headwalk.tap.marks import Cached
from headwalk.tap.masks import attended_slots, filled_keys
from headwalk.tap.threads import PerThread

_HEAD_COUNT = re.compile(r"(n|num|number_of)?_?(attn_|attention_|q_|query_)?heads?|n_?h|h")
# While a block runs on an edited stream: its layer, and what that returned if it added no skip connection.
_SKIP = PerThread[tuple[Any, Any] | None](None)
_SEEN: WeakKeyDictionary[nn.Module, Sizes] = WeakKeyDictionary()


@dataclass(eq=False)
class CustomSublayer(SoftmaxSublayer):
    """Only its code says that it attends. If it does something else, it is passed over and the report says so."""

    is_optional: bool = True

    @property
    def _width(self) -> int:
        return next(map(input_width, linears(self.module)), 0)

    @property
    def _has_own_norm(self) -> bool:
        gains = (getattr(child, "weight", None) for child in self.module.children() if is_norm(child))
        return any(isinstance(gain, Tensor) and gain.numel() == self._width for gain in gains)

    @property
    def sees_the_stream(self) -> bool:
        return super().sees_the_stream or self._has_own_norm

    def start(
        self, draft: LinearDraft, attention: Attention, v: Tensor, dropout: float, source: Tokens | None
    ) -> AttentionCall:
        state = draft.attention_input
        _SEEN[self.module] = Sizes(attention.shape[1], 0 if state is None else state.shape[2], v.shape[3])
        if source is None:
            draft.forward.check_cuts(attention.visibility)
            # Nothing shows whether the model keeps these keys, but it can go on only from a causal layer's.
            is_causal = attention.visibility.after == 0 or attention.shape[2] == 1
            is_learning = self.module.training and torch.is_grad_enabled()
            draft.forward.cache.exists |= (
                is_causal and not is_learning and draft.forward.inputs.may_hide_cache
            )
        return super().start(draft, attention, v, dropout, source)

    def sizes(self) -> Sizes:
        if self.module in _SEEN:
            return _SEEN[self.module]
        owners = (self.module, self.block, self.stack)
        settings = (getattr(owner, name, None) for owner in owners for name in ("config", "cfg", "args"))
        for owner in (*owners, *settings):
            for name, count in getattr(owner, "__dict__", {}).items():
                if type(count) is int and _HEAD_COUNT.fullmatch(name):
                    return Sizes(count, self._width, getattr(self.module, "head_dim", self._width // count))
        raise UnsupportedModelError(
            f"Nothing says how many heads layer {self.layer} has. Give its module a num_heads attribute, or first "
            "run the model once inside hw.watch."
        )

    def enter_block(self, draft: Draft, args: tuple, kwargs: dict) -> Arguments | None:
        if draft.edits_at("x") and self._has_own_norm:
            raise UnsupportedModelError(
                f"Layer {self.layer} norms its input itself, so the attention input cannot be edited. Use "
                "site='residual'."
            )
        arguments = super().enter_block(draft, args, kwargs)
        # The block's parts may be called in any order, and on a norm of the stream.
        draft.residual = hidden_state(*arguments or (args, kwargs)) if self.sees_the_stream else None
        _SKIP.value = (self, None) if draft.edits_at("residual") else None
        return arguments

    def read_residual(self, wiring: Wiring) -> None:
        """Nothing to add: `enter_block` has taken it."""

    def install(self, wiring: Wiring) -> None:
        super().install(wiring)
        wiring.hooks.after(self.block, self._require_skip)

    def heard_all(self, listener: Listener, result: Any) -> None:
        super().heard_all(listener, result)
        if _SKIP.value is not None and _SKIP.value[0] is self:
            _SKIP.value = None if listener.added_its_input else (self, result)

    def _require_skip(self, args: tuple, result: Any) -> None:
        if _SKIP.value is not None and _SKIP.value[0] is self:
            (_, attended), _SKIP.value = _SKIP.value, None
            if attended is result:
                raise UnsupportedModelError(
                    f"Layer {self.layer}'s skip connection is outside its block, so an edit of the residual stream "
                    "would miss it. Put x + attention(x) in a module of its own, as an entry of the model's list."
                )

    def _has_own_keys(
        self,
        draft: LinearDraft,
        queries: int,
        k: Tensor | None,
        v: Tensor,
        mask: Tensor | None,
        is_causal: bool,
    ) -> bool:
        """Whether the keys are the call's tokens, after any that it has cached, and before any slots left empty."""
        forward, keys = draft.forward, v.shape[2]
        if keys > queries:
            keys = queries if is_causal else filled_keys(mask, queries, keys)
            k, v = self.grouped(v if k is None else k, v, queries)
        if keys < queries or not forward.cache.finds_hidden(
            draft.layer, Cached(k, v).only(slice(keys)), queries
        ):
            return False
        forward.cache.exists |= v.shape[2] > queries
        return True

    def accepts(
        self,
        draft: LinearDraft,
        queries: int,
        k: Tensor | None,
        v: Tensor,
        mask: Tensor | None,
        is_causal: bool = False,
    ) -> bool:
        forward, ids, batch = draft.forward, draft.forward.inputs.ids, len(v)
        reason = forward.misfit(batch, queries)
        if reason is None and ids is not None and batch not in ids.shape:
            reason = f"attends within {batch} separate rows, which are not the model's inputs"
        if (
            reason is None
            and draft.source is None
            and not self._has_own_keys(draft, queries, k, v, mask, is_causal)
        ):
            reason = (
                f"has {queries} queries for {v.shape[2]} keys, as when it pools them. If they are a cache of the "
                "model's own, it must be filled inside a block, and have its newest key last, unlike a ring buffer"
            )
        if reason is not None:
            if not draft.is_optional:
                raise UnsupportedModelError(f"Layer {draft.layer} ({self.name_in(draft)}) {reason}.")
            forward.passed_over[self.name_in(draft)] = reason
            if draft.edits:
                forward.note(f"{self.name_in(draft)} was not edited: it {reason}.")
            return False
        if self.is_position_first and batch == queries and CURRENT_BATCH.value.field("input_ids") is None:
            # The ids may have come in either order.
            forward.inputs = replace(forward.inputs, ids=None)
        if mask is not None and draft.source is None and forward.inputs.mask is None:
            real = attended_slots(mask.detach(), batch, forward.cache.past, queries)
            if not real.all():
                forward.learn_padding(real)
        return True
