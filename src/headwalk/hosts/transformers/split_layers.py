"""Sublayers of a tensor-parallel model, where each process has only some of the heads.

Every process gathers the whole layer's q, k, v and z, and so builds the same record, runs the same checks and edits,
and comes to the same numbers. The model's kernel still runs on this process's own heads alone. Nothing beyond this
file knows that the layer was split.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.base import Host
from headwalk.hosts.finding.linears import input_width, output_width
from headwalk.hosts.sharding import is_shard
from headwalk.hosts.transformers.function_layers import FunctionSublayer, RecordedKernelCall
from headwalk.hosts.transformers.linear_layers import LinearDraft

# The keywords of an attention function that may have an entry for each head, and along which dimension.
_HEAD_DIMS = {"attention_mask": 1, "position_bias": 1, "s_aux": 0}


class _Joined(torch.autograd.Function):
    """All processes' slices, in order. Each holds the same gradient of the result, and keeps its own slice of that."""

    @staticmethod
    def forward(context: Any, own: Tensor, dim: int, group: Any) -> Tensor:
        context.split = dim, group
        own = own.contiguous()
        slices = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(slices, own, group=group)
        return torch.cat(slices, dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Own.apply(gradient, *context.split), None, None


class _Own(torch.autograd.Function):
    """This process's slice of a tensor that all of them hold. The gradient of the whole is joined from theirs."""

    @staticmethod
    def forward(context: Any, whole: Tensor, dim: int, group: Any) -> Tensor:
        context.split = dim, group
        return whole.chunk(group.size(), dim)[group.rank()].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Joined.apply(gradient, *context.split), None, None


class SplitKernelCall(RecordedKernelCall):
    """Its `args` and `kwargs` are the whole layer's."""

    runs_itself = True

    def __init__(
        self, function: Any, sublayer: "SplitSublayer", draft: LinearDraft, args: tuple, kwargs: dict
    ) -> None:
        self._group = sublayer.group
        self._given = args, kwargs
        super().__init__(function, sublayer, draft, *self._each(_Joined, args, kwargs))

    def _each(self, move: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """Join or cut all the arguments that have heads. A mask or a bias may be the same for all of them."""
        heads = args[0].shape[1]

        def if_by_head(value: Any, dim: int) -> Any:
            is_by_head = isinstance(value, Tensor) and value.ndim in (1, 4) and value.shape[dim] == heads
            is_shared = dim == heads == 1
            return move.apply(value, dim, self._group) if is_by_head and not is_shared else value

        q, k, v = (move.apply(part, 1, self._group) for part in args[:3])
        masks = [if_by_head(mask, 1) for mask in args[3:4]]
        by_head = {name: if_by_head(kwargs[name], dim) for name, dim in _HEAD_DIMS.items() if name in kwargs}
        return (q, k, v, *masks, *args[4:]), kwargs | by_head

    def _results(self, move: Any, result: tuple) -> tuple:
        z, weights, *rest = result
        if isinstance(weights, Tensor) and weights.ndim == 4:
            weights = move.apply(weights, 1, self._group)
        return move.apply(z, 2, self._group), weights, *rest

    def attend(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._each(_Own, args, kwargs)
        return self._results(_Joined, self.function(module, *args, **kwargs))

    def run(self) -> Any:
        if self.draft.takes_part:
            return self._results(_Own, super().run())
        # The model goes on with its own tensors, so that watching changes no bit and adds nothing to a backward pass.
        args, kwargs = self._given
        result = self.function(self.module, *args, **kwargs)
        self.close(self._results(_Joined, result))
        return result


@dataclass(eq=False)
class SplitSublayer(FunctionSublayer):
    """Some plans, such as OLMo 2's, split only the weights, and give every process all the heads."""

    # `follow_split` sets these: the processes that share the layer, and how many heads it has in all.
    group: Any = None
    heads: int = 0

    def recorded(self, function: Any, draft: LinearDraft, args: tuple, kwargs: dict) -> RecordedKernelCall:
        own_heads = args[0].shape[1]
        if any(map(is_shard, args[:3])) or self.heads not in (own_heads, own_heads * self.group.size()):
            raise UnsupportedModelError(
                f"This tp_plan does not give each process a plain tensor with an equal share of layer {self.layer}'s "
                f'{self.heads} heads. Load the model with tp_plan="auto", or shard it with fully_shard.'
            )
        kind = RecordedKernelCall if own_heads == self.heads else SplitKernelCall
        return kind(function, self, draft, args, kwargs)

    def passed_through(self, place: int, given: Tensor | None, output: Tensor) -> tuple[Any, Tensor]:
        found = self._found()
        if found is not None and found.is_plain:
            return given, output
        linear = self.candidates[place]
        return self._at_width(given, input_width(linear)), self._at_width(output, output_width(linear))

    def _at_width(self, states: Any, width: int) -> Any:
        is_slice = states is not None and states.shape[-1] * self.group.size() == width
        return _Joined.apply(states, -1, self.group) if is_slice else states


def follow_split(host: Host, group: Any) -> None:
    """Tell a tensor-parallel model's sublayers who shares them, or refuse the model."""
    for sublayer in host.sublayers:
        if isinstance(sublayer, SplitSublayer):
            sublayer.group = group
            sublayer.heads = host.sizes(sublayer).heads
        elif any(map(is_shard, sublayer.module.parameters())):
            raise UnsupportedModelError(
                f"Layer {sublayer.layer} ({sublayer.name}) writes its attention out by hand or runs it in chunks, so "
                "its heads cannot be gathered from a tensor-parallel model. Shard the model with fully_shard."
            )
