"""Notices a module whose gradients pile up while the optimisers step without it."""

import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from headwalk.errors import warn

# A second optimiser may be about to take the first few.
_PATIENCE = 3
_WATCHED: weakref.WeakKeyDictionary[nn.Module, "_Watch"] = weakref.WeakKeyDictionary()


class _Watch:
    """An edit's block often ends before `optimizer.step()`, so this lasts until it knows, or the module is freed."""

    def __init__(self, module: nn.Module, message: str) -> None:
        self._module, self._message = weakref.ref(module), message
        self._version = self._missed = 0
        self._has_run = self._is_settled = False
        self._stop = weakref.finalize(module, register_optimizer_step_post_hook(self._after_step).remove)

    def note_forward(self, module: nn.Module) -> None:
        # Not from `_after_step`, since torch is then going through its hooks.
        if self._is_settled:
            self._stop()
        version = sum(parameter._version for parameter in module.parameters() if not parameter.is_inference())
        if version != self._version or all(parameter.grad is None for parameter in module.parameters()):
            self._missed = 0
        self._version, self._has_run = version, True

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_settled or (module := self._module()) is None:
            return
        own = set(module.parameters())
        self._is_settled = any(not own.isdisjoint(group["params"]) for group in optimizer.param_groups)
        if self._has_run and not self._is_settled and any(parameter.grad is not None for parameter in own):
            self._missed, self._has_run = self._missed + 1, False
            if self._missed >= _PATIENCE:
                self._is_settled = True
                warn(self._message)


def warn_if_never_stepped(module: nn.Module, message: str) -> None:
    """Call this once in each forward call that gives the module gradients."""
    if module not in _WATCHED:
        _WATCHED[module] = _Watch(module, message)
    _WATCHED[module].note_forward(module)
