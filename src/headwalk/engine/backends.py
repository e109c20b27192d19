"""Chooses a fused kernel for each reduction, and does not trust one until it has agreed with PyTorch."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from subprocess import SubprocessError

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.cpu import kernel as cpu_kernel
from headwalk.engine.cpu.build import compiler
from headwalk.engine.edges import EdgeMeans
from headwalk.engine.reductions import (
    ColumnSums,
    MessageGain,
    Reduction,
    RowEntropy,
    RowMass,
    Spread,
    WalkProducts,
    nearly_equal,
)
from headwalk.engine.tiles import tiles
from headwalk.errors import InputError, UnsupportedModelError, warn
from headwalk.geometry.messages import MAX_KEPT_GRAM_WIDTH, message_grams
from headwalk.geometry.ov import OVWeights
from headwalk.record import Attention
from headwalk.record.transforms import transforms

_FUSED = (ColumnSums, RowEntropy, RowMass, WalkProducts, MessageGain, Spread, EdgeMeans)
# Whether a kernel agreed with PyTorch, for each way in which it has been used.
_VERDICTS: dict[Hashable, bool] = {}


def fill_by_tiles(attention: Attention, reductions: list[Reduction]) -> None:
    for tile in tiles(attention) if reductions else ():
        for reduction in reductions:
            reduction.add(tile)


def _is_plain(attention: Attention) -> bool:
    edited = (
        attention.masked
        or attention.dropped
        or attention.bias is not None
        or attention.is_given
        or attention.block_scores
    )
    is_band = attention.visibility.irregular_counts is None and attention.visibility.packing is None
    return not edited and is_band and attention.dtype == torch.float32


@dataclass(frozen=True)
class _Kernels:
    name: str
    module: str
    fits: Callable[[Attention], bool]
    reads_kept_walks: bool

    def takes(self, attention: Attention, reduction: Reduction) -> bool:
        if isinstance(reduction, WalkProducts) and (previous := reduction.previous) is not None:
            if previous.device != attention.device or previous.dtype != attention.dtype:
                return False
            return (
                self.reads_kept_walks
                if isinstance(previous, Tensor)
                else _is_plain(previous) and self.fits(previous)
            )
        # Uniform edge weights need the shares of attention that has underflowed.
        return type(reduction) in _FUSED and (not isinstance(reduction, EdgeMeans) or reduction.plan.weighted)

    def fill(self, attention: Attention, reductions: list[Reduction]) -> None:
        while reductions:
            one_of_each = list({type(reduction): reduction for reduction in reductions}.values())
            import_module(self.module).fill(attention, one_of_each)
            reductions = [reduction for reduction in reductions if reduction not in one_of_each]


def _fits_triton(attention: Attention) -> bool:
    q, k = attention.q, attention.k
    return q is not None and k is not None and q.dtype == k.dtype and q.shape[3] <= 256 and q.shape[1] <= 64


_C = _Kernels("c", "headwalk.engine.cpu.kernel", lambda attention: True, reads_kept_walks=True)
_TRITON = _Kernels("triton", "headwalk.engine.cuda.launch", _fits_triton, reads_kept_walks=False)


@cache
def _automatic(device_type: str) -> _Kernels | None:
    if device_type == "cuda":
        return _TRITON if find_spec("triton") else None
    return _C if device_type == "cpu" and compiler() else None


def _way(kernels: _Kernels, attention: Attention, reduction: Reduction) -> Hashable:
    """Everything that selects a different kernel, or a different path through one."""
    visibility, source = attention.visibility, attention.source
    options = (
        attention.softcap,
        attention.sink_logits,
        attention.row_scale,
        visibility.before,
        visibility.after,
    )
    shape = (
        source.shape[1],
        source.shape[3],
        visibility.padded,
        visibility.offset > 0,
        source.shape[2] > 128,
    )
    return (
        kernels.name,
        source.device,
        source.dtype,
        shape,
        tuple(o is None for o in options),
        reduction.variant(),
    )


class Backend:
    """A user's `backend=`, and the record of what then ran."""

    def __init__(self, choice: str = "auto") -> None:
        if choice not in ("auto", "torch", "triton"):
            raise InputError(f"backend is 'auto', 'torch' or 'triton', not {choice!r}.")
        if choice == "triton" and not find_spec("triton"):
            raise UnsupportedModelError("backend='triton' needs Triton: pip install triton.")
        self.choice = choice

    def _kernels(self, attention: Attention) -> _Kernels | None:
        if (
            self.choice == "triton"
            and attention.device.type != "cuda"
            and os.environ.get("TRITON_INTERPRET") != "1"
        ):
            raise UnsupportedModelError(
                f"backend='triton' needs a CUDA device, and this layer is on {attention.device}."
            )
        if transforms():
            return None
        kernels = {"torch": None, "triton": _TRITON}.get(self.choice, _automatic(attention.device.type))
        return kernels if kernels is not None and _is_plain(attention) and kernels.fits(attention) else None

    def message_grams(
        self, values: Float[Tensor, "batch group key d_head"], weights: OVWeights
    ) -> Float[Tensor, "batch key head head"]:
        way = "grams", values.shape[1], weights.W_O.shape
        fits = (
            values.dtype == torch.float32
            and weights.heads * values.shape[3] <= MAX_KEPT_GRAM_WIDTH
            and weights.W_O.is_cpu
        )
        if not (
            self.choice == "auto"
            and _automatic(values.device.type) is _C
            and fits
            and _VERDICTS.get(way, True)
        ):
            return message_grams(values, weights)
        try:
            grams = cpu_kernel.message_grams(values, weights)
        except (OSError, MemoryError, SubprocessError):
            # The sweep that follows meets the same failure, and reports it.
            _VERDICTS[way] = False
            return message_grams(values, weights)
        if way not in _VERDICTS and (expected := message_grams(values, weights)).isfinite().all():
            _VERDICTS[way] = nearly_equal(grams, expected)
            if not _VERDICTS[way]:
                warn("The c kernel for message Grams disagreed with PyTorch. Using the PyTorch path.")
                return expected
        return grams

    def fill(self, attention: Attention, reductions: list[Reduction]) -> set[str]:
        """Returns the names of the paths that gave the results."""
        kernels = self._kernels(attention)
        fused = [r for r in reductions if kernels is not None and kernels.takes(attention, r)]
        if kernels is not None and self.choice == "auto":
            fused = _fill_and_check(kernels, attention, fused)
        elif kernels is not None:
            kernels.fill(attention, fused)
        rest = [reduction for reduction in reductions if reduction not in fused]
        fill_by_tiles(attention, rest)
        return ({"torch"} if rest else set()) | ({kernels.name} if kernels is not None and fused else set())


