"""The tokens whose logits a readout or a metric compares.

Users give an answer as an id or a string, either one for all inputs or one for each. `parse` checks the form at once,
and the strings are looked up later, when the model's tokenizer is known. An answer is one token in `Answers`, a set of
them in `TokenSets`, and a text of any length in `Continuations`.
"""

import operator
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from headwalk.errors import ArgumentTypeError, InputError
from headwalk.record.fingerprints import digest
from headwalk.record.token_text import decoded

_SHOWN = 3
_LONGEST_LABEL = 40
# How many of a prompt's last tokens an answer is tokenized after.
_CONTEXT = 16
_ONE_TOKEN = (
    "A logit belongs to one token. Choose an answer that is one token (most words are so only with their leading "
    "space), or pass its first token if that tells the answers apart."
)
# How Unicode's names begin for the scripts that put no spaces between words.
_UNSPACED = (
    "CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH", "FULLWIDTH", "BOPOMOFO", "YI ", "THAI", "LAO",
    "KHMER", "MYANMAR", "TIBETAN", "TAI ", "JAVANESE", "BALINESE",
)  # fmt: skip


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


def _is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _token(value: Any, name: str) -> int | str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(
            f"{name} takes a token, as an id or a string, or a list with one for each input; not {reprlib.repr(value)}."
        )
    return operator.index(value)


def _pieces(tokenizer: Any, text: str) -> list[int]:
    """After a word, since some tokenizers give a space at the very start a token of its own."""
    word, joined, alone = (
        list(tokenizer(part, add_special_tokens=False)["input_ids"]) for part in ("a", "a" + text, text)
    )
    return joined[len(word) :] if text[:1] == " " and joined[: len(word)] == word else alone


def _runs_on(end: str, text: str) -> bool:
    """Whether the two would meet within a word, in a script that spaces its words. Digits may go on with a number."""
    seam = end[-1:] + text[:1]
    if len(seam) < 2 or seam.isdigit():
        return False
    # Letters, the marks on them, and numbers.
    is_in_word = all(unicodedata.category(character)[0] in "LMN" for character in seam)
    return is_in_word and not any(unicodedata.name(character, "").startswith(_UNSPACED) for character in seam)


@dataclass(frozen=True, repr=False)
class Answers:
    """One token for all inputs, or one for each."""

    name: str
    tokens: tuple[Any, ...]
    is_shared: bool

    @classmethod
    def parse(cls, value: Any, name: str) -> "Answers":
        value = _plain(value)
        if isinstance(value, str | Mapping | Set) or not isinstance(value, Iterable):
            return cls(name, (_token(value, name),), True)
        items = list(map(_plain, value))
        for number, item in enumerate(items):
            if isinstance(item, list | tuple) and len(item) > 1:
                raise InputError(
                    f"The {name} answer for input {number} is {len(item)} tokens, {reprlib.repr(item)}. {_ONE_TOKEN}"
                )
        singles = (item[0] if isinstance(item, list | tuple) and item else item for item in items)
        return cls(name, tuple(_token(item, name) for item in singles), False)

    def __repr__(self) -> str:
        if self.is_shared or len(self.tokens) <= _SHOWN:
            return repr(self.tokens[0] if self.is_shared else list(self.tokens))
        return f"<{self.tokens[0]!r} and {len(self.tokens) - 1} more {digest(repr(self.tokens))[:8]}>"

    def require_one_meaning(self, inputs: int) -> None:
        """Refuse a form that could be read in two ways among so many inputs."""

    def require_count(self, inputs: int) -> None:
        self.require_one_meaning(inputs)
        if not self.is_shared and len(self.tokens) != inputs:
            raise InputError(
                f"{self.name} has {len(self.tokens)} answers, but there are {inputs} inputs. Give one for all "
                "of them, or one for each."
            )

    def _whose(self, number: int) -> str:
        return f"The {self.name} answer" if self.is_shared else f"The {self.name} answer for input {number}"

    def _tokenizer_for(self, number: int, find_tokenizer: Callable[[], Any]) -> Any:
        if (tokenizer := find_tokenizer()) is None:
            raise InputError(f"{self._whose(number)} is a string, but there is no tokenizer. Pass token ids.")
        return tokenizer

    def _require_spelled(self, text: str, pieces: list[int], number: int, tokenizer: Any) -> None:
        if tokenizer.unk_token_id in pieces and decoded(tokenizer, pieces).strip() != text.strip():
            raise InputError(f"{self._whose(number)}, {text!r}, is not in the tokenizer's vocabulary.")

    def _id(self, text: int | str, number: int, find_tokenizer: Callable[[], Any]) -> int:
        if not isinstance(text, str):
            return text
        tokenizer = self._tokenizer_for(number, find_tokenizer)
        pieces = _pieces(tokenizer, text)
        if len(pieces) != 1:
            spelled = [decoded(tokenizer, [piece]) for piece in pieces]
            raise InputError(
                f"{self._whose(number)}, {text!r}, is {len(pieces)} tokens: {spelled}. {_ONE_TOKEN}"
            )
        self._require_spelled(text, pieces, number, tokenizer)
        return pieces[0]

    def as_ids(self, find_tokenizer: Callable[[], Any]) -> "Answers":
        ids = tuple(self._id(token, number, find_tokenizer) for number, token in enumerate(self.tokens))
        return replace(self, tokens=ids)

    def entries(self, numbers: Sequence[int]) -> list[Any]:
        """The answers of these inputs."""
        if not self.is_shared and max(numbers) >= len(self.tokens):
            raise InputError(f"{self.name} has {len(self.tokens)} answers, so input {max(numbers)} has none.")
        return [self.tokens[0 if self.is_shared else number] for number in numbers]

    def require_known(self, ids: Sequence[Sequence[int]], numbers: Sequence[int], vocabulary: int) -> None:
        for number, own in zip(numbers, ids, strict=True):
            for token in own:
                if not 0 <= token < vocabulary:
                    raise InputError(
                        f"{self._whose(number)} has id {token}, but the model has {vocabulary} logits."
                    )

    def of_inputs(self, numbers: Sequence[int], vocabulary: int) -> Int[Tensor, "input"]:
        """For answers that are one id each."""
        ids = self.entries(numbers)
        self.require_known([[token] for token in ids], numbers, vocabulary)
        return torch.tensor(ids, device="cpu")


