"""Tokens' labels, with nothing in them that would not show."""

import unicodedata

# Controls, marks of direction or of no width, halves of a pair, and spaces of every kind.
_UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp", "Zs"}


def visible(token: str) -> str:
    """A token with a word in it keeps its spaces, and one with none shows them."""
    text = "".join(
        letter.encode("unicode_escape").decode() if unicodedata.category(letter) in _UNSEEN else letter
        for letter in token
    )
    return text if token.strip() else text.replace(" ", "␣") or "∅"
