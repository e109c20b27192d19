"""Saves a long run's progress now and then, and finds it again."""

import glob
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from headwalk.errors import FileError, warn
from headwalk.files import PathLike, require_writable, write_atomically
from headwalk.run.old_checkpoints import FLAGS
from headwalk.run.processes import Group, Peers
from headwalk.run.state import RunState


def checkpoint_file(path: PathLike, group: Group) -> Path:
    """Each process keeps its own share."""
    path = Path(path).expanduser()
    return path if group.size == 1 else path.with_name(f"{path.name}.{group.rank}-of-{group.size}")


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


def _how_to_ask_for(identity: dict[str, Any]) -> str:
    """Each statistic's text is the call that makes it."""
    advice = f"It was run with stats=[{', '.join(f'hw.{text}' for text in identity['statistics'])}]"
    return f"{advice} (on the command line, {identity[FLAGS]})" if identity.get(FLAGS) else advice


class Checkpoint:
    """One process's file. A run calls `read` once, and then `write` whenever `is_due`."""

    def __init__(self, path: PathLike, group: Group, seconds: float, peers: Peers = Peers()) -> None:  # noqa: B008
        self.path = checkpoint_file(path, group)
        self._named = checkpoint_file(path, Group())
        self._processes = group.size
        self._seconds = seconds
        self._saved_at = time.monotonic()
        self._failures: set[str] = set()
        self._peers = peers
        peers.from_first(partial(require_writable, self.path))

    def _content(self) -> bytes | None:
        if not self.path.exists():
            self._require_same_processes()
            return None
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise FileError(f"Cannot read {self.path}: {error.strerror}.") from error

    def read(self, identity: dict[str, Any]) -> RunState | None:
        if (content := self._peers.from_first(self._content)) is None:
            return None
        state = RunState.from_bytes(content, str(self.path))
        name = state.difference(identity)
        if name == "statistics":
            raise self.foreign(f"statistics. {_how_to_ask_for(state.identity)}")
        if name is not None:
            raise self.foreign(name)
        return state

    def _require_same_processes(self) -> None:
        """Another number of processes would not find its files, and would do all the work again."""
        name = self._named.name
        for path in sorted(self._named.parent.glob(f"{glob.escape(name)}*")):
            share = re.fullmatch(r"(?:\.\d+-of-(\d+))?", path.name.removeprefix(name))
            if share is not None and (processes := int(share[1] or 1)) != self._processes:
                raise FileError(
                    f"The checkpoint {path} is from a run whose number of processes was {processes}, and this one's "
                    f"is {self._processes}. Resume with as many, or remove that run's files to start afresh."
                )

    def foreign(self, what: str) -> FileError:
        return FileError(
            f"The checkpoint {self.path} is from another run: it differs in its {what}. Repeat that run exactly "
            "to finish it, or remove the file to start afresh."
        )

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._seconds

    def write(self, state: RunState) -> None:
        """A full disk must not end the run, so a failure is only warned of."""
        try:
            if self._peers.is_first:
                write_atomically(self.path, state.to_bytes())
        except FileError as error:
            # The warning is saved with the result, so it names no folder.
            reason = getattr(error.__cause__, "strerror", None) or "Not a writable file"
            if reason not in self._failures:
                self._failures.add(reason)
                warn(
                    f"The checkpoint {self.path.name} could not be written ({reason}). The run goes on, and tries "
                    "again at each interval."
                )
        finally:
            self._saved_at = time.monotonic()
