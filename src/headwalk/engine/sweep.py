"""One pass over a call's tiles that feeds every statistic."""

from collections.abc import Callable
from typing import Any, TypeVar

from headwalk.engine.backends import Backend
from headwalk.engine.reductions import Reduction
from headwalk.record import Attention

R = TypeVar("R", bound=Reduction)


class Sweep:
    """Collects the reductions that statistics ask for, then runs them together."""

    def __init__(self, attention: Attention, backend: Backend | None = None) -> None:
        self.attention = attention
        self.backend = backend or Backend()
        self._reductions: dict[Any, Reduction] = {}
        self._others: list[Sweep] = []

    def beside(self, attention: Attention) -> "Sweep":
        """A sweep over some of the same call's rows, which runs when this one does."""
        self._others.append(Sweep(attention, self.backend))
        return self._others[-1]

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

    def run(self) -> set[str]:
        """Returns the names of the backends that ran."""
        names = set()
        if self._reductions:
            names = self.backend.fill(self.attention, list(self._reductions.values()))
        for other in self._others:
            names |= other.run()
        return names
