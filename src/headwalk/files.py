"""Writes files so that a crash never leaves half of one, and damage is noticed.

A file is written under a scratch name and then moved into place. It holds its format, its version and a digest of its
content, and reading checks all three.
"""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from torch import Tensor

from headwalk.errors import FileError
from headwalk.record.fingerprints import digest, fingerprint

_DIGEST = "digest"
CHANGED = "its content does not match its digest"


PathLike = str | os.PathLike


def base_name(model: str) -> str:
    """A model's name as results show it. A folder's path often names the user, so only its last part is kept."""
    is_folder = os.path.isabs(model) or model.startswith((".", "~")) or os.path.isdir(model)
    return os.path.basename(os.path.abspath(os.path.expanduser(model))) if is_folder else model


def _scratch_file(path: Path) -> Path:
    if path.is_dir():
        raise FileError(f"Cannot write {path}: it is a folder. Give a file name.")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise FileError(f"Cannot write {path}: it is read-only, or not a regular file.")
    scratch = path.with_name(f".headwalk-{uuid.uuid4().hex}.tmp")
    scratch.touch(exist_ok=False)
    return scratch


@contextmanager
def _as_write_error(path: PathLike) -> Iterator[Path]:
    try:
        yield Path(path).expanduser().resolve()
    except OSError as error:
        reason = "its folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise FileError(f"Cannot write {path}: {reason}.") from error


def require_writable(path: PathLike) -> None:
    with _as_write_error(path) as target:
        _scratch_file(target).unlink()


def write_atomically(path: PathLike, content: str | bytes) -> None:
    with _as_write_error(path) as target:
        scratch = _scratch_file(target)
        try:
            with scratch.open("wb") as file:
                file.write(content.encode(errors="replace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def _content_digest(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    fields = sorted((name, text) for name, text in metadata.items() if name != _DIGEST)
    return digest(repr([fields, [(name, t.dtype, fingerprint(t)) for name, t in sorted(tensors.items())]]))


def sealed(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """A safetensors file with a digest of its own content, since that format has none."""
    return safetensors.torch.save(tensors, {**metadata, _DIGEST: _content_digest(tensors, metadata)})


def require_unchanged(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], must_be_sealed: bool
) -> None:
    is_sealed = must_be_sealed or _DIGEST in metadata
    if is_sealed and metadata.get(_DIGEST) != _content_digest(tensors, metadata):
        raise ValueError(CHANGED)


def require_known_version(path: PathLike, version: int, newest: int) -> None:
    if version > newest:
        raise FileError(
            f"{path} has format version {version}, from a newer headwalk; this one reads up to {newest}. "
            "Upgrade headwalk."
        )


def damaged(path: PathLike, error: Exception) -> FileError:
    return FileError(f"{path} is damaged: {type(error).__name__}: {error}")


def read_tensors(path: PathLike, kind: str, newest: int) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file of this kind, in a version that this release knows."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"headwalk-{kind}":
                raise FileError(f"{path} is not a headwalk {kind} file.")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except safetensors.SafetensorError as error:
        raise FileError(f"{path} is damaged or is not a safetensors file ({error}).") from error
    version = metadata.get("version", "")
    if not version.isdecimal():
        raise FileError(f"{path} is damaged: its version is {version!r}.")
    require_known_version(path, int(version), newest)
    return tensors, metadata
