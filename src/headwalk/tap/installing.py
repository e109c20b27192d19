"""Puts a `Tap` on a model for as long as a client needs one, and tells it where each forward call begins and ends.

Hooks are shared. The first client of a stack, of a sublayer or of its projections adds them, and the last removes
them. A forward call may come in by calling the stack, by its `forward` directly, or by another method such as `encode`.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from headwalk.tap.attaching import Hooks, opened, shadow, shared
from headwalk.tap.clients import Client
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.sublayer import Sublayer, Wiring
from headwalk.tap.tap import Tap
from headwalk.tap.threads import PerThread

# Arranges for the tap's `begin` to be called before each forward call's first layer, and `end` after it, failed or not.
Bracket = Callable[[nn.Module, Hooks, Tap], None]
# From a call's args and kwargs.
Read = Callable[[tuple, dict], ForwardInputs]


@contextmanager
def attached(client: Client, all_sublayers: Iterable[Sublayer], bracket: Bracket) -> Iterator[None]:
    chosen = list(client.sublayers.values())
    # Which layer a later run follows shows only if all are hooked.
    looping = {sublayer.stack for sublayer in chosen if sublayer.run}
    chosen += [sublayer for sublayer in all_sublayers if sublayer.stack in looping]
    taps: dict[nn.Module, Tap] = {}
    with ExitStack() as undo:

        def share(module: nn.Module, name: str, opener: Callable[..., Any], *given: Any) -> Any:
            return undo.enter_context(shared((id(module), name), partial(opener, *given)))

        for sublayer in chosen:
            if sublayer.stack not in taps:
                taps[sublayer.stack] = share(sublayer.stack, "tap", _new_tap, sublayer.stack, bracket)
            module = sublayer.module
            # If another client has hooked this module already, its `Sublayer` is the one in use.
            tap, hooked = share(module, "sublayer", _hooked, taps[sublayer.stack], sublayer.first_run)
            if client.needs_weights:
                share(module, "projections", _wired, tap, hooked, hooked.read_projections)
            if client.needs_residual:
                share(module, "residual", _wired, tap, hooked, hooked.read_residual)
        for tap in taps.values():
            undo.enter_context(tap.serving(client))
        yield


def clients_on(model: nn.Module) -> list[Client]:
    """Everything that is attached to this model or a part of it."""
    taps = (opened((id(module), "tap")) for module in model.modules())
    return list(dict.fromkeys(client for tap in taps if tap is not None for client in tap.clients))


def edits_have_acted(sublayer: Sublayer) -> bool:
    """Whether the call under way has made all of its edits to this layer."""
    tap = opened((id(sublayer.stack), "tap"))
    return tap is None or not tap.is_editing(sublayer)


@contextmanager
def _new_tap(stack: nn.Module, bracket: Bracket) -> Iterator[Tap]:
    with Hooks() as hooks:
        tap = Tap(stack)
        bracket(stack, hooks, tap)
        hooks.callback(tap.histories.clear)
        yield tap


@contextmanager
def _wired(tap: Tap, sublayer: Sublayer, install: Callable[[Wiring], None]) -> Iterator[None]:
    with Hooks() as hooks:
        sublayer.hooks.append(hooks)
        hooks.callback(sublayer.hooks.remove, hooks)
        install(Wiring(hooks, partial(tap.draft_of, sublayer), tap.forward))
        yield


@contextmanager
def _hooked(tap: Tap, sublayer: Sublayer) -> Iterator[tuple[Tap, Sublayer]]:
    def install(wiring: Wiring) -> None:
        wiring.hooks.before(sublayer.block, partial(tap.enter, sublayer))
        sublayer.install(wiring)
        wiring.hooks.after(sublayer.block, lambda args, output: tap.leave(sublayer))

    with _wired(tap, sublayer, install):
        yield tap, sublayer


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
            output = original(*args, **kwargs)
            return output
        finally:
            tap.end(output)

    hooks.before(stack, before)
    # Ahead of the user's own, which may change the cache or the weights that this call read.
    hooks.after(stack, after, always=True, first=True)
    hooks.enter_context(shadow(stack, "forward", forward))


def own_methods(module: nn.Module) -> Iterator[str]:
    """The public methods that its class adds to torch's."""
    kinds = (kind for kind in type(module).__mro__ if kind.__module__.partition(".")[0] != "torch")
    names = (name for kind in kinds for name, member in vars(kind).items() if inspect.isfunction(member))
    return (name for name in dict.fromkeys(names) if name[0] != "_" and not hasattr(nn.Module, name))


def follow_method(module: nn.Module, name: str, hooks: Hooks, tap: Tap, read: Read) -> None:
    hooks.enter_context(shadow(module, name, partial(tap.run_method, read)))
