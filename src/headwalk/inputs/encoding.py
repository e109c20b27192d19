"""Strings to token ids, under one explicit BOS rule."""

from collections.abc import Iterable
from typing import Any

from headwalk.errors import InputError


class Encoder:
    """Puts BOS first or not, as asked, and never twice."""

    def __init__(self, tokenizer: Any, bos: bool | None, host_adds_bos: bool | None) -> None:
        if tokenizer is None:
            raise InputError(
                "The inputs are strings, but the model has no tokenizer. Pass tokenizer=, or token ids."
            )
        self._tokenizer = tokenizer
        # BERT's [CLS] plays the part of BOS.
        starts = (getattr(tokenizer, name, None) for name in ("bos_token_id", "cls_token_id"))
        self._bos_id = next((token for token in starts if token is not None), None)
        plain, special = self._plain("a"), tokenizer("a")["input_ids"]
        start = next((i for i in range(len(special)) if special[i : i + len(plain)] == plain), 0)
        self._lead, self._tail = special[:start], special[start + len(plain) :]
        tokenizer_adds_bos = self._lead[:1] == [self._bos_id]
        self._lead = self._lead[1:] if tokenizer_adds_bos else self._lead
        if bos and self._bos_id is None:
            raise InputError("bos=True, but this tokenizer has no BOS token.")
        habit = tokenizer_adds_bos if host_adds_bos is None else host_adds_bos and self._bos_id is not None
        self.adds_bos = habit if bos is None else bos

    def _plain(self, text: str) -> list[int]:
        try:
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        except TypeError as error:
            raise InputError(f"The tokenizer cannot encode {text[:40]!r}: {error}") from error

    def encode(self, text: str, max_length: int | None = None) -> list[int]:
        """No tokens for an empty string, not even special ones."""
        body = self._plain(text)
        return self._framed(body, max_length) if body else []

    def _framed(self, body: list[int], max_length: int | None) -> list[int]:
        ids = self._lead + body
        if self.adds_bos:
            while ids[:1] == [self._bos_id]:
                ids = ids[1:]
            ids = [self._bos_id, *ids]
        if max_length is None:
            return ids + self._tail
        return (ids[: max(1, max_length - len(self._tail))] + self._tail)[:max_length]

    def windows(self, texts: Iterable[str], length: int) -> list[list[int]]:
        """The texts, joined by newlines and cut into inputs of exactly `length` tokens."""
        room = length - self.adds_bos - len(self._lead) - len(self._tail)
        if room < 1:
            raise InputError(f"A window of {length} tokens has no room for text beside its special tokens.")
        body = self._plain("\n".join(texts))
        if len(body) < room:
            raise InputError(f"The text has {len(body)} tokens, too few for one window of {length}.")
        start = [self._bos_id] if self.adds_bos else []
        cuts = range(0, len(body) - room + 1, room)
        return [[*start, *self._lead, *body[cut : cut + room], *self._tail] for cut in cuts]  # type: ignore[list-item]
