"""Questions about someone else's classes, answered without importing their library."""

import inspect
from functools import lru_cache
from typing import Any

from torch import nn

from headwalk.errors import LIBRARIES


def is_a(value: Any, package: str, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith(package) for base in type(value).__mro__)


@lru_cache(maxsize=256)
def _parameters(method: Any) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(method).parameters.items())[1:])


def parameter_names(module: nn.Module, method: str = "forward") -> tuple[str, ...]:
    return tuple(_parameters(getattr(type(module), method)))


def takes_only_unnamed(module: nn.Module, method: str) -> bool:
    """Whether the method's parameters are just `*args` and `**kwargs`."""
    parameters = _parameters(getattr(type(module), method)).values()
    return bool(parameters) and all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def named_arguments(module: nn.Module, args: tuple, kwargs: dict, method: str = "forward") -> dict[str, Any]:
    names = (*parameter_names(module, method), *(f"argument{n}" for n in range(len(args))))
    return {**dict(zip(names, args, strict=False)), **kwargs}


def named_parts(root: nn.Module) -> dict[nn.Module, str]:
    """As `named_modules`, several times faster. Opening a block walks the model often."""
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, name: str) -> None:
        found[module] = name
        for own, child in module._modules.items():
            if child is not None and child not in found:
                visit(child, f"{name}.{own}" if name else own)

    visit(root, "")
    return found


def is_librarys(value: Any) -> bool:
    """Whether a function or an object comes from headwalk or a host library, rather than from the user."""
    return str(getattr(getattr(value, "func", value), "__module__", None)).partition(".")[0] in LIBRARIES


def users_hooks_on(module: nn.Module) -> dict[int, Any]:
    hooks = (*module._forward_pre_hooks.items(), *module._forward_hooks.items())
    return {number: hook for number, hook in hooks if not is_librarys(hook)}


def _is_written_by_a_library(function: Any) -> bool:
    """By where its code is, since a wrapper may take on another's name. nnsight's functions wrap the user's."""
    module = getattr(getattr(function, "func", function), "__globals__", {}).get("__name__", "?")
    return module.partition(".")[0] in {*LIBRARIES, "accelerate"} - {"nnsight"}


def has_users_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs a function of the user's that its class does not have."""
    own = vars(module)
    # nnsight puts a forward of its own on every module, which runs this body.
    forward = getattr(own.get("__nnsight__"), "body", own.get("forward"))
    is_of_class = forward is None or getattr(forward, "__func__", forward) is type(module).forward
    if not is_of_class and not _is_written_by_a_library(forward):
        return True
    # TransformerLens wraps each of a HookPoint's hooks in one of its own, and joins some HookPoints by hooks for good.
    handles = own.get("fwd_hooks", ())
    is_wiring = [handle.is_permanent and _is_written_by_a_library(handle.user_hook) for handle in handles]
    return bool(users_hooks_on(module)) or not all(is_wiring)
