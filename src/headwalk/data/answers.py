"""The tokens whose logits a readout or a metric compares.

Users give an answer as an id or a string, either one for all inputs or one for each. `Answers.parse` checks the form
at once, and `as_ids` looks the strings up later, when the model's tokenizer is known.
"""

import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from headwalk.errors import ArgumentTypeError, InputError
from headwalk.record.fingerprints import digest
from headwalk.record.token_text import decoded

_SHOWN = 3
_ONE_TOKEN = (
    "A logit belongs to one token. Choose an answer that is one token (most words are so only with their leading "
    "space), or pass its first token if that tells the answers apart."
)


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


@dataclass(frozen=True, repr=False)
class Answers:
    """One token for all inputs, or one for each."""

    name: str
    tokens: tuple[int | str, ...]
    is_shared: bool

    @classmethod
    def parse(cls, value: Any, name: str) -> "Answers":
        value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
        if isinstance(value, str | Mapping | Set) or not isinstance(value, Iterable):
            return cls(name, (_token(value, name),), True)
        items = [item.tolist() if isinstance(item, Tensor | np.ndarray) else item for item in value]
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

    def require_count(self, inputs: int) -> None:
        if not self.is_shared and len(self.tokens) != inputs:
            raise InputError(
                f"{self.name} has {len(self.tokens)} answers, but there are {inputs} inputs. Give one token for all "
                "of them, or one for each."
            )

    def _whose(self, number: int) -> str:
        return f"The {self.name} answer" if self.is_shared else f"The {self.name} answer for input {number}"

    def _id(self, number: int, find_tokenizer: Callable[[], Any]) -> int:
        if not isinstance(text := self.tokens[number], str):
            return text
        if (tokenizer := find_tokenizer()) is None:
            raise InputError(f"{self._whose(number)} is a string, but there is no tokenizer. Pass token ids.")
        pieces = _pieces(tokenizer, text)
        if len(pieces) != 1:
            spelled = [decoded(tokenizer, [piece]) for piece in pieces]
            raise InputError(
                f"{self._whose(number)}, {text!r}, is {len(pieces)} tokens: {spelled}. {_ONE_TOKEN}"
            )
        if pieces[0] == tokenizer.unk_token_id and text.strip() != tokenizer.unk_token:
            raise InputError(f"{self._whose(number)}, {text!r}, is not in the tokenizer's vocabulary.")
        return pieces[0]

    def as_ids(self, find_tokenizer: Callable[[], Any]) -> "Answers":
        ids = tuple(self._id(number, find_tokenizer) for number in range(len(self.tokens)))
        return Answers(self.name, ids, self.is_shared)

    def of_inputs(self, numbers: Sequence[int], vocabulary: int) -> Int[Tensor, "input"]:
        """For answers that are ids."""
        if not self.is_shared and max(numbers) >= len(self.tokens):
            raise InputError(f"{self.name} has {len(self.tokens)} answers, so input {max(numbers)} has none.")
        ids = [int(self.tokens[0 if self.is_shared else number]) for number in numbers]
        for number, token in zip(numbers, ids, strict=True):
            if not 0 <= token < vocabulary:
                raise InputError(
                    f"{self._whose(number)} has id {token}, but the model has {vocabulary} logits."
                )
        return torch.tensor(ids, device="cpu")
