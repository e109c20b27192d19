"""Running means and variances over inputs, in float64, that merge in any order."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

# A value under `key + SAMPLING_VARIANCE` is the variance that sampling adds to `key`.
SAMPLING_VARIANCE = "_sampling_variance"


@dataclass(frozen=True, eq=False)
class Tally:
    """Elementwise. A NaN is no observation, so each element has its own count.

    Where a method's `maxima` is true, `mean` holds the largest value instead, and there is no error.
    """

    count: Float[Tensor, "*shape"]
    mean: Float[Tensor, "*shape"]
    squared_deviations: Float[Tensor, "*shape"]

    @classmethod
    def of(cls, values: Float[Tensor, "inputs *shape"], maxima: Bool[Tensor, "..."] | None = None) -> "Tally":
        count = (~values.isnan()).sum(0).to(values.dtype)
        mean = values.nansum(0) / count.clamp(min=1)
        tally = cls(count, mean, (values - mean).square().nansum(0))
        return tally if maxima is None else tally._holding(values.nan_to_num(-torch.inf).amax(0), maxima)

    def _holding(self, highest: Tensor, maxima: Tensor) -> "Tally":
        mean = torch.where(maxima & (self.count > 0), highest, self.mean)
        return Tally(self.count, mean, self.squared_deviations.masked_fill(maxima, torch.nan))

    @classmethod
    def from_summary(cls, count: Tensor, mean: Tensor, stderr: Tensor) -> "Tally":
        return cls(count.double(), mean.nan_to_num(), stderr.nan_to_num().square() * count * (count - 1))

    def plus(self, other: "Tally", maxima: Bool[Tensor, "..."] | None) -> "Tally":
        count = self.count + other.count
        share = other.count / count.clamp(min=1)
        gap = other.mean - self.mean
        deviations = self.squared_deviations + other.squared_deviations + gap.square() * self.count * share
        tally = Tally(count, self.mean + gap * share, deviations)
        if maxima is None:
            return tally
        highest = torch.maximum(*(part.mean.where(part.count > 0, -torch.inf) for part in (self, other)))
        return tally._holding(highest, maxima)

    def as_one(self) -> "Tally":
        """Its mean as a single observation."""
        return Tally(self.count.clamp(max=1), self.mean, self.squared_deviations * 0)

    def summary(self) -> tuple[Tensor, Tensor, Tensor]:
        """Count, mean and standard error. The mean needs one input and the error two; else they are NaN."""
        stderr = (self.squared_deviations / (self.count * (self.count - 1))).sqrt()
        return (
            self.count,
            torch.where(self.count > 0, self.mean, torch.nan),
            torch.where(self.count > 1, stderr, torch.nan),
        )

    @classmethod
    def joined(cls, tallies: Iterable["Tally"]) -> "Tally":
        """One-dimensional tallies, end to end. `split` parts them again."""
        parts = zip(*((tally.count, tally.mean, tally.squared_deviations) for tally in tallies), strict=True)
        return cls(*map(torch.cat, parts))

    def split(self, sizes: list[int]) -> list["Tally"]:
        return list(
            map(Tally, *(part.split(sizes) for part in (self.count, self.mean, self.squared_deviations)))
        )
