"""Refuses a release of a host library that headwalk cannot work with, by name."""

import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

from headwalk.errors import UnsupportedModelError


@cache
def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return getattr(sys.modules.get(package.replace("-", "_")), "__version__", None)


def require_version(package: str, oldest: str, what: str = "headwalk", otherwise: str = "") -> None:
    found = _installed(package)
    if found is not None and Version(found).release < Version(oldest).release:
        raise UnsupportedModelError(
            f"{what} needs {package} {oldest} or later, and this is {package} {found}. Upgrade it with "
            f"`pip install --upgrade {package}`{otherwise}."
        )


def require_transformers() -> None:
    require_version("transformers", "5.9")
