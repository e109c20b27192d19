"""What the model round a stack of layers was given, where the stack itself gets only states."""

import weakref
from typing import Any

from jaxtyping import Int
from torch import Tensor, nn

from headwalk.tap import Hooks
from headwalk.tap.generate_call import GENERATION
from headwalk.tap.introspection import named_arguments
from headwalk.tap.threads import PerThread


def ids_in(named: dict[str, Any]) -> Int[Tensor, "batch pos"] | None:
    ids = named.get("input_ids")
    return ids if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point() else None


class OuterCall(PerThread[dict[str, Any]]):
    """`value` holds a model's arguments while it runs."""

    def __init__(self) -> None:
        super().__init__({})

    def follow(self, model: nn.Module, hooks: Hooks) -> None:
        hooks.before(model, lambda *call: setattr(self, "value", named_arguments(model, *call)))
        hooks.after(model, lambda *_: setattr(self, "value", {}), always=True)


class EncoderCall(OuterCall):
    """An encoder's last ids, for a decoder that is given the very states that they gave."""

    _last: tuple[weakref.ref, Tensor | None] | None = None

    def follow(self, model: nn.Module, hooks: Hooks) -> None:
        hooks.after(model, self._keep)
        super().follow(model, hooks)

    def _keep(self, args: tuple, output: Any) -> None:
        self._last = weakref.ref(output if isinstance(output, Tensor) else output[0]), ids_in(self.value)
        if (generation := GENERATION.value) is not None:
            generation.memory[self] = self._last[1]

    def ids_of(self, states: Any) -> Int[Tensor, "batch pos"] | None:
        if states is None or self._last is None:
            return None
        if self._last[0]() is states:
            return self._last[1]
        # generate repeats each input's states for its beams and returned sequences.
        ids = None if GENERATION.value is None else GENERATION.value.memory.get(self)
        if ids is None or len(states) % len(ids):
            return None
        return ids.repeat_interleave(len(states) // len(ids), 0)
