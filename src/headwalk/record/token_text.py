"""The text of a row of token ids, and the characters that each token covers."""

import unicodedata
from collections.abc import Sequence, Set
from typing import Any

import numpy as np
from jaxtyping import Bool

_BROKEN = "\ufffd"
# A character has at most four bytes, so a longer run of broken ones is really in the text.
_LONGEST_WAIT = 8
# How the Unicode names begin in the scripts that put no spaces between words.
_UNSPACED = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "BOPOMOFO", "YI "),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "TAI ", "NEW TAI", "JAVANESE", "BALINESE"),
)


def decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _letters(text: str) -> str:
    return "".join(
        c
        for c in unicodedata.normalize("NFKD", text).casefold()
        if not (c.isspace() or unicodedata.combining(c))
    )


def as_decoded(tokenizer: Any, text: str) -> str:
    """The text as its tokens would decode, if that changes only case, accents and spaces."""
    again = decoded(tokenizer, tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]).strip()
    return text.replace(text.strip(), again) if again and _letters(again) == _letters(text) else text


def special_ids(tokenizer: Any) -> frozenset[int]:
    """With added markup such as `<think>`, which many tokenizers do not flag as special."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    markup = (n for n, token in added.items() if token.special or token.content.startswith(("<", "[")))
    return frozenset([*getattr(tokenizer, "all_special_ids", ()), *markup])


def _joins_words(character: str) -> bool:
    is_in_word = character == "_" or unicodedata.category(character)[0] in "LMN"
    return is_in_word and not unicodedata.name(character, "").startswith(_UNSPACED)


def _splits_a_word(text: str, place: int) -> bool:
    return 0 < place < len(text) and _joins_words(text[place - 1]) and _joins_words(text[place])


class TokenText:
    """Works from the ids, since generated tokens are often not those that their text would be cut into.

    A token is decoded after the one before it, which keeps its leading space. `extend` adds generated ones.

    tokenizers' `DecodeStream` would not do. It gives a split character's neighbours to the character's last token,
    and tokenizers that are written in Python, such as ByT5's, cannot use it.
    """

    def __init__(self, tokenizer: Any, special_ids: Set[int] = frozenset()) -> None:
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self.pieces: list[str] = []
        self._is_special: list[bool] = []
        # Whether each token also holds the first bytes of the next character.
        self._spills: list[bool] = []
        # The tokens to decode a new one after, how many of them are settled, and how much of their text is known.
        self._context: list[int] = []
        self._settled = 0
        self._known = 0

    def extend(self, ids: Sequence[int]) -> "TokenText":
        """`ids` begins with those that it has already."""
        for token in ids[len(self.pieces) :]:
            self._context.append(token)
            text = decoded(self._tokenizer, self._context)
            spills = text.endswith(_BROKEN) and len(self._context) - self._settled < _LONGEST_WAIT
            text = text.rstrip(_BROKEN) if spills else text
            self.pieces.append(text[self._known :])
            self._spills.append(spills)
            self._is_special.append(token in self._special_ids)
            if spills:
                self._known = max(self._known, len(text))
            else:
                self._context = self._context[self._settled :]
                self._settled = len(self._context)
                self._known = len(decoded(self._tokenizer, self._context))
        return self

    def covering(
        self, wanted: str, generated: Bool[np.ndarray, "token"], parts: bool
    ) -> tuple[Bool[np.ndarray, "token"], bool]:
        """Among the tokens that `generated` describes, those that cover any occurrence: as whole words, unless `parts`.

        And whether a generated token has changed the choice among those before it, by completing an occurrence or by
        making a longer word of one.
        """
        count = len(generated)
        sizes = np.fromiter(map(len, self.pieces), np.int64, count)
        text = "".join(self.pieces[:count])
        starts = sizes.cumsum() - sizes
        stops = sizes.cumsum() + np.array(self._spills[:count], bool)
        chosen = np.zeros(count, bool)
        is_late = False
        begin = -1
        while (begin := text.find(wanted, begin + 1)) >= 0:
            end = begin + len(wanted)
            first, stop = int(stops.searchsorted(begin, "right")), int(starts.searchsorted(end))
            specials = (self.pieces[n].strip() for n in range(first, stop) if self._is_special[n])
            if any(special not in wanted for special in specials):
                continue
            if not parts and _splits_a_word(text, begin):
                continue
            ends_a_token = stop < count and starts[stop] == end
            # Neither the model nor the user takes a word away from the other by going on from it.
            ends_a_turn = ends_a_token and generated[stop - 1] != generated[stop]
            if not parts and _splits_a_word(text, end) and not ends_a_turn:
                is_late |= bool(ends_a_token and generated[stop])
                continue
            chosen[first:stop] = True
            is_late |= bool(stop > first + 1 and generated[stop - 1])
        return chosen, is_late
