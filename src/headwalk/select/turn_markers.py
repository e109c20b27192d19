"""Learning a chat template's turn markers, by giving it conversations whose messages are known words.

What the template writes between two such words is one turn's closer and the next one's opener. What it writes after
the last word of a conversation tells which part is the closer. An opener is only a turn's heading: whatever else the
template adds, such as a date or a thinking block, is part of the turn's text. At the end, the same conversations are
read back from their token ids, and a role whose words are not found in its own turns is refused.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from headwalk.select.turns import Marker, Spelling, Transcript, TurnMarkers, UnclearTurnsError

_USUAL_ROLES = ("user", "assistant", "system", "tool")
_WORDS = ("Quokka", "Narwhal", "Axolotl", "Pangolin")
# A tool's name and its call's id. Some templates require nine characters.
_TOOL = "wombat123"

# Special tokens, words, runs of white space and single signs.
Parts = tuple[str, ...]


class TemplateError(Exception):
    """Its message goes on from "The chat template ..."."""


class _Sample(NamedTuple):
    roles: Sequence[str]
    text: str
    # What the template wrote before each message, and after the last.
    between: list[Parts]


def turn_markers(tokenizer: Any, role: str) -> TurnMarkers:
    """With those of `role`, if the template has any."""
    return _learnt(tokenizer, str(tokenizer.chat_template), None if role in _USUAL_ROLES else role)


@lru_cache(maxsize=8)
def _learnt(tokenizer: Any, template: str, other_role: str | None) -> TurnMarkers:
    """`template` is for the cache, since a tokenizer can be given another."""
    learner = _Learner(tokenizer)
    markers = learner.markers
    for role in filter(None, ("system", "tool", other_role)):
        try:
            learner.add(role)
        except TemplateError as reason:
            markers.unreadable[role] = str(reason)

    spelling = markers.spelling
    for sample in (learner.chat, *learner.samples.values()):
        markers.inner_ids.update(spelling.ids_of(sample.text))
    first_parts = {opener.parts[0] for opener in markers.openers.values() if opener.parts}
    markers.inner_ids = {token for token in markers.inner_ids if spelling[token].strip() not in first_parts}

    if not (_reads_back(markers, learner.chat) and _reads_back(markers, learner.prompt)):
        raise TemplateError(f"has no markers by which its turns can be told apart in {learner.chat.text!r}")
    for role, sample in learner.samples.items():
        if not _reads_back(markers, sample):
            markers.unreadable[role] = f"has no markers by which that turn can be found in {sample.text!r}"
    return markers


def _reads_back(markers: TurnMarkers, sample: _Sample) -> bool:
    """Whether each message has a turn of its own role. The template may add a system turn, and a last one."""
    spelling = markers.spelling
    ids = spelling.ids_of(sample.text)
    try:
        turns = Transcript(markers).turns(np.array(ids), np.zeros(len(ids), bool))
    except UnclearTurnsError:
        return False
    turns = [turn for turn in turns if turn.role != "system" or "system" in sample.roles]
    return len(turns) >= len(sample.roles) and all(
        turn.role == role
        and spelling.text_of(spelling.ids_of(word)).strip() in spelling.text_of(ids[turn.text])
        for turn, role, word in zip(turns, sample.roles, _WORDS, strict=False)
    )


def _shared_start(*texts: Parts) -> Parts:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return tuple(column[0] for column in columns)


def _marker(text: Parts) -> Marker:
    whole = "".join(text)
    before, after = whole[: len(whole) - len(whole.lstrip())], whole[len(whole.rstrip()) :]
    return Marker(tuple(part for part in text if not part.isspace()), before, after)


class _Learner:
    """It starts with the user's and the assistant's markers, which every template has."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        spelling = Spelling(tokenizer)
        self.markers = TurnMarkers(spelling)
        self._specials = {spelling[token].strip() for token in spelling.special_ids} - {""}
        self.chat = self._sample(["user", "assistant", "user", "assistant"])
        self.prompt = self._sample(["user", "assistant", "user"], add_generation_prompt=True)
        # One for each further role that has been learnt.
        self.samples: dict[str, _Sample] = {}

        _, to_answer, to_question, to_last_answer, after_answer = self.chat.between
        closer = _shared_start(to_answer, self._sample(["user"]).between[-1])
        # A template may end the whole conversation differently from an answer within it.
        answer_closer = _shared_start(to_question, after_answer) or _shared_start(to_question, closer)
        self.markers.closers = {"user": _marker(closer), "assistant": _marker(answer_closer)}
        user = self._after(to_question, answer_closer)
        assistant = self._after(_shared_start(to_answer, to_last_answer), closer)
        # A generation prompt may stop before the heading that a finished answer has.
        prompted = self._after(self.prompt.between[-1], closer)
        if _marker(prompted).parts not in ((), _marker(assistant).parts):
            assistant = _shared_start(assistant, prompted)

        # The special token that begins every role's opener, in a template that has one.
        self._turn_start = next(
            (part for part in _shared_start(user, assistant)[:1] if part in self._specials), None
        )
        self.markers.openers["user"] = _marker(self._without_bos(user))
        self.markers.openers["assistant"] = _marker(self._heading(self._without_bos(assistant)))
        if not self.markers.openers["assistant"].parts:
            self.markers.follows["user"] = "assistant"
        if not self.markers.openers["user"].parts:
            raise TemplateError(f"writes nothing to mark the user's turns in {self.chat.text!r}")

    def add(self, role: str) -> None:
        """Learn a role that comes first, as a system prompt does, or else after an answer, as a tool's result does."""
        markers = self.markers
        if role != "tool":
            try:
                sample = self._sample([role, "user"])
            except TemplateError:
                if role == "system":
                    raise
            else:
                self._add(role, sample, self._after_start(sample.between[0]))
                return
        sample = self._sample(["user", "assistant", role, "assistant"])
        before, closer = sample.between[2], markers.closers["assistant"]
        found = re.search(closer.pattern, "".join(before)) if closer.parts else None
        self._add(role, sample, self._parts("".join(before)[found.end() :]) if found else before)

    def _add(self, role: str, sample: _Sample, before: Parts) -> None:
        markers, place = self.markers, sample.roles.index(role)
        taken = {own.parts: name for name, own in markers.openers.items() if own.parts}
        before = self._without_bos(tuple(takewhile(lambda part: part != _TOOL, before)))
        opener = _marker(self._heading(before))
        earlier = "".join(own.text for own in (self.chat, *self.samples.values()))
        if opener.parts in taken and not re.search(_marker(before).pattern, earlier):
            # As where a tool's result is a user's turn that starts with a tag.
            opener = _marker(before)

        following, after = sample.roles[place + 1], "".join(sample.between[place + 1])
        next_opener = markers.openers[following]
        found = re.search(next_opener.pattern, after) if next_opener.parts else None
        closing = self._parts(after[: found.start()] if found else after)
        closer = _marker(closing[max(self._special_places(closing), default=0) :])

        if not (found or closer.parts):
            raise TemplateError(
                f"writes that message into a turn of {following!r}, with nothing to mark where it ends"
            )
        if opener.parts in taken:
            raise TemplateError(f"writes that message as a turn of {taken[opener.parts]!r}")
        markers.openers[role], markers.closers[role] = opener, closer
        if not found:
            markers.follows[role] = following
        if not opener.parts and place == 0:
            markers.follows.setdefault(None, role)
        self.samples[role] = sample

    def _sample(self, roles: Sequence[str], **options: bool) -> _Sample:
        """A template for images may take a message's content only as a list of parts."""
        words = _WORDS[: len(roles)]
        problems = []
        for contents in (words, [[{"type": "text", "text": word}] for word in words]):
            messages = [
                {
                    "role": role,
                    "content": content,
                    **({"name": _TOOL, "tool_call_id": _TOOL} if role == "tool" else {}),
                }
                for role, content in zip(roles, contents, strict=True)
            ]
            try:
                text = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
            except Exception as error:
                # A template is a program, and may raise anything.
                problems.append(f"refuses a conversation of {', '.join(roles)} ({error})")
                continue
            found = tuple(re.findall("|".join(words), text))
            if found == words:
                return _Sample(roles, text, [self._parts(own) for own in re.split("|".join(words), text)])
            verb = "leaves out" if len(found) < len(words) else "moves or repeats"
            problems.append(f"{verb} a message in a conversation of {', '.join(roles)}")
        raise TemplateError(problems[0])

    def _parts(self, text: str) -> Parts:
        specials = sorted((special for special in self._specials if special in text), key=len, reverse=True)
        return tuple(re.findall("|".join([*map(re.escape, specials), r"[^\W_]+|\s+|."]), text))

    def _special_places(self, text: Parts) -> list[int]:
        return [place for place, part in enumerate(text) if part in self._specials]

    def _after(self, text: Parts, closer: Parts) -> Parts:
        """Where there is no closer, the white space between two turns goes with the opener."""
        return text[len(closer) :] if _marker(closer).parts else text

    def _without_bos(self, text: Parts) -> Parts:
        is_bos = text[:1] == (getattr(self._tokenizer, "bos_token", None),) != (self._turn_start,)
        return text[1:] if is_bos else text

    def _after_start(self, text: Parts) -> Parts:
        """Without what the template puts before any conversation."""
        if self._turn_start in text:
            return text[max(place for place, part in enumerate(text) if part == self._turn_start) :]
        start = re.split(self.markers.openers["user"].pattern, "".join(self.chat.between[0]))[0]
        return self._parts("".join(text).removeprefix(start))

    def _heading(self, text: Parts) -> Parts:
        """The first line. If the user's opener ends with a special token, so does this."""
        start = next((place for place, part in enumerate(text) if not part.isspace()), 0)
        stop = next((place for place in range(start, len(text)) if "\n" in text[place]), len(text))
        specials = [place for place in self._special_places(text[:stop]) if text[place] != self._turn_start]
        if specials and self._specials.intersection(self.markers.openers["user"].parts[-1:]):
            stop = specials[-1] + 1
        return text[:stop] + tuple(takewhile(str.isspace, text[stop:]))
