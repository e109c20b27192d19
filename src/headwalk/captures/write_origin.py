"""A write remembers the token that it was added to, so that `unembed` can use that token's norm."""

from jaxtyping import Float
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record import Tokens

# Holds a plain list, so that a saved tensor still loads without headwalk. Arithmetic gives a tensor that lacks it.
_ATTRIBUTE = "_headwalk_written_at"


def written_at(vector: Float[Tensor, "d"], tokens: Tokens, row: int, query: int) -> Float[Tensor, "d"]:
    """`vector`, marked as a write to this query of this row."""
    position = int(tokens.positions[row, tokens.past + query])
    setattr(vector, _ATTRIBUTE, [tokens.id_digests().tolist(), row, position])
    return vector


def row_of(vector: Tensor, tokens: Tokens) -> int:
    """The row of `tokens` that a vector belongs to. A write may come from a selection of those rows."""
    if tokens.size == 1:
        return 0
    if hasattr(vector, _ATTRIBUTE):
        digests, row, _ = getattr(vector, _ATTRIBUTE)
        own = tokens.id_digests().tolist()
        if own == digests:
            return row
        if own.count(digests[row]) == 1:
            return own.index(digests[row])
    raise InputError(
        f"This capture has {tokens.size} inputs, and the vector does not say which it belongs to. Pass batch=."
    )


def position_of(vector: Tensor, tokens: Tokens, row: int) -> int:
    """The position in that row at which a vector was written."""
    if hasattr(vector, _ATTRIBUTE):
        digests, own_row, position = getattr(vector, _ATTRIBUTE)
        if digests[own_row] == int(tokens.id_digests()[row]):
            return position
    raise InputError(
        "The final norm's scale differs from token to token, and only a vector straight from this input's write() "
        "says which token it belongs to. Pass position=, such as -1 for the last."
    )
