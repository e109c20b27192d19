"""Counter-based random numbers: a draw depends on its labels alone, never on the batch it is in."""

import numpy as np
from jaxtyping import Float32, UInt8, UInt64


def mix(*labels: np.ndarray | int) -> UInt64[np.ndarray, "..."]:
    """Hash integer labels, broadcast together, with SplitMix64's finaliser."""
    state = np.zeros(1, dtype=np.uint64)
    for label in labels:
        word = np.uint64(label % 2**64) if isinstance(label, int) else label.astype(np.uint64)
        state = state + word + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def uniform(*labels: np.ndarray | int) -> Float32[np.ndarray, "..."]:
    """Numbers strictly between 0 and 1, one for each combination of labels."""
    return ((mix(*labels) >> np.uint64(41)).astype(np.float32) + 0.5) * np.float32(2.0**-23)


def bits(seeds: UInt64[np.ndarray, "n"], count: int) -> UInt8[np.ndarray, "n count"]:
    words = mix(seeds[:, None], np.arange(-(-count // 64)))
    return np.unpackbits(words.view(np.uint8), axis=1, count=count)
