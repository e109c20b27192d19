"""`Selection`, a choice of tokens: by position, by mask, by a word such as "prompt", and combinations of those."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import pad

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record.fingerprints import digest
from headwalk.record.numbers import whole_numbers
from headwalk.record.tokens import Tokens

Slots = Bool[Tensor, "batch slot"]
# A kind and a label. Something that is sought and never found is an error, which only the end of a run can show.
Lookup = tuple[str, str]
SOUGHT, FOUND = "sought", "found"
# A string whose place in generated text showed only after some of its tokens had run; and the same, taken for queries.
FOUND_LATE, MISJUDGED_ROWS = "found late", "misjudged rows"
_SIGNS = {ast.BitAnd: "&", ast.BitOr: "|"}


class Choice(NamedTuple):
    slots: Slots
    lookups: frozenset[Lookup]


def sought(label: str, slots: Slots) -> set[Lookup]:
    return {(SOUGHT, label), (FOUND, label)} if slots.any() else {(SOUGHT, label)}


def misjudged_rows(lookups: Iterable[Lookup]) -> set[Lookup]:
    """From the lookups of a selection of queries. A key can be chosen late, but a row runs only once."""
    return {(MISJUDGED_ROWS, label) for kind, label in lookups if kind == FOUND_LATE}


def never_found(lookups: Iterable[Lookup]) -> list[str]:
    known = set(lookups)
    return sorted(label for kind, label in known if kind == SOUGHT and (FOUND, label) not in known)


def nothing_matched(lookups: Iterable[Lookup]) -> str | None:
    """The error, for the end of a run."""
    known = set(lookups)
    if missing := never_found(known):
        return (
            f"No token of any input was chosen by {', nor by '.join(missing[:4])}. A string must match in its spaces "
            "and capitals, and as whole words unless hw.matching has parts=True. A position must be within the "
            "input, 'image' needs an input that holds one, and 'generated' needs a generation inside the block."
        )
    if misjudged := [label for kind, label in known if kind == MISJUDGED_ROWS]:
        return (
            f"{min(misjudged)} cannot choose queries in this generated text: some rows ran before it was known "
            'whether they were part of it. Add & "prompt", or run the finished text in one call.'
        )
    return None


def require_matched(lookups: Iterable[Lookup]) -> None:
    if unmatched := nothing_matched(lookups):
        raise InputError(unmatched)


def found_late(lookups: Iterable[Lookup]) -> list[str]:
    """Warnings."""
    return [
        f"{label} occurs in the generated text, where each step sees the text only as far as it has got. So a word or "
        'phrase counts only from its last token on. To leave the generated text out, add & "prompt".'
        for kind, label in sorted(lookups)
        if kind == FOUND_LATE
    ]


class Selection(ABC):
    """A choice of tokens. Combine it with `~`, `&` and `|`; the other side may be any form that `queries=` takes."""

    # So that an array on the left of an operator leaves it to this class.
    __array_ufunc__ = None

    @staticmethod
    def parse(value: Any, name: str) -> "Selection":
        # That module builds on this one.
        from headwalk.select.nodes import ByType, NodeMask, is_node_mask

        if isinstance(value, Selection):
            return value
        if isinstance(value, Mapping):
            return ByType.of(value, name)
        if is_node_mask(value):
            return NodeMask.of(value, name)
        if not isinstance(value, str):
            return Places.of(value, name)
        try:
            return _of_words(ast.parse(value.strip(), mode="eval").body, name)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError(
                f"The only words that {name} takes are 'first', 'prompt', 'generated' and 'image', alone or joined "
                f"as in 'prompt & ~image'. To choose the tokens of a text, pass hw.matching({value[:40]!r})."
            ) from None

    @abstractmethod
    def _slots(self, tokens: Tokens, lookups: set[Lookup]) -> Slots: ...

    def choose(self, tokens: Tokens) -> Choice:
        """The chosen real slots, on the CPU. A call's layers share one answer, which must not be written to."""
        if self not in tokens.choices:
            lookups: set[Lookup] = set()
            tokens.choices[self] = Choice(self._slots(tokens, lookups) & tokens.real, frozenset(lookups))
        return tokens.choices[self]

    def within(self, tokens: Tokens, lookups: set[Lookup]) -> Slots:
        """`choose`, as a part of something that collects the lookups."""
        choice = self.choose(tokens)
        lookups |= choice.lookups
        return choice.slots

    def require_in_range(self, tokens: Tokens) -> None:
        """Refuse a listed position that an input lacks, unless decoding may yet reach it."""

    @property
    def may_change_its_mind(self) -> bool:
        """Whether a generated token can change the choice among those before it."""
        return False

    def __invert__(self) -> "Selection":
        return Combination("~", (self,))

    def __and__(self, other: Any) -> "Selection":
        return Combination.of("&", self, other)

    def __or__(self, other: Any) -> "Selection":
        return Combination.of("|", self, other)

    def __rand__(self, other: Any) -> "Selection":
        return Combination.of("&", other, self)

    def __ror__(self, other: Any) -> "Selection":
        return Combination.of("|", other, self)

    def __bool__(self) -> bool:
        raise InputError(
            "Combine selectors with ~, & and |, not with Python's not, and, or. To test for one, use `is None`."
        )


