"""Turns a finished batch's sums into each input's values."""

from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record import upload
from headwalk.run.accumulator import LayerValues
from headwalk.run.columns import Column
from headwalk.stats import Statistic
from headwalk.stats.sampling import with_errors
from headwalk.stats.sums import Sums
from headwalk.transport.tally import SAMPLING_VARIANCE

_ELEMENTS_AT_ONCE = 2**20


def _alike(sums: dict[tuple[int, int], Sums], heads: dict[int, int]) -> Iterator[tuple[list[int], int]]:
    """Layers whose sums for one statistic can be finished together, as if they were more inputs."""
    groups: dict[tuple[int, Hashable], list[int]] = {}
    for (layer, index), parts in sums.items():
        kind = heads[layer], *((name, part.shape, part.device) for name, part in parts.items())
        groups.setdefault((index, kind), []).append(layer)
    for (index, _), layers in sorted(groups.items(), key=lambda group: group[0][0]):
        step = max(1, _ELEMENTS_AT_ONCE // sum(part.numel() + 1 for part in sums[layers[0], index].values()))
        for start in range(0, len(layers), step):
            yield layers[start : start + step], index


def layer_values(
    stats: Sequence[Statistic],
    sums: dict[tuple[int, int], Sums],
    heads: dict[int, int],
    may_sample: bool,
    repeats: list[int] | None,
) -> dict[int, LayerValues]:
    columns: dict[int, tuple[Column, ...]] = {}
    tables: dict[int, list[Tensor]] = {}
    for layers, index in _alike(sums, heads):
        stat = stats[index]
        joined = {name: torch.cat([sums[n, index][name] for n in layers]) for name in sums[layers[0], index]}
        has_errors = may_sample and stat._is_streamed
        values = with_errors(stat._finish, joined, has_errors)
        if repeats is not None and any(repeats):
            values = _with_repeats(values, repeats * len(layers))
        labels = stat._labels(joined) if stat._is_streamed else None
        own = tuple(
            _column(stat, key, tuple(value.shape[1:]), heads[layers[0]])._replace(
                labels=labels, is_maximum=key in stat._maxima()
            )
            for key, value in values.items()
        )
        table = torch.cat([value[..., None].flatten(1) for value in values.values()], 1)
        for layer, part in zip(layers, table.chunk(len(layers)), strict=True):
            columns[layer] = columns.get(layer, ()) + own
            tables.setdefault(layer, []).append(part)
    return {layer: LayerValues(columns[layer], torch.cat(tables[layer], 1)) for layer in sorted(columns)}


def _with_repeats(values: dict[str, Tensor], repeats: list[int]) -> dict[str, Tensor]:
    """m copies of an error have m^2 times its variance, which is 1 + 3 + 5 + ... times."""
    factors = 2 * torch.tensor(repeats, device="cpu") + 1
    return values | {
        key: (value.movedim(0, -1) * upload(factors, value.device)).movedim(-1, 0)
        for key, value in values.items()
        if key.endswith(SAMPLING_VARIANCE)
    }


def _column(stat: Statistic, key: str, shape: tuple[int, ...], heads: int) -> Column:
    name = key.removesuffix(SAMPLING_VARIANCE)
    if name not in stat.dims:
        unnamed = tuple(f"{stat.prefix}{name}_dim{i}" for i in range(len(shape)))
        return Column(stat.prefix + key, ("head",) if shape == (heads,) else unnamed, shape)
    if len(stat.dims[name]) != len(shape):
        raise InputError(
            f"{type(stat).__name__}.dims names {stat.dims[name]} for {name!r}, whose shape is {shape}."
        )
    return Column(stat.prefix + key, tuple(stat.dims[name]), shape)
