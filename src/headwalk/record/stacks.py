"""A stack is several layers' records as one, with each layer's inputs after those of the layer before.

For a short prompt, launching an operation costs more than its arithmetic. So layers of one kind are checked and
measured as if they were more inputs, and each operation is launched once for all of them. The weights are the one part
that is not laid end to end, since copying them would cost more than is saved. A stack lists each layer's own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from headwalk.record.attention import Attention
from headwalk.record.axes import cat, layout_for_cat
from headwalk.record.call import AttentionCall
from headwalk.transport.frames import Frame
from headwalk.transport.ov import OVWeights, is_absent

T = TypeVar("T")

# In elements of a layer's largest tensor: the most in one layer, and in a whole stack. On a CPU more would lose the
# gain to page faults. An accelerator waits for launches until its tensors are much larger.
SMALL_CALL = 2**17
STACK_BUDGET = 2**20
_ACCELERATOR_FACTOR = 16
# glibc hands freed memory back to the system, so that each call faults it in again, until a block this large has once
# been freed. Those faults can double the cost of a stack. The block is never touched, and costs nothing.
bytes(2**25 - 2**16)
# What a stack does without, or keeps for each layer.
_NOT_JOINED: dict[str, Any] = {
    "weights": None,
    "frame": "it is a stack",
    "read_qk": None,
    "query_state": None,
}


def share_of_budget(call: AttentionCall) -> float:
    """How much of a stack this layer would take up. It is over 1 for a layer that is better off alone."""
    attention = call.attention
    if attention.edges is not None or call.dropout:
        return torch.inf
    size = max(prod(attention.shape), attention.source.numel(), call.v.numel())
    if not call.v.is_cpu:
        size //= _ACCELERATOR_FACTOR
    return size / STACK_BUDGET if size <= SMALL_CALL and STACK_BUDGET else torch.inf


def kind_of_weights(weights: OVWeights | None) -> Any:
    if weights is None:
        return None
    W_V, W_O = weights.W_V, weights.W_O
    biases = is_absent(weights.b_V), is_absent(weights.b_O)
    return W_V.shape, W_O.shape, W_V.dtype, W_O.dtype, W_O.device, weights.sizes, biases


def _kind_of_frame(frame: Frame | str) -> Any:
    """All but the values of its gains and biases."""
    if isinstance(frame, str):
        return frame
    norms = frame.pre_norm, frame.value_norm, frame.post_norm
    return [norm and (norm.eps, norm.centres) for norm in norms], frame.gain is None, frame.factor


def _kind(call: AttentionCall) -> Any:
    """Equal for layers that can share a stack."""
    own = layout_for_cat(call, "batch", same=("visibility", "tokens", "source_tokens"), but=_NOT_JOINED)
    return own, kind_of_weights(call.weights), _kind_of_frame(call.frame)


def runs_within_budget(layers: Sequence[T], call_of: Callable[[T], AttentionCall]) -> Iterator[list[T]]:
    """These layers in order, cut into runs that are each small enough for a stack, or else of one layer."""
    run: list[T] = []
    room = 1.0
    for layer in layers:
        share = share_of_budget(call_of(layer))
        if run and share > room:
            yield run
            run, room = [], 1.0
        run.append(layer)
        room -= share
    if run:
        yield run


def runs_to_stack(
    layers: Sequence[T], call_of: Callable[[T], AttentionCall], follows: Callable[[T, T], bool]
) -> Iterator[list[T]]:
    """Such a run, cut further into layers of one kind. `follows` says what else it takes for two to share a stack."""
    run: list[T] = []
    run_kind = None
    for layer in layers:
        call = call_of(layer)
        is_plain = call.tokens.packing is None and call.tokens.graph is None
        kind = _kind(call) if len(layers) > 1 and is_plain else None
        if run and not (kind is not None and kind == run_kind and follows(run[-1], layer)):
            yield run
            run = []
        run.append(layer)
        run_kind = kind
    if run:
        yield run


def stacked_attention(layers: Sequence[Attention]) -> Attention:
    if len(layers) == 1:
        return layers[0]
    return cat(layers, "batch", visibility=layers[0].visibility.of_stack(len(layers)))


def stacked(calls: Sequence[AttentionCall]) -> AttentionCall:
    first = calls[0]
    has_weights = first.weights is not None and first.no_transport is None
    return cat(
        calls,
        "batch",
        **_NOT_JOINED,
        attention=stacked_attention([call.attention for call in calls]),
        tokens=first.tokens.of_stack(len(calls)),
        source_tokens=first.source_tokens and first.source_tokens.of_stack(len(calls)),
        layer_weights=tuple([call.weights for call in calls]) if has_weights else (),
        layer_frames=tuple([call.frame for call in calls]),
    )


def with_each_weights(call: AttentionCall, weights: Sequence[OVWeights], **changes: Any) -> AttentionCall:
    if call.layer_weights:
        return replace(call, layer_weights=tuple(weights), **changes)
    return replace(call, weights=weights[0], **changes)


def side_by_side(tables: Sequence[Tensor]) -> Tensor:
    """Along a new first dimension, of layers."""
    return tables[0][None] if len(tables) == 1 else torch.stack(list(tables))


def for_each_input(tables: Sequence[Tensor], batch: int) -> Tensor:
    """Each layer's small table, along a new first dimension that broadcasts against the stack's batch."""
    if len(tables) in (1, batch):
        return side_by_side(tables)
    return side_by_side(tables).repeat_interleave(batch // len(tables), 0)


def by_layer(function: Callable[..., Tensor], layers: Sequence[Any], *tables: Tensor | None) -> Tensor:
    """`function(layer, *tables)` with each layer's own part of the tables, for what cannot be done in one go."""
    if len(layers) == 1:
        return function(layers[0], *tables)
    parts: Iterable[Any] = ([None] * len(layers) if t is None else t.chunk(len(layers)) for t in tables)
    return torch.cat([function(*own) for own in zip(layers, *parts, strict=True)])
