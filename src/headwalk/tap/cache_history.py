"""What cached decoding carries from one forward call to the next."""

import threading
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from headwalk.record import Tokens


@dataclass(eq=False)
class History:
    """One batch of inputs, across the forward calls that share its cache."""

    tokens: Tokens | None = None
    # Each layer's newest value vectors, to notice a cache that was reordered between calls.
    newest_values: dict[Any, Tensor] = field(default_factory=dict)
    # The decoding steps that are not measured yet: a `DecodingBlock`.
    decoding_block: Any = None
    # Under `attach`, another thread may ask for a report, which measures that block.
    lock: Any = field(default_factory=threading.RLock)
    # Whatever a `with` block wants to keep for as long as the cache lives.
    state: dict[Any, Any] = field(default_factory=dict)


class Histories:
    """Finds a cache's history, and forgets it when the cache is freed."""

    def __init__(self) -> None:
        self._by_cache = WeakIdKeyDictionary()

    def find(self, cache: Any, past: int) -> History:
        if past and self.slots_seen(cache) == past:
            return self._by_cache[cache]
        history = History()
        self.link(cache, history)
        return history

    def slots_seen(self, cache: Any) -> int:
        """How many tokens the cache held after the last call that was seen."""
        history = self._by_cache.get(cache)
        return 0 if history is None or history.tokens is None else history.tokens.slots

    def link(self, cache: Any, history: History) -> None:
        if cache is not None:
            self._by_cache[cache] = history

    def take(self, other: "Histories") -> None:
        """Learn of the caches that only `other` knows. So a block that is entered again goes on with its own."""
        for cache, history in list(other._by_cache.items()):
            self._by_cache.setdefault(cache, history)

    def clear(self) -> None:
        self._by_cache.clear()
