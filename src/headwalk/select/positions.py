"""Choosing tokens by where they are: a list of positions, a slice, or a `[batch, pos]` mask.

A position counts an input's real tokens, however it is padded or packed. A negative one counts back from the end of
the prompt, so it stays put during decoding. A mask covers a whole batch as the user gave it, padding included.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from headwalk.errors import InputError
from headwalk.record import Tokens, whole_numbers
from headwalk.record.facts import Fact
from headwalk.record.fingerprints import digest
from headwalk.select.selection import Selection, Slots

_USE_BOOL = "For a mask, pass values == 1."
_USE_EACH = "To give each input its own positions, however the inputs are batched, use hw.each."


def slice_parts(value: slice, name: str) -> tuple[int | None, int | None, int | None]:
    start, stop, step = (
        None if part is None else whole_numbers(part, f"A slice in {name}")[0]
        for part in (value.start, value.stop, value.step)
    )
    if step is not None and step < 1:
        raise InputError(f"{name} takes a slice with a positive step, not {value}.")
    return start, stop, step


def by_position(value: Any, name: str) -> Selection:
    if isinstance(value, slice):
        return Span.of(value, name)
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
        if len({len(row) for row in value}) > 1:
            raise InputError(
                f"The rows of the {name} mask differ in length; it must be [batch, pos]. {_USE_EACH}"
            )
        value = np.asarray(value)
    if isinstance(value, Tensor | np.ndarray):
        array = torch.as_tensor(value, device="cpu")
        if array.ndim == 1 and len(array) and array.is_floating_point():
            raise InputError(f"{name} takes whole numbers or a boolean mask, not {array.dtype}. {_USE_BOOL}")
        if array.dtype == torch.bool or array.ndim > 1:
            return Mask.of(array, name)
    return Places.of(value, name)


@dataclass(frozen=True, repr=False)
class Places(Selection):
    """The same positions in every input."""

    name: str
    positions: tuple[int, ...]
    # How many positions were given, if they may have been meant one for each input: an array, or a list with repeats.
    given_count: int | None = field(default=None, compare=False)

    @classmethod
    def of(cls, value: Any, name: str) -> "Places":
        value = list(value) if isinstance(value, Iterator) else value
        positions = whole_numbers(value, name)
        if not getattr(value, "ndim", isinstance(value, Iterable)):
            return cls(name, positions)
        items = list(value)
        is_array = hasattr(value, "ndim") or any(isinstance(item, Tensor) for item in items)
        is_doubtful = len(positions) > 1 and (is_array or len(items) > len(positions))
        return cls(name, positions, len(items) if is_doubtful else None)

    def __repr__(self) -> str:
        return repr(self.positions[0] if len(self.positions) == 1 else list(self.positions))

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        """Positions that an input lacks choose nothing."""
        self._refuse_if_ambiguous(tokens)
        wanted = torch.tensor(self.positions, device="cpu")
        from_start = torch.isin(tokens.positions, wanted[wanted >= 0])
        return from_start | torch.isin(tokens.positions - tokens.lengths_by_slot, wanted[wanted < 0])

    def _refuse_if_ambiguous(self, tokens: Tokens) -> None:
        if self.given_count is None:
            return
        if tokens.graph is not None and self.given_count > 2 and set(self.positions) <= {0, 1}:
            whole = tokens.whole or tokens
            added = whole.size * sum(tokens.graph.added or ())
            if self.given_count in [int(own.real.sum()) - added for own in (whole, *whole.by_type.values())]:
                raise InputError(
                    f"{self.name} has a 0 or a 1 for each node, which would be read as positions. {_USE_BOOL}"
                )
        message = (
            f"{self.name} has {self.given_count} positions, which could mean one for each input, or all of them in "
            "every input. For one each, pass hw.each(positions). For all of them, pass a plain list with no repeats."
        )
        # Repeats say nothing in a set. They are refused at any length, since a call may hold only some of the inputs.
        has_repeats = self.given_count > len(self.positions)
        if has_repeats and (tokens.run_inputs.size or len(tokens.input_numbers)) > 1:
            raise InputError(message)
        tokens.run_inputs.refuse_size(self.given_count, message)

    def require_in_range(self, tokens: Tokens) -> None:
        self._refuse_if_ambiguous(tokens)
        shortest = int(tokens.prompt_lengths.min())
        for position in self.positions:
            if position < -shortest or (position >= shortest and not tokens.open_ended):
                raise InputError(
                    f"Position {position} in {self.name} is out of range: an input has only {shortest} tokens."
                )


@dataclass(frozen=True, repr=False)
class Span(Selection):
    """A slice of each input."""

    start: int | None
    stop: int | None
    step: int

    @classmethod
    def of(cls, value: slice, name: str) -> "Span":
        start, stop, step = slice_parts(value, name)
        if start is not None and stop is not None and start < 0 <= stop:
            raise InputError(
                f"In {name}, {value} starts from the end of the input and stops from its start. Start a window at "
                f"max(0, start), or write slice({start}, None) for the last tokens."
            )
        return cls(start, stop, step or 1)

    def __repr__(self) -> str:
        return repr(slice(self.start, self.stop, self.step))

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        def from_start(end: int) -> Tensor | int:
            return end if end >= 0 else (tokens.lengths_by_slot + end).clamp(min=0)

        offset = tokens.positions - from_start(self.start or 0)
        chosen = (offset >= 0) & (offset % self.step == 0)
        if self.stop is not None:
            chosen &= tokens.positions < from_start(self.stop)
        return chosen


@dataclass(frozen=True, repr=False)
class Mask(Selection):
    name: str
    shape: tuple[int, ...]
    content: bytes
    # Whether it is of the batch as it runs, with one input in each row, rather than as the user gave it.
    as_run: bool = False

    @classmethod
    def of(cls, array: Tensor, name: str, *, as_run: bool = False) -> "Mask":
        if array.dtype != torch.bool or array.ndim != 2:
            raise InputError(
                f"A {name} mask must be boolean with shape [batch, pos], "
                f"not {array.dtype} with shape {list(array.shape)}. {_USE_EACH}"
            )
        if not array.any():
            raise InputError(f"The {name} mask is all False, so it selects nothing.")
        return cls(name, tuple(array.shape), bytes(array.flatten().tolist()), as_run)

    def __repr__(self) -> str:
        return f"<mask {self.shape[0]}x{self.shape[1]} {digest(self.content)}>"

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        mask = torch.frombuffer(bytearray(self.content), dtype=torch.bool).view(self.shape)
        if tokens.given is not None and not self.as_run:
            if self.shape != tokens.given.shape:
                raise self._misfit(*tokens.given.shape)
            # An appended answer is no part of the batch as it was given.
            return mask.flatten()[tokens.given.slots] & ~tokens.generated
        if self.as_run and tokens.whole is not None:
            return mask[:, tokens.slots_in_whole]
        if self.as_run and tokens.packing is not None:
            return tokens.packing.joined(mask)
        if tokens.prompt_rows is not None and tokens.prompt_rows.max() < len(mask):
            mask = mask[tokens.prompt_rows]
        batch, width = mask.shape
        covers_later_tokens = width > tokens.prompt and (tokens.open_ended or tokens.past > 0)
        if batch != tokens.size or not (width == tokens.prompt or covers_later_tokens):
            raise self._misfit(tokens.size, tokens.prompt)
        return pad(mask, (0, tokens.slots - width))

    def _misfit(self, *shape: int) -> InputError:
        return InputError(
            f"The {self.name} mask has shape {list(self.shape)}, but the batch is {list(shape)}. A mask covers one "
            f"whole batch, padding included. {_USE_EACH}"
        )
