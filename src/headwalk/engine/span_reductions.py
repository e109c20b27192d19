"""Reductions for the statistics of spans: what each row reads from a set of keys, and which key it reads most."""

from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.engine.reductions import Reduction, zeros
from headwalk.engine.tiles import EdgeTile, Tile, mix_values, top_columns
from headwalk.record import Attention, upload
from headwalk.record.key_sets import KeySet, ZonedKeys, by_zone, keys_in_tile, keys_on
from headwalk.transport.ov import head_squares

_KEY_BITS = 32


class Span:
    """One set of keys, laid out so that a tile multiplies only the columns that some input has in it."""

    def __init__(self, chosen: KeySet, device: torch.device) -> None:
        keys = by_zone(chosen).any(1)
        columns = keys.any(0).nonzero()[:, 0]
        first, stop = (int(columns[0]), int(columns[-1]) + 1) if len(columns) else (0, 0)
        # Copying scattered columns out of a tile pays only if that leaves out most of them.
        self._is_run = 4 * len(columns) >= stop - first
        self._columns = torch.arange(first, stop, device="cpu") if self._is_run else columns
        self._first = first
        self._device = device
        self.chosen = keys_on(chosen, device)
        # Those that some row may have.
        self.keys = upload(keys, device) if isinstance(self.chosen, ZonedKeys) else self.chosen

    @cached_property
    def _index(self) -> Int[Tensor, "column"]:
        return upload(self._columns, self._device)

    def columns_of(self, table: Tensor, dim: int, part: slice = slice(None), start: int = 0) -> Tensor:
        """A part of the span's columns, from a table whose keys run along `dim` and begin at key `start`."""
        low, high, _ = part.indices(len(self._columns))
        if self._is_run:
            return table.narrow(dim, self._first + low - start, high - low)
        index = self._index[part] - start if start else self._index[part]
        table = table.movedim(dim, -1)
        return table.gather(-1, index.expand(*table.shape[:-1], -1)).movedim(-1, dim)

    def part_in(self, keys: slice) -> slice:
        return slice(*self._columns.numpy().searchsorted([keys.start, keys.stop]).tolist())


class SpanReads(Reduction):
    """Per row and head: the attention on a span, and the squared norm of what its keys write, given W_O's Grams."""

    def __init__(
        self,
        attention: Attention,
        span: Span,
        v: Float[Tensor, "batch group key d"],
        grams: Float[Tensor, "#batch head d d"] | None,
        gate: Float[Tensor, "batch query head #d"] | None = None,
    ) -> None:
        batch, heads, queries, _ = attention.shape
        self._span = span
        self._grams = None if grams is None else grams.expand(batch, -1, -1, -1)
        self._is_sparse = attention.edges is not None
        self._gate = gate
        self.mass = zeros(attention, batch, queries, heads)
        # A sparse layer's tiles hold parts of rows, whose vectors must be added up before their norm is taken.
        self._sums = zeros(attention, batch, queries, heads, v.shape[3] if self._is_sparse else 1)
        inside = span.keys
        if not self._is_sparse:
            inside = span.columns_of(inside, 1)
            v = span.columns_of(v, 2)
        self._inside = inside.to(attention.dtype)
        self._v = v if grams is None else v.where(inside[:, None, :, None], 0).to(attention.dtype)

    def add(self, tile: Tile) -> None:
        if isinstance(tile, EdgeTile):
            pattern = tile.pattern
            inside = tile.of_keys(self._inside)
            v = tile.of_keys(self._v.transpose(1, 2)).transpose(1, 2)
        else:
            part = self._span.part_in(tile.keys)
            if part.start == part.stop:
                return
            pattern, chosen = tile.pattern, self._span.chosen
            if isinstance(chosen, ZonedKeys):
                pattern = pattern * keys_in_tile(chosen, tile.batch, tile.rows, tile.keys, pattern.device)
            pattern = self._span.columns_of(pattern, 3, part, tile.keys.start)
            inside = self._inside[tile.batch, part]
            v = self._v[tile.batch, :, part]
        tile.add_to_rows(self.mass, (pattern.flatten(1, 2) @ inside[..., None]).view(pattern.shape[:3]).mT)
        if self._grams is not None:
            z = mix_values(pattern, v)
            z = z if self._gate is None else z * tile.of_rows(self._gate).transpose(1, 2)
            tile.add_to_rows(
                self._sums,
                (z if self._is_sparse else head_squares(z, self._grams[tile.batch])[..., None]).transpose(
                    1, 2
                ),
            )

    @property
    def write(self) -> Float[Tensor, "batch head query"]:
        if self._is_sparse and self._grams is not None:
            return head_squares(self._sums.transpose(1, 2), self._grams).sqrt()
        return self._sums[..., 0].mT.sqrt()


class TopKeys(Reduction):
    """Each row's most-attended key: the first, among equals."""

    def __init__(self, attention: Attention) -> None:
        batch, heads, queries, _ = attention.shape
        # An attention's bits and then its key's, counted down, so that one maximum follows both across tiles.
        self._codes = torch.zeros(batch, queries, heads, dtype=torch.long, device=attention.device)
        self._numbers = torch.arange(attention.shape[3], device=attention.device).expand(batch, -1)

    def add(self, tile: Tile) -> None:
        pattern = tile.pattern
        column = top_columns(pattern)
        highest = pattern.gather(3, column[..., None])[..., 0]
        key = column + tile.of_keys(self._numbers)[:, :1, None]
        codes = (highest.float().view(torch.int32).long() << _KEY_BITS) - key
        tile.raise_rows(self._codes, codes.mT)

    def are_in(self, keys: KeySet) -> Bool[Tensor, "batch head query"]:
        """False for a row with no attention at all."""
        top = -self._codes % 2**_KEY_BITS
        inside = (
            keys.holds(top) if isinstance(keys, ZonedKeys) else keys.gather(1, top.flatten(1)).view_as(top)
        )
        return (inside & (self._codes > 0)).mT
