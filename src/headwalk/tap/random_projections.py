"""A layer's value and output weights, projected on one fixed random direction.

The projections check v and the output in one pass over each tensor. They double as a fingerprint, which sees an edit
through `.data` that no version counter does, and so finds the results that were derived from these very weights.
Reading it waits for the device, so all the layers' are read together before the first of them runs.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.tap.verdicts import read_together
from headwalk.transport.ov import OVWeights
from headwalk.transport.precision import at_least_fp32, no_autocast

# Enough for a layer's own weights and one temporary change to them.
_MEMOS_PER_LAYER = 2
# A copy of a weight with this many entries stays in a CPU's cache.
_SMALL_WEIGHT = 2**21


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _direction(size: int, device: torch.device, dtype: torch.dtype) -> Float[Tensor, "size"]:
    generator = torch.Generator().manual_seed(size)
    return torch.randn(size, generator=generator, device="cpu", dtype=torch.float32).to(device, dtype)


def project(tensor: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead"]:
    tensor = at_least_fp32(tensor)
    direction = _direction(tensor.shape[-1], tensor.device, tensor.dtype)
    if tensor.ndim == 3 and tensor.stride(-1) != 1:
        # Linear stores its weight transposed; from this side the product needs no copy.
        return (direction.expand(len(tensor), 1, -1) @ tensor.mT)[:, 0]
    return tensor @ direction


def _project_weight(weight: Float[Tensor, "head left right"]) -> Float[Tensor, "head left"]:
    if weight.is_cpu and weight.numel() <= _SMALL_WEIGHT:
        # It reads any layout in order, and is twice as fast as a matrix product with one column.
        weight = at_least_fp32(weight)
        return torch.linalg.vecdot(weight, _direction(weight.shape[2], weight.device, weight.dtype))
    step = len(weight) if weight.element_size() >= 4 else max(1, 2**24 // weight[0].numel())
    return project(weight) if step >= len(weight) else torch.cat([project(p) for p in weight.split(step)])


class _View(NamedTuple):
    """How to find a weight again in the parameter that it is part of, without keeping that alive."""

    parameter: ref
    layout: tuple
    geometry: tuple

    @classmethod
    def of(cls, weight: Tensor) -> "_View | None":
        base = weight if weight._base is None else weight._base
        if not isinstance(base, nn.Parameter) or base.is_inference():
            return None
        geometry = weight.shape, weight.stride(), weight.storage_offset() - base.storage_offset()
        return cls(ref(base), (base.shape, base.stride()), geometry)

    def mark(self) -> Hashable:
        """Equal until the parameter is replaced or written to, unless that is through `.data`."""
        base = self.parameter()
        return None if base is None else (id(base), base._version, base.data_ptr(), base.dtype, self.geometry)

    def tensor(self) -> Tensor | None:
        base = self.parameter()
        shape, stride, offset = self.geometry
        if base is not None and not base.is_meta and (base.shape, base.stride()) == self.layout:
            # A sharded parameter has no storage between calls.
            with suppress(RuntimeError):
                return base.detach().as_strided(shape, stride, base.storage_offset() + offset)
        return None


# By attention module: where its W_V and W_O last came from, and its memos by fingerprint, oldest first.
_VIEWS: WeakKeyDictionary[nn.Module, tuple[_View, ...]] = WeakKeyDictionary()
_MEMOS: WeakKeyDictionary[nn.Module, dict[Hashable, dict[Any, Any]]] = WeakKeyDictionary()


class ProjectedWeights(NamedTuple):
    W_V: Float[Tensor, "group d_in"]
    W_O: Float[Tensor, "head_by_d_head"]
    # For `OVWeights.memo`. Weights with the same projections share one.
    memo: dict[Any, Any]
    # Of the parameters that it was taken from. None if it was taken from the very weights of the call.
    marks: Hashable


class Unprojected(NamedTuple):
    module: nn.Module
    W_V: Float[Tensor, "group d_in d_head"]
    W_O: Float[Tensor, "head d_head d_out"]
    marks: Hashable


# By attention module.
Projected = dict[nn.Module, ProjectedWeights]


def weight_marks(module: nn.Module) -> Hashable:
    """Of the parameters that this layer's weights last came from."""
    return tuple(view.mark() for view in _VIEWS.get(module, ()))


@torch.no_grad()
def project_weights(layers: Iterable[Unprojected]) -> Projected:
    """It waits for the device once, and holds only one layer's weights at a time."""
    taken = []
    for module, W_V, W_O, marks in layers:
        with no_autocast(W_O.device):
            kind = W_O.device, W_O.dtype, W_V.shape, W_O.shape
            taken.append((module, _project_weight(W_V), _project_weight(W_O).flatten(), marks, kind))
    copies = iter(read_together([part for _, *parts, _, _ in taken for part in parts]))
    projected = {}
    for module, W_V, W_O, marks, kind in taken:
        values, outputs = next(copies).numpy(), next(copies).numpy()
        fingerprint = values.tobytes(), outputs.tobytes(), kind
        memos = _MEMOS.setdefault(module, {})
        memos[fingerprint] = memo = memos.pop(fingerprint, {})
        if len(memos) > _MEMOS_PER_LAYER:
            del memos[next(iter(memos))]
        projected[module] = ProjectedWeights(W_V, W_O, memo, marks)
    return projected


def project_ahead(modules: Iterable[nn.Module], projected: Projected) -> None:
    """Bring `projected` up to date for the layers whose weights have been seen to be plain parameters."""
    stale = []
    for module in modules:
        marks = weight_marks(module)
        if marks and (module not in projected or projected[module].marks != marks):
            W_V, W_O = (view.tensor() for view in _VIEWS[module])
            if W_V is not None and W_O is not None:
                stale.append(Unprojected(module, W_V, W_O, marks))
    projected.update(project_weights(stale))


def projection_of(module: nn.Module, weights: OVWeights, projected: Projected) -> ProjectedWeights:
    """It waits for the device only on a layer's first call, or if the weights are computed afresh for each."""
    known = projected.get(module)
    if known is not None and known.marks is None:
        return known
    W_V = _View.of(weights.W_V)
    W_O = _View.of(weights.W_O)
    _VIEWS[module] = () if W_V is None or W_O is None else (W_V, W_O)
    marks = weight_marks(module)
    if known is None or not marks or known.marks != marks:
        projected.update(project_weights([Unprojected(module, weights.W_V, weights.W_O, marks)]))
    return projected[module]
