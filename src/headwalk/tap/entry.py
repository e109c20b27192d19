"""What the queue holds, and how it is checked.

A record is a recipe: it says how a layer's result follows from q, k, v and the weights. An `Entry` pairs one with its
`Evidence`, which is what the model really computed. The functions here compare the two. They ask the device
nothing, and give `Verdict`s. Three things must hold: v = x W_V + b_V, z = pattern @ v, and
output = z W_O + b_O. The first and the last are tested for every token, along one random direction.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import linear

from headwalk.record import Attention, AttentionCall, Visibility
from headwalk.tap.checks import (
    CheckedRows,
    differs_from_z,
    finite_z_verdict,
    layout,
    require_finite,
    rounding,
    rounding_matters,
    tolerance,
)
from headwalk.tap.forward import Forward
from headwalk.tap.random_projections import ProjectedWeights, project, projection_of
from headwalk.tap.verdicts import Verdict, raising
from headwalk.transport.frames import Frame
from headwalk.transport.ov import OVWeights, is_absent
from headwalk.transport.precision import at_least_fp32, no_autocast

_NOT_AFFINE_VALUES = "its values are not x W_V + b_V: a hook, a norm or a clamp changes them on the way"
_NOT_AFFINE_OUTPUT = (
    "its output is not z W_O + b_O: a hook, or something other than a gate or an RMS norm, acts between the "
    "attention and the end of the output projection"
)
_CHANGED_WEIGHTS = ", or its weights changed between decoding steps (which a loop of your own may do)"
# The ways of calling each layer that have passed their first check.
_PROVEN_WAYS: WeakKeyDictionary[nn.Module, set[Hashable]] = WeakKeyDictionary()


class Needs(NamedTuple):
    """What a layer's clients ask of its record, taken together. `Observer` explains each."""

    weights: bool = False
    gradients: bool = False
    z: bool = False
    takes_late_checks: bool = True
    streams: bool = False


class ZCheck(NamedTuple):
    """How a host computed z, and what to say if that is not pattern @ v."""

    refusal: str
    # Added to the refusal for decoding steps.
    between_steps: str = ""
    # Whether the host kept the scores in the model's dtype, and the same for each row's log-sum-exp.
    rounds_scores: bool = True
    rounds_totals: bool = False
    # Names this way of calling the layer. Its first use is checked on every row, and later ones on a few.
    way: Hashable = None
    # Set where any row of any call could differ.
    every_row: bool = False
    # Set where the record is known to give the host's pattern. A z that differs then costs only the transport.
    trusts_pattern: bool = False


@dataclass(eq=False)
class Evidence:
    """What the model computed, as far as the hooks saw it."""

    # What the output projection was to get. It is a copy, since the model may gate or norm its own in place.
    z: Float[Tensor, "batch query head d_head"] | None = None
    z_check: ZCheck | None = None
    pattern: Float[Tensor, "batch head query key"] | None = None
    # The projection read z times any gate, and times any norm's gain.
    gate: Float[Tensor, "batch query head _"] | None = None
    gain: Float[Tensor, "head d_head"] | None = None
    output: Float[Tensor, "batch query d_out"] | None = None
    # The layer's own weights, whatever the edits do to the record's. A decoding step has only the way to read them.
    weights: OVWeights | None = None
    projected: ProjectedWeights | None = None
    read_weights: Callable[[], OVWeights] | None = None
    # An edit replaces v and z, so those of an edited call are checked before the edit, and not here.
    is_edited: bool = False
    is_checked: bool = False
    # Whether the weights are plain parameters that were projected before the call, and so can be read later.
    weights_persist: bool = True

    def take_weights(self, weights: OVWeights, module: nn.Module, forward: Forward) -> None:
        ahead = forward.projected.get(module)
        self.projected = projection_of(module, weights, forward.projected)
        self.weights = replace(weights, memo=self.projected.memo)
        self.weights_persist = self.projected is ahead and bool(self.projected.marks)


@runtime_checkable
class FrameReader(Protocol):
    """Follows the parts round a sublayer, to find what joins it to the residual stream. The hosts have one."""

    def stream(self, draft: Any) -> Tensor | None: ...

    def begins_survey(self, draft: Any) -> bool: ...

    def frame(self, entry: "Entry", output: Tensor | None) -> Frame | str: ...


