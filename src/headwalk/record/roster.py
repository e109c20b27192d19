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

    def require_size(self, entries: int, highest: int) -> None:
        """For a list with one entry for each input, of which number `highest` is wanted now."""
        self._claims.add(entries)
        if highest >= entries or self.size not in (None, entries):
            found = f"more than {entries}" if self.size is None else self.size
            raise InputError(
                f"hw.each was given {entries} entries, but there are {found} {self.unit}. It needs one for each, "
                "with None where it should choose nothing. Edits from knockouts() use it, unless given input=."
            )

    def close(self, size: int) -> None:
        self.size = size
        for entries in sorted(self._claims):
            self.require_size(entries, -1)
