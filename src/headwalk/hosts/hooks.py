"""Ways to attach to someone else's objects, each of which undoes itself."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

_LOCK = threading.RLock()
_SHARED: dict[Hashable, list[Any]] = {}
_LOCAL = threading.local()


def current_scope() -> Hashable:
    """A block acts only on forward calls made in the scope that opened it: usually, its thread."""
    return getattr(_LOCAL, "scope", None) or threading.get_ident()


@contextmanager
def isolated() -> Iterator[None]:
    """Hide headwalk's own side runs from the blocks that are already open."""
    outer, _LOCAL.scope = getattr(_LOCAL, "scope", None), object()
    try:
        yield
    finally:
        _LOCAL.scope = outer


@contextmanager
def shared(key: Hashable, open_resource: Callable[[], AbstractContextManager[Any]]) -> Iterator[Any]:
    """Open a resource for its first user and close it after its last, whatever their order or thread."""
    with _LOCK:
        if key not in _SHARED:
            closer = ExitStack()
            _SHARED[key] = [0, closer, closer.enter_context(open_resource())]
        entry = _SHARED[key]
        entry[0] += 1
    try:
        yield entry[2]
    finally:
        with _LOCK:
            entry[0] -= 1
            if not entry[0]:
                del _SHARED[key]
                entry[1].close()


def opened(key: Hashable) -> Any:
    """The shared resource of this name, or None."""
    return _SHARED.get(key, [None])[-1]


@contextmanager
def shadow(target: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route one object's method through `around(original, *args, **kwargs)`."""
    original = getattr(target, name)
    previous = vars(target).get(name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A deep copy made inside the block inherits this method, and must act on itself.
        if self is not target:
            return getattr(type(self), name)(self, *args, **kwargs)
        return around(original, *args, **kwargs)

    vars(target)[name] = MethodType(method, target)
    try:
        yield
    finally:
        if previous is None:
            vars(target).pop(name, None)
        else:
            vars(target)[name] = previous


class Hooks(ExitStack):
    """Torch hooks that are removed together, and that stay silent in a deep copy of the model."""

    def __init__(self) -> None:
        super().__init__()
        self._afters: list[tuple[nn.Module, int]] = []

    def before(self, module: nn.Module, hook: Callable[[tuple, dict], Any], first: bool = False) -> None:
        handle = module.register_forward_pre_hook(
            lambda called, args, kwargs: hook(args, kwargs) if called is module else None,
            with_kwargs=True,
            prepend=first,
        )
        self.callback(handle.remove)

    def after(self, module: nn.Module, hook: Callable[[tuple, Any], Any], always: bool = False) -> None:
        handle = module.register_forward_hook(
            lambda called, args, output: hook(args, output) if called is module else None, always_call=always
        )
        self.callback(handle.remove)
        self._afters.append((module, handle.id))

    def move_last(self) -> None:
        """Run after any hooks that the user has added since, so as to see their edits."""
        for module, hook_id in self._afters:
            module._forward_hooks.move_to_end(hook_id)  # type: ignore[attr-defined]

    def others_may_edit(self, module: nn.Module) -> bool:
        """Whether anything but these hooks and TransformerLens's cache is attached to a HookPoint."""
        own = {hook_id for _, hook_id in self._afters}
        foreign = (hook for hook_id, hook in module._forward_hooks.items() if hook_id not in own)
        has_editor = any(not getattr(hook, "_is_caching_hook", False) for hook in foreign)
        return has_editor or len(module._forward_pre_hooks) > 1 or "forward" in vars(module)


def hidden_state(args: tuple, kwargs: dict) -> Tensor | None:
    """The hidden state among a layer's arguments: by convention, the first tensor."""
    first = kwargs.get("hidden_states", next(iter((*args, *kwargs.values())), None))
    return first if isinstance(first, Tensor) else None


def with_hidden_state(args: tuple, kwargs: dict, state: Tensor) -> tuple[tuple, dict]:
    if "hidden_states" in kwargs or not args:
        name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
        return args, {**kwargs, name: state}
    return (state, *args[1:]), kwargs
