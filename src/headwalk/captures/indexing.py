"""Reads the indices that a capture's methods take. They count the batch's own rows and slots, padding included."""

from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch

from headwalk.engine.sparse import pair_weights
from headwalk.engine.tiles import Tile, edge_tile
from headwalk.errors import ArgumentTypeError, InputError
from headwalk.record import Attention, whole_numbers


def batch_rows(batch: Any, size: int) -> list[int]:
    """The rows that a slice, a mask, a number or a list of numbers chooses."""
    if isinstance(batch, slice):
        rows = list(range(size))[batch]
    else:
        given = batch.tolist() if hasattr(batch, "tolist") else batch
        given = list(given) if isinstance(given, Iterable) else [given]
        is_mask = len(given) == size and all(isinstance(row, bool) for row in given)
        if is_mask:
            rows = [row for row in range(size) if given[row]]
        else:
            rows = [whole_numbers(row, "batch")[0] for row in given]
    if not rows:
        raise InputError(f"batch chooses none of the call's {size} rows.")
    return [index_within(row, size, "batch") for row in rows]


def index_within(value: SupportsIndex, size: int, name: str) -> int:
    if not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name} takes one whole number, not {value!r}.")
    index = value.__index__()
    if not -size <= index < size:
        raise InputError(f"{name} {index} is out of range for a call with {size} of them.")
    return index % size


def one_edge(
    attention: Attention, layer: int, batch: SupportsIndex, query: SupportsIndex, key: SupportsIndex
) -> tuple[Tile, int]:
    """A tile of one row that holds this edge, and the edge's column in it."""
    inputs, _, queries, keys = attention.shape
    b, i, j = (
        index_within(batch, inputs, "batch"),
        index_within(query, queries, "query"),
        index_within(key, keys, "key"),
    )
    if attention.edges is None:
        tile = Tile(attention, slice(b, b + 1), slice(i, i + 1))
        column = j - tile.keys.start
    else:
        ends = torch.tensor([[b], [i], [j]], device=attention.device)
        tile = edge_tile(attention, pair_weights(attention), *ends)
        column = 0
    if not (0 <= column < tile.is_edge.shape[2] and tile.is_edge[0, 0, column]):
        raise InputError(
            f"There is no edge from query {i} to key {j} in row {b} of layer {layer}: it is masked, "
            "removed or padding, so it has no transport."
        )
    return tile, column
