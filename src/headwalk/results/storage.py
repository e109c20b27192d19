"""The JSON file that holds a result: labelled arrays, their protocol, and a digest of both.

Every kind of result has the same layout, so nothing here depends on the kind but `_upgraded`. That one function turns
a file of any earlier version into today's, and no other code need know that there were earlier versions.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import FileError
from headwalk.files import CHANGED, PathLike, damaged, require_known_version
from headwalk.record.fingerprints import digest
from headwalk.results.examples import Examples

# Version 2 adds `examples`, and version 3 `digest` and `input_sample`.
FORMAT_VERSION = 3
# Statistics and edits that keep the label they had before version 3, and not the meaning.
_REDEFINED = re.compile(r"""matching\(['"<]|^AttentionTo\(|^AblateHeads\(.*mode='mean'.*queries=""")


def _encode(array: xr.DataArray) -> dict[str, Any]:
    values = array.values
    kind = {"f": "float", "i": "int", "u": "int", "b": "bool"}.get(values.dtype.kind, "str")
    # JSON has no NaN.
    data = np.where(np.isnan(values), None, values) if kind == "float" else values  # type: ignore[call-overload]
    return {"dims": list(array.dims), "type": kind, "data": data.tolist()}


def _decode(entry: dict[str, Any]) -> tuple[list[str], np.ndarray]:
    kind = {"float": np.float64, "int": np.int64, "bool": np.bool_, "str": np.str_}[entry["type"]]
    return entry["dims"], np.array(entry["data"], dtype=kind)


def _text_digest(content: bytes) -> str:
    """Of the text as written, so that every digit counts. Indenting it or changing its line ends does not."""
    return digest(content.translate(None, b" \t\r\n"))


def encode_result(
    kind: str, data: xr.Dataset, examples: Examples | None, input_digests: frozenset[str]
) -> bytes:
    document = {
        "format": f"headwalk-{kind}",
        "version": FORMAT_VERSION,
        "digest": "",
        "protocol": data.attrs,
        "coordinates": {name: _encode(array) for name, array in data.coords.items()},
        "variables": {name: _encode(array) for name, array in data.items()},
        "examples": None if examples is None else examples.to_json(),
        "input_sample": sorted(input_digests),
    }
    content = (json.dumps(document, allow_nan=False) + "\n").encode()
    return content.replace(b'"digest": ""', f'"digest": "{_text_digest(content)}"'.encode(), 1)


def superseded(labels: list[str], are_rows_sampled: bool) -> list[str]:
    """What a released file measured by a definition that has since been corrected."""
    found = [text for text in labels if _REDEFINED.search(text)]
    if are_rows_sampled and any(text.startswith("Sinks(") for text in labels):
        found.append("sink_score and peak_share as maxima over a sample (too high on average)")
    return found


def _upgraded(document: dict[str, Any], kind: str) -> dict[str, Any]:
    """A file of any version as today's. An old protocol keeps each entry, and gains those that were then implied.

    Earlier releases recorded some facts only as printed, so this is the one place that reads facts out of such labels.
    """
    protocol = document["protocol"]
    statistics = protocol.get("statistics", [])
    implied: dict[str, Any] = {}
    if statistics:
        implied["statistic_options"] = [_options_in(label) for label in statistics]

    if document["version"] < 3:
        if "inputs" not in protocol:
            raise ValueError("its protocol is missing")
        document = {"examples": None, "input_sample": [], **document}
        if "model" in protocol:
            implied |= {"chat_template": None, "unmeasured": {}, "architecture": None}
        if statistics:
            implied |= {"backend": "unknown", "settings": [], "fingerprint": {}}
            implied |= {"rows": "exact", "max_rows": None}
        if kind in ("patching", "edge-effects"):
            implied["rounding"] = 0.0
        if kind == "ablation":
            implied |= {"controls": ["random"], "control_rule": "uniform", "unit": "token"}
            implied |= {"only": None, "threshold": 0.3}
            if protocol["target"] == "'sink'":
                implied["target_rule"] = "top_in_any_head"
        if kind == "comparison" or any(with_stored_basis(label) != label for label in statistics):
            implied["basis"] = "stored"
        changed = superseded([*statistics, *protocol.get("edits", [])], protocol.get("rows") == "sampled")
        if changed:
            implied["superseded"] = changed

    if kind == "ablation":
        target = protocol["target"]
        if target in ("'sink'", "'mean_sink'", "'first'", "'virtual'"):
            implied.setdefault("target_rule", target.strip("'"))
        else:
            implied["target_rule"] = "found" if target.startswith("find_sinks(") else "given"
    for name, value in implied.items():
        protocol.setdefault(name, value)
    return document


def _options_in(label: str) -> dict[str, Any]:
    """From a label such as "Sinks(threshold=0.3, prefix='late_', queries=-1)", whose last two come in that order."""
    prefix = re.search(r"""prefix=(['"])(.*?)\1""", label)
    queries = re.search(r"queries=(.*)\)$", label)
    return {
        "name": label.partition("(")[0],
        "prefix": prefix[2] if prefix else "",
        "queries": queries[1] if queries else None,
    }


def with_stored_basis(label: str) -> str:
    """A statistic's label from before there was a choice of basis, as it would be written today."""
    return re.sub(r"^(Transport|Energy|HeadWrites)\(", r"\1(basis='stored', ", label).replace(", )", ")")


@checked
def read_result(path: PathLike, kind: str | None) -> tuple[str, xr.Dataset, Examples | None, frozenset[str]]:
    """What `encode_result` was given. With `kind` given, a file of another kind is refused."""
    try:
        content = Path(path).expanduser().read_bytes()
        document = json.loads(content)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        problem = f"is damaged or is not a headwalk file: it is not valid JSON ({error})."
        if Path(path).suffix == ".safetensors":
            problem = "is not a result, which is JSON. A saved capture opens with hw.load_capture."
        raise FileError(f"{path} {problem}") from error
    found = document.get("format") if isinstance(document, dict) else None
    if not isinstance(found, str) or not found.startswith("headwalk-"):
        raise FileError(f"{path} is not a headwalk {kind or 'result'}.")
    found = found.removeprefix("headwalk-")
    version = document.get("version")
    if type(version) is int:
        require_known_version(path, version, FORMAT_VERSION)
    if kind is not None and found != kind:
        raise FileError(f"{path} holds a headwalk {found}, not a {kind}.")
    try:
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"unknown version {version!r}")
        # Only a file of a version that had no digest may lack one.
        if version >= 3 or "digest" in document:
            stated = str(document.get("digest"))
            if stated != _text_digest(content.replace(stated.encode(), b"", 1)):
                raise ValueError(CHANGED)
        document = _upgraded(document, found)
        variables, coordinates = (
            {name: _decode(entry) for name, entry in document[part].items()}
            for part in ("variables", "coordinates")
        )
        return (
            found,
            xr.Dataset(variables, coordinates, document["protocol"]),
            None if document["examples"] is None else Examples.from_json(document["examples"]),
            frozenset(document["input_sample"]),
        )
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged(path, error) from error
