"""Measure where attention reads from (the walk) and what it does on the way (the transport)."""

from importlib import import_module
from typing import TYPE_CHECKING

from headwalk._version import __version__ as __version__

if TYPE_CHECKING:
    from headwalk._exports import *  # noqa: F403
else:
    # The public names load when the first is used. They need torch, which `headwalk --help` should not wait for.

    def _load() -> None:
        exports = import_module("headwalk._exports")
        globals().update({name: getattr(exports, name) for name in ("__all__", *exports.__all__)})

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            _load()
        if name not in globals():
            raise AttributeError(f"module 'headwalk' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load()
        return list(globals())