def _fill_and_check(kernels: _Kernels, attention: Attention, reductions: list[Reduction]) -> list[Reduction]:
    """Returns those that the kernels filled rightly, and leaves the others blank."""
    ways = {reduction: _way(kernels, attention, reduction) for reduction in reductions}
    tried = [reduction for reduction in reductions if _VERDICTS.get(ways[reduction], True)]
    twins = {reduction: reduction.twin() for reduction in tried if ways[reduction] not in _VERDICTS}
    try:
        kernels.fill(attention, tried)
    except Exception as error:
        failed, reason = tried, f"failed ({type(error).__name__}: {str(error).strip()[-200:]})"
    else:
        fill_by_tiles(attention, list(twins.values()))
        # A non-finite activation says nothing about the kernel, and has an error of its own.
        finite = [reduction for reduction, twin in twins.items() if twin.is_finite()]
        _VERDICTS.update({ways[reduction]: True for reduction in finite})
        failed, reason = [r for r in finite if not r.agrees_with(twins[r])], "disagreed with PyTorch"
    for reduction in failed:
        _VERDICTS[ways[reduction]] = False
        reduction.clear()
    if failed:
        names = ", ".join(sorted({type(reduction).__name__ for reduction in failed}))
        warn(
            f"The {kernels.name} kernel for {names} {reason}. Using the PyTorch path, which is right but slower."
        )
    return [reduction for reduction in tried if reduction not in failed]
