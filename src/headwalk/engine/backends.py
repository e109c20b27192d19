"""Chooses a fused kernel for each reduction, and does not trust one until it has agreed with PyTorch."""

import os
from collections.abc import Hashable
from functools import cache
from importlib.util import find_spec
from subprocess import SubprocessError

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.cpu import kernel as cpu_kernel
from headwalk.engine.cpu.build import compiler
from headwalk.engine.reductions import Reduction, nearly_equal
from headwalk.engine.support import C_KERNELS, TRITON_KERNELS, Support
from headwalk.engine.tiles import tiles
from headwalk.errors import InputError, UnsupportedModelError, warn
from headwalk.geometry.messages import MAX_KEPT_GRAM_WIDTH, message_grams
from headwalk.geometry.ov import OVWeights
from headwalk.geometry.precision import at_least_fp32
from headwalk.record import Attention
from headwalk.record.transforms import transforms

# Whether a kernel agreed with PyTorch, for each way in which it has been used.
_VERDICTS: dict[Hashable, bool] = {}


def fill_by_tiles(attention: Attention, reductions: list[Reduction]) -> None:
    for tile in tiles(attention) if reductions else ():
        for reduction in reductions:
            reduction.add(tile)


@cache
def _automatic(device_type: str) -> Support | None:
    if device_type == "cuda":
        return TRITON_KERNELS if find_spec("triton") else None
    return C_KERNELS if device_type == "cpu" and compiler() else None


def _way(kernels: Support, attention: Attention, reduction: Reduction) -> Hashable:
    """Everything that selects a different kernel, or a different path through one."""
    visibility, (_, heads, rows, size) = attention.visibility, attention.source.shape
    shape = heads, size, visibility.padded, attention.shape[3] > rows, rows > 128
    work = attention.features, type(reduction), frozenset(reduction.features())
    return kernels.name, attention.device, attention.source.dtype, shape, work


class Backend:
    """A user's `backend=`, and the record of what then ran."""

    def __init__(self, choice: str = "auto") -> None:
        if choice not in ("auto", "torch", "triton"):
            raise InputError(f"backend is 'auto', 'torch' or 'triton', not {choice!r}.")
        if choice == "triton" and not find_spec("triton"):
            raise UnsupportedModelError("backend='triton' needs Triton: pip install triton.")
        self.choice = choice

    def _kernels(self, attention: Attention) -> Support | None:
        can_run_triton = attention.device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
        if self.choice == "triton" and not can_run_triton:
            raise UnsupportedModelError(
                f"backend='triton' needs a CUDA device, and this layer is on {attention.device}."
            )
        if transforms():
            return None
        kernels = {"torch": None, "triton": TRITON_KERNELS}.get(
            self.choice, _automatic(attention.device.type)
        )
        return kernels if kernels is not None and kernels.covers(attention) else None

    def message_grams(
        self,
        values: Float[Tensor, "batch group key d_head"],
        bias: Float[Tensor, "group d_head"] | None,
        weights: OVWeights,
    ) -> Float[Tensor, "batch key head head"]:
        """Of the messages (values - bias) W_O. The values are in the model's own dtype."""
        values = at_least_fp32(values) if bias is None else at_least_fp32(values) - bias[:, None]
        way = "grams", values.shape[1], weights.W_O.shape
        fits = values.dtype == torch.float32 and weights.heads * values.shape[3] <= MAX_KEPT_GRAM_WIDTH
        uses_c = self.choice == "auto" and weights.W_O.is_cpu and _automatic(values.device.type) is C_KERNELS
        if not (fits and uses_c and _VERDICTS.get(way, True)):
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


def _fill_and_check(kernels: Support, attention: Attention, reductions: list[Reduction]) -> list[Reduction]:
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
