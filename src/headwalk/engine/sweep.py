"""One pass over a call's attention that feeds every statistic.

Statistics add the reductions that they need to a `Sweep`, which then hands them all to the `Backend`. That gives each
one to a fused kernel if there is one for it, and to PyTorch's tiles otherwise. Unless the user asked for it by name, a
kernel is not trusted until it has agreed with PyTorch once in each way that it is used. The tiles' own functions are
compiled where that repays, as `compiling.py` describes.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from jaxtyping import Float
from packaging.version import Version
from torch import Tensor

from headwalk.engine.compiling import fusing
from headwalk.engine.fused import TRITON_KERNELS, Support, compare, fill_by_tiles, spread_over
from headwalk.engine.reductions import R, Reduction, nearly_equal
from headwalk.errors import InputError, UnsupportedModelError, warn
from headwalk.record import Attention, upload
from headwalk.record.autograd import transforms
from headwalk.transport.ov import OVWeights, message_grams
from headwalk.transport.precision import exact_products

# Whether a kernel agreed with PyTorch, for each way in which it has been used.
_VERDICTS: dict[Hashable, bool] = {}
_DISAGREED = "disagreed with PyTorch"
# The kernels' tiles take 99 KiB of shared memory and use TF32, which both came with Ampere.
_OLDEST_CARD = (8, 0)
_OLDEST_TRITON = "3.6"


def _why_no_triton(device: torch.device) -> str | None:
    """What the Triton kernels need, and do not have on this device."""
    if not find_spec("triton"):
        return "Triton: pip install triton"
    if Version(found := import_module("triton").__version__) < Version(_OLDEST_TRITON):
        return f"Triton {_OLDEST_TRITON} or later, and this is Triton {found}"
    if device.type != "cuda":
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        return None if is_interpreted else f"a CUDA device, and this layer is on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_CARD:
        return f"an NVIDIA card of compute capability 8.0 or later, and this is {torch.cuda.get_device_name(device)}"
    return None


@cache
def _automatic(device: torch.device) -> Support | None:
    return TRITON_KERNELS if device.type == "cuda" and not _why_no_triton(device) else None


def _way(kernels: Support, attention: Attention, reduction: Reduction) -> Hashable:
    """Everything that selects a different kernel, or a different path through one."""
    visibility = attention.visibility
    _, heads, rows, size = attention.source.shape
    shape = heads, size, visibility.padded, attention.shape[3] > rows, rows > 128
    work = attention.features, type(reduction), frozenset(reduction.features()), reduction.outputs
    return kernels.name, attention.device, attention.source.dtype, shape, work


def is_out_of_memory(error: Exception) -> bool:
    # CUDA's driver, torch's CPU allocator and a failed mmap raise a plain RuntimeError.
    is_worded_so = any(words in str(error) for words in ("out of memory", "allocate memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_worded_so


def _failed(error: Exception) -> str:
    return f"failed ({type(error).__name__}: {str(error).strip()[-200:]})"


def _warn(kernels: Support, names: str, reason: str) -> None:
    warn(
        f"The {kernels.name} kernel for {names} {reason}. Using the PyTorch path, which is right but slower."
    )


class Backend:
    """A user's `backend=`, and the record of what then ran."""

    def __init__(self, choice: str = "auto", layers: int = 1) -> None:
        if choice not in ("auto", "torch", "compiled", "triton"):
            raise InputError(f"backend is 'auto', 'torch', 'compiled' or 'triton', not {choice!r}.")
        self.choice = choice
        # The work that is known to lie ahead: each call's layers, and the inputs that a run has yet to finish.
        self.layers = layers
        self.inputs_ahead = 0

    def _kernels(self, device: torch.device) -> Support | None:
        if self.choice == "triton" and (lacking := _why_no_triton(device)):
            raise UnsupportedModelError(f"backend='triton' needs {lacking}.")
        if self.choice in ("torch", "compiled") or transforms():
            return None
        return TRITON_KERNELS if self.choice == "triton" else _automatic(device)

    def message_grams(
        self,
        values: Float[Tensor, "batch group key d_head"],
        bias: Float[Tensor, "group d_head"] | None,
        weights: OVWeights,
    ) -> Float[Tensor, "batch key head head"]:
        """Of the messages (values - bias) W_O. The values are in the model's own dtype."""
        kernels = self._kernels(values.device)
        W_O = weights.W_O
        fits = (
            W_O.device == values.device and torch.float64 not in (values.dtype, W_O.dtype) and values.numel()
        )
        if kernels is not None and fits:
            run = _fused_grams if self.choice == "triton" else _checked_grams
            if (grams := run(kernels, values, bias, weights)) is not None:
                return grams
        return message_grams(values, weights, bias)

    def fill(self, attention: Attention, reductions: list[Reduction]) -> set[str]:
        """Returns the names of the paths that gave the results."""
        kernels = self._kernels(attention.device)
        fused = []
        if kernels is not None and kernels.covers(attention):
            fused = [reduction for reduction in reductions if kernels.takes(attention, reduction)]
            if self.choice == "auto":
                fused = _fill_and_check(kernels, attention, fused)
            else:
                kernels.fill(attention, fused)
        rest = [reduction for reduction in reductions if reduction not in fused]
        names = {self._fill_by_tiles(attention, rest)} if rest else set()
        if kernels is not None and fused:
            names.add(kernels.name)
        return names

    def _fill_by_tiles(self, attention: Attention, reductions: list[Reduction]) -> str:
        if self.choice not in ("auto", "compiled"):
            fill_by_tiles(attention, reductions)
            return "torch"
        calls_ahead = max(1, self.inputs_ahead / attention.shape[0])
        with fusing(self.choice == "compiled", self.layers * calls_ahead - 1) as outcome:
            fill_by_tiles(attention, reductions)
        if outcome.is_forced and outcome.failure is not None:
            warn(f"Compiling {_failed(outcome.failure)}. Using plain PyTorch, which is right but slower.")
        return "compiled" if outcome.has_fused else "torch"


