"""What each set of fused kernels can do. Anything that is not listed here goes to PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch

from headwalk.engine.edge_bits import fits_in_bits
from headwalk.engine.edge_means import EdgeMeans
from headwalk.engine.reductions import (
    ColumnSums,
    MessageGain,
    Reduction,
    RowEntropy,
    RowMass,
    Spread,
    WalkProducts,
)
from headwalk.record import Attention


@dataclass(frozen=True)
class Support:
    """`Backend` asks this before it hands a reduction to the `fill` of `module`."""

    name: str
    module: str
    # The `Attention.features` that the kernels read, and each exact class of reduction with its `features()`.
    features: set[str]
    reductions: dict[type[Reduction], set[str]]
    fits: Callable[[Attention], bool] = lambda attention: True

    def covers(self, attention: Attention) -> bool:
        return (
            attention.features <= self.features and attention.dtype == torch.float32 and self.fits(attention)
        )

    def takes(self, attention: Attention, reduction: Reduction) -> bool:
        known = self.reductions.get(type(reduction))
        others = reduction.other_layers()
        are_covered = all(other.device == attention.device and self.covers(other) for other in others)
        return known is not None and reduction.features() <= known and are_covered

    def fill(self, attention: Attention, reductions: list[Reduction]) -> None:
        while reductions:
            one_of_each = list({type(reduction): reduction for reduction in reductions}.values())
            import_module(self.module).fill(attention, one_of_each)
            reductions = [reduction for reduction in reductions if reduction not in one_of_each]


def _fits_triton(attention: Attention) -> bool:
    q, k = attention.q, attention.k
    if q is None or k is None or q.dtype != k.dtype:
        return False
    return q.shape[3] <= 256 and q.shape[1] <= 128 and fits_in_bits(attention)


_RECORD = {"q", "k", "scale", "softcap", "sink_logits", "row_scale", "masked", "dropped"}
_VISIBILITY = {"before", "after", "own_keys"}
_SUMS: dict[type[Reduction], set[str]] = {
    **{kind: set() for kind in (RowEntropy, RowMass, MessageGain, Spread)},
    ColumnSums: {"several sets"},
    WalkProducts: {"kept walk", "recomputed walk"},
    # Not "uniform", which needs the shares of attention that has underflowed.
    EdgeMeans: {"exact rows", "draws"},
}
_SCALED_SUMS: dict[type[Reduction], set[str]] = {
    **_SUMS,
    MessageGain: {"scalar gate"},
    EdgeMeans: _SUMS[EdgeMeans] | {"scalar gate", "value scale"},
}
C_KERNELS = Support("c", "headwalk.engine.cpu.kernel", _RECORD | _VISIBILITY, _SCALED_SUMS, fits_in_bits)
TRITON_KERNELS = Support(
    "triton", "headwalk.engine.triton.launch", _RECORD | _VISIBILITY, _SUMS, _fits_triton
)
