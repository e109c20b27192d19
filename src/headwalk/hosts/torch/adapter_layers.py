"""Sublayers for a user's own layer that calls `hw.DenseAttention` or `hw.EdgeAttention`.

The adapter's arguments are the scores and the values themselves, so nothing has to be found, rebuilt or guessed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.hosts.base import Sizes
from headwalk.hosts.finding.linears import Projections
from headwalk.hosts.pyg.edge_layers import EdgeCall, SparseSublayer
from headwalk.hosts.torch.module_layers import TorchDraft, TorchSublayer
from headwalk.record import Attention
from headwalk.record.tokens import all_real
from headwalk.tap import ValueOrigin, Wiring
from headwalk.tap.introspection import named_arguments
from headwalk.tap.masks import read_pairwise


@dataclass(eq=False)
class AdaptedSublayer(TorchSublayer):
    """`module` is the adapter, whose arguments are the scores and the values, so there is nothing to rebuild."""

    # The user's layer, whose first argument is the attention input.
    parent: nn.Module | None = None

    def _attend(self, draft: TorchDraft, named: dict[str, Any], z: Tensor) -> Tensor:
        raise NotImplementedError

    def install(self, wiring: Wiring) -> None:
        assert self.parent is not None
        value, output = self.module.projections

        def keep_x(args: tuple, v: Any) -> None:
            # With the forward call, since a layer that attends again has no draft until then.
            if (forward := getattr(wiring.draft(), "forward", None) or wiring.forward()) is not None:
                forward.states[value] = args[0]

        wiring.entering(self.parent, partial(self.enter_layer, self.parent))
        wiring.around(self.module, "forward", self._forward, "attention")
        if value is not None:
            wiring.hooks.after(value, keep_x)
        if output is not None:
            wiring.after(output, self._projected)

    def _projected(self, draft: TorchDraft, args: tuple, result: Tensor) -> Tensor | None:
        output, restore = self.lay_out(draft, result)
        edited = draft.edit_output(output)
        draft.finish(edited)
        return None if edited is output else restore(edited)

    def _forward(
        self, draft: TorchDraft, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        return self._attend(draft, named_arguments(self.module, args, kwargs), forward(*args, **kwargs))

    def value_origin(self, draft: TorchDraft) -> ValueOrigin:
        module = self.module
        value, output = module.projections
        if output is None or (x := draft.forward.states.get(value)) is None:
            raise NotApplicableError(f"its {type(module).__name__} was not given value= and output=")
        try:
            x = self.lay_out(draft, x, draft.sending)[0]
        except UnsupportedModelError:
            raise NotApplicableError(
                "its value= projection last ran on other nodes than its senders"
            ) from None
        projections = Projections(value, "last", output)
        return ValueOrigin(x, partial(projections.read, module.heads, module.heads, module.d_head))


class DenseAdaptedSublayer(AdaptedSublayer):
    def sizes(self) -> Sizes:
        return Sizes(self.module.heads, 0, self.module.d_head, ("", 0))

    def _attend(self, draft: TorchDraft, named: dict[str, Any], z: Tensor) -> Tensor:
        scores, mask = named["scores"], named.get("mask")
        real = all_real(*z.shape[:2]) if mask is None else mask.cpu()
        allowed = (scores != -torch.inf) & real.to(scores.device)[:, None, None]
        draft.forward.saw_masks(allowed)
        draft.forward.learn_padding(real)
        visibility = read_pairwise(allowed, real, real, draft.forward.packing)[0]
        draft.forward.check_cuts(visibility)
        attention = Attention(visibility, given_scores=scores)
        v = named["values"].transpose(1, 2)
        draft.start(attention, v, partial(self.value_origin, draft), self.dropout)
        return draft.edit_after_the_fact(z)[0]


class EdgeAdaptedSublayer(AdaptedSublayer, SparseSublayer):
    def sizes(self) -> Sizes:
        return Sizes(
            self.module.heads, 0, self.module.d_head, ("the layer's own", self.module.descriptor_size)
        )

    def _attend(self, draft: TorchDraft, named: dict[str, Any], z: Tensor) -> Tensor:
        senders, receivers = len(named["values"]), named.get("receivers")
        entered_with = draft.node_set, draft.sending
        self.locate(draft, named["edge_index"], senders, receivers)
        is_everything = receivers is None and draft.node_set is not None and draft.node_set.whole is None
        if not is_everything and entered_with != (draft.node_set, draft.sending):
            # The layer's first argument may be the state of other nodes than these receivers.
            draft.residual = draft.attention_input = None
        describe = None if named.get("descriptor") is None else lambda: named["descriptor"]
        given = EdgeCall(
            named["edge_index"], named["scores"], named["values"], named.get("edge_values"), describe
        )
        return self.attend(draft, given, z)
