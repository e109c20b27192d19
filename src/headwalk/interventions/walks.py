"""Edits to where a layer reads from: its scores and its pattern."""

import math
from dataclasses import replace

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import HeadChoice, Indices, Positions, checked
from headwalk.engine.keys import sees_any
from headwalk.errors import InputError
from headwalk.hosts.forward import Forward
from headwalk.interventions.base import VALUE_BIASES, FixedEdit, Plan, PlannedStep, one_of
from headwalk.interventions.choices import Target
from headwalk.record import AttentionCall, EdgeSet, Selection
from headwalk.record.edit_step import EditStep


class _Removal(FixedEdit):
    mode: str

    def _keys(self, step: PlannedStep, call: AttentionCall) -> Bool[Tensor, "batch key"]:
        raise NotImplementedError

    def _step(self, plan: Plan, forward: Forward, layer: int) -> EditStep:
        return _RemovalStep(plan, forward, layer)

    def _changed_by(self) -> tuple[str, ...]:
        return (VALUE_BIASES,) if self.mode == "drop" else ()


class AblateSink(_Removal):
    """Stop queries from reading one token.

    Args:
        target: `"first"`, a position among the prompt's real tokens, a `[batch, pos]` mask, `"sink"` or
            `"random"`. `"sink"` is each layer's most-attended key, averaged over all heads; in a causal
            model it is chosen with later queries in view. `"random"` is a control: never the first
            token, the same in every layer, and independent of batching.
        mode: `"drop"` zeroes the token's column, so rows sum to less than 1. `"renormalize"` masks the key
            before the softmax; a row with no other key stays as it was.
    """

    target: Target
    seed: int

    @checked
    def __init__(
        self,
        target: str | Positions = "first",
        *,
        mode: str = "drop",
        layers: Indices | None = None,
        heads: HeadChoice | None = None,
        queries: Positions | None = None,
        seed: int = 0,
    ) -> None:
        mode = one_of(mode, "mode", "drop", "renormalize")
        self._freeze(layers, target=Target.parse(target), mode=mode, heads=heads, queries=queries, seed=seed)

    def _keys(self, step: PlannedStep, call: AttentionCall) -> Bool[Tensor, "batch key"]:
        return self.target.keys(step.forward, call, self.seed, owner=(step.plan, step.layer))


class Knockout(_Removal):
    """Remove the edges from `queries` to `keys`: positions, slices or masks, with `None` for all.

    A row that loses every key is zero under `"drop"`, and stays as it was under `"renormalize"`.
    """

    keys: Selection | None

    @checked
    def __init__(
        self,
        queries: Positions | None,
        keys: Positions | None,
        *,
        mode: str = "renormalize",
        layers: Indices | None = None,
        heads: HeadChoice | None = None,
    ) -> None:
        chosen = None if keys is None else Selection.parse(keys, "keys")
        self._freeze(
            layers,
            queries=queries,
            keys=chosen,
            mode=one_of(mode, "mode", "drop", "renormalize"),
            heads=heads,
        )

    def _keys(self, step: PlannedStep, call: AttentionCall) -> Bool[Tensor, "batch key"]:
        if self.keys is None:
            return call.attention.visibility.key_real
        self.keys.require_in_range(call.key_tokens)
        return self.keys.resolve(call.key_tokens)[:, call.first_key_slot :]


class _RemovalStep(PlannedStep):
    def scores(self, call: AttentionCall) -> AttentionCall:
        return self._remove(call) if self.edit.mode == "renormalize" else call

    def pattern(self, call: AttentionCall) -> AttentionCall:
        return self._remove(call) if self.edit.mode == "drop" else call

    def _remove(self, call: AttentionCall) -> AttentionCall:
        attention, rows, keys = call.attention, self.rows(call), self.edit._keys(self, call)
        unedited = replace(attention, masked=())
        rows = rows & sees_any(unedited, keys) if self.edit.mode == "renormalize" else rows
        reaches = sees_any(unedited, ~keys if self.edit.mode == "renormalize" else keys)
        if not self.note(rows & reaches):
            return call
        if self.edit.mode == "renormalize":
            rows = rows & sees_any(attention, ~keys)
        edges = EdgeSet(rows.to(attention.device), keys.to(attention.device))
        if self.edit.mode == "drop":
            return replace(call, attention=replace(attention, dropped=(*attention.dropped, edges)))
        return replace(call, attention=replace(attention, masked=(*attention.masked, edges)))


class Temperature(FixedEdit):
    """Divide the final scores by `t`, after any soft cap or bias. A learned sink's logit stays as it is."""

    t: float

    @checked
    def __init__(
        self,
        t: float,
        *,
        layers: Indices | None = None,
        heads: HeadChoice | None = None,
        queries: Positions | None = None,
    ) -> None:
        if not (math.isfinite(t) and t >= 1e-12):
            raise InputError(f"A temperature is a finite number of at least 1e-12, not {t}.")
        self._freeze(layers, t=float(t), heads=heads, queries=queries)

    def _step(self, plan: Plan, forward: Forward, layer: int) -> EditStep:
        return _TemperatureStep(plan, forward, layer)


class _TemperatureStep(PlannedStep):
    def scores(self, call: AttentionCall) -> AttentionCall:
        attention, rows = call.attention, self.rows(call)
        if not self.note(rows) or self.edit.t == 1:
            return call
        scale = torch.ones(attention.shape[:3], dtype=attention.dtype, device="cpu").masked_fill(
            rows, 1 / self.edit.t
        )
        scale = scale.to(attention.device) * (1 if attention.row_scale is None else attention.row_scale)
        return replace(call, attention=replace(attention, row_scale=scale))
