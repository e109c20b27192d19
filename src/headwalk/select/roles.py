"""`role`: choosing a conversation's turns by who speaks, and by number.

It has only the token ids, so it does not matter who applied the chat template. `turn_markers` learns how the template
marks a turn, and a `Transcript` finds those marks in one input.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int

from headwalk.errors import ArgumentTypeError, InputError
from headwalk.record import Tokens, whole_numbers
from headwalk.record.facts import Fact
from headwalk.select.lookups import Outcome, sought
from headwalk.select.per_input import ids_for, tokenizer_for
from headwalk.select.positions import slice_parts
from headwalk.select.selection import Selection, Slots
from headwalk.select.turn_markers import TemplateError, turn_markers
from headwalk.select.turns import Transcript, Turn, TurnMarkers, UnclearTurnsError

_BY_TEXT = "Choose the message by its text, with hw.matching(text)"


class _Slice(NamedTuple):
    """Python's own cannot be hashed before 3.12."""

    start: int | None
    stop: int | None
    step: int | None


class _Answer(NamedTuple):
    """For one input, as far as it had got."""

    ids: Int[np.ndarray, "token"]
    chosen: Bool[np.ndarray, "token"]
    # Whether a later token has changed the choice among those before it, by completing a marker.
    is_late: bool


@dataclass(frozen=True, repr=False)
class Role(Selection):
    name: str
    numbers: frozenset[int] | _Slice
    markers: bool = False
    tokenizer: Any = None

    def __repr__(self) -> str:
        arguments = [repr(self.name)]
        if isinstance(self.numbers, frozenset):
            arguments.append(repr(sorted(self.numbers) if len(self.numbers) > 1 else min(self.numbers)))
        elif self.numbers != (None, None, None):
            arguments.append(repr(slice(*self.numbers)))
        if self.markers:
            arguments.append("markers=True")
        return f"role({', '.join(arguments)})"

    @property
    def may_change_its_mind(self) -> bool:
        return True

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        slots = tokens.by_input(partial(self._of_inputs, lookups))
        lookups |= sought(repr(self), slots)
        return slots

    def _of_inputs(self, lookups: set[Fact], tokens: Tokens) -> Slots:
        all_ids = ids_for(self, tokens).numpy()
        markers = self._markers(tokenizer_for(self, self.tokenizer, tokens))
        all_real, generated = tokens.real.numpy(), tokens.generated.numpy()
        prompt_lengths = tokens.prompt_lengths.tolist()
        slots = np.zeros_like(all_real)
        for row, (number, real) in enumerate(zip(tokens.input_numbers, all_real, strict=True)):
            ids = all_ids[row][real]
            transcript = tokens.lasting.setdefault((markers, number), Transcript(markers))
            try:
                turns = transcript.turns(ids, generated[row][real])
            except UnclearTurnsError as problem:
                raise InputError(
                    f"{self} cannot tell the turns apart. Input {number} {problem}. {_BY_TEXT}, or by position."
                ) from None
            chosen = np.zeros(len(ids), bool)
            for turn in self._among(turns, prompt_lengths[row]):
                chosen[turn.whole if self.markers else turn.text] = True
            slots[row][real] = chosen
            if self._is_late(tokens.lasting, number, ids, chosen):
                lookups.add(Fact(Outcome.FOUND_LATE, repr(self)))
        return torch.from_numpy(slots)

    def _markers(self, tokenizer: Any) -> TurnMarkers:
        if not getattr(tokenizer, "chat_template", None):
            raise InputError(
                f"{self} learns how turns are marked from the chat template, and the tokenizer has none. Set "
                "tokenizer.chat_template to the one that wrote these inputs, and pass that tokenizer to hw.role. Or "
                "choose a message by its text, with hw.matching(text)."
            )
        try:
            markers = turn_markers(tokenizer, self.name)
        except TemplateError as problem:
            raise InputError(f"{self} cannot be used: the chat template {problem}. {_BY_TEXT}.") from None
        if self.name in markers.unreadable:
            roles = ", ".join(repr(name) for name in markers.openers if name not in markers.unreadable)
            raise InputError(
                f"{self} cannot be used: the chat template {markers.unreadable[self.name]}. The roles that it marks "
                f"are {roles}. {_BY_TEXT}."
            )
        return markers

    def _chosen_numbers(self, count: int) -> set[int]:
        if isinstance(self.numbers, _Slice):
            return set(range(count)[slice(*self.numbers)])
        return {number % count for number in self.numbers if -count <= number < count}

    def _among(self, turns: list[Turn], prompt_length: int) -> list[Turn]:
        own = [turn for turn in turns if turn.role == self.name]
        numbers = self._chosen_numbers(len(own))
        for count, turn in enumerate(own):
            is_later = turn.announced_at >= prompt_length
            if is_later and self._chosen_numbers(count) != numbers.intersection(range(count)):
                raise InputError(
                    f"{self} counts from the end, and another turn of {self.name!r} has begun since the prompt, so it "
                    f"would now mean other tokens. Count from the start, as in hw.role({self.name!r}, {count}), or "
                    "open a block for each turn of the chat."
                )
        return [own[number] for number in numbers]

    def _is_late(
        self,
        lasting: dict[Any, Any],
        number: int,
        ids: Int[np.ndarray, "token"],
        chosen: Bool[np.ndarray, "token"],
    ) -> bool:
        before = lasting.get((self, number))
        is_late = False
        if before is not None:
            shared = min(len(ids), len(before.ids))
            if np.array_equal(ids[:shared], before.ids[:shared]):
                is_late = before.is_late or not np.array_equal(chosen[:shared], before.chosen[:shared])
        lasting[self, number] = _Answer(ids, chosen, is_late)
        return is_late


def role(name: Any, turn: Any = None, *, markers: bool = False, tokenizer: Any = None) -> Selection:
    """The text of a conversation's turns that have this role, such as `"system"`, `"user"`, `"assistant"` or `"tool"`.

    The turns are found in the token ids, by the markers that the tokenizer's chat template writes. An answer that is
    still being generated is a turn too.

    Args:
        turn: Which of that role's turns: a number from 0, a list or a slice. Negative ones count from the end of the
            prompt. The default is all of them.
        markers: Include the tokens that open and close each turn. In many templates the first of them is the input's
            first token, a sink, which then gets most of the attention on the system prompt.
        tokenizer: The default is the one given to `profile`, or else the model's own.
    """
    if not isinstance(name, str) or not name:
        raise ArgumentTypeError(
            f"hw.role takes one role's name, such as 'system' or 'user', not {name!r}. Join several with |."
        )
    turn = slice(None) if turn is None else turn
    if not isinstance(turn, slice):
        return Role(name, frozenset(whole_numbers(turn, "hw.role's turn")), bool(markers), tokenizer)
    return Role(name, _Slice(*slice_parts(turn, "hw.role")), bool(markers), tokenizer)
