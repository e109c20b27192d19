"""Runs a condition only as far as its last edited attention layer, and keeps what the rest of the model needs.

The edits run here as they would anywhere, on the whole batch and its whole inputs. So no edit, built in or a user's,
has to know that the layers after it will run in another call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from headwalk.hosts.arguments import hidden_state
from headwalk.hosts.finding.linears import linears
from headwalk.studies.conditions.comparing import differs
from headwalk.studies.conditions.replay import first_tensor
from headwalk.tap import ForwardStopped, Sublayer
from headwalk.tap.installing import edits_have_acted
from headwalk.tap.introspection import named_parts
from headwalk.tap.stand_ins import StandIn

# Takes the place of a tensor that a stacked call has no counterpart for. Any use of it raises, where None might not.
_WITHHELD = object()


def with_only(output: Any, state: Tensor) -> Any:
    """In the form of this output, with `state` for its first tensor. Any other is withheld, unless it is a weight."""
    first = first_tensor(output)

    def replaced(leaf: Tensor) -> Any:
        if leaf is first:
            return state
        return leaf if isinstance(leaf, nn.Parameter) else _WITHHELD

    return tree_map_only(Tensor, replaced, output)


class Handover(NamedTuple):
    """The stream that enters a sublayer's block, and what the attention returns there."""

    sublayer: Sublayer
    stream: Float[Tensor, "batch slot d"]
    returned: Any

    @property
    def attended(self) -> Float[Tensor, "batch slot d_out"]:
        return first_tensor(self.returned)

    def changed_from(self, clean: "Handover") -> Bool[Tensor, "batch slot"]:
        return differs(self.stream, clean.stream) | differs(self.attended, clean.attended)


class Catcher:
    """Stops one run at a sublayer, once its edits have acted. If they act later than that, the run goes on.

    `projections` holds what the layer's linear maps give on its input, which is q, k and v. Runs in which that input
    is the same may share it.
    """

    def __init__(self, sublayer: Sublayer, projections: dict[nn.Module, Tensor]) -> None:
        self.handover: Handover | None = None
        self._sublayer = sublayer
        self._projections = projections
        self._stream: Tensor | None = None
        self._input: Tensor | None = None

    def stand_ins(self) -> dict[nn.Module, StandIn]:
        sublayer = self._sublayer
        maps = (part for part in named_parts(sublayer.module) if next(linears(part), None) is part)
        return {
            **{linear: partial(self._project, linear) for linear in maps},
            sublayer.block: self._enter,
            sublayer.module: self._attend,
        }

    def _project(self, linear: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # An edit that reads the weights has hooks here, which must see the call.
        if (
            hidden_state(args, kwargs) is not self._input
            or linear._forward_hooks
            or linear._forward_pre_hooks
        ):
            return call(*args, **kwargs)
        if linear not in self._projections:
            self._projections[linear] = call(*args, **kwargs)
        return self._projections[linear].clone()

    def _enter(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        state = hidden_state(args, kwargs)
        self._stream = None if state is None else state.clone()
        return call(*args, **kwargs)

    def _attend(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._input = hidden_state(args, kwargs)
        output = call(*args, **kwargs)
        if self._stream is None or not edits_have_acted(self._sublayer):
            return output
        self.handover = Handover(self._sublayer, self._stream, with_only(output, first_tensor(output)))
        raise ForwardStopped
