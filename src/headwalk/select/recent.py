"""`recent`, the one selection that depends on the query, and so chooses only keys.

Among the keys at one distance, each `recent` in an expression chooses all or none. What is left is an ordinary
selection. So an expression is answered once for each zone of distances, and the answers make a `ZonedKeys`.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from headwalk.errors import ArgumentTypeError, InputError, NotApplicableError
from headwalk.record import AttentionCall, Tokens
from headwalk.record.facts import Fact
from headwalk.record.key_sets import KeySet, ZonedKeys, Zones
from headwalk.select.selection import Selection, Slots, no_query_for

_EVERY_KEY = Selection.parse(slice(None), "keys")
_NO_KEY = ~_EVERY_KEY


@dataclass(frozen=True, repr=False)
class Recent(Selection):
    length: int

    def __repr__(self) -> str:
        return f"recent({self.length})"

    @property
    def recent_lengths(self) -> tuple[int, ...]:
        return (self.length,)

    def at_distance(self, distance: int) -> Selection:
        return _EVERY_KEY if distance < self.length else _NO_KEY

    def _slots(self, tokens: Tokens, lookups: set[Fact]) -> Slots:
        raise no_query_for(self, "this choice of tokens")


def recent(n: Any) -> Selection:
    """For each query, its last `n` keys: the query's own token, and the `n - 1` before it.

    It chooses only keys, and combines with any selector, so `~(hw.recent(60) | slice(0, 4))` is what StreamingLLM
    masks. Distance counts real tokens, whether or not a cache still holds them. A key ahead of the query is not recent.
    """
    try:
        length = operator.index(n)
    except TypeError:
        length = None
    if length is None or isinstance(n, bool):
        raise ArgumentTypeError(f"hw.recent takes a whole number of keys, not {n!r}.")
    if not 1 <= length < 2**63:
        raise InputError(f"hw.recent counts the query's own key, so n is from 1 to 2**63 - 1, not {length}.")
    return Recent(length)


def keys_for_rows(selection: Selection, call: AttentionCall, choose: Callable[[Selection], Slots]) -> KeySet:
    """The call's keys that a selection from `parse_keys` chooses, on the CPU. `choose` answers an ordinary one."""
    if not selection.recent_lengths:
        return call.of_keys(choose(selection))
    _require_a_sequence(selection, call)
    counts = call.tokens.real.cumsum(-1)
    of_queries = call.of_queries(counts[:, call.tokens.past :])
    chosen = torch.stack([call.of_keys(choose(part)) for part in selection.in_each_zone], 1)
    return ZonedKeys(Zones(selection.recent_lengths, of_queries, call.of_keys(counts)), chosen)


def _require_a_sequence(selection: Selection, call: AttentionCall) -> None:
    tokens = call.tokens
    if tokens.graph is not None or call.attention.edges is not None:
        what = "a graph's nodes have no order"
    elif call.source_tokens is not None:
        what = "cross-attention's queries and keys are in different sequences"
    elif tokens.images is not None and tokens.images.is_vision_model:
        what = "an image's patches lie in a grid"
    else:
        return
    raise NotApplicableError(f"{selection} counts back along a sequence, but {what}")
