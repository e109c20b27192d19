"""Decides, before a command runs, whether it may write the files that it was given."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from headwalk.errors import FileError
from headwalk.files import require_writable
from headwalk.results import Result
from headwalk.results.summary import INTERRUPTED
from headwalk.run.checkpoints import reserved
from headwalk.run.processes import Group


def require_distinct(*paths: Path | None) -> None:
    seen: set[Path] = set()
    for path in filter(None, paths):
        if (target := path.expanduser().resolve()) in seen:
            raise FileError(
                f"{path} is named twice; writing it would destroy the other file. Choose another name."
            )
        seen.add(target)


def _is_worth_keeping(path: Path) -> bool:
    """True of any file but an empty one and the partial result, or its page, that a stopped command leaves."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
        # The start is enough to spare a large corpus from being read.
        if start.startswith(b"<!doctype html>"):
            return INTERRUPTED.encode() not in path.read_bytes()
        if b'"format": "headwalk-' in start:
            return not Result.load(path).protocol.get("interrupted")
    except FileNotFoundError:
        return False
    except (OSError, FileError):
        return True
    return bool(start)


@contextmanager
def claimed(outputs: Iterable[Path | None], force: bool = False) -> Iterator[None]:
    """Keep other runs from these files. Among several processes, only the first writes them."""
    with ExitStack() as locks:
        if Group.launched().rank == 0:
            for path in filter(None, outputs):
                require_writable(path)
                locks.enter_context(reserved(path))
                if not force and _is_worth_keeping(path.expanduser()):
                    raise FileError(
                        f"{path} exists already. Choose another name, or add --force to replace it."
                    )
        yield


def unused_name(path: Path) -> Path:
    """explorer.html, or else explorer-2.html, and so on."""
    if not path.exists():
        return path
    names = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(name for name in names if not name.exists())
