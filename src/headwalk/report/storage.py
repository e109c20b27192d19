"""Versioned JSON for labelled arrays, written so that a crash never leaves half a file."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import xarray as xr
from torch import Tensor

from headwalk.errors import FileError
from headwalk.record.fingerprints import digest, fingerprint

FORMAT_VERSION = 1
_DIGEST = "digest"
PathLike = str | os.PathLike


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


def _encode(array: xr.DataArray) -> dict[str, Any]:
    values = array.values
    kind = {"f": "float", "i": "int", "u": "int", "b": "bool"}.get(values.dtype.kind, "str")
    # JSON has no NaN.
    data = np.where(np.isnan(values), None, values) if kind == "float" else values  # type: ignore[call-overload]
    return {"dims": list(array.dims), "type": kind, "data": data.tolist()}


def _decode(entry: dict[str, Any]) -> tuple[list[str], np.ndarray]:
    kind = {"float": np.float64, "int": np.int64, "bool": np.bool_, "str": np.str_}[entry["type"]]
    return entry["dims"], np.array(entry["data"], dtype=kind)


def encode_dataset(data: xr.Dataset, kind: str) -> str:
    document = {
        "format": f"headwalk-{kind}",
        "version": FORMAT_VERSION,
        "protocol": data.attrs,
        "coordinates": {name: _encode(array) for name, array in data.coords.items()},
        "variables": {name: _encode(array) for name, array in data.items()},
    }
    return json.dumps(document, allow_nan=False) + "\n"


def load_dataset(path: PathLike, kind: str | None) -> tuple[xr.Dataset, str]:
    """The arrays and their kind. With `kind` given, a file of another kind is refused."""
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise FileError(
            f"{path} is damaged or is not a headwalk file: it is not valid JSON ({error})."
        ) from error
    found = document.get("format") if isinstance(document, dict) else None
    if not isinstance(found, str) or not found.startswith("headwalk-"):
        raise FileError(f"{path} is not a headwalk {kind or 'result'}.")
    found, version = found.removeprefix("headwalk-"), document.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise FileError(
            f"{path} has format version {version}, from a newer headwalk; this one reads up to {FORMAT_VERSION}. "
            "Upgrade headwalk."
        )
    if kind is not None and found != kind:
        raise FileError(f"{path} holds a headwalk {found}, not a {kind}.")
    try:
        if version != FORMAT_VERSION:
            raise ValueError(f"unknown version {version!r}")
        arrays = [
            {name: _decode(entry) for name, entry in document[part].items()}
            for part in ("variables", "coordinates")
        ]
        return xr.Dataset(arrays[0], arrays[1], dict(document["protocol"])), found
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FileError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def _content_digest(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    fields = sorted((name, text) for name, text in metadata.items() if name != _DIGEST)
    return digest(repr([fields, [(name, t.dtype, fingerprint(t)) for name, t in sorted(tensors.items())]]))


def sealed(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """A safetensors file with a digest of its own content, since that format has none."""
    return safetensors.torch.save(tensors, {**metadata, _DIGEST: _content_digest(tensors, metadata)})


def require_unchanged(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], must_be_sealed: bool
) -> None:
    if (must_be_sealed or _DIGEST in metadata) and metadata.get(_DIGEST) != _content_digest(
        tensors, metadata
    ):
        raise ValueError("its content does not match its digest")
