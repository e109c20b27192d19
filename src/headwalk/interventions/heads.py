"""Replaces heads' outputs by zero, or by their mean over reference inputs."""

import copy
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import HeadChoice, Indices, Positions, checked
from headwalk.errors import InputError
from headwalk.geometry.precision import fp64
from headwalk.hosts import Host
from headwalk.hosts.checks import require_finite
from headwalk.hosts.clients import Editor
from headwalk.hosts.forward import Forward
from headwalk.hosts.hooks import isolated
from headwalk.hosts.site import Site
from headwalk.inputs.batches import Batcher
from headwalk.inputs.running import inference, run_batch
from headwalk.interventions.base import VALUE_BIASES, FixedEdit, Plan, PlannedStep, one_of
from headwalk.interventions.values import with_mapped_values
from headwalk.record import AttentionCall
from headwalk.record.edit_step import EditStep, HeadOutputs
from headwalk.signals import Guarded


@dataclass(frozen=True, repr=False)
class _Reference:
    label: str
    inputs: Any = field(compare=False)
    tokenizer: Any = field(compare=False)
    # Set for inputs that only running them can describe, such as a DataLoader.
    identity: int | None = None

    @classmethod
    def of(cls, inputs: Any, tokenizer: Any) -> "_Reference":
        inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
        try:
            label = f"inputs {zlib.crc32(repr(_plain(inputs)).encode()):08x}"
        except TypeError:
            return cls(type(inputs).__name__, inputs, tokenizer, id(inputs))
        return cls(label, copy.deepcopy(inputs), tokenizer)

    def __repr__(self) -> str:
        return f"<{self.label}>"


def _plain(value: Any) -> Any:
    """Nested lists, whose repr leaves nothing out."""
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return [(name, _plain(item)) for name, item in value.items()]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not isinstance(value, str | Number | range | None):
        raise TypeError(f"the repr of a {type(value).__name__} may leave out its content")
    return value


class AblateHeads(FixedEdit):
    """Replace the chosen heads' z.

    Args:
        heads: Head numbers, or (layer, head) pairs.
        mode: `"zero"`, or `"mean"`: each head's mean z over the real tokens of `reference`.
        reference: Inputs as for `profile`. `intervene` runs them once, with no edit in force.
        tokenizer: For a `reference` of strings, unless the model has or names one.
    """

    mode: str
    reference: _Reference | None

    @checked
    def __init__(
        self,
        heads: HeadChoice | None,
        *,
        mode: str = "zero",
        reference: Any = None,
        layers: Indices | None = None,
        queries: Positions | None = None,
        tokenizer: Any = None,
    ) -> None:
        if (one_of(mode, "mode", "zero", "mean") == "mean") != (reference is not None):
            raise InputError(
                "mode='mean' needs reference= inputs to average over, and mode='zero' takes none."
            )
        kept = None if reference is None else _Reference.of(reference, tokenizer)
        self._freeze(layers, heads=heads, mode=mode, reference=kept, queries=queries)

    def _plan(self, host: Host) -> Plan:
        plan = super()._plan(host)
        if self.reference is not None:
            plan.prepared, content = _mean_outputs(host, plan.sites, self.reference)
            if self.reference.identity is not None:
                plan.description = repr(self).replace(repr(self.reference), f"<inputs {content:016x}>")
        return plan

    def _step(self, plan: Plan, forward: Forward, layer: int) -> EditStep:
        return _ReplaceStep(plan, forward, layer)

    def _changed_by(self) -> tuple[str, ...]:
        return (VALUE_BIASES,) if self.mode == "zero" else ()


class _ReplaceStep(PlannedStep):
    def z(self, z: HeadOutputs, call: AttentionCall) -> HeadOutputs:
        rows, mean = self.rows(call), self.plan.prepared.get(self.layer)
        if not self.note(rows):
            return z
        return torch.where(rows.mT[..., None].to(z.device), 0 if mean is None else mean.to(z), z)

    def recorded(self, call: AttentionCall) -> AttentionCall:
        mean = self.plan.prepared.get(self.layer)
        # A constant z is a constant v only if the head's rows sum to 1.
        if (
            self.edit.queries is not None
            or call.routes is not None
            or not (mean is None or call.attention.has_full_rows)
        ):
            return call.without_transport(f"{self.edit} replaces z in a way that no OV map describes")
        chosen = self.head_mask(call).to(call.v.device)[:, None]
        shift = None if mean is None else mean.to(call.v.device, call.attention.dtype) * chosen
        name = None if call.weights is None else ("without heads", tuple(chosen.flatten().tolist()))
        return with_mapped_values(call, name, lambda v: v * ~chosen[..., None], shift)


class _Totalling(EditStep):
    def __init__(self, layer: int) -> None:
        self.layer, self.count = layer, 0
        self.total: Tensor | int = 0

    def z(self, z: HeadOutputs, call: AttentionCall) -> HeadOutputs:
        require_finite(z, call.attention.visibility, self.layer)
        real = call.tokens.counted
        self.total, self.count = self.total + fp64(z[real.to(z.device)]).sum(0), self.count + int(real.sum())
        return z


class _Totaller(Editor):
    def __init__(self, sites: list[Site]) -> None:
        super().__init__(sites)
        self.by_layer = {site.layer: _Totalling(site.layer) for site in sites}

    def steps(self, forward: Forward, site: Site) -> list[EditStep]:
        return [self.by_layer[site.layer]]

    def describe(self) -> tuple[str, ...]:
        return ()


def _mean_outputs(
    host: Host, sites: list[Site], reference: _Reference
) -> tuple[dict[int, Float[Tensor, "head d_head"]], int]:
    """The means by layer, and a hash of the inputs that does not depend on their order or batching."""
    with isolated(), inference(host):
        totaller, content = _Totaller(sites), 0
        with Guarded(partial(host.attached, totaller)):
            for batch in Batcher(host, reference.inputs, reference.tokenizer).batches():
                run_batch(host, batch, None)
                content += batch.content_hash()
    means = {
        n: torch.as_tensor(step.total, device="cpu") / step.count for n, step in totaller.by_layer.items()
    }
    return means, content % 2**64
