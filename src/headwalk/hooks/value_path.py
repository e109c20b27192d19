"""Confirms, for every token, that v = x W_V + b_V and output = z W_O + b_O.

Both sides are projected on one fixed random direction, so the check costs a pass over each tensor. The
projected weights double as a fingerprint, which sees an edit through `.data` that no version counter does.
"""

from collections import OrderedDict
from dataclasses import replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.linalg import vector_norm

from headwalk.errors import NotApplicableError
from headwalk.geometry.ov import OVWeights
from headwalk.geometry.precision import at_least_fp32, no_autocast
from headwalk.hooks.checks import tolerance
from headwalk.record import Visibility

_MEMOS: WeakKeyDictionary[nn.Module, OrderedDict[bytes, dict[Any, Any]]] = WeakKeyDictionary()
# Enough for a layer's own weights and one temporary change to them.
_MEMOS_PER_LAYER = 2


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _direction(size: int, device: torch.device, dtype: torch.dtype) -> Float[Tensor, "size"]:
    generator = torch.Generator().manual_seed(size)
    return torch.randn(size, generator=generator, device="cpu", dtype=torch.float32).to(device, dtype)


def _project(tensor: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead"]:
    tensor = at_least_fp32(tensor.detach())
    direction = _direction(tensor.shape[-1], tensor.device, tensor.dtype)
    if tensor.ndim == 3 and tensor.stride(-1) != 1:
        # Linear stores its weight transposed; from this side the product needs no copy.
        return (direction.expand(len(tensor), 1, -1) @ tensor.mT)[:, 0]
    return tensor @ direction


class ValuePath:
    """One call's check of its weights. The `CallBuilder` calls `check_values`, `expect_output`, then `check_output`."""

    def __init__(self, module: nn.Module, weights: OVWeights, visibility: Visibility) -> None:
        with no_autocast(weights.W_O.device):
            self._W_V, self._b_V = _project(weights.W_V), _project(weights.b_V)
            self._W_O, self._b_O = _project(weights.W_O).flatten(), _project(weights.b_O)
        sketch = torch.cat([self._W_V.flatten(), self._b_V, self._W_O, self._b_O[None]])
        fingerprint = sketch.cpu().numpy().tobytes() + str((sketch.device, weights.W_O.dtype)).encode()
        memos = _MEMOS.setdefault(module, OrderedDict())
        memos[fingerprint] = memos.pop(fingerprint, {})
        if len(memos) > _MEMOS_PER_LAYER:
            memos.popitem(last=False)
        self.weights = replace(weights, memo=memos[fingerprint])
        # A quantised layer may compute in a coarser dtype than its input has.
        self._weight_slack = tolerance(weights.W_V, weights.W_O)
        self._real = visibility.real_on(sketch.device)
        self._expected: tuple[Tensor, Tensor, float] | None = None

    def check_values(
        self, x: Float[Tensor, "batch pos d"], v: Float[Tensor, "batch group pos d_head"]
    ) -> None:
        slack = max(tolerance(x, v), self._weight_slack)
        with no_autocast(x.device):
            x, v = x.detach().to(self._W_V.dtype), v.detach().to(self._W_V.dtype).transpose(1, 2)
            error = vector_norm(x @ self._W_V.T + self._b_V - _project(v), dim=-1)
            size = vector_norm(v, dim=(-1, -2)) + self._b_V.norm()
            size = size + vector_norm(x, dim=-1) * self._W_V.norm() / x.shape[-1] ** 0.5
        if ((error > slack * size) & self._real[1][:, -x.shape[1] :]).any():
            raise NotApplicableError(
                "its values are not x W_V + b_V: a hook, a norm or a clamp changes them on the way"
            )

    def expect_output(self, z: Float[Tensor, "batch query head d_head"]) -> None:
        """Call this before anything can change z in place."""
        with no_autocast(z.device):
            flat = z.detach().flatten(2).to(self._W_O.dtype)
            size = vector_norm(flat, dim=-1) * self._W_O.norm() / flat.shape[-1] ** 0.5 + self._b_O.abs()
            self._expected = flat @ self._W_O + self._b_O, size, max(tolerance(z), self._weight_slack)

    def check_output(self, output: Tensor | None) -> None:
        assert self._expected is not None
        expected, size, slack = self._expected
        if output is None or output.shape[:-1] != expected.shape:
            raise NotApplicableError("its output projection was not found")
        with no_autocast(output.device):
            error = (_project(output).to(expected.device) - expected).abs()
            size = size + vector_norm(at_least_fp32(output.detach()), dim=-1).to(expected.device)
        if (~(error <= max(slack, tolerance(output)) * size) & self._real[0]).any():
            raise NotApplicableError(
                "its output is not z W_O + b_O: a gate, a norm or a hook acts between the attention and the "
                "end of the output projection"
            )
