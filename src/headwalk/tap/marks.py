"""Tells which token a cached key is, from its content alone.

A key's **mark** is a few of the numbers in its k and its v, copied when its token ran. Copying, cropping, reordering
and evicting all leave those numbers as they were, to the last bit. So nothing has to listen to what is done to a cache:
its keys are looked up among the marks afterwards. Some libraries rotate the kept keys again, and then only v serves.

`marks_of` stays on the device. The other functions wait for it, and are needed only once a cache has been changed.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor

from headwalk.record.hashing import mix

# Of each vector. In bf16 they are 64 bits.
_FEATURES = 4

Marks = Float[Tensor, "batch group _key _feature"]
Hashes = UInt64[np.ndarray, "batch group _key"]


class Cached(NamedTuple):
    """One layer's keys and values, as its cache holds them."""

    k: Float[Tensor, "batch _a _b _d_key"] | None
    v: Float[Tensor, "batch _c _d _d_head"]
    # Whether they are `[batch, key, group, d]`, where a record has `[batch, group, key, d]`.
    tokens_first: bool = False

    def by_head(self) -> "Cached":
        if not self.tokens_first:
            return self
        return Cached(None if self.k is None else self.k.transpose(1, 2), self.v.transpose(1, 2))

    def only(self, keys: slice) -> "Cached":
        return Cached(None if self.k is None else self.k[:, :, keys], self.v[:, :, keys])


class Miss(Enum):
    # Some key is none of the marks.
    UNSEEN = 1
    # Some key is several of them.
    AMBIGUOUS = 2


def _few(part: Tensor, keys: slice, count: int) -> Tensor:
    """Spread over the vector, since a rotary embedding may turn only a part of it."""
    step = part.shape[3] // count
    return (part.detach() if part.requires_grad else part)[:, :, keys, : count * step : step]


def marks_of(cached: Cached, keys: slice = slice(None)) -> Marks:
    k, v = cached.k, cached.v
    if k is None or k.shape[:3] != v.shape[:3]:
        k = v
    count = min(_FEATURES, k.shape[3], v.shape[3])
    return torch.cat([_few(k, keys, count), _few(v, keys, count)], -1)


def of_values(marks: Marks) -> Marks:
    return marks[..., marks.shape[3] // 2 :]


def are_comparable(known: Tensor, found: Tensor) -> bool:
    return known.shape[1] == found.shape[1] and known.shape[3] == found.shape[3] and found.shape[2] > 0


def _hashes(marks: Tensor, dtype: torch.dtype) -> UInt64[np.ndarray, "rows group _key"]:
    """Each group has hashes of its own. Under autocast a cache is finer than what its layer was seen to read."""
    bits = marks.to(dtype).cpu().float().contiguous().view(torch.int32).numpy()
    return mix(np.arange(marks.shape[1])[:, None], *np.moveaxis(bits, -1, 0))


def _both(known: Tensor, found: Tensor, by_values: bool) -> tuple[np.ndarray, np.ndarray]:
    if by_values:
        known, found = of_values(known), of_values(found)
    return _hashes(known, known.dtype), _hashes(found, known.dtype)


def rows_holding(known: Tensor, found: Marks, by_values: bool) -> Int[Tensor, "batch"] | None:
    """For each row of `found`, a row of `known` that has all of its keys. Of equal rows, the one in its own place."""
    theirs, own = _both(known, found, by_values)
    rows = []
    for place, keys in enumerate(own):
        likely = np.flatnonzero((theirs[:, 0] == keys[0, -1]).any(-1))
        nearest_first = likely[np.argsort(abs(likely - place * len(theirs) // len(own)), kind="stable")]
        row = next((row for row in nearest_first if np.isin(keys, theirs[row]).all()), None)
        if row is None:
            return None
        rows.append(int(row))
    return torch.tensor(rows, device="cpu")


def places_of(
    known: Marks, found: Marks, real: Bool[Tensor, "batch known"]
) -> Int[Tensor, "batch group key"] | Miss:
    """Which of its row's `known` marks each key is. Padding may stand for any other padding."""
    places = _paired(*_both(known, found, by_values=False), real.numpy(), is_order_kept=True)
    if places is Miss.UNSEEN:
        places = _paired(*_both(known, found, by_values=True), real.numpy(), is_order_kept=False)
    return places if isinstance(places, Miss) else torch.from_numpy(places)


def _paired(known: Hashes, found: Hashes, real: np.ndarray, is_order_kept: bool) -> np.ndarray | Miss:
    """Equal marks are paired in order, if the cache has all of them. That is a guess unless `is_order_kept`."""
    rows = np.arange(len(known))[:, None, None]
    theirs, own = mix(rows, known).ravel(), mix(rows, found).ravel()
    their_order, own_order = np.argsort(theirs, kind="stable"), np.argsort(own, kind="stable")
    theirs, own = theirs[their_order], own[own_order]
    start, stop = np.searchsorted(theirs, own, "left"), np.searchsorted(theirs, own, "right")
    own_start, own_stop = np.searchsorted(own, own, "left"), np.searchsorted(own, own, "right")
    if (own_stop - own_start > stop - start).any():
        return Miss.UNSEEN
    places = np.empty(found.shape, np.int64)
    places.flat[own_order] = their_order[start + np.arange(len(own)) - own_start] % known.shape[2]

    reals_before = np.pad(np.broadcast_to(real[:, None], known.shape).ravel()[their_order].cumsum(), (1, 0))
    has_twins = (stop - start > 1) & (reals_before[stop] > reals_before[start])
    lacks_a_twin = (has_twins & (own_stop - own_start < stop - start)).any()
    is_shuffled = has_twins.any() and not is_order_kept and (np.diff(places) < 0).any()
    return Miss.AMBIGUOUS if lacks_a_twin or is_shuffled else places


def has_newest(known: Tensor, found: Marks) -> bool:
    """Whether the last key's k or its v is a known one in every row."""
    width = known.shape[3] // 2
    halves = zip(known.split(width, 3), found[:, :, -1:].split(width, 3), strict=True)
    return any(
        np.isin(_hashes(own, known.dtype), _hashes(theirs, known.dtype)).all() for theirs, own in halves
    )


def has_gaps(known: Tensor, positions: Int[Tensor, "rows known"], found: Marks, first: int) -> bool:
    """Whether some value is of a known token that had more tokens before it than it has now, from slot `first` on."""
    theirs, own = _both(known, found, by_values=True)
    known_positions = np.broadcast_to(positions.numpy()[:, None], theirs.shape).ravel()
    order = np.lexsort((known_positions, theirs.ravel()))
    earliest = order[np.searchsorted(theirs.ravel()[order], own).clip(max=len(order) - 1)]
    is_early = known_positions[earliest] > first + np.arange(own.shape[2])
    return bool((is_early & (theirs.ravel()[earliest] == own)).any())


def have_moved(known: Marks, expected: Marks, found: Marks) -> bool:
    """Whether some value that is not the one `expected` there is another known one. If not, it has been edited."""
    theirs, own = _both(known, found, by_values=True)
    return bool(np.isin(own[own != _hashes(of_values(expected), known.dtype)], theirs).any())