@dataclass(frozen=True, repr=False)
class _Several(Answers):
    """Answers that may have several tokens. A flat list is one answer, unless it could be one for each input."""

    is_flat: bool = False
    # How to say that all inputs share the answer.
    _how_to_share: ClassVar[str]

    def __repr__(self) -> str:
        shown = repr(self.tokens[0] if self.is_shared else list(self.tokens))
        if len(shown) <= _LONGEST_LABEL:
            return shown
        others = "" if len(self.tokens) == 1 else f" and {len(self.tokens) - 1} more"
        return f"<{reprlib.repr(self.tokens[0])}{others} {digest(shown)[:8]}>"

    def require_one_meaning(self, inputs: int) -> None:
        if self.is_flat and len(self.tokens[0]) == inputs > 1:
            raise self._ambiguous()

    def _ambiguous(self) -> InputError:
        return InputError(
            f"{self.name} lists {len(self.tokens[0])} tokens, which could be one for each input, or all of them for "
            f"every input. For one each, pass [[token] for token in tokens]. For all of them, pass "
            f"{self._how_to_share}."
        )


class TokenSets(_Several):
    """Each entry is a tuple of tokens."""

    _how_to_share = "set(tokens)"

    @classmethod
    def parse(cls, value: Any, name: str) -> "TokenSets":
        def members(tokens: Any) -> tuple[int | str, ...]:
            tokens = _plain(tokens)
            listed = [_token(_plain(token), name) for token in (tokens if _is_several(tokens) else [tokens])]
            # In an order that is the same in every process.
            return tuple(sorted(set(listed), key=lambda token: (isinstance(token, str), token)))

        value = _plain(value)
        if not _is_several(value):
            return cls(name, (members(value),), True)
        items = list(map(_plain, value))
        if not items:
            raise InputError(f"{name} has no tokens.")
        if any(map(_is_several, items)):
            if isinstance(value, Set):
                raise ArgumentTypeError(f"{name} is a set of sets, which has no order. Pass a list of them.")
            return cls(name, tuple(map(members, items)), False)
        tokens = members(items)
        if len(tokens) < len(items):
            # Repeats say nothing in a set.
            raise cls(name, (items,), True)._ambiguous()
        return cls(name, (tokens,), True, is_flat=not isinstance(value, Set | range))

    def as_ids(self, find_tokenizer: Callable[[], Any]) -> "TokenSets":
        # Many inputs' sets share their strings.
        known: dict[int | str, int] = {}
        for number, tokens in enumerate(self.tokens):
            known |= {
                token: self._id(token, number, find_tokenizer) for token in tokens if token not in known
            }
        return replace(self, tokens=tuple(tuple(known[token] for token in own) for own in self.tokens))


