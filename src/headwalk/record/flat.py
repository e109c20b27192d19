"""A captured record as named tensors and plain facts, which is how it is cut, moved and saved."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from headwalk.record.attention import Attention, EdgeSet
from headwalk.record.call import AttentionCall
from headwalk.record.edge_lists import EdgeList
from headwalk.record.routes import EdgeRoutes, Routes
from headwalk.record.tokens import Tokens
from headwalk.record.visibility import Visibility
from headwalk.transport.frames import Frame, Norm
from headwalk.transport.ov import OVWeights

# What each part keeps. The rest serves only a running call.
_KEPT: dict[type, tuple[str, ...]] = {
    AttentionCall: (
        *("attention", "tokens", "v", "x", "residual", "output", "z", "weights", "no_transport", "dropout"),
        *("routes", "source_tokens", "edge_values", "has_true_scores", "state", "value_scale", "gate"),
        *("frame", "stream"),
    ),
    Attention: (
        *("visibility", "q", "k", "scale", "softcap", "bias", "sink_logits", "given_scores", "given_pattern"),
        *("row_scale", "masked", "dropped", "edges", "edge_scores", "edge_pattern"),
    ),
    Visibility: ("query_real", "key_real", "before", "after", "irregular", "irregular_counts"),
    Tokens: ("real", "new", "prompt", "ids", "outer_ids", "ended", "rotation"),
    OVWeights: ("W_V", "b_V", "W_O", "b_O", "unedited_groups"),
    Frame: ("pre_norm", "value_norm", "post_norm", "gain", "factor"),
    **{kind: tuple(f.name for f in fields(kind)) for kind in (EdgeSet, EdgeList, Routes, EdgeRoutes, Norm)},
}
_KINDS = {kind.__name__: kind for kind in _KEPT}
_ON_CPU = {"query_real", "key_real", "irregular_counts", *_KEPT[Tokens]}
_BY_EDGE = {"inputs", "receivers", "senders", "edge_scores", "edge_pattern", "edge_values", "omega"}
_FOR_ALL_INPUTS = {"sink_logits", "by_product", *_KEPT[OVWeights], *_KEPT[Frame]}
# Takes a field's name and its tensor.
Change = Callable[[str, Tensor], Any]


def compact(tensor: Tensor) -> Tensor:
    """Without the repeats of a broadcast."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def described(part: Any, change: Change, name: str = "") -> Any:
    """Nested dicts and lists, with `change` of each tensor. For a record whose recipe has no function in it."""
    if isinstance(part, Tensor):
        return change(name, part)
    if isinstance(part, tuple):
        return [described(item, change) for item in part]
    if type(part) not in _KEPT:
        return part
    # `Attention` has a bias too, which is cut by input as a norm's is not.
    is_norm = type(part) is Norm
    kept = {own: described(getattr(part, own), change, name if is_norm else own) for own in _KEPT[type(part)]}
    return {"kind": type(part).__name__, **kept}


def rebuilt(part: Any, read: Callable[[Any], Tensor] | None = None) -> Any:
    """The inverse of `described`. `read` makes a tensor of any dict that has no kind."""
    if isinstance(part, list):
        return tuple(rebuilt(item, read) for item in part)
    if not isinstance(part, dict):
        return part
    if "kind" not in part and read is not None:
        return read(part)
    return _KINDS[part["kind"]](
        **{name: rebuilt(item, read) for name, item in part.items() if name != "kind"}
    )


def _changed(call: AttentionCall, change: Change) -> AttentionCall:
    return replace(rebuilt(described(call, change)), read_qk=call.read_qk)


def moved(call: AttentionCall, device: torch.device) -> AttentionCall:
    return _changed(call, lambda name, t: t if name in _ON_CPU else compact(t).to(device).expand(t.shape))


def of_inputs(call: AttentionCall, rows: list[int]) -> AttentionCall:
    """These rows of the batch, in this order."""
    chosen, edges = torch.tensor(rows, device="cpu"), call.attention.edges
    if edges is not None:
        inputs, places = (edges.inputs == chosen.to(edges.inputs.device)[:, None]).nonzero().T

    def cut(name: str, tensor: Tensor) -> Tensor:
        if name in _BY_EDGE:
            return inputs if name == "inputs" else tensor[places]
        if name in _FOR_ALL_INPUTS:
            return tensor
        part = compact(tensor)
        return (part if len(part) == 1 else part[chosen.to(part.device)]).expand(len(rows), *tensor.shape[1:])

    return _changed(call, cut)
