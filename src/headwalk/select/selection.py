"""`Selection`, a choice of tokens; words such as "prompt"; and those made with `~`, `&`, `|`, `.first` or `.last`.

A selection is a frozen value that says which tokens are wanted. Given a batch's `Tokens`, it answers with one boolean
for each slot, on the CPU. The answer is kept with the tokens, so all of a call's layers share it.
"""

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import pad

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record import AttentionCall, Tokens
from headwalk.record.facts import Fact
from headwalk.select.lookups import Outcome, sought

Slots = Bool[Tensor, "batch slot"]
_SIGNS = {ast.BitAnd: "&", ast.BitOr: "|"}


class Choice(NamedTuple):
    slots: Slots
    lookups: frozenset[Fact]


class Running(NamedTuple):
    """What a selection may need beyond the tokens, as each layer's own sink needs that layer's attention."""

    # The tap's `Forward`.
    forward: Any
    # The layer's record, if the tokens are its keys.
    call: AttentionCall | None = None
    seed: int = 0
    # One edit's choices in one layer, by `forward.lifetime`, so that one made on the prompt lasts through decoding.
    kept: MutableMapping[Any, Slots] | None = None


class Selection(ABC):
    """A choice of tokens. Combine it with `~`, `&` and `|`; the other side may be any form that `queries=` takes."""

    # So that an array on the left of an operator leaves it to this class.
    __array_ufunc__ = None

    @staticmethod
    def parse(value: Any, name: str, words: "Mapping[str, Selection] | None" = None) -> "Selection":
        """Read the argument called `name`. `words` are further ones that it takes, each of which must stand alone."""
        if isinstance(value, Selection):
            if value.recent_lengths:
                raise no_query_for(value, name)
            return value
        if isinstance(value, str):
            return _of_text(value, name, words or {})
        # These modules build on this one.
        from headwalk.select.nodes import ByType, NodeMask, is_node_mask
        from headwalk.select.positions import by_position

        if isinstance(value, Mapping):
            return ByType.of(value, name)
        return NodeMask.of(value, name) if is_node_mask(value) else by_position(value, name)

    @staticmethod
    def parse_keys(value: Any, name: str) -> "Selection":
        """The same for an argument that chooses each row's keys. It may use `recent`, so `keys_for_rows` answers it."""
        return value if isinstance(value, Selection) else Selection.parse(value, name)

    @abstractmethod
    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots: ...

    def choose(self, tokens: Tokens) -> Choice:
        """The chosen real slots, on the CPU. A call's layers share one answer, which must not be written to."""
        if self not in tokens.choices:
            lookups: set[Fact] = set()
            tokens.choices[self] = Choice(self._slots(tokens, lookups) & tokens.real, frozenset(lookups))
        return tokens.choices[self]

    def within(self, tokens: Tokens, lookups: set[Fact], running: Running | None = None) -> Slots:
        """`choose`, as a part of something that collects the lookups. A selection that needs `running` overrides it."""
        choice = self.choose(tokens)
        lookups |= choice.lookups
        return choice.slots

    def require_in_range(self, tokens: Tokens) -> None:
        """Refuse a listed position that an input lacks, unless decoding may yet reach it."""

    @property
    def may_change_its_mind(self) -> bool:
        """Whether a generated token can change the choice among those before it."""
        return False

    @property
    def recent_lengths(self) -> tuple[int, ...]:
        """Those of each `recent` in it, rising."""
        return ()

    def at_distance(self, distance: int) -> "Selection":
        """What it chooses among the keys that are this far behind their query."""
        return self

    @cached_property
    def in_each_zone(self) -> tuple["Selection", ...]:
        return tuple(self.at_distance(nearest) for nearest in (0, *self.recent_lengths))

    @cached_property
    def in_any_zone(self) -> "Selection":
        return reduce(operator.or_, self.in_each_zone)

    @property
    def first(self) -> "Selection":
        """The first of these tokens in each input."""
        return End(Selection.parse(self, ".first"), "first")

    @property
    def last(self) -> "Selection":
        """The last of these tokens in each input's prompt. Like position -1, it stays put during decoding."""
        if isinstance(self, Combination) and self.sign == "&" and _WORDS["generated"] in self.parts:
            raise InputError(
                f"({self}).last is not known until decoding has ended, so .last looks only in the prompt. Run the "
                "finished text in one call."
            )
        return End(Selection.parse(self, ".last"), "last")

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


def no_query_for(selection: Selection, name: str) -> InputError:
    return InputError(
        f"{selection} chooses different keys for each query, and {name} has no query to count back from. Use it as "
        "keys, as in hw.Knockout(None, keys), or as a span. For an input's last n tokens, pass slice(-n, None)."
    )


@dataclass(frozen=True, repr=False)
class Word(Selection):
    """A selection that is written, and printed, as one word."""

    word: str

    def __repr__(self) -> str:
        return repr(self.word)

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        raise InputError(
            f"{self} depends on the model's call, so it cannot be used here or joined to another."
        )


class _Phase(Word):
    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        if not tokens.prompt_is_known:
            raise UnsupportedModelError(
                f"The cache was filled outside this block, so {self!r} cannot tell where the prompt ended. Run the "
                "prompt inside the block, or pass positions."
            )
        return tokens.generated if self.word == "generated" else ~tokens.generated


