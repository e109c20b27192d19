"""Saves a long run's progress now and then, and finds it again."""

import glob
import re
import time
from pathlib import Path
from typing import Any

from headwalk.errors import FileError
from headwalk.files import PathLike, require_writable, write_atomically
from headwalk.run.processes import Group
from headwalk.run.state import Progress


def checkpoint_file(path: PathLike, group: Group) -> Path:
    """Each process keeps its own share."""
    path = Path(path).expanduser()
    return path if group.size == 1 else path.with_name(f"{path.name}.{group.rank}-of-{group.size}")


def _how_to_ask_for(saved: list[str], asked: list[str]) -> str:
    """Each statistic's text is the call that makes it."""
    lacking = " ".join(text for text in saved if text not in asked)
    settings = dict(re.findall(r"\((basis|threshold)='?([a-z]+|[\d.]+)\b", lacking))
    flags = " ".join(f"--{name} {value}" for name, value in sorted(settings.items()))
    advice = f"It was run with stats=[{', '.join(f'hw.{text}' for text in saved)}]"
    return f"{advice} (on the command line, {flags})" if flags else advice


class Checkpoint:
    """One process's file. A run calls `read` once, and then `write` whenever `is_due`."""

    def __init__(self, path: PathLike, group: Group, seconds: float) -> None:
        self.path, self._seconds, self._saved_at = checkpoint_file(path, group), seconds, time.monotonic()
        self._named, self._processes = checkpoint_file(path, Group()), group.size
        require_writable(self.path)

    def read(self, run: dict[str, Any]) -> Progress | None:
        if not self.path.exists():
            self._require_same_processes()
            return None
        try:
            progress = Progress.from_bytes(self.path.read_bytes(), str(self.path))
        except OSError as error:
            raise FileError(f"Cannot read {self.path}: {error.strerror}.") from error
        name = progress.difference(run)
        if name == "statistics":
            raise self.foreign(f"statistics. {_how_to_ask_for(progress.run[name], run[name])}")
        if name is not None:
            raise self.foreign(name)
        return progress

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

    def write(self, progress: Progress) -> None:
        try:
            write_atomically(self.path, progress.to_bytes())
        finally:
            self._saved_at = time.monotonic()
