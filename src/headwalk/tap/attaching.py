"""Ways to attach to someone else's objects, each of which undoes itself.

`Hooks` adds torch hooks, and `shadow` stands in for one object's method. Neither changes a class, shows in a copy or a
pickle of the model, or removes anybody else's patch. `shared` lets several users open one such attachment.
"""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from headwalk.record.autograd import outside_checkpoints
from headwalk.tap.introspection import named_parts

_LOCK = threading.RLock()
_GET_STATE = "__getstate__"
_HOOK_TABLES = {
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
}


@dataclass(eq=False)
class _Shared:
    closer: ExitStack
    resource: Any
    users: int = 0


# Weak, so that a model that is dropped with something attached can still be freed.
_SHARED: WeakValueDictionary[Hashable, _Shared] = WeakValueDictionary()


@contextmanager
def shared(key: Hashable, open_resource: Callable[[], AbstractContextManager[Any]]) -> Iterator[Any]:
    """Open a resource for its first user and close it after its last, whatever their order or thread."""
    with _LOCK:
        if (entry := _SHARED.get(key)) is None:
            closer = ExitStack()
            entry = _SHARED[key] = _Shared(closer, closer.enter_context(open_resource()))
        entry.users += 1
    try:
        yield entry.resource
    finally:
        with _LOCK:
            entry.users -= 1
            if not entry.users:
                _SHARED.pop(key, None)
                entry.closer.close()


def opened(key: Hashable) -> Any:
    """The shared resource of this name, or None."""
    return getattr(_SHARED.get(key), "resource", None)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout off. Each module gets its own mode back once the last run that uses it has ended."""
    with ExitStack() as stack:
        with _LOCK:
            for module in named_parts(model):
                if module.training or (id(module), "mode") in _SHARED:
                    stack.enter_context(shared((id(module), "mode"), partial(_not_training, module)))
        yield


@contextmanager
def _not_training(module: nn.Module) -> Iterator[None]:
    module.training = False
    try:
        yield
    finally:
        module.training = True


def is_own(value: Any) -> bool:
    """Whether this is a hook or a shadowing method of headwalk's."""
    function = value.__func__ if type(value) is MethodType else value
    # A wrapper made with functools.wraps takes on the wrapped function's name, but not its code.
    return type(function) is FunctionType and function.__code__.co_filename == __file__


class _OwnState:
    """`copy.deepcopy` and `pickle` ask a module for its state, and get it without what headwalk has attached."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._users = 0

    def __call__(self) -> dict[str, Any]:
        state = dict(type(self._module).__getstate__(self._module))
        state.pop(_GET_STATE, None)
        for name in [name for name, value in state.items() if is_own(value)]:
            if (previous := state.pop(name).__func__.previous) is not None:
                state[name] = previous
        own = {key for table in _HOOK_TABLES for key, hook in state.get(table, {}).items() if is_own(hook)}
        for table in state.keys() & _HOOK_TABLES:
            state[table] = OrderedDict(entry for entry in state[table].items() if entry[0] not in own)
        return state

    @classmethod
    def install(cls, module: nn.Module) -> Callable[[], None]:
        """Returns the way to remove it, which only its last user's call does."""
        with _LOCK:
            own = vars(module).get(_GET_STATE)
            if not isinstance(own, cls) or own._module is not module:
                own = vars(module)[_GET_STATE] = cls(module)
            own._users += 1
            return own._remove

    def _remove(self) -> None:
        with _LOCK:
            self._users -= 1
            if not self._users:
                vars(self._module).pop(_GET_STATE, None)


@contextmanager
def shadow(target: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route one object's method through `around(original, *args, **kwargs)`."""
    original = getattr(target, name)
    previous = vars(target).get(name)
    is_open = True

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A copy that a class makes in its own way inherits this method, and must act on itself.
        if self is not target:
            return getattr(type(self), name)(self, *args, **kwargs)
        return around(original, *args, **kwargs) if is_open else original(*args, **kwargs)

    vars(method)["previous"] = previous
    # A caller may choose what to pass by `forward`'s signature.
    if inspect.isfunction(defined := getattr(type(target), name, None)):
        vars(method)["__wrapped__"] = defined
    with ExitStack() as stack:
        if isinstance(target, nn.Module):
            stack.callback(_OwnState.install(target))
        own = vars(target)[name] = MethodType(method, target)
        try:
            yield
        finally:
            # Someone who has patched the method since keeps their patch, which may still call this one.
            is_open = False
            if vars(target).get(name) is own:
                del vars(target)[name]
                if previous is not None:
                    vars(target)[name] = previous


class Hooks(ExitStack):
    """Torch hooks that are removed together, and that a copy of the model does not inherit."""

    def __init__(self) -> None:
        super().__init__()
        self._afters: dict[nn.Module, list[int]] = {}
        self._removals: dict[nn.Module, list[Callable[[], None]]] = {}

    def __exit__(self, *error: Any) -> Any:
        try:
            return super().__exit__(*error)
        finally:
            for module in reversed(list(self._removals)):
                self.release(module)

    def release(self, module: nn.Module) -> None:
        self._afters.pop(module, None)
        for remove in reversed(self._removals.pop(module, ())):
            remove()

    def _keep(self, module: nn.Module, handle: RemovableHandle) -> None:
        self._removals.setdefault(module, []).extend((handle.remove, _OwnState.install(module)))

    def before(self, module: nn.Module, hook: Callable[[tuple, dict], Any], first: bool = False) -> None:
        handle = module.register_forward_pre_hook(
            lambda called, args, kwargs: hook(args, kwargs) if called is module else None,
            with_kwargs=True,
            prepend=first,
        )
        self._keep(module, handle)

    def after(
        self, module: nn.Module, hook: Callable[[tuple, Any], Any], always: bool = False, first: bool = False
    ) -> None:
        def run(called: nn.Module, args: tuple, output: Any) -> Any:
            if called is not module:
                return None
            if not torch.is_grad_enabled():
                return hook(args, output)
            with outside_checkpoints():
                return hook(args, output)

        handle = module.register_forward_hook(run, always_call=always, prepend=first)
        self._keep(module, handle)
        self._afters.setdefault(module, []).append(handle.id)

    def move_last(self) -> None:
        """Run after any hooks that the user has added since, so as to see their edits."""
        for module, hook_ids in self._afters.items():
            for hook_id in hook_ids:
                module._forward_hooks.move_to_end(hook_id)  # type: ignore[attr-defined]
