"""Sites for a user's own layer, which calls `DenseAttention` or `EdgeAttention`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwalk.engine.recompute import recomputed_z
from headwalk.errors import NotApplicableError
from headwalk.geometry.ov import OVWeights
from headwalk.hosts.base import Sizes
from headwalk.hosts.hooks import Hooks, shadow
from headwalk.hosts.introspection import named_arguments
from headwalk.hosts.masks import read_pairwise
from headwalk.hosts.projections import Projections
from headwalk.hosts.site import Visits
from headwalk.hosts.sparse_site import EdgeCall, SparseSite
from headwalk.hosts.torch_site import TorchSite, in_signature_order
from headwalk.hosts.visit import Visit
from headwalk.record import Attention


@dataclass(eq=False)
class AdaptedSite(TorchSite):
    # The user's layer, whose first argument is the attention input.
    parent: nn.Module | None = None

    def _attend(self, visit: Visit, named: dict[str, Any], z: Tensor) -> Tensor:
        raise NotImplementedError

    def install(self, tap: Visits, hooks: Hooks) -> None:
        assert self.parent is not None
        parent, (value, output) = self.parent, self.module.projections

        def enter(args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
            visit = self.arrive(tap)
            return (
                None
                if visit is None
                else self.edit_argument(visit, "attention_input", args, in_signature_order(parent, kwargs))[1]
            )

        def projected(args: tuple, result: Tensor) -> None:
            if (visit := tap.visit(self)) is not None:
                visit.scratch["x"] = self.lay_out(visit, args[0])[0]

        def finish(args: tuple, result: Tensor) -> None:
            if (visit := tap.visit(self)) is not None:
                visit.finish(self.lay_out(visit, result)[0])

        hooks.before(self.parent, enter)
        hooks.enter_context(shadow(self.module, "forward", partial(self._forward, tap)))
        for layer, hook in ((value, projected), (output, finish)):
            if layer is not None:
                hooks.after(layer, hook)

    def _forward(self, tap: Visits, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        z, visit = forward(*args, **kwargs), tap.visit(self)
        return z if visit is None else self._attend(visit, named_arguments(self.module, args, kwargs), z)

    def read_values(self, visit: Visit) -> tuple[Tensor, OVWeights]:
        module, (value, output) = self.module, self.module.projections
        if output is None or "x" not in visit.scratch:
            raise NotApplicableError(f"its {type(module).__name__} was not given value= and output=")
        return visit.scratch["x"], Projections(value, "last", output).read(
            module.heads, module.heads, module.d_head
        )


class DenseAdaptedSite(AdaptedSite):
    def sizes(self) -> Sizes:
        return Sizes(self.module.heads, 0, self.module.d_head, ("", 0))

    def _attend(self, visit: Visit, named: dict[str, Any], z: Tensor) -> Tensor:
        scores, mask, dropout = (
            named["scores"],
            named.get("mask"),
            float(self.module.dropout * self.module.training),
        )
        real = torch.ones(z.shape[:2], dtype=torch.bool, device="cpu") if mask is None else mask.cpu()
        allowed = (scores != -torch.inf) & real.to(scores.device)[:, None, None]
        visit.forward.saw_masks(allowed)
        visit.forward.learn_padding(real)
        visibility = read_pairwise(allowed, real, real, visit.forward.packing)[0]
        visit.forward.note_unexplained_blocks(visibility, allowed)
        plain = visit.start(
            Attention(visibility, given_scores=scores),
            named["values"].transpose(1, 2),
            partial(self.read_values, visit),
            dropout,
        )
        if (wanted := visit.edit("scores", "pattern", "values")) is not plain:
            z = recomputed_z(wanted.attention, wanted.v, dropout).to(z.dtype)
        return visit.attended(z)


class EdgeAdaptedSite(AdaptedSite, SparseSite):
    def sizes(self) -> Sizes:
        return Sizes(
            self.module.heads, 0, self.module.d_head, ("the layer's own", self.module.descriptor_size)
        )

    def _attend(self, visit: Visit, named: dict[str, Any], z: Tensor) -> Tensor:
        descriptor, dropout = named.get("descriptor"), float(self.module.dropout * self.module.training)
        describe = None if descriptor is None else lambda: descriptor
        return self.attend(
            visit,
            EdgeCall(
                named["edge_index"],
                named["scores"],
                named["values"],
                named.get("edge_values"),
                describe,
                dropout,
            ),
            z,
        )
