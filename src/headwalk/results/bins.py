"""Groups inputs by their number of tokens or nodes."""

from collections.abc import Iterable

import numpy as np

from headwalk.errors import InputError


def size_bins(sizes: np.ndarray, bins: int | Iterable[int]) -> tuple[list[str], list[np.ndarray]]:
    """Each bin's range of sizes, and its inputs' places. Empty bins are left out."""
    if isinstance(bins, int):
        if bins < 1:
            raise InputError(f"bins must be at least 1, not {bins}.")
        bins = np.sort(sizes)[np.arange(1, bins) * len(sizes) // bins].tolist()
    which = np.searchsorted(np.unique(list(bins)), sizes, side="right")
    members = [np.flatnonzero(which == number) for number in np.unique(which)]
    return ["-".join(map(str, dict.fromkeys((sizes[m].min(), sizes[m].max())))) for m in members], members
