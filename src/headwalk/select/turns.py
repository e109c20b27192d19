"""Reading a conversation's turns from its token ids.

A chat template writes each message between two markers: an opener, which says whose turn it is, and a closer. Either
may be missing. Markers are sought in the text that the ids spell, since some are plain text, which is cut into tokens
differently beside different words. Each one found is a mark, and the marks in order give the turns. A mark where the
template would write none is refused, unless the model generated it.
"""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from headwalk.record.token_text import decoded, special_ids


class Spelling(dict[int, str]):
    """Each token's text. A marker needs no context, so unlike in `TokenText` an id is decoded once for all inputs."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special_ids = special_ids(tokenizer)
        # A token keeps its leading space only after another.
        self._before = self.ids_of("a")[-1:]

    def ids_of(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def text_of(self, ids: list[int]) -> str:
        return "".join(self[token] for token in ids)

    def __missing__(self, token: int) -> str:
        if token in self.special_ids:
            # As the template writes it. A decoder may take some of its characters for spaces.
            self[token] = self.tokenizer.convert_ids_to_tokens(token)
        else:
            skipped = len(decoded(self.tokenizer, self._before))
            self[token] = decoded(self.tokenizer, [*self._before, token])[skipped:]
        return self[token]


class Marker(NamedTuple):
    """Its parts are special tokens, words and signs. Tokenizers add and drop white space, so none is required."""

    parts: tuple[str, ...]
    space_before: str = ""
    space_after: str = ""

    @property
    def pattern(self) -> str:
        body = r"\s*".join(map(re.escape, self.parts))
        start = r"(?<!\w)" if self.parts[0].isalnum() else ""
        end = r"(?!\w)" if self.parts[-1].isalnum() else ""
        return _at_most(self.space_before) + start + body + end + _at_most(self.space_after)


def _at_most(space: str) -> str:
    """Any more white space than the template writes is the message's own."""
    if lines := space.count("\n"):
        return rf"(?: ?\n){{0,{lines}}}"
    return " ?" if space else ""


@dataclass(eq=False)
class TurnMarkers:
    """What was learnt from one chat template. A marker that a role does not have has no parts."""

    spelling: Spelling
    openers: dict[str, Marker] = field(default_factory=dict)
    closers: dict[str, Marker] = field(default_factory=dict)
    # The role whose turn begins with no opener: after a role's closer, or for None at the start of the text.
    follows: dict[str | None, str] = field(default_factory=dict)
    # The tokens that the template was seen to write, without those that begin an opener.
    inner_ids: set[int] = field(default_factory=set)
    # Why a role's turns cannot be found.
    unreadable: dict[str, str] = field(default_factory=dict)

    @cached_property
    def end_of_answer(self) -> Marker:
        """A model may stop with EOS, whatever the template writes."""
        eos = getattr(self.spelling.tokenizer, "eos_token", None)
        return Marker((eos,) if eos else ())

    @cached_property
    def in_order(self) -> list[Marker]:
        """The longest come first, since one may begin with another."""
        markers = *self.openers.values(), *self.closers.values(), self.end_of_answer
        return sorted((marker for marker in markers if marker.parts), key=lambda marker: -len(marker.parts))

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(f"({marker.pattern})" for marker in self.in_order))

    @cached_property
    def longest(self) -> int:
        """In characters, with room for white space."""
        return max(sum(len(part) + 4 for part in marker.parts) for marker in self.in_order)

    @cached_property
    def role_opened_by(self) -> dict[tuple[str, ...], str]:
        return {opener.parts: role for role, opener in self.openers.items()}

    def closes(self, parts: tuple[str, ...], role: str) -> bool:
        return parts == self.closers[role].parts or (
            role == "assistant" and parts == self.end_of_answer.parts
        )


class Turn(NamedTuple):
    role: str
    # Its tokens, without its markers and with them.
    text: slice
    whole: slice
    # The token that showed it had begun, which for a turn with no opener is in the turn before.
    announced_at: int


class UnclearTurnsError(Exception):
    """Its message goes on from "Input 3 ..."."""


class _Mark(NamedTuple):
    parts: tuple[str, ...]
    start: int
    stop: int


class _OpenTurn(NamedTuple):
    role: str
    start: int
    text_start: int
    announced_at: int


