"""The tokens of a text of any length, a piece at a time, exactly as the tokenizer would give them for the whole.

A tokenizer treats the ends of a string specially, and may merge across any place where it is cut. So each piece
is encoded with some text on both sides, and is cut only where a token is seen to end.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from headwalk.errors import InputError

Encode = Callable[[str], list[int]]
PIECE_CHARACTERS = 2**16
MAX_UNBROKEN_CHARACTERS = 2**21
_MARGIN = 1024
# How a unigram tokenizer splits a word can depend on its far end, so words are cut only as a last resort.
_LONGEST_WORD = 2**18
_WORD_END = re.compile(r"(?<=\S)\s")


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
    # `done` is the number of tokens at the start of the held text that have been yielded already.
    held: list[str] = []
    size, done, wanted = 0, 0, PIECE_CHARACTERS
    for piece in pieces:
        for start in range(0, len(piece), PIECE_CHARACTERS):
            held.append(piece[start : start + PIECE_CHARACTERS])
            if (size := size + len(held[-1])) < wanted:
                continue
            text = "".join(held)
            if (found := _cut(text, encode, done)) is not None:
                tokens, place, done = found
                yield from tokens
                held, size, wanted = [text[place - _MARGIN :]], len(text) - place + _MARGIN, PIECE_CHARACTERS
            elif (wanted := 2 * size) > 2 * MAX_UNBROKEN_CHARACTERS:
                raise InputError(
                    f"The text goes on for more than {MAX_UNBROKEN_CHARACTERS:,} characters with no place where "
                    "its tokens can be cut. Check that it is ordinary text."
                )
    yield from encode("".join(held))[done:]
