"""Keeps two runs from writing one file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from headwalk.errors import FileError


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Refuse any other run that asks for `path`. The system lets go of the lock if this process is killed."""
    target = path.expanduser().resolve()
    marker = target.with_name(f".{target.name}.lock")
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(marker, timeout=0))
        except Timeout as error:
            raise FileError(
                f"Another run is writing {path}. Wait for it to end, or choose another name."
            ) from error
        except (OSError, NotImplementedError):
            # Some network file systems have no locks, and a run on one must still work.
            pass
        else:
            held.callback(_remove, marker)
        yield


def _remove(marker: Path) -> None:
    # Windows cannot remove an open file. There, filelock removes it on release.
    with suppress(OSError):
        marker.unlink()
