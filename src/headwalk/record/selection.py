"""Users' choices of layers, heads and token positions, checked and made immutable."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record.tokens import Tokens


def whole_numbers(value: Any, name: str) -> tuple[int, ...]:
    """One integer or several, as a tuple that is never empty."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise InputError(f"{name} is empty, so it selects nothing. Pass None to select all.")
    try:
        if not any(isinstance(item, bool | np.bool_) for item in items):
            return tuple(dict.fromkeys(operator.index(item) for item in items))
    except TypeError:
        pass
    raise InputError(f"{name} takes whole numbers, not {value!r}.")


@dataclass(frozen=True, repr=False)
class Selection:
    """Positions among the real tokens, a slice of them, or a `[batch, pos]` mask.

    Negative positions count back from the end of the prompt, so they stay put during decoding.
    """

    name: str
    positions: tuple[int, ...] | None = None
    span: tuple[int | None, int | None, int] | None = None
    mask: tuple[tuple[bool, ...], ...] | None = None
    # Whether the mask is of the batch as it runs, with one input in each row, rather than as the user gave it.
    as_run: bool = False

    @classmethod
    def parse(cls, value: Any, name: str) -> "Selection":
        if isinstance(value, cls):
            return value
        if isinstance(value, slice):
            step = 1 if value.step is None else value.step
            if step < 1:
                raise InputError(f"{name} takes a slice with a positive step, not {value}.")
            return cls(name, span=(value.start, value.stop, step))
        if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
            if len({len(row) for row in value}) > 1:
                raise InputError(f"The rows of the {name} mask differ in length; it must be [batch, pos].")
            value = np.asarray(value)
        if isinstance(value, Tensor | np.ndarray):
            array = torch.as_tensor(value, device="cpu")
            if array.dtype == torch.bool or array.ndim > 1:
                return cls(name, mask=_mask_rows(array, name))
        return cls(name, positions=whole_numbers(value, name))

    def __repr__(self) -> str:
        if self.mask is not None:
            digest = hash(self.mask) % 16**8
            return f"<mask {len(self.mask)}x{len(self.mask[0])} {digest:08x}>"
        if self.span is not None:
            return repr(slice(*self.span))
        assert self.positions is not None
        return repr(self.positions[0] if len(self.positions) == 1 else list(self.positions))

    def resolve(self, tokens: Tokens) -> Bool[Tensor, "batch slot"]:
        """The chosen real slots. Positions that an input lacks choose nothing."""
        if self.mask is not None:
            return self._fit_mask(tokens) & tokens.real
        position, length = tokens.positions, tokens.lengths_by_slot
        if self.span is not None:
            start, stop, step = self.span
            first = (length + start).clamp(min=0) if start is not None and start < 0 else start or 0
            chosen = (position >= first) & ((position - first) % step == 0)
            if stop is not None:
                chosen &= position < (length + stop if stop < 0 else stop)
            return chosen & tokens.real
        wanted = torch.tensor(self.positions, device="cpu")
        forward = torch.isin(position, wanted[wanted >= 0])
        return (forward | torch.isin(position - length, wanted[wanted < 0])) & tokens.real

    def require_in_range(self, tokens: Tokens) -> None:
        """Refuse a listed position that an input lacks, unless decoding may yet reach it."""
        shortest = int(tokens.prompt_lengths.min())
        for position in self.positions or ():
            if position < -shortest or (position >= shortest and not tokens.open_ended):
                raise InputError(
                    f"Position {position} in {self.name} is out of range: an input has only {shortest} tokens."
                )

    @cached_property
    def _mask_tensor(self) -> Bool[Tensor, "batch pos"]:
        return torch.tensor(self.mask, device="cpu")

    def _fit_mask(self, tokens: Tokens) -> Bool[Tensor, "batch slot"]:
        mask = self._mask_tensor
        batch, width = mask.shape
        if tokens.given is not None and not self.as_run:
            if (batch, width) != tokens.given.shape:
                raise self._misfit(mask, *tokens.given.shape)
            return mask.flatten()[tokens.given.slots]
        if self.as_run and tokens.packing is not None:
            return tokens.packing.joined(mask)
        covers_later_tokens = width > tokens.prompt and (tokens.open_ended or tokens.past > 0)
        if batch != len(tokens.real) or not (width == tokens.prompt or covers_later_tokens):
            raise self._misfit(mask, len(tokens.real), tokens.prompt)
        return torch.nn.functional.pad(mask, (0, tokens.slots - width))

    def _misfit(self, mask: Tensor, *shape: int) -> InputError:
        return InputError(
            f"The {self.name} mask has shape {list(mask.shape)}, but the batch is {list(shape)}. A mask covers one "
            "whole batch, padding included."
        )


def _mask_rows(array: Tensor, name: str) -> tuple[tuple[bool, ...], ...]:
    if array.dtype != torch.bool or array.ndim != 2:
        raise InputError(
            f"A {name} mask must be boolean with shape [batch, pos], "
            f"not {array.dtype} with shape {list(array.shape)}."
        )
    if not array.any():
        raise InputError(f"The {name} mask is all False, so it selects nothing.")
    return tuple(map(tuple, array.tolist()))