def surroundings_key(module: nn.Module) -> Hashable:
    """The name under which an attention module's `FrameReader` is shared."""
    return id(module), "surroundings"


@dataclass(eq=False)
class Entry:
    """One layer's call in one forward call, or in several decoding steps that have been joined."""

    forward: Forward
    module: nn.Module
    # These two are the `Sublayer`'s.
    layer: int
    key: Hashable
    needs: Needs
    evidence: Evidence = field(default_factory=Evidence, repr=False)
    surroundings: FrameReader | None = None
    # What the pre-norm read.
    stream: Tensor | None = None
    call: AttentionCall = field(init=False, repr=False)

    def with_record(
        self, forward: Forward, call: AttentionCall, evidence: Evidence, stream: Tensor | None
    ) -> "Entry":
        """An entry for the same layer, with nothing of a host's in it."""
        entry = Entry(
            forward, self.module, self.layer, self.key, self.needs, evidence, self.surroundings, stream
        )
        entry.call = call
        return entry


def check(entry: Entry) -> None:
    """Complete the record from its evidence. The verdicts on which it stands are left with its forward call."""
    call, evidence = entry.call, entry.evidence
    if evidence.is_checked:
        return
    z = evidence.z
    output = evidence.output
    has_weights = evidence.weights is not None
    verdicts = entry.forward.verdicts
    added: dict[str, Any] = {}
    if not evidence.is_edited:
        assert z is not None
        if has_weights:
            verdicts.append(values_verdict(entry))
        if evidence.z_check is not None:
            verdicts.append(z_verdict(entry, evidence.z_check, call, z, evidence.pattern))
            added["attention"] = as_the_host_ran(entry, evidence.z_check, z, evidence.pattern)
        # Otherwise the output's verdict shows a z that is not finite.
        if not has_weights or output is None:
            verdicts.append(finite_z_verdict(z, call.attention.visibility, entry.layer))
    if output is not None and not call.dropout:
        added["output"] = output.to(call.v.device)
    if has_weights:
        if entry.needs.streams and not call.dropout:
            added["z"] = z
        if evidence.gate is not None:
            added["gate"] = evidence.gate
            if evidence.gain is not None and call.weights is not None:
                added["weights"] = _with_output_gain(call.weights, evidence.gain)
        if output is None:
            reason = "its output projection did not run, or gave no [batch, pos, d] result"
            added["no_transport"] = call.no_transport or reason
        else:
            verdicts.append(_output_verdict(entry))
    entry.call = replace(call, **added)
    evidence.is_checked = True


def no_transport(entry: Entry, reason: str) -> tuple[Hashable, str]:
    return entry.key, reason + _CHANGED_WEIGHTS if entry.call.tokens.by_step else reason


def z_verdict(entry: Entry, how: ZCheck, call: AttentionCall, z: Tensor, pattern: Tensor | None) -> Verdict:
    """`call` is the record that the host computed, which lacks any edit that it could not take."""
    attention = call.attention
    rows: CheckedRows = "all" if call.tokens.by_step or how.every_row else "few"
    if how.trusts_pattern:
        wrong = differs_from_z(Attention(attention.visibility, given_pattern=pattern), call.v, z, 0.0, rows)
        return Verdict(wrong, no_transport=no_transport(entry, how.refusal))
    if_passed = None
    if how.way is not None and rows == "few":
        way = how.way, z.dtype, layout(attention.visibility)
        proven = _PROVEN_WAYS.setdefault(entry.module, set())
        if way not in proven:
            rows = "first use"
            # One row proves nothing of the mask.
            if_passed = partial(proven.add, way) if z.shape[1] > 1 else None
    score_eps = rounding(attention.source, z) if how.rounds_scores else 0.0
    total_eps = rounding(call.v) if how.rounds_totals else 0.0
    wrong = differs_from_z(attention, call.v, z, score_eps, rows, total_eps)
    refusal = how.refusal + how.between_steps if call.tokens.by_step else how.refusal
    return Verdict(wrong, raising(refusal), if_passed=if_passed)