class _Image(Word):
    """A vision model's patches, or the tokens that stand for images among a language model's."""

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        lookups |= sought(repr(self), tokens.in_image)
        return tokens.in_image


_WORDS = {"prompt": _Phase("prompt"), "generated": _Phase("generated"), "image": _Image("image")}


def _of_text(text: str, name: str, words: Mapping[str, Selection]) -> Selection:
    if text in words:
        return words[text]
    try:
        return _of_expression(ast.parse(text.strip(), mode="eval").body, name)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        if words:
            raise InputError(
                f"{name} is {', '.join(map(repr, words))}, a position, a [batch, pos] mask or a selector such as "
                f"'image' or hw.matching(text), not {text!r}."
            ) from None
        raise InputError(
            f"The only words that {name} takes are 'first', 'prompt', 'generated' and 'image', alone or joined "
            f"as in 'prompt & ~image'. To choose the tokens of a text, pass hw.matching({text[:40]!r})."
        ) from None


def _of_expression(node: ast.expr, name: str) -> Selection:
    """Python's operators do not take two strings, so words are joined inside one."""
    match node:
        case ast.Name("first"):
            return Selection.parse(0, name)
        case ast.Name(word) if word in _WORDS:
            return _WORDS[word]
        case ast.UnaryOp(ast.Invert(), operand):
            return ~_of_expression(operand, name)
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return Combination.of(_SIGNS[type(sign)], _of_expression(left, name), _of_expression(right, name))
    raise ValueError(node)


@dataclass(frozen=True, repr=False)
class Combination(Selection):
    sign: str
    parts: tuple[Selection, ...]

    @classmethod
    def of(cls, sign: str, *sides: Any) -> "Combination":
        parts: list[Selection] = []
        for side in sides:
            part = Selection.parse_keys(side, f"each side of {sign}")
            if isinstance(part, Combination) and part.sign == sign:
                parts += part.parts
            else:
                parts.append(part)
        return cls(sign, tuple(parts))

    def __repr__(self) -> str:
        shown = [f"({p!r})" if isinstance(p, Combination) and p.sign != "~" else repr(p) for p in self.parts]
        return f"~{shown[0]}" if self.sign == "~" else f" {self.sign} ".join(shown)

    @property
    def _is_within_prompt(self) -> bool:
        return self.sign == "&" and _WORDS["prompt"] in self.parts

    @property
    def may_change_its_mind(self) -> bool:
        return not self._is_within_prompt and any(part.may_change_its_mind for part in self.parts)

    @property
    def recent_lengths(self) -> tuple[int, ...]:
        return tuple(sorted({length for part in self.parts for length in part.recent_lengths}))

    def at_distance(self, distance: int) -> Selection:
        return Combination(self.sign, tuple(part.at_distance(distance) for part in self.parts))

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        end = tokens.last_turn_end
        if self._is_within_prompt and tokens.slots > end:
            # The tokens generated since are never read, so one answer serves every step.
            key = self, end, *tokens.input_numbers
            if key not in tokens.lasting:
                tokens.lasting[key] = self.choose(tokens.of_prompt())
            lookups |= tokens.lasting[key].lookups
            return pad(tokens.lasting[key].slots, (0, tokens.slots - end))
        own: set[Fact] = set()
        parts = torch.stack([part.within(tokens, own) for part in self.parts])
        if self._is_within_prompt:
            # What was generated in earlier turns is left out, so it does not matter when a match there showed.
            own = {lookup for lookup in own if lookup.kind != Outcome.FOUND_LATE}
        lookups |= own
        if self.sign == "~":
            return ~parts[0]
        return parts.all(0) if self.sign == "&" else parts.any(0)

    def require_in_range(self, tokens: Tokens) -> None:
        for part in self.parts:
            part.require_in_range(tokens)


@dataclass(frozen=True, repr=False)
class End(Selection):
    """From `.first` or `.last`. Each node type has its own, as it has its own positions."""

    part: Selection
    which: str

    def __repr__(self) -> str:
        return (
            f"({self.part!r}).{self.which}"
            if isinstance(self.part, Combination)
            else f"{self.part!r}.{self.which}"
        )

    @property
    def may_change_its_mind(self) -> bool:
        return self.which == "first" and self.part.may_change_its_mind

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        if self.which == "first":
            return tokens.by_input(self._of_inputs, self.part.within(tokens, lookups))
        # Joined to "prompt", a string is not sought in the generated text at all.
        chosen = (self.part & "prompt").within(tokens, lookups)
        return tokens.by_input(self._of_inputs, chosen & tokens.in_prompt)

    def _of_inputs(self, tokens: Tokens, chosen: Slots) -> Slots:
        ends = []
        for own in (chosen & tokens.real).split(
            [nodes.slots for nodes in tokens.by_type.values()] or tokens.slots, 1
        ):
            rank = own.cumsum(-1)
            ends.append(own & (rank == (1 if self.which == "first" else rank[:, -1:])))
        return torch.cat(ends, 1)

    def require_in_range(self, tokens: Tokens) -> None:
        self.part.require_in_range(tokens)
