"""The text of a row of token ids, and the characters that each token covers."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

_BROKEN = "\ufffd"
# A character has at most four bytes, so a longer run of broken ones is really in the text.
_LONGEST_WAIT = 8


def decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _letters(text: str) -> str:
    return "".join(
        c
        for c in unicodedata.normalize("NFKD", text).casefold()
        if not (c.isspace() or unicodedata.combining(c))
    )


def as_spelled(tokenizer: Any, text: str) -> str:
    """The text as its tokens would decode, if that changes only case, accents and spaces."""
    again = decoded(tokenizer, tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]).strip()
    return text.replace(text.strip(), again) if again and _letters(again) == _letters(text) else text


class Spelling:
    """Works from the ids, since generated tokens are often not those that their text would be cut into.

    A token is decoded after the one before it, which keeps its leading space. `extend` adds generated ones.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.pieces: list[str] = []
        # Whether each token also holds the first bytes of the next character.
        self._spills: list[bool] = []
        # The tokens to decode a new one after, how many of them are settled, and how much of their text is known.
        self._context: list[int] = []
        self._settled = self._known = 0

    def extend(self, ids: Sequence[int]) -> "Spelling":
        """`ids` begins with those that it has already."""
        for token in ids[len(self.pieces) :]:
            self._context.append(token)
            text = decoded(self._tokenizer, self._context)
            spills = text.endswith(_BROKEN) and len(self._context) - self._settled < _LONGEST_WAIT
            text = text.rstrip(_BROKEN) if spills else text
            self.pieces.append(text[self._known :])
            self._spills.append(spills)
            if spills:
                self._known = max(self._known, len(text))
            else:
                self._context = self._context[self._settled :]
                self._settled, self._known = len(self._context), len(decoded(self._tokenizer, self._context))
        return self

    def covering(self, wanted: str, count: int, prompt: int) -> tuple[Bool[np.ndarray, "token"], bool]:
        """Among the first `count` tokens, those that cover any occurrence.

        And whether an occurrence was completed by a generated token, after some of its own tokens had run.
        """
        sizes = np.fromiter(map(len, self.pieces), np.int64, count)
        text, chosen, is_late = "".join(self.pieces[:count]), np.zeros(count, bool), False
        starts, stops = sizes.cumsum() - sizes, sizes.cumsum() + np.array(self._spills[:count], bool)
        place = text.find(wanted)
        while place >= 0:
            first, stop = stops.searchsorted(place, "right"), starts.searchsorted(place + len(wanted))
            chosen[first:stop] = True
            is_late |= bool(stop > max(prompt, first + 1))
            place = text.find(wanted, place + 1)
        return chosen, is_late
