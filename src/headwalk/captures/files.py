"""The safetensors file that holds a capture: its tensors, and JSON that says where each belongs.

The JSON mirrors the record. Each dataclass becomes a dict of its saved fields, with its class's name as "kind", and
each tensor becomes a name in the file. Which fields are saved is read from their annotations (`record/axes.py`).
"""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass, is_dataclass, replace
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from headwalk.captures.origin import Origin
from headwalk.captures.pictures import PlacedPicture
from headwalk.errors import NotApplicableError
from headwalk.files import (
    PathLike,
    base_name,
    damaged,
    read_tensors,
    require_unchanged,
    sealed,
    write_atomically,
)
from headwalk.record import AttentionCall
from headwalk.record.axes import declared, records_within
from headwalk.record.inputs import Patches
from headwalk.record.tables import compact
from headwalk.transport.ov import Factors

FORMAT_VERSION = 2
# By layer: its module's name, and its record.
Records = dict[int, tuple[str, AttentionCall]]


@dataclass(frozen=True, eq=False)
class WholeCall:
    """What a capture knows of a forward call beyond each layer's record."""

    # Of the model's layers, captured or not.
    count: int
    # Whether each captured layer follows the one before it.
    is_unbroken: bool
    # The stream that entered the final norm.
    final: Float[Tensor, "batch query d"] | None
    # For the explorer: the edits that were in force, and the images that the call was given.
    edits: tuple[str, ...] = ()
    pictures: tuple[PlacedPicture, ...] = ()


def _refuse(reason: str) -> Factors:
    raise NotApplicableError(reason)


def qk_or_reason(call: AttentionCall) -> Factors | str:
    try:
        return "its query and key weights were not read" if call.read_qk is None else call.read_qk()
    except NotApplicableError as reason:
        return str(reason)


def with_qk(call: AttentionCall, qk: tuple[Tensor, ...] | str) -> AttentionCall:
    """The call with these factors of W_Q W_K^T, or this reason for having none, in place of reading the model's."""
    return replace(call, read_qk=partial(_refuse, qk) if isinstance(qk, str) else partial(Factors, *qk))


def _described(part: Any, tensors: dict[str, Tensor], field: str = "part") -> Any:
    """A record as JSON. Each tensor is added to `tensors`, and leaves its name there and its shape."""
    if isinstance(part, Tensor):
        name = f"{len(tensors)}.{field}"
        tensors[name] = compact(part).detach().to("cpu", copy=True).contiguous()
        return {"tensor": name, "shape": list(part.shape)}
    if isinstance(part, tuple):
        return [_described(item, tensors) for item in part]
    kind: Any = type(part)
    if not is_dataclass(part):
        return part
    names = [own.name for own in declared(kind) if own.is_saved]
    values = {name: _described(getattr(part, name), tensors, name) for name in names}
    return {"kind": kind.__name__, **values}


def _rebuilt(part: Any, tensors: Mapping[str, Tensor], kinds: Mapping[str, type]) -> Any:
    """The inverse of `_described`."""
    if isinstance(part, list):
        return tuple(_rebuilt(item, tensors, kinds) for item in part)
    if not isinstance(part, dict):
        return part
    if "kind" not in part:
        return tensors[part["tensor"]].expand(part["shape"])
    values = {name: _rebuilt(item, tensors, kinds) for name, item in part.items() if name != "kind"}
    return kinds[part["kind"]](**values)


def write_capture(path: PathLike, layers: Records, origin: Origin | None, whole: WholeCall | None) -> None:
    """One `Connection` has no `whole`."""
    records = tuple((n, module, call, qk_or_reason(call)) for n, (module, call) in layers.items())
    content: dict[str, Any] = {"layers": records, "origin": None, "whole": None}
    if origin is not None:
        content["origin"] = origin.name, origin.dtypes, origin.sample
    if whole is not None:
        pictures = tuple((p.row, p.layers, p.pixels, astuple(p.patches), p.positions) for p in whole.pictures)
        content["whole"] = tuple({**vars(whole), "pictures": pictures}.items())
    tensors: dict[str, Tensor] = {}
    text = json.dumps({name: _described(part, tensors) for name, part in content.items()})
    metadata = {
        "format": "headwalk-capture",
        "version": str(FORMAT_VERSION),
        "content": text,
        "scores": "final",
    }
    write_atomically(path, sealed(tensors, metadata))


def _whole_call(pictures: tuple[tuple, ...] = (), **facts: Any) -> WholeCall:
    placed = tuple(
        PlacedPicture(row, layers, pixels, Patches(*patches), positions)
        for row, layers, pixels, patches, positions in pictures
    )
    return WholeCall(**facts, pictures=placed)


def read_capture(path: PathLike) -> tuple[Records, Origin | None, WholeCall | None]:
    tensors, metadata = read_tensors(path, "capture", FORMAT_VERSION)
    kinds = {kind.__name__: kind for kind in records_within(AttentionCall)}
    try:
        require_unchanged(tensors, metadata, must_be_sealed=True)
        content = json.loads(metadata["content"])
        records, origin, whole = (
            _rebuilt(content[part], tensors, kinds) for part in ("layers", "origin", "whole")
        )
        if origin is not None:
            name, dtypes, sample = origin
            # Version 1 may hold the path of a folder.
            origin = Origin(base_name(name) if metadata["version"] == "1" else name, dtypes, sample)
        layers = {}
        for layer, module, call, qk in records:
            if metadata["version"] == "1":
                call = replace(call, frame="it was captured by a release that did not record its norms")
            if "scores" not in metadata and call.attention.given_pattern is not None:
                # Earlier releases saved the pattern that an edit of the scores had led to, beside the unedited scores.
                call = replace(call, has_true_scores=False)
            layers[layer] = module, with_qk(call, qk)
        return layers, origin, None if whole is None else _whole_call(**dict(whole))
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
