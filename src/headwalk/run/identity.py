"""What makes a run the same run, so that resuming and merging can notice another."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Number
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from headwalk.hosts import Host
from headwalk.hosts.fingerprints import adapter_states, weights_checksum, weights_sample
from headwalk.record.fingerprints import closed_over, digest, fingerprint, users_attributes
from headwalk.stats import Statistic
from headwalk.tap.introspection import named_parts, users_hooks_on


def model_settings(host: Host) -> dict[str, str]:
    settings = {**host.settings(), "adapters": adapter_states(host.module)}
    # Where the model lies changes nothing that it computes, and a path often names the user.
    return {
        name: fingerprint(value)
        for name, value in settings.items()
        if not (isinstance(value, str | os.PathLike) and os.path.isabs(value))
    }


def _described(hook: Any) -> str:
    """By its name, and the numbers and tensors bound into it. What it collects in a list or dict is left out."""
    function, bound = (
        getattr(hook, "func", hook),
        [*getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()],
    )
    bound += [*(getattr(function, "__defaults__", None) or ()), *closed_over(function)]
    constants = [value for value in bound if isinstance(value, Number | str | Tensor)]
    return f"{getattr(function, '__qualname__', type(function).__name__)} {fingerprint(constants)}"


def users_hooks(model: nn.Module) -> list[str]:
    """The forward hooks in a model that neither headwalk nor a host library put there."""
    return [
        f"{name} {_described(hook)}"
        for module, name in named_parts(model).items()
        for hook in users_hooks_on(module).values()
    ]


def model_fingerprint(host: Host) -> dict[str, str]:
    return {
        "weights": digest(weights_sample(host.module).sort().values.numpy().tobytes()),
        "configuration": digest(repr(sorted(model_settings(host).items()))),
        "hooks": digest(repr(users_hooks(host.module))),
    }


def run_identity(host: Host) -> dict[str, Any]:
    """The model's part in what makes a run the same run."""
    return {
        "convention": host.convention(),
        "weights": weights_checksum(host.module),
        "model settings": model_settings(host),
        "hooks": users_hooks(host.module),
        "edits": host.edits_in_force(),
    }


def described_arguments(arguments: Mapping[str, Any]) -> dict[str, str]:
    """A function goes by its name and its constants. What else it does shows when a finished batch runs again."""
    return {
        name: _described(value)
        if isinstance(value, FunctionType | MethodType | partial)
        else fingerprint(value)
        for name, value in arguments.items()
    }


def _attributes(stat: Statistic) -> dict[str, Any]:
    return {
        name: value for name, value in users_attributes(stat).items() if name not in ("prefix", "queries")
    }


def _setting(value: Any, like: Any = None) -> str:
    """A tensor that `update` has only moved or cast is the same setting."""
    if isinstance(value, Tensor) and value.is_floating_point():
        value = value.detach().cpu().to(like.dtype if isinstance(like, Tensor) else value.dtype).float()
    return fingerprint(value)


class StatisticSettings:
    """The attributes of users' own statistics, less those that running has changed, which are its state."""

    def __init__(self, stats: Sequence[Statistic]) -> None:
        self._stats = stats
        self._first = [
            {name: (value, _setting(value)) for name, value in _attributes(stat).items()} for stat in stats
        ]

    def current(self) -> list[dict[str, str]]:
        for stat, first in zip(self._stats, self._first, strict=True):
            now = _attributes(stat)
            for name, (value, text) in list(first.items()):
                is_cast = now.get(name) is not value and isinstance(value, Tensor)
                if _setting(now.get(name)) != (_setting(value, now.get(name)) if is_cast else text):
                    del first[name]
        return [{name: text for name, (_, text) in first.items()} for first in self._first]
