"""On a CPU, each layer's weights push headwalk's code out of the processor's caches. A short prompt is therefore
checked and measured faster if that is done for many layers in a row.
"""

from collections import deque
from collections.abc import Callable

from headwalk.record import Attention

# Entries of q, or of the host's own scores: in one layer, and in all those that are put off. More would
# lose the gain to page faults.
_SMALL_CALL, _BUDGET = 2**17, 2**19


class Backlog:
    """Work on earlier layers of one forward call, in order."""

    def __init__(self) -> None:
        self._work: deque[Callable[[], object]] = deque()
        self._size = 0

    def has_room_for(self, attention: Attention) -> bool:
        size = attention.source.numel()
        self._size += size
        return attention.source.is_cpu and size <= _SMALL_CALL and self._size <= _BUDGET

    def add(self, work: Callable[[], object]) -> None:
        self._work.append(work)

    def clear(self) -> None:
        """Do it all. After an error, the rest is dropped."""
        work, self._work, self._size = self._work, deque(), 0
        while work:
            work.popleft()()