class Continuations(_Several):
    """Each entry is a string, or a tuple of ids."""

    _how_to_share = "[tokens] * len(inputs)"

    @classmethod
    def parse(cls, value: Any, name: str) -> "Continuations":
        def entry(answer: Any) -> str | tuple[int, ...]:
            if isinstance(answer, str):
                return str(answer)
            ids = list(map(_plain, answer)) if _is_several(answer) else [answer]
            if isinstance(answer, Set) or not all(
                isinstance(i, Integral) and not isinstance(i, bool) for i in ids
            ):
                raise ArgumentTypeError(
                    f"An answer is a string or a list of ids, not {reprlib.repr(answer)}. Give one for all inputs, or "
                    "a list with one for each."
                )
            return tuple(map(int, ids))

        value = _plain(value)
        if not _is_several(value) or isinstance(value, Set):
            parsed = cls(name, (entry(value),), True)
        else:
            items = list(map(_plain, value))
            is_flat = not any(isinstance(item, str) or _is_several(item) for item in items)
            parsed = cls(name, tuple(map(entry, [items] if is_flat else items)), is_flat, is_flat)
        for number, answer in enumerate(parsed.tokens):
            if not answer:
                raise InputError(f"{parsed._whose(number)} is empty.")
        return parsed

    @property
    def has_strings(self) -> bool:
        return any(isinstance(answer, str) for answer in self.tokens)

    def _whose(self, number: int) -> str:
        return "The answer" if self.is_shared else f"The answer for input {number}"

    def after(
        self,
        prompts: list[list[int]],
        numbers: list[int],
        find_tokenizer: Callable[[], Any],
        vocabulary: int | None,
        are_targets: bool = False,
    ) -> list[list[int]]:
        """Each answer's ids, as the tokenizer gives them after that prompt. A decoder's texts `are_targets`."""

        def ids_after(prompt: list[int], text: str, number: int) -> list[int]:
            tokenizer = self._tokenizer_for(number, find_tokenizer)
            end = decoded(tokenizer, prompt[-_CONTEXT:])
            argument = "text_target" if are_targets else "text"

            def encoded(part: str) -> list[int]:
                return list(tokenizer(**{argument: part}, add_special_tokens=False)["input_ids"])

            before, joined = encoded(end), encoded(end + text)
            if joined[: len(before)] != before:
                raise InputError(
                    f"Input {number} ends in {decoded(tokenizer, prompt[-1:])!r}, which the tokenizer would join to "
                    f"its answer, {text!r}. A space between them belongs at the start of the answer. Or pass the "
                    "answer as ids."
                )
            is_run_on = _runs_on(end, text) and prompt[-1] not in tokenizer.all_special_ids
            if is_run_on and encoded(f"{end} {text}") != joined:
                raise InputError(
                    f"{self._whose(number)}, {text!r}, would run on from the last word of input {number}, as "
                    f"{end.split()[-1] + text!r}. Start it with a space, as in {' ' + text!r}. If it is meant to go "
                    "on with that word, pass it as ids."
                )
            if not (ids := joined[len(before) :]):
                raise InputError(f"{self._whose(number)}, {text!r}, has no tokens.")
            self._require_spelled(text, ids, number, tokenizer)
            return ids

        found = [
            ids_after(prompt, answer, number) if isinstance(answer, str) else list(answer)
            for prompt, answer, number in zip(prompts, self.entries(numbers), numbers, strict=True)
        ]
        if vocabulary is not None:
            self.require_known(found, numbers, vocabulary)
        return found

    def at_the_end_of(
        self, rows: list[list[int]], numbers: list[int], find_tokenizer: Callable[[], Any]
    ) -> list[list[int]]:
        """The last ids of each row if they spell its answer, and follow some other token. Otherwise none."""

        def ending(row: list[int], answer: str | tuple[int, ...], number: int) -> list[int]:
            if not isinstance(answer, str):
                return list(answer) if tuple(row[1:][-len(answer) :]) == answer else []
            tokenizer = self._tokenizer_for(number, find_tokenizer)
            row = row[-_CONTEXT - len(answer.encode()) :]
            whole = decoded(tokenizer, row)
            starts = range(len(row) - 1, 0, -1)
            return next(
                (row[start:] for start in starts if decoded(tokenizer, row[:start]) + answer == whole), []
            )

        return [ending(*own) for own in zip(rows, self.entries(numbers), numbers, strict=True)]