@dataclass(frozen=True, repr=False)
class Phase(Selection):
    word: str

    def __repr__(self) -> str:
        return repr(self.word)

    def _slots(self, tokens: Tokens, lookups: set[Lookup]) -> Slots:
        if not tokens.prompt_is_known:
            raise UnsupportedModelError(
                f"The cache was filled outside this block, so {self!r} cannot tell where the prompt ended. Run the "
                "prompt inside the block, or pass positions."
            )
        return tokens.generated if self.word == "generated" else ~tokens.generated


_PROMPT = Phase("prompt")


@dataclass(frozen=True, repr=False)
class Image(Selection):
    """A vision model's patches, or the tokens that stand for images among a language model's."""

    def __repr__(self) -> str:
        return "'image'"

    def _slots(self, tokens: Tokens, lookups: set[Lookup]) -> Slots:
        lookups |= sought(repr(self), tokens.in_image)
        return tokens.in_image


def _of_words(node: ast.expr, name: str) -> Selection:
    """Python's operators do not take two strings, so words are joined inside one."""
    match node:
        case ast.Name("first"):
            return Places(name, positions=(0,))
        case ast.Name("prompt" | "generated" as word):
            return Phase(word)
        case ast.Name("image"):
            return Image()
        case ast.UnaryOp(ast.Invert(), operand):
            return ~_of_words(operand, name)
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return Combination.of(_SIGNS[type(sign)], _of_words(left, name), _of_words(right, name))
    raise ValueError(node)


@dataclass(frozen=True, repr=False)
class Combination(Selection):
    sign: str
    parts: tuple[Selection, ...]

    @classmethod
    def of(cls, sign: str, *sides: Any) -> "Combination":
        parsed = (Selection.parse(side, f"each side of {sign}") for side in sides)
        groups = (p.parts if isinstance(p, Combination) and p.sign == sign else (p,) for p in parsed)
        return cls(sign, tuple(part for group in groups for part in group))

    def __repr__(self) -> str:
        shown = [f"({p!r})" if isinstance(p, Combination) and p.sign != "~" else repr(p) for p in self.parts]
        return f"~{shown[0]}" if self.sign == "~" else f" {self.sign} ".join(shown)

    @property
    def _is_within_prompt(self) -> bool:
        return self.sign == "&" and _PROMPT in self.parts

    @property
    def may_change_its_mind(self) -> bool:
        return not self._is_within_prompt and any(part.may_change_its_mind for part in self.parts)

    def _slots(self, tokens: Tokens, lookups: set[Lookup]) -> Slots:
        if self._is_within_prompt and tokens.slots > (end := tokens.last_turn_end):
            # The tokens generated since are never read, so one answer serves every step.
            if (key := (self, end, *tokens.input_numbers)) not in tokens.lasting:
                tokens.lasting[key] = self.choose(tokens.of_prompt())
            lookups |= tokens.lasting[key].lookups
            return pad(tokens.lasting[key].slots, (0, tokens.slots - end))
        if self._is_within_prompt:
            # What was generated in earlier turns is left out, so it does not matter when a match there showed.
            own: set[Lookup] = set()
            slots = torch.stack([part.within(tokens, own) for part in self.parts]).all(0)
            lookups |= {(kind, label) for kind, label in own if kind != FOUND_LATE}
            return slots
        parts = torch.stack([part.within(tokens, lookups) for part in self.parts])
        return ~parts[0] if self.sign == "~" else parts.all(0) if self.sign == "&" else parts.any(0)

    def require_in_range(self, tokens: Tokens) -> None:
        for part in self.parts:
            part.require_in_range(tokens)


