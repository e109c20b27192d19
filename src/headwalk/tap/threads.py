"""Values that hold for one thread, and the scope that decides which blocks act on a forward call."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class PerThread(threading.local, Generic[T]):
    """Not a `ContextVar`: nnsight and notebooks switch contexts within a thread."""

    def __init__(self, default: T) -> None:
        self.value = default

    @contextmanager
    def set_to(self, value: T) -> Iterator[None]:
        outer, self.value = self.value, value
        try:
            yield
        finally:
            self.value = outer


# True while headwalk works inside a layer's forward, so that its own softmax is not taken for the layer's.
IN_A_HOOK = PerThread(False)
_SIDE_RUN = PerThread[object](None)


def current_scope() -> Hashable:
    """The thread, or the side run of headwalk's own that it is making."""
    return _SIDE_RUN.value or threading.get_ident()


def in_side_run() -> bool:
    return _SIDE_RUN.value is not None


def isolated() -> AbstractContextManager[None]:
    """Hide a run of headwalk's own from everything that is already attached."""
    return _SIDE_RUN.set_to(object())
