"""What a selector needs to know of a run's inputs, beyond the batch in hand."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from headwalk.errors import InputError


@dataclass(eq=False)
class Roster:
    """How many inputs there are, and what spells their tokens. A stream's size is known only once it has ended."""

    tokenizer: Callable[[], Any] = lambda: None
    size: int | None = None
    # What the inputs are, for a message.
    unit: str = "inputs"
    _claims: set[int] = field(default_factory=set)
    _ambiguous_sizes: dict[int, str] = field(default_factory=dict)

    def require_size(self, entries: int, highest: int) -> None:
        """For a list with one entry for each input, of which number `highest` is wanted now."""
        self._claims.add(entries)
        if highest >= entries or self.size not in (None, entries):
            found = f"more than {entries}" if self.size is None else self.size
            raise InputError(
                f"hw.each was given {entries} entries, but there are {found} {self.unit}. It needs one for each, "
                "with None where it should choose nothing. Edits from knockouts() use it, unless given input=."
            )

    def refuse_size(self, size: int, message: str) -> None:
        """For a selection that would be ambiguous among so many inputs. Of a stream, `close` tells."""
        self._ambiguous_sizes[size] = message
        if size == self.size:
            raise InputError(message)

    def close(self, size: int) -> None:
        self.size = size
        if size in self._ambiguous_sizes:
            raise InputError(self._ambiguous_sizes[size])
        for entries in sorted(self._claims):
            self.require_size(entries, -1)
