"""Sublayers for a user's own layer, which calls `DenseAttention` or `EdgeAttention`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwalk.engine.recompute import recomputed_z
from headwalk.errors import NotApplicableError, UnsupportedModelError
from headwalk.hosts.base import Sizes
from headwalk.hosts.projections import Projections
from headwalk.hosts.pyg.edge_layers import EdgeCall, SparseSublayer
from headwalk.hosts.torch.module_layers import TorchBuilder, TorchSublayer, in_signature_order
from headwalk.record import Attention
from headwalk.record.tokens import all_real
from headwalk.tap import Arguments, Wiring
from headwalk.tap.builder import Values
from headwalk.tap.introspection import named_arguments
from headwalk.tap.masks import read_pairwise


@dataclass(eq=False)
class AdaptedSublayer(TorchSublayer):
    """`module` is the adapter, whose arguments are the scores and the values, so there is nothing to rebuild."""

    # The user's layer, whose first argument is the attention input.
    parent: nn.Module | None = None

    def _attend(self, builder: TorchBuilder, named: dict[str, Any], z: Tensor) -> Tensor:
        raise NotImplementedError

    def install(self, wiring: Wiring) -> None:
        assert self.parent is not None
        parent, (value, output) = self.parent, self.module.projections

        def enter(builder: TorchBuilder, args: tuple, kwargs: dict) -> Arguments:
            self.arrive(builder)
            return self.edit_argument(builder, "x", args, in_signature_order(parent, kwargs))[1]

        def keep_x(args: tuple, v: Any) -> None:
            # With the forward call, since a layer that attends again has no builder until then.
            if (forward := getattr(wiring.builder(), "forward", None) or wiring.forward()) is not None:
                forward.residuals[value] = args[0]

        wiring.entering(parent, enter)
        wiring.around(self.module, "forward", self._forward, "attention")
        if value is not None:
            wiring.hooks.after(value, keep_x)
        if output is not None:
            wiring.after(
                output, lambda builder, args, result: builder.finish(self.lay_out(builder, result)[0])
            )

    def _forward(
        self, builder: TorchBuilder, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        return self._attend(builder, named_arguments(self.module, args, kwargs), forward(*args, **kwargs))

    def read_values(self, builder: TorchBuilder) -> Values:
        module, (value, output) = self.module, self.module.projections
        if output is None or (x := builder.forward.residuals.get(value)) is None:
            raise NotApplicableError(f"its {type(module).__name__} was not given value= and output=")
        try:
            x = self.lay_out(builder, x, builder.sending)[0]
        except UnsupportedModelError:
            raise NotApplicableError(
                "its value= projection last ran on other nodes than its senders"
            ) from None
        projections = Projections(value, "last", output)
        return Values(x, partial(projections.read, module.heads, module.heads, module.d_head))


class DenseAdaptedSublayer(AdaptedSublayer):
    def sizes(self) -> Sizes:
        return Sizes(self.module.heads, 0, self.module.d_head, ("", 0))

    def _attend(self, builder: TorchBuilder, named: dict[str, Any], z: Tensor) -> Tensor:
        scores, mask, dropout = named["scores"], named.get("mask"), self.dropout
        real = all_real(*z.shape[:2]) if mask is None else mask.cpu()
        allowed = (scores != -torch.inf) & real.to(scores.device)[:, None, None]
        builder.forward.saw_masks(allowed)
        builder.forward.learn_padding(real)
        visibility = read_pairwise(allowed, real, real, builder.forward.packing)[0]
        builder.forward.check_blocks(visibility)
        attention, v = Attention(visibility, given_scores=scores), named["values"].transpose(1, 2)
        plain = builder.start(attention, v, partial(self.read_values, builder), dropout)
        if (wanted := builder.edit("scores", "pattern", "values")) is not plain:
            z = recomputed_z(wanted.attention, wanted.v, dropout).to(z.dtype)
        return builder.attended(z)


class EdgeAdaptedSublayer(AdaptedSublayer, SparseSublayer):
    def sizes(self) -> Sizes:
        return Sizes(
            self.module.heads, 0, self.module.d_head, ("the layer's own", self.module.descriptor_size)
        )

    def _attend(self, builder: TorchBuilder, named: dict[str, Any], z: Tensor) -> Tensor:
        senders, receivers = len(named["values"]), named.get("receivers")
        entered_with = builder.node_set, builder.sending
        self.locate(builder, named["edge_index"], senders, receivers)
        is_everything = receivers is None and builder.node_set is not None and builder.node_set.whole is None
        if not is_everything and entered_with != (builder.node_set, builder.sending):
            # The layer's first argument may be the state of other nodes than these receivers.
            builder.residual = builder.attention_input = None
        describe = None if named.get("descriptor") is None else lambda: named["descriptor"]
        given = EdgeCall(
            named["edge_index"], named["scores"], named["values"], named.get("edge_values"), describe
        )
        return self.attend(builder, given, z)
