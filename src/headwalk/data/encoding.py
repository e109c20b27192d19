"""Strings and conversations to token ids, under one explicit BOS rule."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any

from headwalk.data.conversations import Conversation
from headwalk.data.token_stream import token_stream
from headwalk.errors import InputError
from headwalk.record.fingerprints import digest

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


class Encoder:
    """Puts BOS first or not, as asked, and never twice."""

    def __init__(self, tokenizer: Any, bos: bool | None, host_adds_bos: bool | None) -> None:
        if tokenizer is None:
            raise InputError(
                "The inputs are text, but the model has no tokenizer. Pass tokenizer=, or token ids."
            )
        self._tokenizer, self._bos = tokenizer, bos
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
        """No tokens for an empty string, not even special ones."""
        if max_length is None:
            body = self._plain(text)
        else:
            # A few more, since `_framed` drops a BOS that the text itself begins with.
            body = list(islice(token_stream([text], self._plain), 2 * max_length + 8))
        return self._framed(body, max_length) if body else []

    @cached_property
    def template(self) -> str:
        """A digest of the chat template, for the protocol."""
        return digest(repr(self._tokenizer.chat_template))

    def encode_conversation(
        self, conversation: Conversation, number: int, moment: datetime, **options: bool
    ) -> list[int]:
        """The template decides on BOS and every other special token, unless `bos` was given."""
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
        ids = self._plain(text)
        if self._bos is None:
            return ids
        body = ids[1:] if ids[:1] == [self.bos_id] else ids
        return [self.bos_id, *body] if self._bos else body

    def _framed(self, body: list[int], max_length: int | None) -> list[int]:
        ids = self._lead + body
        if self.adds_bos:
            while ids[:1] == [self.bos_id]:
                ids = ids[1:]
            ids = [self.bos_id, *ids]
        return self.shortened(ids + self.tail, max_length)

    def shortened(self, ids: list[int], max_length: int | None) -> list[int]:
        """Still with the special tokens that close a text."""
        if max_length is None or len(ids) <= max_length:
            return ids
        return (ids[: max(1, max_length - len(self.tail))] + self.tail)[:max_length]

    def windows(self, texts: Iterable[str], length: int) -> Iterator[list[int]]:
        """The texts, joined by newlines and cut into inputs of exactly `length` tokens."""
        start: list[Any] = [self.bos_id, *self._lead] if self.adds_bos else self._lead
        room = length - len(start) - len(self.tail)
        if room < 1:
            raise InputError(f"A window of {length} tokens has no room for text beside its special tokens.")
        joined = ("\n" + text if number else text for number, text in enumerate(texts))
        tokens, is_first = token_stream(joined, self._plain), True
        while len(body := list(islice(tokens, room))) == room:
            yield [*start, *body, *self.tail]
            is_first = False
        if is_first:
            raise InputError(f"The text has {len(body)} tokens, too few for one window of {length}.")
