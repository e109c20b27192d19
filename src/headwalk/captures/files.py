"""The safetensors file that holds a capture: its tensors, and JSON that says where each belongs."""

import json
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from headwalk.captures.origin import Origin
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
from headwalk.record.flat import compact, described, rebuilt
from headwalk.transport.ov import Factors

FORMAT_VERSION = 2


class Saved(NamedTuple):
    # By layer: its module's name, and its record.
    layers: dict[int, tuple[str, AttentionCall]]
    origin: Origin | None
    # The other arguments of a `Layers`. None for one `Connection`.
    whole: dict[str, Any] | None


def refuse_qk(reason: str) -> Factors:
    raise NotApplicableError(reason)


def qk_or_reason(call: AttentionCall) -> Factors | str:
    try:
        return "its query and key weights were not read" if call.read_qk is None else call.read_qk()
    except NotApplicableError as reason:
        return str(reason)


def with_qk(call: AttentionCall, qk: tuple[Tensor, ...] | str) -> AttentionCall:
    return replace(call, read_qk=partial(refuse_qk, qk) if isinstance(qk, str) else partial(Factors, *qk))


def write_capture(path: PathLike, saved: Saved) -> None:
    tensors: dict[str, Tensor] = {}

    def keep(field: str, tensor: Tensor) -> dict[str, Any]:
        name = f"{len(tensors)}.{field or 'part'}"
        tensors[name] = compact(tensor).detach().to("cpu", copy=True).contiguous()
        return {"tensor": name, "shape": list(tensor.shape)}

    origin = saved.origin
    content = {
        "layers": [
            described((layer, module, call, qk_or_reason(call)), keep)
            for layer, (module, call) in saved.layers.items()
        ],
        "origin": None if origin is None else described((origin.name, origin.dtypes, origin.sample), keep),
        "whole": None if saved.whole is None else described(tuple(saved.whole.items()), keep),
    }
    metadata = {"format": "headwalk-capture", "version": str(FORMAT_VERSION), "content": json.dumps(content)}
    write_atomically(path, sealed(tensors, metadata))


def _upgraded(saved: Saved, version: int) -> Saved:
    """A file of any version as today's.

    Version 1 has no frames, leaves out what is empty, and may hold the path of a folder.
    """
    if version == FORMAT_VERSION:
        return saved
    layers, origin, whole = saved
    no_frame = "it was captured by a release that did not record its norms"
    return Saved(
        {layer: (module, replace(call, frame=no_frame)) for layer, (module, call) in layers.items()},
        None if origin is None else replace(origin, name=base_name(origin.name)),
        None if whole is None else {"edits": (), "pictures": (), **whole},
    )


def read_capture(path: PathLike) -> Saved:
    tensors, metadata = read_tensors(path, "capture", FORMAT_VERSION)
    try:
        require_unchanged(tensors, metadata, must_be_sealed=True)
        content = json.loads(metadata["content"])
        layers, origin, whole = (
            rebuilt(content[part], lambda entry: tensors[entry["tensor"]].expand(entry["shape"]))
            for part in ("layers", "origin", "whole")
        )
        saved = Saved(
            {layer: (module, with_qk(call, qk)) for layer, module, call, qk in layers},
            None if origin is None else Origin(*origin),
            None if whole is None else dict(whole),
        )
        return _upgraded(saved, int(metadata["version"]))
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