@dataclass(frozen=True, repr=False)
class Places(Selection):
    """Positions among the real tokens, a slice of them, or a `[batch, pos]` mask.

    Negative positions count back from the end of the prompt, so they stay put during decoding.
    """

    name: str
    positions: tuple[int, ...] | None = None
    span: tuple[int | None, int | None, int] | None = None
    mask: tuple[tuple[bool, ...], ...] | None = None
    # Whether the mask is of the batch as it runs, with one input in each row, rather than as the user gave it.
    as_run: bool = False
    # How many positions were given, if they may have been meant one for each input: an array, or a list with repeats.
    given_count: int | None = field(default=None, compare=False)

    @classmethod
    def of(cls, value: Any, name: str) -> "Places":
        if isinstance(value, slice):
            return cls._sliced(value, name)
        if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
            if len({len(row) for row in value}) > 1:
                raise InputError(
                    f"The rows of the {name} mask differ in length; it must be [batch, pos]. {_USE_EACH}"
                )
            value = np.asarray(value)
        if isinstance(value, Tensor | np.ndarray):
            array = torch.as_tensor(value, device="cpu")
            if array.ndim == 1 and len(array) and array.is_floating_point():
                raise InputError(
                    f"{name} takes whole numbers or a boolean mask, not {array.dtype}. {_USE_BOOL}"
                )
            if array.dtype == torch.bool or array.ndim > 1:
                return cls(name, mask=_mask_rows(array, name))
        return cls._listed(value, name)

    @classmethod
    def _sliced(cls, value: slice, name: str) -> "Places":
        start, stop, step = (
            None if part is None else whole_numbers(part, f"A slice in {name}")[0]
            for part in (value.start, value.stop, value.step)
        )
        if step is not None and step < 1:
            raise InputError(f"{name} takes a slice with a positive step, not {value}.")
        if start is not None and stop is not None and start < 0 <= stop:
            raise InputError(
                f"In {name}, {value} starts from the end of the input and stops from its start. Start a window at "
                f"max(0, start), or write slice({start}, None) for the last tokens."
            )
        return cls(name, span=(start, stop, step or 1))

    @classmethod
    def _listed(cls, value: Any, name: str) -> "Places":
        value = list(value) if isinstance(value, Iterator) else value
        positions = whole_numbers(value, name)
        if not getattr(value, "ndim", isinstance(value, Iterable)):
            return cls(name, positions=positions)
        items = list(value)
        is_array = hasattr(value, "ndim") or any(isinstance(item, Tensor) for item in items)
        is_doubtful = len(positions) > 1 and (is_array or len(items) > len(positions))
        return cls(name, positions=positions, given_count=len(items) if is_doubtful else None)

    def __repr__(self) -> str:
        if self.mask is not None:
            return f"<mask {len(self.mask)}x{len(self.mask[0])} {digest(b''.join(map(bytes, self.mask)))}>"
        if self.span is not None:
            return repr(slice(*self.span))
        assert self.positions is not None
        return repr(self.positions[0] if len(self.positions) == 1 else list(self.positions))

    def _slots(self, tokens: Tokens, lookups: set[Lookup]) -> Slots:
        """Positions that an input lacks choose nothing."""
        if self.mask is not None:
            return self._fit_mask(tokens)
        position, length = tokens.positions, tokens.lengths_by_slot
        if self.span is not None:
            start, stop, step = self.span
            first = (length + start).clamp(min=0) if start is not None and start < 0 else start or 0
            chosen = (position >= first) & ((position - first) % step == 0)
            if stop is not None:
                chosen &= position < (length + stop if stop < 0 else stop)
            return chosen
        wanted = torch.tensor(self.positions, device="cpu")
        self._refuse_if_ambiguous(tokens)
        forward = torch.isin(position, wanted[wanted >= 0])
        return forward | torch.isin(position - length, wanted[wanted < 0])

    def _refuse_a_node_mask(self, tokens: Tokens) -> None:
        if tokens.graph is not None and (self.given_count or 0) > 2 and set(self.positions or ()) <= {0, 1}:
            whole = tokens.whole or tokens
            counts = (int(own.real.sum()) for own in (whole, *whole.by_type.values()))
            added = whole.size * sum(tokens.graph.added or ())
            if self.given_count in [count - added for count in counts]:
                raise InputError(
                    f"{self.name} has a 0 or a 1 for each node, which would be read as positions. {_USE_BOOL}"
                )

    def _refuse_if_ambiguous(self, tokens: Tokens) -> None:
        if self.given_count is None or self.positions is None:
            return
        self._refuse_a_node_mask(tokens)
        message = (
            f"{self.name} has {self.given_count} positions, which could mean one for each input, or all of them in "
            "every input. For one each, pass hw.each(positions). For all of them, pass a plain list with no repeats."
        )
        # Repeats say nothing in a set. They are refused at any length, since a call may hold only some of the inputs.
        has_repeats = self.given_count > len(self.positions)
        if has_repeats and (tokens.roster.size or len(tokens.input_numbers)) > 1:
            raise InputError(message)
        tokens.roster.refuse_size(self.given_count, message)

    def require_in_range(self, tokens: Tokens) -> None:
        self._refuse_if_ambiguous(tokens)
        shortest = int(tokens.prompt_lengths.min())
        for position in self.positions or ():
            if position < -shortest or (position >= shortest and not tokens.open_ended):
                raise InputError(
                    f"Position {position} in {self.name} is out of range: an input has only {shortest} tokens."
                )

    @cached_property
    def _mask_tensor(self) -> Bool[Tensor, "batch pos"]:
        return torch.tensor(self.mask, device="cpu")

    def _fit_mask(self, tokens: Tokens) -> Slots:
        mask = self._mask_tensor
        batch, width = mask.shape
        if tokens.given is not None and not self.as_run:
            if (batch, width) != tokens.given.shape:
                raise self._misfit(mask, *tokens.given.shape)
            return mask.flatten()[tokens.given.slots]
        if self.as_run and tokens.whole is not None:
            return mask[:, tokens.slots_in_whole]
        if self.as_run and tokens.packing is not None:
            return tokens.packing.joined(mask)
        covers_later_tokens = width > tokens.prompt and (tokens.open_ended or tokens.past > 0)
        if batch != len(tokens.real) or not (width == tokens.prompt or covers_later_tokens):
            raise self._misfit(mask, len(tokens.real), tokens.prompt)
        return pad(mask, (0, tokens.slots - width))

    def _misfit(self, mask: Tensor, *shape: int) -> InputError:
        return InputError(
            f"The {self.name} mask has shape {list(mask.shape)}, but the batch is {list(shape)}. A mask covers one "
            f"whole batch, padding included. {_USE_EACH}"
        )


_USE_BOOL = "For a mask, pass values == 1."
_USE_EACH = "To give each input its own positions, however the inputs are batched, use hw.each."


def _mask_rows(array: Tensor, name: str) -> tuple[tuple[bool, ...], ...]:
    if array.dtype != torch.bool or array.ndim != 2:
        raise InputError(
            f"A {name} mask must be boolean with shape [batch, pos], "
            f"not {array.dtype} with shape {list(array.shape)}. {_USE_EACH}"
        )
    if not array.any():
        raise InputError(f"The {name} mask is all False, so it selects nothing.")
    return tuple(map(tuple, array.tolist()))
