"""Notices token ids that were padded, and came without their mask."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile

# In tokens for each input. Windows cut from a corpus begin or end in EOS far less often.
_SUSPICIOUS = 0.1


class FillerRuns:
    def __init__(self, fillers: Iterable[int]) -> None:
        self._is_filler = set(fillers).__contains__
        self._lengths: set[int] = set()
        # How many inputs have each number of pad tokens at their two ends.
        self._runs: Counter[int] = Counter()

    def add(self, ids: Sequence[int]) -> None:
        self._lengths.add(len(ids))
        self._runs[sum(len(list(takewhile(self._is_filler, end))) for end in (ids, reversed(ids)))] += 1

    def notes(self) -> list[str]:
        # What every input has is its BOS or EOS.
        shared = min(self._runs, default=0)
        excess = sum((run - shared) * count for run, count in self._runs.items())
        if len(self._lengths) != 1 or excess < _SUSPICIOUS * self._runs.total():
            return []
        return [
            "Some token ids begin or end in pad tokens and have no attention_mask, so those count as text. If they are "
            "padding, pass the texts, or a dict with input_ids and attention_mask."
        ]
