"""The ways into a stack of layers: calling it, calling its `forward` directly, and its other methods."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from headwalk.tap.attaching import Hooks, shadow
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.tap import Tap
from headwalk.tap.threads import PerThread

# From a call's args and kwargs.
Read = Callable[[tuple, dict], ForwardInputs]


def follow_forward(stack: nn.Module, hooks: Hooks, tap: Tap, read: Read) -> None:
    was_called = PerThread(False)

    def before(args: tuple, kwargs: dict) -> None:
        tap.begin(partial(read, args, kwargs))
        was_called.value = True

    def after(args: tuple, output: Any) -> None:
        was_called.value = False
        tap.end(output)

    def forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if was_called.value:
            return original(*args, **kwargs)
        output = None
        try:
            tap.begin(partial(read, args, kwargs))
            return (output := original(*args, **kwargs))
        finally:
            tap.end(output)

    hooks.before(stack, before)
    hooks.after(stack, after, always=True)
    hooks.enter_context(shadow(stack, "forward", forward))


def own_methods(module: nn.Module) -> Iterator[str]:
    """The public methods that its class adds to torch's."""
    kinds = (kind for kind in type(module).__mro__ if kind.__module__.partition(".")[0] != "torch")
    names = (name for kind in kinds for name, member in vars(kind).items() if inspect.isfunction(member))
    return (name for name in dict.fromkeys(names) if name[0] != "_" and not hasattr(nn.Module, name))


def follow_method(module: nn.Module, name: str, hooks: Hooks, tap: Tap, read: Read) -> None:
    def method(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return tap.entered(partial(read, args, kwargs), partial(original, *args, **kwargs))

    hooks.enter_context(shadow(module, name, method))
