"""`each` and `matching`: the selections that differ from one input to the next.

`matching` reads an input's token ids, or the text that they decode to. `each` holds a selection for every input of a
run, and finds the right one by the input's number, whichever batch it is in.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from headwalk.errors import ArgumentTypeError, InputError
from headwalk.record.facts import Fact
from headwalk.record.fingerprints import digest
from headwalk.record.token_text import TokenText, as_decoded, special_ids
from headwalk.record.tokens import Tokens
from headwalk.select.lookups import Outcome, never_found, sought
from headwalk.select.nodes import ByType, chooses_nothing
from headwalk.select.positions import Mask, Places
from headwalk.select.selection import Combination, End, Selection, Slots

_LONGEST_LABEL = 70


def ids_for(selection: Selection, tokens: Tokens) -> Int[Tensor, "batch slot"]:
    if tokens.known_ids is None:
        raise InputError(
            f"{selection} needs the token ids, and this layer's are not known: the model was given embeddings, an "
            "image or a graph, or a cache that was filled outside the block. Pass positions, or hw.each."
        )
    return tokens.known_ids


def tokenizer_for(selection: Selection, given: Any, tokens: Tokens) -> Any:
    tokenizer = tokens.run_inputs.tokenizer() if given is None else given
    if tokenizer is None:
        raise InputError(
            f"{selection} needs a tokenizer, and the model has none. Give it one with tokenizer=..., or choose tokens "
            "by id with hw.matching."
        )
    return tokenizer


@dataclass(frozen=True, repr=False)
class Matching(Selection):
    what: int | str
    tokenizer: Any = None
    parts: bool = False

    def __repr__(self) -> str:
        shown = repr(self.what)
        if len(shown) > _LONGEST_LABEL:
            shown = f"<{str(self.what)[:30]!r}... {digest(shown)}>"
        return f"matching({shown}, parts=True)" if self.parts else f"matching({shown})"

    @property
    def may_change_its_mind(self) -> bool:
        return isinstance(self.what, str)

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        ids = ids_for(self, tokens)
        by_text = partial(self._covering, lookups)
        slots = tokens.by_input(by_text) if isinstance(self.what, str) else ids == self.what
        lookups |= sought(repr(self), slots & tokens.real)
        return slots

    def _covering(self, lookups: set[Fact], tokens: Tokens) -> Slots:
        assert isinstance(self.what, str) and tokens.known_ids is not None
        tokenizer = tokenizer_for(self, self.tokenizer, tokens)
        key = self, id(tokenizer)
        if key not in tokens.lasting:
            tokens.lasting[key] = as_decoded(tokenizer, self.what), special_ids(tokenizer)
        wanted, specials = tokens.lasting[key]
        slots = torch.zeros_like(tokens.real)
        for row, (number, real) in enumerate(zip(tokens.input_numbers, tokens.real, strict=True)):
            text = tokens.lasting.setdefault((id(tokenizer), number), TokenText(tokenizer, specials))
            text.extend(tokens.known_ids[row, real].tolist())
            chosen, is_late = text.covering(wanted, tokens.generated[row, real].numpy(), self.parts)
            slots[row, real] = torch.from_numpy(chosen)
            if is_late:
                lookups.add(Fact(Outcome.FOUND_LATE, repr(self)))
        return slots


def matching(what: Any, *, tokenizer: Any = None, parts: bool = False) -> Selection:
    """Every token with this id, or the tokens that cover each occurrence of this string.

    A string is sought in the text that the tokens decode to, as whole words. In a script without spaces, such as
    Chinese, it matches anywhere. A special token matches only whole. A string that matches in no input is an error.

    Args:
        tokenizer: For a string. The default is the one given to `profile`, or else the model's own.
        parts: Let a string begin or end inside a word, so that `"cat"` is found in "concatenate".
    """
    if isinstance(what, str):
        if not what:
            raise InputError("hw.matching was given an empty string, which chooses nothing.")
        return Matching(what, tokenizer, bool(parts))
    if (
        isinstance(what, bool)
        or not isinstance(what, SupportsIndex)
        or np.prod(getattr(what, "shape", ())) != 1
    ):
        raise ArgumentTypeError(
            f"hw.matching takes one string or one token id, not {what!r}. Join several with |, or give each input "
            "its own with hw.each."
        )
    return Matching(operator.index(what))


@dataclass(frozen=True, repr=False)
class Each(Selection):
    """From `each`. `label` holds a digest of the entries, and stands for them in comparisons."""

    label: str
    entries: tuple[Selection | None, ...] = field(compare=False)
    may_change_its_mind: bool = False

    def __repr__(self) -> str:
        return self.label

    def _by_input(self, tokens: Tokens) -> Iterator[tuple[int, int, Selection, Tokens]]:
        if tokens.numbers is None:
            raise InputError(
                "hw.each cannot tell which inputs this call holds. With forward=, pass texts, token ids or dicts of "
                "tensors, and run each input once in each call."
            )
        tokens.run_inputs.require_size(len(self.entries), max(tokens.input_numbers))
        for row, number in enumerate(tokens.input_numbers):
            if (entry := self.entries[number]) is not None:
                yield row, number, entry, tokens.rows[row]

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        return tokens.by_input(partial(self._of_inputs, lookups))

    def _of_inputs(self, lookups: set[Fact], tokens: Tokens) -> Slots:
        slots = torch.zeros_like(tokens.real)
        for row, number, entry, alone in self._by_input(tokens):
            own, found = entry.choose(alone)
            slots[row] = own[0]
            # The string may yet be generated, or be on the other side of an encoder-decoder.
            if tokens.open_ended or tokens.has_other_side:
                lookups |= {Fact(each.kind, f"{each.value} for input {number}") for each in found}
            elif missing := never_found(found):
                raise InputError(
                    f"{missing[0]}, hw.each's entry for input {number}, matches nothing in it. Give that input None, "
                    "or for a string check its spaces and capitals, and pass parts=True for a part of a word."
                )
        return slots

    def require_in_range(self, tokens: Tokens) -> None:
        key = "in range", self
        if key not in tokens.choices:
            for _, number, entry, alone in self._by_input(tokens.apart):
                try:
                    entry.require_in_range(alone)
                except InputError as error:
                    raise InputError(f"{error} It is input {number}.") from None
            tokens.choices[key] = True


def _for_one_input(selection: Selection) -> Selection:
    """In an entry, an array or a list with repeats can only mean all of its positions."""
    if isinstance(selection, Each | Mask):
        raise InputError("An entry of hw.each is for one input, so it cannot hold a mask or another hw.each.")
    if isinstance(selection, Combination):
        return replace(selection, parts=tuple(map(_for_one_input, selection.parts)))
    if isinstance(selection, End):
        return replace(selection, part=_for_one_input(selection.part))
    if isinstance(selection, ByType):
        return ByType(tuple((kind, _for_one_input(own)) for kind, own in selection.entries))
    return replace(selection, given_count=None) if isinstance(selection, Places) else selection


def _entry(item: Any) -> Selection | None:
    if chooses_nothing(item):
        return None
    return _for_one_input(Selection.parse(item, "an entry of hw.each"))


def each(items: Iterable[Any]) -> Selection:
    """One entry for each input: a position, a list, a slice, a selector, a graph's node mask, or `None` for nothing.

    It follows the inputs through `profile`'s batching. Around your own call it has one entry for each row, or for each
    document if the rows are packed.
    """
    if (
        isinstance(items, str | Mapping | Set)
        or not isinstance(items, Iterable)
        or not getattr(items, "ndim", 1)
    ):
        raise ArgumentTypeError(f"hw.each takes a list with one entry for each input, not {items!r}.")
    entries = tuple(map(_entry, items))
    if all(entry is None for entry in entries):
        raise InputError("hw.each has no entry that chooses anything.")
    label = f"each(<{len(entries)} entries {digest(repr(entries))}>)"
    return Each(label, entries, any(e is not None and e.may_change_its_mind for e in entries))
