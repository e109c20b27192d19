"""Versioned JSON for labelled arrays."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from headwalk.errors import FileError
from headwalk.files import PathLike, damaged, require_known_version
from headwalk.report.examples import Examples

# Version 2 adds `examples`. A result without them is still written as version 1.
FORMAT_VERSION = 2


def _encode(array: xr.DataArray) -> dict[str, Any]:
    values = array.values
    kind = {"f": "float", "i": "int", "u": "int", "b": "bool"}.get(values.dtype.kind, "str")
    # JSON has no NaN.
    data = np.where(np.isnan(values), None, values) if kind == "float" else values  # type: ignore[call-overload]
    return {"dims": list(array.dims), "type": kind, "data": data.tolist()}


def _decode(entry: dict[str, Any]) -> tuple[list[str], np.ndarray]:
    kind = {"float": np.float64, "int": np.int64, "bool": np.bool_, "str": np.str_}[entry["type"]]
    return entry["dims"], np.array(entry["data"], dtype=kind)


def encode_dataset(data: xr.Dataset, kind: str, examples: Examples | None) -> str:
    document = {
        "format": f"headwalk-{kind}",
        "version": 1 if examples is None else FORMAT_VERSION,
        "protocol": data.attrs,
        "coordinates": {name: _encode(array) for name, array in data.coords.items()},
        "variables": {name: _encode(array) for name, array in data.items()},
        **({} if examples is None else {"examples": examples.to_json()}),
    }
    return json.dumps(document, allow_nan=False) + "\n"


def load_dataset(path: PathLike, kind: str | None) -> tuple[xr.Dataset, str, Examples | None]:
    """The arrays, their kind and any examples. With `kind` given, a file of another kind is refused."""
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise FileError(
            f"{path} is damaged or is not a headwalk file: it is not valid JSON ({error})."
            if Path(path).suffix != ".safetensors"
            else f"{path} is not a result, which is JSON. A saved capture opens with hw.load_capture."
        ) from error
    found = document.get("format") if isinstance(document, dict) else None
    if not isinstance(found, str) or not found.startswith("headwalk-"):
        raise FileError(f"{path} is not a headwalk {kind or 'result'}.")
    found, version = found.removeprefix("headwalk-"), document.get("version")
    if type(version) is int:
        require_known_version(path, version, FORMAT_VERSION)
    if kind is not None and found != kind:
        raise FileError(f"{path} holds a headwalk {found}, not a {kind}.")
    try:
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"unknown version {version!r}")
        arrays = [
            {name: _decode(entry) for name, entry in document[part].items()}
            for part in ("variables", "coordinates")
        ]
        examples = Examples.from_json(document["examples"]) if "examples" in document else None
        return xr.Dataset(arrays[0], arrays[1], dict(document["protocol"])), found, examples
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged(path, error) from error
