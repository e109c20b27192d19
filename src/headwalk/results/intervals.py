"""The interval of a mean over inputs, which stays within the values that its key can take.

It needs only the mean, its standard error and the count, so a merged report or an old file has it too.
"""

import numpy as np

from headwalk.stats.keys import Range

# Values stray this far out of their range by rounding alone.
_ROUNDING = 1e-5
# The standard error of equal values is rounding in float64, and not always 0.
NO_SPREAD = 1e-12


def bounds(
    mean: np.ndarray, stderr: np.ndarray, count: np.ndarray, within: Range, confidence: float
) -> np.ndarray:
    """The low and the high end, along a new last axis. They are NaN where the standard error is.

    A share gets Wilson's interval, another key that cannot be negative gets Student's on the log scale, and the rest
    get Student's.
    """
    # The quantiles of the normal and of Student's t. scipy.stats has them too, but is slow to import.
    from scipy.special import ndtri, stdtrit

    mean, stderr, count = mean[..., None], stderr[..., None], count[..., None]
    sides = np.array([-1, 1])
    tail = (1 + confidence) / 2
    # A long text has millions of means, but few different counts.
    counts, places = np.unique(count, return_inverse=True)
    reach = sides * stdtrit(counts - 1, tail)[places].reshape(count.shape)
    student = mean + reach * stderr
    inside = mean.clip(within.low, within.high)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if within.is_share:
            has_spread = stderr > NO_SPREAD
            # No share varies more than a coin does, whose effective size is count - 1.
            size = np.where(has_spread, np.maximum(inside * (1 - inside) / stderr**2, count - 1), count)
            ends = _wilson(inside, size, np.where(has_spread, reach, sides * ndtri(tail)))
        elif within.low == 0:
            # Only a sampled estimate, which can be negative for one input, has an error larger than its mean.
            has_log = (inside > 0) & (stderr <= inside * (1 + _ROUNDING))
            ends = np.where(has_log, inside * np.exp(reach * stderr / inside), student)
        else:
            ends = student
    ends = np.where(np.isnan(student), np.nan, ends.clip(within.low, within.high))
    # An edit can take a key out of its range, as when it scales a row of attention past 1.
    return np.where(abs(mean - inside) > _ROUNDING, student, ends)


def _wilson(share: np.ndarray, size: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """`reach` is the quantile, which is negative for the low end."""
    pull = reach**2 / size
    ends = (share + pull / 2 + reach * np.sqrt(share * (1 - share) / size + pull / (4 * size))) / (1 + pull)
    # Rounding must not leave a rate of 0 or 1 outside its own interval.
    return np.where(reach < 0, np.minimum(ends, share), np.maximum(ends, share))
