"""How a result lays its numbers out in an `xarray.Dataset`.

A key, such as `entropy`, is a mean over inputs. Beside it stand arrays of the same name with a suffix: its standard
error, the number of inputs, and sometimes each input's own value. Where nothing was measured, the mean is NaN and the
count is 0.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from headwalk.errors import InputError
from headwalk.transport.tally import Tally

STDERR = "_stderr"
COUNT = "_count"
PER_INPUT = "_per_input"
SAMPLING_ERROR = "_sampling_error"
RESERVED = (STDERR, COUNT, PER_INPUT, SAMPLING_ERROR)
# The key whose last dimension, `distance`, has bins that double.
_BY_DISTANCE = "attention_by_distance"


def summary_arrays(key: str, dims: tuple[Hashable, ...], tally: Tally) -> dict[str, Any]:
    """A key's mean, standard error and count, as `xarray.Dataset` takes them."""
    count, mean, stderr = tally.summary()
    parts = {key: mean, key + STDERR: stderr, key + COUNT: count.long()}
    return {name: (dims, part.numpy()) for name, part in parts.items()}


def summarised(per_input: Mapping[str, xr.DataArray], are_maxima: bool = False) -> xr.Dataset:
    """Each array with its mean, count and standard error over `input`, which is its first dimension."""
    arrays: dict[str, Any] = {}
    maxima = torch.tensor(True, device="cpu") if are_maxima else None
    for key, values in per_input.items():
        tally = Tally.of(torch.tensor(values.values, dtype=torch.float64, device="cpu"), maxima)
        arrays |= summary_arrays(key, values.dims[1:], tally)
        arrays[key + PER_INPUT] = values.astype(np.float64)
    return xr.Dataset(arrays)


def _keys_by_distance(data: xr.Dataset) -> list[str]:
    """A user's own key of that name has no `distance_chance` beside it."""
    keys = [name for name in map(str, data) if name.endswith(_BY_DISTANCE)]
    return [key for key in keys if key.removesuffix(_BY_DISTANCE) + "distance_chance" in data]


def without_empty_bins(data: xr.Dataset) -> xr.Dataset:
    """Up to the furthest bin of distance that holds any attention."""
    keys = _keys_by_distance(data)
    if not keys:
        return data
    furthest = max(np.nonzero(data[key].values > 0)[-1].max(initial=0) for key in keys)
    return data.isel(distance=slice(furthest + 1))


def _with_bins(data: xr.Dataset, labels: np.ndarray) -> xr.Dataset:
    """An input has no attention at a distance that it is too small for. So it counts there, with a share of 0."""
    is_own = xr.DataArray(np.arange(len(labels)) < data.sizes["distance"], dims="distance")
    wide = data.isel(distance=np.arange(len(labels)) * is_own.values).assign_coords(distance=labels)
    values = [name for name in wide if "distance" in wide[name].dims and not str(name).endswith(COUNT)]
    return wide.assign({name: wide[name] * is_own for name in values})


def aligned(parts: Sequence[xr.Dataset], labels: Mapping[str, list[Any]] | None = None) -> list[xr.Dataset]:
    """With the same positions, or the given labels. Where a part lacks one it is NaN, with a count of 0."""
    if all(map(_keys_by_distance, parts)):
        bins = max((part["distance"].values for part in parts), key=len)
        parts = [_with_bins(part, bins) for part in parts]
    if labels is None:
        dims = [dim for dim in ("position", "query") if all(dim in part.indexes for part in parts)]
        labels = {
            dim: sorted({label for part in parts for label in part[dim].values.tolist()}) for dim in dims
        }
    counts = {
        name: 0
        for part in parts
        for name in part
        if str(name).endswith(COUNT) and part[name].dtype.kind == "i"
    }
    return [part.reindex(labels, fill_value=counts) if labels else part for part in parts]


def by_head(array: xr.DataArray, labels: Mapping[str, Any]) -> xr.DataArray:
    """Narrowed by `labels` to one value for each layer and head."""
    if not {"layer", "head"} <= set(array.dims):
        raise InputError(f"{array.name} has no value for each head; its dimensions are {list(array.dims)}.")
    others = {str(dim): array[dim].values.tolist() for dim in array.dims if dim not in ("layer", "head")}
    for name, label in labels.items():
        if name in ("layer", "head"):
            array = array.where(array[name].isin(label))
            continue
        # A prefixed statistic's spans run along a prefixed dimension.
        dim = next((dim for dim in others if dim.endswith(name)), None)
        if dim is None:
            raise InputError(f"{array.name} has no {name}s to choose from. Leave out {name}=.")
        known = others.pop(dim)
        if label not in known:
            raise InputError(f"{array.name} has no {name} {label!r}. It has {_some(known)}.")
        array = array.sel({dim: label})
    for dim, known in others.items():
        if len(known) > 1:
            raise InputError(
                f"{array.name} has a value for each {dim}: {_some(known)}. Choose one, as in {dim}={known[0]!r}."
            )
    return array.squeeze(list(others)).transpose("layer", "head")


def _some(labels: list[Any]) -> str:
    return ", ".join(map(repr, labels)) if len(labels) <= 8 else f"{labels[0]!r} to {labels[-1]!r}"


def size_bins(sizes: np.ndarray, bins: int | Iterable[int]) -> tuple[list[str], list[np.ndarray]]:
    """Groups inputs by their number of tokens or nodes: each bin's range of sizes, and its inputs' places.

    Empty bins are left out.
    """
    if isinstance(bins, int):
        if bins < 1:
            raise InputError(f"bins must be at least 1, not {bins}.")
        bins = np.sort(sizes)[np.arange(1, bins) * len(sizes) // bins].tolist()
    which = np.searchsorted(np.unique(list(bins)), sizes, side="right")
    members = [np.flatnonzero(which == number) for number in np.unique(which)]
    return [from_to(sizes[own].min(), sizes[own].max(), "-") for own in members], members


def from_to(low: Any, high: Any, between: str = " to ") -> str:
    """As in "3 to 9", or one number if both ends are the same."""
    return str(low) if low == high else f"{low}{between}{high}"