def as_the_host_ran(entry: Entry, how: ZCheck, z: Tensor, pattern: Tensor | None) -> Attention:
    """The record's attention, with the host's own pattern in it where rounding may have made the two differ."""
    attention = entry.call.attention
    if pattern is None or how.trusts_pattern:
        return attention
    own = replace(attention, given_pattern=pattern)
    # Learning whether the rounding matters waits for the device.
    cannot_ask = entry.needs.streams and not z.is_cpu
    if attention.sink_logits is None:
        return own if cannot_ask or rounding_matters(attention, own) else attention
    # Some models apply a learned sink to z, and hand over the pattern without it.
    if cannot_ask or not rounding_matters(attention, own):
        return attention
    return attention if differs_from_z(own, entry.call.v, z, 0.0, "few").any() else own


@torch.no_grad()
def values_verdict(entry: Entry) -> Verdict:
    call, weights, projected = entry.call, entry.evidence.weights, entry.evidence.projected
    assert call.x is not None and weights is not None and projected is not None
    x = call.x
    v = call.v[:, :, -call.x.shape[1] :]
    # A quantised layer may compute in a coarser dtype than its input has.
    slack = tolerance(x, v, weights.W_V, weights.W_O)
    with no_autocast(x.device):
        x = x.to(projected.W_V.dtype)
        v = v.to(projected.W_V.dtype).transpose(1, 2)
        if call.value_scale is not None:
            v = v / call.value_scale[..., None]
        error = linear(x, projected.W_V) - project(v)
        size = vector_norm(v, dim=(-1, -2)).add_(vector_norm(x, dim=-1), alpha=projected.size_of_V)
        if not is_absent(weights.b_V):
            b_V = project(weights.b_V)
            error = error + b_V
            size = size + vector_norm(b_V)
    wrong = _among_real(vector_norm(error, dim=-1) > slack * size, call.attention.visibility, "key_real")
    return Verdict(wrong, no_transport=no_transport(entry, _NOT_AFFINE_VALUES))


@torch.no_grad()
def _output_verdict(entry: Entry) -> Verdict:
    evidence, visibility = entry.evidence, entry.call.attention.visibility
    z, output, weights, projected = evidence.z, evidence.output, evidence.weights, evidence.projected
    assert z is not None and output is not None and weights is not None and projected is not None
    slack = tolerance(z, output, weights.W_V, weights.W_O)
    explain = partial(require_finite, dtype=z.dtype, visibility=visibility, layer=entry.layer)
    if evidence.gate is not None:
        z = z * evidence.gate if evidence.gain is None else z * evidence.gate * evidence.gain
    with no_autocast(z.device):
        flat = z.flatten(2).to(projected.W_O.dtype)
        output = at_least_fp32(output.to(flat.device))
        expected = flat @ projected.W_O
        size = vector_norm(output, dim=-1).add_(vector_norm(flat, dim=-1), alpha=projected.size_of_O)
        if not is_absent(weights.b_O):
            b_O = project(weights.b_O)
            expected = expected + b_O
            size = size + b_O.abs()
        # It is finite only if z and the output are. Otherwise the next line leaves a NaN, which is true.
        error = (project(output) - expected).abs_()
    wrong = _among_real(error.sub(size, alpha=slack).relu_().bool(), visibility, "query_real")
    return Verdict(wrong, partial(explain, error), no_transport(entry, _NOT_AFFINE_OUTPUT))


def _among_real(
    wrong: Bool[Tensor, "batch pos"], visibility: Visibility, table: str
) -> Bool[Tensor, "batch pos"]:
    if not visibility.padded:
        return wrong
    return wrong & visibility.on(wrong.device, table)[:, -wrong.shape[1] :]


def _with_output_gain(weights: OVWeights, gain: Float[Tensor, "head d_head"]) -> OVWeights:
    """A norm's gain on z, folded into W_O. What is derived from the result stands for as long as the gain does."""
    mark = gain.detach().cpu().numpy().tobytes()
    if weights.memo.get("gain", (None,))[0] != mark:
        weights.memo["gain"] = mark, {}
    W_O = at_least_fp32(weights.W_O) * gain[..., None].to(weights.W_O.device)
    return replace(weights, W_O=W_O, memo=weights.memo["gain"][1])
