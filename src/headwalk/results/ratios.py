"""A ratio of two means over the same inputs, such as the share of a gap that a patch restores.

No input has a ratio of its own, since its denominator may be zero. So the error comes from each input's first-order
part in the ratio of the means, which allows for how the two means move together.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
import xarray as xr

from headwalk.results.arrays import COUNT, STDERR
from headwalk.transport.tally import Tally


@dataclass(frozen=True, eq=False)
class Ratio:
    dims: tuple[Hashable, ...]
    count: torch.Tensor
    mean: torch.Tensor
    stderr: torch.Tensor
    # Whether some denominator is zero to within rounding, so that its ratio is NaN.
    is_undefined: bool
    # Whether some denominator may be zero, so that its ratio has no bounded interval.
    is_unbounded: bool

    def arrays(self, key: str) -> dict[str, Any]:
        """As `xarray.Dataset` takes them."""
        parts = {key: self.mean, key + STDERR: self.stderr, key + COUNT: self.count.long()}
        return {name: (self.dims, part.numpy()) for name, part in parts.items()}


def ratio_of_means(tops: xr.DataArray, bottoms: xr.DataArray, rounding: float) -> Ratio:
    """Both have `input` first, and `bottoms` may lack the other dimensions. `rounding` is that of its mean."""
    top = torch.tensor(tops.values, device="cpu")
    bottom = torch.tensor(bottoms.broadcast_like(tops).values, device="cpu")
    # After an interruption some inputs may be missing, and both means must be over the same ones.
    is_missing = top.isnan() | bottom.isnan()
    top, bottom = top.masked_fill(is_missing, torch.nan), bottom.masked_fill(is_missing, torch.nan)
    _, divisor, divisor_error = Tally.of(bottom).summary()
    is_undefined = divisor.abs() <= rounding
    divisor[is_undefined] = torch.nan
    ratio = top.nanmean(0) / divisor
    count, mean, stderr = Tally.of((top - ratio * bottom) / divisor + ratio).summary()
    is_unbounded = divisor.abs() < 2 * divisor_error
    stderr[is_unbounded] = torch.nan
    return Ratio(tops.dims[1:], count, mean, stderr, bool(is_undefined.any()), bool(is_unbounded.any()))