def _fused_grams(
    kernels: Support,
    values: Float[Tensor, "batch group key d_head"],
    bias: Float[Tensor, "group d_head"] | None,
    weights: OVWeights,
) -> Float[Tensor, "batch key head head"]:
    return import_module(kernels.module).message_grams(values, bias, weights)


def _checked_grams(
    kernels: Support,
    values: Float[Tensor, "batch group key d_head"],
    bias: Float[Tensor, "group d_head"] | None,
    weights: OVWeights,
) -> Float[Tensor, "batch key head head"] | None:
    """None where PyTorch must do the work."""
    W_O = weights.W_O
    layout = values.dtype, values.shape[1], bias is None, W_O.dtype, W_O.shape, W_O.stride()
    way = kernels.name, values.device, "grams", layout
    if not _VERDICTS.get(way, True):
        return None
    try:
        grams = _fused_grams(kernels, values, bias, weights)
        reason = _DISAGREED
        if way not in _VERDICTS:
            every = torch.ones(1, values.shape[2], dtype=torch.bool, device="cpu")
            keys = upload(spread_over(every)[0].nonzero()[:, 0], values.device)
            with exact_products(values.device.type):
                expected = message_grams(values[:, :, keys], weights, bias)
            if expected.isfinite().all():
                _VERDICTS[way] = nearly_equal(grams[:, keys], expected)
        if _VERDICTS.get(way, True):
            return grams
    except Exception as error:
        if is_out_of_memory(error):
            return None
        _VERDICTS[way] = False
        reason = _failed(error)
    _warn(kernels, "message Grams", reason)
    return None


def _fill_and_check(kernels: Support, attention: Attention, reductions: list[Reduction]) -> list[Reduction]:
    """Returns those that the kernels filled rightly, and leaves the others blank."""
    ways = {reduction: _way(kernels, attention, reduction) for reduction in reductions}
    tried = [reduction for reduction in reductions if _VERDICTS.get(ways[reduction], True)]
    faults = _faults(kernels, attention, {reduction: ways[reduction] for reduction in tried})
    banned = defaultdict(set)
    for reduction, reason in faults.items():
        _blank(reduction)
        if reason is not None:
            _VERDICTS[ways[reduction]] = False
            banned[reason].add(type(reduction).__name__)
    for reason, names in banned.items():
        _warn(kernels, ", ".join(sorted(names)), reason)
    return [reduction for reduction in tried if reduction not in faults]


def _faults(
    kernels: Support, attention: Attention, ways: dict[Reduction, Hashable]
) -> dict[Reduction, str | None]:
    """Runs the kernels. Returns the reductions that they did not fill rightly, and why: None for lack of memory."""
    together = frozenset(ways.values())
    if len(ways) == 1 or together not in _VERDICTS:
        try:
            kernels.fill(attention, list(ways))
            unknown = [reduction for reduction, way in ways.items() if way not in _VERDICTS]
            verdicts = {}
            if unknown:
                with exact_products(attention.device.type):
                    verdicts = compare(kernels, attention, unknown)
        except Exception as error:
            reason = None if is_out_of_memory(error) else _failed(error)
        else:
            _VERDICTS.update({ways[reduction]: agrees for reduction, agrees in verdicts.items()})
            return {reduction: _DISAGREED for reduction, agrees in verdicts.items() if not agrees}
        if reason is None or len(ways) == 1:
            return dict.fromkeys(ways, reason)
        # An error does not say whose it is, and the fault may lie only in the combination.
        _VERDICTS[together] = False
    faults: dict[Reduction, str | None] = {}
    for reduction, way in ways.items():
        _blank(reduction)
        faults |= _faults(kernels, attention, {reduction: way})
    return faults


def _blank(reduction: Reduction) -> None:
    for name in reduction.outputs:
        getattr(reduction, name).zero_()


class Sweep:
    """Collects the reductions that statistics ask for, then runs them together."""

    def __init__(self, attention: Attention, backend: Backend | None = None) -> None:
        self.attention = attention
        self.backend = backend or Backend()
        self._reductions: dict[Any, Any] = {}
        self._others: list[Sweep] = []

    def beside(self, attention: Attention) -> "Sweep":
        """A sweep over some of the same call's rows, which runs when this one does."""
        self._others.append(Sweep(attention, self.backend))
        return self._others[-1]

    def add(self, reduction: R) -> R:
        self._reductions[reduction] = reduction
        return reduction

    def shared(self, kind: Callable[[Attention], R]) -> R:
        """The sweep's one reduction of this kind, however many ask for it."""
        if kind not in self._reductions:
            self._reductions[kind] = kind(self.attention)
        return self._reductions[kind]

    def run(self) -> set[str]:
        """Returns the names of the backends that ran."""
        names = set()
        if self._reductions:
            names = self.backend.fill(self.attention, list(self._reductions.values()))
        for other in self._others:
            names |= other.run()
        return names
