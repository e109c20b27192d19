"""Vision towers such as Qwen2.5-VL's, which lay all their images' patches end to end and attend chunk by chunk.

Such a layer is told that it has one chunk, so that it shows all of q, k and v at once. Its attention function is then
run on each real chunk, as the layer would have.
"""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from headwalk.errors import UnsupportedModelError
from headwalk.hosts.arguments import PACKING_ARGUMENTS
from headwalk.hosts.transformers.function_layers import FunctionSublayer, RecordedKernelCall
from headwalk.hosts.transformers.kernels import kernel_name
from headwalk.hosts.transformers.linear_layers import LinearDraft
from headwalk.tap import Arguments, Forward, Wiring
from headwalk.tap.introspection import named_arguments, parameter_names

# In each forward call, by the bounds that a layer was given: what `_on_cpu` made of them.
_CHUNKS: WeakKeyDictionary[Forward, WeakIdKeyDictionary] = WeakKeyDictionary()


def attends_in_chunks(module: nn.Module) -> bool:
    names = parameter_names(module)
    return "cu_seqlens" in names and "attention_mask" not in names


@cache
def _by_chunks(function: Callable[..., Any]) -> Callable[..., Any]:
    def attend(
        module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        chunks = zip(
            *(part.split(options["cu_seqlens"].diff().tolist(), 2) for part in (q, k, v)), strict=True
        )
        options = {name: value for name, value in options.items() if name not in PACKING_ARGUMENTS}
        return torch.cat([function(module, *chunk, None, **options)[0] for chunk in chunks], 1), None

    # It rounds as the function does, but takes no mask, so no edit may go into one.
    attend.__name__ = f"{kernel_name(function)}-in-chunks"
    return attend


class ChunkedSublayer(FunctionSublayer):
    def as_rows(self, states: Tensor) -> Tensor:
        return states[None] if states.ndim == 2 else states

    def install(self, wiring: Wiring) -> None:
        super().install(wiring)
        wiring.before(self.module, self._as_one_chunk)

    def _as_one_chunk(self, draft: LinearDraft, args: tuple, kwargs: dict) -> Arguments | None:
        named = named_arguments(self.module, args, kwargs)
        if not isinstance(bounds := named.get("cu_seqlens"), Tensor):
            return None
        if draft.forward.inputs.boundaries.bounds is None and len(bounds) > 2:
            raise UnsupportedModelError(
                f"Layer {self.layer} attends within chunks of one long row, and the model's arguments do not say "
                "which chunks belong to one input."
            )
        draft.bounds = bounds
        return (), {**named, "cu_seqlens": bounds[:: len(bounds) - 1]}

    def recorded(self, function: Any, draft: Any, args: tuple, kwargs: dict) -> RecordedKernelCall:
        if draft.bounds is None:
            return super().recorded(function, draft, args, kwargs)
        known = _CHUNKS.setdefault(draft.forward, WeakIdKeyDictionary())
        if draft.bounds not in known:
            known[draft.bounds] = _on_cpu(draft, args[0].device)
        bounds, mask = known[draft.bounds]
        options = {name: value for name, value in kwargs.items() if name != "attention_mask"}
        return super().recorded(
            _by_chunks(function), draft, (*args[:3], mask), options | {"cu_seqlens": bounds}
        )


def _on_cpu(draft: LinearDraft, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The chunks' bounds, and a mask for them unless each is a whole image."""
    assert draft.bounds is not None
    bounds = draft.bounds.cpu().long()
    images = draft.forward.inputs.boundaries.bounds
    if len(bounds) == 2 or torch.equal(bounds, images):
        return bounds, None
    chunk = torch.repeat_interleave(bounds.diff()).to(device)
    return bounds, (chunk[:, None] == chunk)[None, None]
