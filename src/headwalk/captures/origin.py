"""Which model a capture came from.

Patching from a capture, or unembedding its vectors, is only right with the model that made it. So a capture keeps a
small sample of that model's weights, and compares it with the model that it is later used with.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.fingerprints import weights_sample

_CAST_ERROR = 2.0**-7


@dataclass(frozen=True, eq=False)
class Origin:
    """The model's name and a sample of its weights when the capture began. A loaded capture may lack `host`."""

    name: str
    dtypes: str
    sample: Float[Tensor, "entry"]
    host: Host | None = None

    @classmethod
    def of(cls, host: Host) -> "Origin":
        dtypes = sorted({str(parameter.dtype) for parameter in host.module.parameters()})
        return cls(host.name, " ".join(dtypes), weights_sample(host.module), host)

    @cached_property
    def tokenizer(self) -> Any:
        return None if self.host is None else self.host.tokenizer()

    def has_weights_of(self, host: Host) -> bool:
        now = Origin.of(host)
        error = 0.0 if now.dtypes == self.dtypes else _CAST_ERROR
        return now.sample.shape == self.sample.shape and torch.allclose(
            now.sample, self.sample, error, error * 1e-4, equal_nan=True
        )

    def require_same_model(self, host: Host, what: str) -> None:
        is_same_object = self.host is not None and self.host.module is host.module
        if is_same_object or self.has_weights_of(host):
            return
        if self.name != host.name:
            named = f"{self.name}, not {host.name}"
        else:
            named = (
                f"a {self.name} with other weights. Training changes them, and so does loading into TransformerLens "
                "or its compatibility mode"
            )
        raise InputError(f"{what} was captured from another model: {named}. Capture it again, from this one.")


def unchanged_host(origin: Origin | None, needed: str, results: str) -> Host:
    """The model, for something that a capture does not hold. The two words are for the errors."""
    if origin is None or origin.host is None:
        raise InputError(f"A loaded capture has no {needed}. Pass the model: hw.load_capture(path, model).")
    if not origin.has_weights_of(origin.host):
        raise InputError(
            f"The model's weights have changed since this capture, so its {results} have too. Capture again."
        )
    return origin.host
