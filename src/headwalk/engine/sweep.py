"""One pass over a call's tiles that feeds every statistic."""

from collections.abc import Callable
from typing import Any, TypeVar

from headwalk.engine.reductions import Reduction
from headwalk.engine.tiles import tiles
from headwalk.record import Attention

R = TypeVar("R", bound=Reduction)


class Sweep:
    """Collects the reductions that statistics ask for, then runs them together."""

    def __init__(self, attention: Attention) -> None:
        self.attention = attention
        self._reductions: dict[Any, Reduction] = {}

    def add(self, reduction: R) -> R:
        self._reductions[reduction] = reduction
        return reduction

    def shared(self, kind: type[R], build: Callable[[], R]) -> R:
        """The sweep's one reduction of this kind, built by whoever asks first."""
        if kind not in self._reductions:
            self._reductions[kind] = build()
        reduction = self._reductions[kind]
        assert isinstance(reduction, kind)
        return reduction

    def run(self) -> None:
        if self._reductions:
            for tile in tiles(self.attention):
                for reduction in self._reductions.values():
                    reduction.add(tile)
