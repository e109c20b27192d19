"""What cached decoding carries from one forward call to the next."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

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
        self._entries: dict[int, tuple[weakref.ref, History]] = {}

    def find(self, cache: Any, past: int) -> History:
        _, history = self._entries.get(id(cache), (None, None))
        if past and history is not None and history.tokens is not None and history.tokens.slots == past:
            return history
        history = History()
        self.link(cache, history)
        return history

    def link(self, cache: Any, history: History) -> None:
        if cache is not None:
            key = id(cache)
            self._entries[key] = weakref.ref(cache, lambda _: self._entries.pop(key, None)), history

    def clear(self) -> None:
        self._entries.clear()
