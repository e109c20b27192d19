"""Checks each entry's record against its evidence.

Three things must hold: v = x W_V + b_V, z = pattern @ v, and output = z W_O + b_O. The first and the last are tested
for every token, along one random direction. The functions here ask the device nothing, and give `Verdict`s.

Each takes a stack of layers of one kind, which is often just one layer. It does the arithmetic once for all of them,
and gives each layer a verdict of its own.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.linalg import vector_norm

from headwalk.record import Attention, AttentionCall, Visibility
from headwalk.record.axes import end_to_end
from headwalk.record.stacks import (
    kind_of_weights,
    runs_to_stack,
    runs_within_budget,
    side_by_side,
    stacked_attention,
)
from headwalk.tap.checks import (
    CheckedRows,
    differs_from_z,
    layout,
    not_finite,
    require_finite,
    rounding,
    rounding_matters,
    sums_of_z,
    tolerance,
)
from headwalk.tap.entry import Entry, Evidence, ZCheck
from headwalk.tap.forward import Forward
from headwalk.tap.random_projections import project
from headwalk.tap.verdicts import Verdict, raising
from headwalk.transport.ov import OVWeights, is_absent
from headwalk.transport.precision import at_least_fp32, no_autocast

_NOT_AFFINE_VALUES = "its values are not x W_V + b_V: a hook, a norm or a clamp changes them on the way"
_NOT_AFFINE_OUTPUT = (
    "its output is not z W_O + b_O: a hook, or something other than a gate or an RMS norm, acts between the "
    "attention and the end of the output projection"
)
_CHANGED_WEIGHTS = ", or its weights changed during a decoding step"
# The ways of calling each layer that have passed their first check.
_PROVEN_WAYS: WeakKeyDictionary[nn.Module, set[Hashable]] = WeakKeyDictionary()


def check(*entries: Entry) -> None:
    """Complete the records from their evidence. The verdicts on which they stand are left with their forward call."""
    unchecked = [entry for entry in entries if not entry.evidence.is_checked]
    for stack in runs_to_stack(unchecked, attrgetter("call"), _have_like_evidence):
        _check_stack(stack)


def check_edited(forward: Forward) -> None:
    """The z of its short edited layers, each against the record that the host computed."""
    entries, forward.edited_entries = forward.edited_entries, []
    for run in runs_within_budget(entries, attrgetter("call")):
        for stack in runs_to_stack(run, attrgetter("call"), _have_like_evidence):
            z, v = end_to_end(_each(stack, "evidence.z")), end_to_end(_each(stack, "call.v"))
            with torch.no_grad():
                whole = stacked_attention(_each(stack, "call.attention"))
            forward.verdicts += _z_verdicts(stack, _each(stack, "evidence.z_check"), whole, v, z, None)


def _have_like_evidence(first: Entry, second: Entry) -> bool:
    def kind(evidence: Evidence) -> Any:
        tensors = evidence.z, evidence.pattern, evidence.gate, evidence.gain, evidence.output
        sizes = [
            None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in tensors
        ]
        how = evidence.z_check and evidence.z_check._replace(refusal="")
        return sizes, how, evidence.is_edited, kind_of_weights(evidence.weights)

    return kind(first.evidence) == kind(second.evidence)


def _each(stack: Sequence[Entry], name: str) -> list[Any]:
    return list(map(attrgetter(name), stack))


def _check_stack(stack: Sequence[Entry]) -> None:
    evidence = stack[0].evidence
    has_weights = evidence.weights is not None
    z, v = end_to_end(_each(stack, "evidence.z")), end_to_end(_each(stack, "call.v"))
    attentions = _each(stack, "call.attention")
    by_check = []
    if not evidence.is_edited:
        if has_weights:
            by_check.append(_values_verdicts(stack, v))
        if evidence.z_check is not None:
            whole, pattern = stacked_attention(attentions), end_to_end(_each(stack, "evidence.pattern"))
            by_check.append(_z_verdicts(stack, _each(stack, "evidence.z_check"), whole, v, z, pattern))
            # Most often no layer needs the host's own pattern, and one look shows that.
            if len(stack) == 1 or _may_need_own_pattern(stack[0], evidence.z_check, whole, pattern):
                attentions = [
                    as_the_host_ran(entry, evidence.z_check, entry.evidence.z, entry.evidence.pattern)
                    for entry in stack
                ]
        # Otherwise the output's verdict shows a z that is not finite.
        if not has_weights or evidence.output is None:
            by_check.append(_finite_verdicts(stack, z))
    if has_weights and evidence.output is not None:
        by_check.append(_output_verdicts(stack, z))
    for entry, attention, *verdicts in zip(stack, attentions, *by_check, strict=True):
        entry.forward.verdicts += verdicts
        _complete(entry, attention)


def _complete(entry: Entry, attention: Attention) -> None:
    call, evidence = entry.call, entry.evidence
    added: dict[str, Any] = {"attention": attention}
    if evidence.output is not None and not call.dropout:
        added["output"] = evidence.output.to(call.v.device)
    if evidence.weights is not None:
        if entry.needs.streams and not call.dropout:
            added["z"] = evidence.z
        if evidence.gate is not None:
            added["gate"] = evidence.gate
            if evidence.gain is not None and call.weights is not None:
                added["weights"] = _with_output_gain(call.weights, evidence.gain)
        if evidence.output is None:
            reason = "its output projection did not run, or gave no [batch, pos, d] result"
            added["no_transport"] = call.no_transport or reason
    entry.call = replace(call, **added)
    evidence.is_checked = True


def no_transport(entry: Entry, reason: str) -> tuple[Hashable, str]:
    return entry.key, reason + _CHANGED_WEIGHTS if entry.call.tokens.by_step else reason


def z_verdict(entry: Entry, how: ZCheck, call: AttentionCall, z: Tensor, pattern: Tensor | None) -> Verdict:
    """`call` is the record that the host computed, which lacks any edit that it could not take."""
    return _z_verdicts([entry], [how], call.attention, call.v, z, pattern)[0]


def _z_verdicts(
    stack: Sequence[Entry],
    checks: Sequence[ZCheck],
    attention: Attention,
    v: Float[Tensor, "batch group key d"],
    z: Float[Tensor, "batch query head d"],
    pattern: Float[Tensor, "batch head query key"] | None,
) -> list[Verdict]:
    how, by_step = checks[0], stack[0].call.tokens.by_step
    rows: CheckedRows = "all" if by_step or how.every_row else "few"
    if how.trusts_pattern:
        wrong = differs_from_z(Attention(attention.visibility, given_pattern=pattern), v, z, 0.0, rows)
        return [
            Verdict(failed, no_transport=no_transport(entry, own.refusal))
            for entry, own, failed in zip(stack, checks, wrong.chunk(len(stack)), strict=True)
        ]
    way = how.way, z.dtype, layout(attention.visibility)
    proven = [_PROVEN_WAYS.setdefault(entry.module, set()) for entry in stack]
    if how.way is not None and rows == "few" and not all(way in ways for ways in proven):
        rows = "first use"
    # One row proves nothing of the mask.
    proves_way = rows == "first use" and z.shape[1] > 1
    score_eps = rounding(attention.source, z) if how.rounds_scores else 0.0
    total_eps = rounding(v) if how.rounds_totals else 0.0
    wrong = differs_from_z(attention, v, z, score_eps, rows, total_eps)
    ending = how.between_steps if by_step else ""
    return [
        Verdict(
            failed, raising(own.refusal + ending), if_passed=partial(ways.add, way) if proves_way else None
        )
        for own, ways, failed in zip(checks, proven, wrong.chunk(len(stack)), strict=True)
    ]


def _may_need_own_pattern(entry: Entry, how: ZCheck, attention: Attention, pattern: Tensor | None) -> bool:
    if pattern is None or how.trusts_pattern:
        return False
    # Learning whether the rounding matters waits for the device.
    if entry.needs.streams and not pattern.is_cpu:
        return attention.sink_logits is None
    return rounding_matters(attention, replace(attention, given_pattern=pattern))


def as_the_host_ran(entry: Entry, how: ZCheck, z: Any, pattern: Tensor | None) -> Attention:
    """The record's attention, with the host's own pattern in it where rounding may have made the two differ."""
    attention = entry.call.attention
    if not _may_need_own_pattern(entry, how, attention, pattern):
        return attention
    own = replace(attention, given_pattern=pattern)
    # Some models apply a learned sink to z, and hand over the pattern without it.
    if attention.sink_logits is not None and differs_from_z(own, entry.call.v, z, 0.0, "few").any():
        return attention
    return own


def _finite_verdicts(stack: Sequence[Entry], z: Float[Tensor, "batch query head d"]) -> list[Verdict]:
    sums = sums_of_z(z).unflatten(0, (len(stack), -1))
    return [
        Verdict(failed, partial(require_finite, own, z.dtype, entry.call.attention.visibility, entry.layer))
        for entry, own, failed in zip(stack, sums.unbind(), not_finite(sums).unbind(), strict=True)
    ]


def values_verdict(entry: Entry) -> Verdict:
    return _values_verdicts([entry], entry.call.v)[0]


def _typical_size(projected: Float[Tensor, "layer group d"]) -> Float[Tensor, "layer 1"]:
    """Of what these weights make from a vector of unit norm."""
    return vector_norm(projected, dim=(1, 2))[:, None] / projected.shape[2] ** 0.5


@torch.no_grad()
def _values_verdicts(stack: Sequence[Entry], v: Float[Tensor, "batch group key d"]) -> list[Verdict]:
    weights = stack[0].evidence.weights
    assert weights is not None
    x, scale = end_to_end(_each(stack, "call.x")), end_to_end(_each(stack, "call.value_scale"))
    W_V = side_by_side(_each(stack, "evidence.projected.W_V"))
    # A quantised layer may compute in a coarser dtype than its input has.
    slack = tolerance(x, v, weights.W_V, weights.W_O)
    with no_autocast(x.device):
        v = v[:, :, -x.shape[1] :].to(W_V.dtype).transpose(1, 2)
        if scale is not None:
            v = v / scale[..., None]
        # From here on the first two dimensions are the layers and all of a layer's tokens.
        x = x.to(W_V.dtype).reshape(len(stack), -1, x.shape[2])
        error = x @ W_V.mT - project(v).reshape(*x.shape[:2], -1)
        size = vector_norm(v, dim=(-1, -2)).reshape(x.shape[:2])
        size = size.addcmul_(vector_norm(x, dim=-1), _typical_size(W_V))
        if not is_absent(weights.b_V):
            b_V = project(side_by_side(_each(stack, "evidence.weights.b_V")))[:, None]
            error = error + b_V
            size = size + vector_norm(b_V, dim=-1)
    wrong = _among_real(
        vector_norm(error, dim=-1) > slack * size, stack[0].call.attention.visibility, "key_real"
    )
    return [
        Verdict(failed, no_transport=no_transport(entry, _NOT_AFFINE_VALUES))
        for entry, failed in zip(stack, wrong.unbind(), strict=True)
    ]


@torch.no_grad()
def _output_verdicts(stack: Sequence[Entry], z: Float[Tensor, "batch query head d"]) -> list[Verdict]:
    weights, visibility = stack[0].evidence.weights, stack[0].call.attention.visibility
    assert weights is not None
    output, gate = end_to_end(_each(stack, "evidence.output")), end_to_end(_each(stack, "evidence.gate"))
    W_O = side_by_side(_each(stack, "evidence.projected.W_O"))[:, None]
    slack, dtype = tolerance(z, output, weights.W_V, weights.W_O), z.dtype
    if gate is not None:
        z = z * gate
    z = z.reshape(len(stack), -1, W_O.shape[2])
    if stack[0].evidence.gain is not None:
        z = z * side_by_side(_each(stack, "evidence.gain")).flatten(1)[:, None]
    with no_autocast(z.device):
        z = z.to(W_O.dtype)
        output = at_least_fp32(output.to(z.device)).reshape(*z.shape[:2], -1)
        expected = (W_O @ z.mT)[:, 0]
        size = vector_norm(output, dim=-1).addcmul_(vector_norm(z, dim=-1), _typical_size(W_O))
        if not is_absent(weights.b_O):
            b_O = project(side_by_side(_each(stack, "evidence.weights.b_O")))[:, None]
            expected = expected + b_O
            size = size + b_O.abs()
        # It is finite only if z and the output are. Otherwise the next line leaves a NaN, which is true.
        error = (project(output) - expected).abs_()
    wrong = _among_real(error.sub(size, alpha=slack).relu_().bool(), visibility, "query_real")
    errors = error.view(wrong.shape).unbind()
    return [
        Verdict(
            failed,
            partial(require_finite, own, dtype, visibility, entry.layer),
            no_transport(entry, _NOT_AFFINE_OUTPUT),
        )
        for entry, own, failed in zip(stack, errors, wrong.unbind(), strict=True)
    ]


def _among_real(
    wrong: Bool[Tensor, "layer token"], visibility: Visibility, table: str
) -> Bool[Tensor, "layer batch pos"]:
    wrong = wrong.unflatten(1, (len(visibility.query_real), -1))
    if not visibility.padded:
        return wrong
    return wrong & visibility.on(wrong.device, table)[:, -wrong.shape[2] :]


def _with_output_gain(weights: OVWeights, gain: Float[Tensor, "head d_head"]) -> OVWeights:
    """A norm's gain on z, folded into W_O. What is derived from the result stands for as long as the gain does."""
    mark = gain.detach().cpu().numpy().tobytes()
    if weights.memo.get("gain", (None,))[0] != mark:
        weights.memo["gain"] = mark, {}
    W_O = at_least_fp32(weights.W_O) * gain[..., None].to(weights.W_O.device)
    return replace(weights, W_O=W_O, memo=weights.memo["gain"][1])
