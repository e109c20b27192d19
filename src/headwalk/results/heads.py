"""Picks heads out of a result's arrays."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from headwalk.errors import InputError


def by_head(array: xr.DataArray, labels: Mapping[str, Any]) -> xr.DataArray:
    """Narrowed by `labels` to one value for each layer and head."""
    if not {"layer", "head"} <= set(array.dims):
        raise InputError(f"{array.name} has no value for each head; its dimensions are {list(array.dims)}.")
    # A prefixed statistic's spans run along a prefixed dimension.
    others = {str(dim): array[dim].values.tolist() for dim in array.dims if dim not in ("layer", "head")}
    for name, label in labels.items():
        if name in ("layer", "head"):
            array = array.where(array[name].isin(label))
            continue
        dim = next((dim for dim in others if dim.endswith(name)), None)
        if dim is None:
            raise InputError(f"{array.name} has no {name}s to choose from. Leave out {name}=.")
        if label not in (known := others.pop(dim)):
            raise InputError(f"{array.name} has no {name} {label!r}. It has {_some(known)}.")
        array = array.sel({dim: label})
    if unchosen := [dim for dim, known in others.items() if len(known) > 1]:
        dim, known = unchosen[0], others[unchosen[0]]
        raise InputError(
            f"{array.name} has a value for each {dim}: {_some(known)}. Choose one, as in {dim}={known[0]!r}."
        )
    return array.squeeze(list(others)).transpose("layer", "head")


def _some(labels: list[Any]) -> str:
    return ", ".join(map(repr, labels)) if len(labels) <= 8 else f"{labels[0]!r} to {labels[-1]!r}"


def ranked(array: xr.DataArray, count: int, lowest: bool = False) -> list[tuple[int, int]]:
    values = array.to_series().dropna().sort_values(ascending=lowest, kind="stable")
    return [(int(layer), int(head)) for layer, head in values.index[:count]]
