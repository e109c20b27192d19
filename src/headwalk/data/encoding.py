"""Strings and conversations to token ids.

An `Encoder` learns from one sample which special tokens its tokenizer puts round a text, and then adds them itself.
That lets it put BOS first or not as the user asks, and tokenize a text of any length a piece at a time.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import chain, dropwhile, islice
from typing import Any

from headwalk.data.conversations import Conversation
from headwalk.errors import InputError

Encode = Callable[[str], list[int]]
PIECE_CHARACTERS = 2**16
MAX_UNBROKEN_CHARACTERS = 2**21
_MARGIN = 1024
# How a unigram tokenizer splits a word can depend on its far end, so words are cut only as a last resort.
_LONGEST_WORD = 2**18
_WORD_END = re.compile(r"(?<=\S)\s")
_CLOCK_READING = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


def bos_of(source: Any) -> int | None:
    """Of a tokenizer or a config. BERT's [CLS] plays the part of BOS."""
    starts = (getattr(source, name, None) for name in ("bos_token_id", "cls_token_id"))
    return next((token for token in starts if token is not None), None)


def rendered(owner: Any, conversation: Conversation, moment: datetime, **options: bool) -> str:
    """By a tokenizer's or a processor's chat template, for which the time is `moment`."""
    given: dict[str, Any] = {"tools": conversation.tools} if conversation.tools else {}
    template = owner.chat_template
    if isinstance(template, dict):
        template = template.get("tool_use" if given and "tool_use" in template else "default", "")
    # transformers passes no function of ours to a template, so the time goes into its source.
    dated = _CLOCK_READING.sub(lambda call: json.dumps(moment.strftime(call[2])), template)
    if dated != template:
        given["chat_template"] = dated
    return owner.apply_chat_template(conversation.messages, tokenize=False, **given, **options)


def _cut(text: str, encode: Encode, done: int) -> tuple[list[int], int, int] | None:
    """The new tokens up to a safe place near the end, that place, and how many tokens the margin before it has."""
    last = len(text) - 2 * _MARGIN
    word_ends = (match.start() for match in _WORD_END.finditer(text, last, last + _MARGIN))
    inside_words = range(last, last + 128) if len(text) > _LONGEST_WORD else ()
    whole = encode(text)
    for place in chain(islice(word_ends, 8), inside_words):
        before, both = encode(text[place - _MARGIN : place]), encode(text[place - _MARGIN :])
        after = both[len(before) :]
        # Encoded from the margin on, the text must break there and go on as it does in the whole.
        if (
            before
            and after
            and both[: len(before)] == before
            and whole[-len(after) - 1 :] == [before[-1], *after]
        ):
            return whole[done : -len(after)], place, len(before)
    return None


def token_stream(pieces: Iterable[str], encode: Encode) -> Iterator[int]:
    """The tokens of a text that comes in pieces, exactly as the tokenizer would give them for the whole.

    A tokenizer treats the ends of a string specially, and may merge across any place where it is cut. So each piece
    is encoded with some text on both sides, and is cut only where a token is seen to end.
    """
    held: list[str] = []
    size = 0
    wanted = PIECE_CHARACTERS
    # The number of tokens at the start of the held text that have been yielded already.
    done = 0
    for piece in pieces:
        for start in range(0, len(piece), PIECE_CHARACTERS):
            held.append(piece[start : start + PIECE_CHARACTERS])
            size += len(held[-1])
            if size < wanted:
                continue
            text = "".join(held)
            if (found := _cut(text, encode, done)) is not None:
                tokens, place, done = found
                yield from tokens
                held = [text[place - _MARGIN :]]
                size = len(held[0])
                wanted = PIECE_CHARACTERS
            elif size <= MAX_UNBROKEN_CHARACTERS:
                wanted = 2 * size
            else:
                raise InputError(
                    f"The text goes on for more than {MAX_UNBROKEN_CHARACTERS:,} characters with no place where "
                    "its tokens can be cut. Check that it is ordinary text."
                )
    yield from encode("".join(held))[done:]


class Encoder:
    """Puts BOS first or not, as asked, and never twice."""

    def __init__(self, tokenizer: Any, bos: bool | None, host_adds_bos: bool | None) -> None:
        if tokenizer is None:
            raise InputError(
                "The inputs are text, but the model has no tokenizer. Pass tokenizer=, or token ids."
            )
        self._tokenizer = tokenizer
        self.bos_id: Any = bos_of(tokenizer)
        plain, special = self._plain("a"), tokenizer("a")["input_ids"]
        start = next((i for i in range(len(special)) if special[i : i + len(plain)] == plain), 0)
        self._lead, self.tail = special[:start], special[start + len(plain) :]
        tokenizer_adds_bos = self._lead[:1] == [self.bos_id]
        self._lead = self._lead[1:] if tokenizer_adds_bos else self._lead
        if bos and self.bos_id is None:
            raise InputError("bos=True, but this tokenizer has no BOS token.")
        habit = tokenizer_adds_bos if host_adds_bos is None else host_adds_bos and self.bos_id is not None
        self.adds_bos = habit if bos is None else bos

    def _plain(self, text: str) -> list[int]:
        try:
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        except TypeError as error:
            raise InputError(f"The tokenizer cannot encode {text[:40]!r}: {error}") from error

    def encode(self, text: str, max_length: int | None = None) -> list[int]:
        """No tokens for an empty string, not even special ones. Of a long text, only what is needed is read."""
        if max_length is None:
            body = self._plain(text)
        else:
            # A few more, since a BOS that the text itself begins with is dropped.
            body = list(islice(token_stream([text], self._plain), 2 * max_length + 8))
        if not body:
            return []
        ids = self._lead + body
        if self.adds_bos:
            ids = [self.bos_id, *dropwhile(lambda token: token == self.bos_id, ids)]
        if max_length is not None:
            ids = ids[: max(1, max_length - len(self.tail))]
        return ids + self.tail

    def encode_conversation(
        self, conversation: Conversation, number: int, moment: datetime, **options: bool
    ) -> list[int]:
        """The template decides on BOS and every other special token."""
        if not getattr(self._tokenizer, "chat_template", None):
            raise InputError(
                f"Input {number} is a conversation, but the tokenizer has no chat template. Use an instruction-tuned "
                "model, set tokenizer.chat_template, or write the conversation out as one string."
            )
        if any(
            message.get("content") is None and "tool_calls" not in message
            for message in conversation.messages
        ):
            raise InputError(
                f"Input {number} has a message with no content, which a template would print as 'None'."
            )
        try:
            text = rendered(self._tokenizer, conversation, moment, **options)
        except Exception as error:
            # A template is a program, and may raise anything.
            raise InputError(f"The chat template refuses input {number}: {error}") from error
        return self._plain(text)

    def windows(self, texts: Iterable[str], length: int) -> Iterator[list[int]]:
        """The texts, joined by newlines and cut into inputs of exactly `length` tokens."""
        start: list[Any] = [self.bos_id, *self._lead] if self.adds_bos else self._lead
        room = length - len(start) - len(self.tail)
        if room < 1:
            raise InputError(f"A window of {length} tokens has no room for text beside its special tokens.")
        joined = ("\n" + text if number else text for number, text in enumerate(texts))
        tokens = token_stream(joined, self._plain)
        is_first = True
        while len(body := list(islice(tokens, room))) == room:
            yield [*start, *body, *self.tail]
            is_first = False
        if is_first:
            raise InputError(f"The text has {len(body)} tokens, too few for one window of {length}.")