class Transcript:
    """One input's text and marks, counted in characters. Only the tokens that are new since the last time are read."""

    def __init__(self, markers: TurnMarkers) -> None:
        self._markers = markers
        self._ids = np.zeros(0, np.int64)
        self._text = ""
        # Where each token's text begins, and then where the last one ends.
        self._edges = [0]
        self._marks: list[_Mark] = []

    def turns(self, ids: Int[np.ndarray, "token"], generated: Bool[np.ndarray, "token"]) -> list[Turn]:
        self._read(ids)
        if not self._marks:
            return []
        markers, turns = self._markers, []
        turn = self._unmarked_first_turn()
        closed_at = 0
        for mark in self._marks:
            role, token = markers.role_opened_by.get(mark.parts), self._token_at(mark.start)
            if turn is None:
                if role is None:
                    continue
                self._require_no_text(closed_at, mark.start, generated)
            elif markers.closes(mark.parts, turn.role):
                turns.append(self._ended(turn, mark.start, mark.stop))
                following = markers.follows.get(turn.role)
                turn = None if following is None else _OpenTurn(following, mark.stop, mark.stop, token)
                closed_at = mark.stop
                continue
            elif role is not None and (text_stop := self._cut_short(turn, role, mark, generated)) is not None:
                # A turn with no opener and no text was only a guess.
                if turn.start < turn.text_start or self._text[turn.start : text_stop].strip():
                    turns.append(self._ended(turn, text_stop, mark.start))
            elif generated[token]:
                continue
            else:
                raise UnclearTurnsError(
                    f"has {self._text[mark.start : mark.stop].strip()!r} at position {token}, inside a turn of "
                    f"{turn.role!r}. Either a message quotes that marker, or the turn before it was not closed"
                )
            turn = _OpenTurn(role, mark.start, mark.stop, token)
        if turn is None:
            self._require_no_text(closed_at, len(self._text), generated)
            return turns
        return [*turns, self._ended(turn, len(self._text), len(self._text))]

    def _read(self, ids: Int[np.ndarray, "token"]) -> None:
        markers = self._markers
        shared = min(len(ids), len(self._ids))
        differing = np.flatnonzero(ids[:shared] != self._ids[:shared])
        kept = int(differing[0]) if len(differing) else shared
        del self._edges[kept + 1 :]
        # A marker may have begun among the last tokens that are kept.
        resume = max(0, self._edges[-1] - markers.longest)
        while self._marks and self._marks[-1].stop > resume:
            resume = min(resume, self._marks.pop().start)
        pieces = [markers.spelling[token] for token in ids[kept:].tolist()]
        self._ids, self._text = ids, self._text[: self._edges[-1]] + "".join(pieces)
        for piece in pieces:
            self._edges.append(self._edges[-1] + len(piece))
        for found in markers.pattern.finditer(self._text, resume):
            assert found.lastindex is not None
            self._marks.append(_Mark(markers.in_order[found.lastindex - 1].parts, *found.span()))

    def _token_at(self, character: int) -> int:
        return bisect_right(self._edges, character) - 1

    def _is_special(self, token: int) -> bool:
        return int(self._ids[token]) in self._markers.spelling.special_ids

    def _is_word(self, token: int) -> bool:
        return not self._is_special(token) and bool(self._markers.spelling[int(self._ids[token])].strip())

    def _unmarked_first_turn(self) -> _OpenTurn | None:
        """Text before any other marker than the user's is the end of a turn whose start was cut off."""
        markers, mark = self._markers, self._marks[0]
        role = markers.follows.get(None)
        if role is None or mark.parts not in (markers.openers["user"].parts, markers.closers[role].parts):
            return None
        first = next(filter(self._is_word, range(self._token_at(mark.start))), None)
        return None if first is None else _OpenTurn(role, self._edges[first], self._edges[first], first)

    def _cut_short(
        self, turn: _OpenTurn, role: str, opener: _Mark, generated: Bool[np.ndarray, "token"]
    ) -> int | None:
        """Where a turn's text ends, if it can end at this opener without its closer."""
        token = self._token_at(opener.start)
        if not self._markers.closers[turn.role].parts:
            return opener.start if role != turn.role or self._is_special(token) else None
        is_empty = opener.start == turn.text_start
        was_stopped = generated[token - 1] and not generated[token]
        if is_empty or was_stopped:
            return opener.start
        # Some templates have another closer for a tool call.
        return self._edges[token - 1] if turn.role == "assistant" and self._is_special(token - 1) else None

    def _require_no_text(self, start: int, stop: int, generated: Bool[np.ndarray, "token"]) -> None:
        """Between turns. A special token may open something else there: another role's turn, or a list of tools."""
        for token in range(self._token_at(start), self._token_at(stop)):
            if generated[token]:
                return
            if self._is_special(token) and int(self._ids[token]) not in self._markers.inner_ids:
                return
            if not self._is_word(token):
                continue
            text = self._text[self._edges[token] : stop]
            begun = "".join(text.split())
            is_cut_opener = any(
                "".join(own.parts).startswith(begun) for own in self._markers.openers.values()
            )
            if stop == len(self._text) and is_cut_opener:
                return
            if start == 0:
                raise UnclearTurnsError(
                    f"begins with {text[:40]!r}, which is in no turn. Either its start was cut off, or the "
                    "tokenizer's chat template did not write it"
                )
            raise UnclearTurnsError(
                f"has {text[:40]!r} at position {token}, between two turns. Either a message quotes the marker "
                "before that, or the tokenizer's chat template did not write it"
            )

    def _ended(self, turn: _OpenTurn, text_stop: int, stop: int) -> Turn:
        """A token with any of the message is text. Any other belongs to the turn in which it ends."""
        first = self._token_at(turn.text_start)
        text = slice(first, bisect_left(self._edges, text_stop) if text_stop > turn.text_start else first)
        whole = slice(self._token_at(turn.start), max(text.stop, self._token_at(stop)))
        return Turn(turn.role, text, whole, turn.announced_at)
