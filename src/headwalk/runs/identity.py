"""What makes a run the same run, so that resuming and merging can notice another."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from headwalk.hosts import Host
from headwalk.hosts.hooks import users_hooks
from headwalk.hosts.weights import adapter_states
from headwalk.record.fingerprints import digest, fingerprint
from headwalk.stats import Statistic

_SAMPLED_ENTRIES = 13


def model_settings(host: Host) -> dict[str, str]:
    settings = {**host.settings(), "adapters": adapter_states(host.module)}
    return {name: fingerprint(value) for name, value in settings.items()}


def _weights_sample(model: nn.Module) -> str:
    """A few entries of every parameter: cheap, and changed by any training."""
    samples: dict[torch.device, list[Tensor]] = {}
    for parameter in model.parameters():
        # Lazy, sharded and quantised parameters may not be readable. The rest still tell models apart.
        with suppress(RuntimeError, TypeError, ValueError):
            if (
                parameter.is_floating_point()
                and not parameter.is_meta
                and not hasattr(parameter, "device_mesh")
            ):
                flat = parameter.detach().flatten()
                samples.setdefault(flat.device, []).append(flat[:: len(flat) // _SAMPLED_ENTRIES | 1].float())
    values = [value for parts in samples.values() for value in torch.cat(parts).tolist()]
    return digest(torch.tensor(values, device="cpu").sort().values.numpy().tobytes())


def model_fingerprint(host: Host) -> dict[str, str]:
    return {
        "weights": _weights_sample(host.module),
        "configuration": digest(repr(sorted(model_settings(host).items()))),
        "hooks": digest(repr(users_hooks(host.module))),
    }


class StatisticSettings:
    """The attributes of users' own statistics, less those that running has changed, which are its state."""

    def __init__(self, stats: Sequence[Statistic]) -> None:
        self._stats = stats
        self._kept = [
            {}
            if type(stat).__module__.startswith("headwalk.")
            else {
                name: fingerprint(value)
                for name, value in vars(stat).items()
                if name not in ("prefix", "queries")
            }
            for stat in stats
        ]

    def current(self) -> list[dict[str, Any]]:
        self._kept = [
            {name: text for name, text in kept.items() if fingerprint(vars(stat).get(name)) == text}
            for stat, kept in zip(self._stats, self._kept, strict=True)
        ]
        return self._kept
