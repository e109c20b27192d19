"""Edits to a token's state before attention reads it."""

import math

import torch

from headwalk._typing import Indices, Positions, checked
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.forward import Forward
from headwalk.interventions.base import NORMS, FixedEdit, Plan, PlannedStep, one_of
from headwalk.interventions.choices import Target
from headwalk.record import Tokens
from headwalk.record.edit_step import EditStep, State


class ScaleToken(FixedEdit):
    """Multiply one token's state by `factor` in each chosen layer.

    A pre-norm model normalises a scaled residual away within that layer, so the effect shows only in
    later layers. The scaled residual carries on, so choosing several layers compounds the factor.

    Args:
        target: As for `AblateSink`, but not `"sink"`: this edit acts before attention.
        site: `"residual"` is the stream entering the block. `"attention_input"` is x, for q, k and v.
    """

    target: Target
    factor: float
    site: str
    seed: int

    @checked
    def __init__(
        self,
        target: str | Positions,
        factor: float,
        *,
        layers: Indices | None = None,
        site: str = "residual",
        seed: int = 0,
    ) -> None:
        parsed = Target.parse(target)
        if parsed.choice == "sink":
            raise InputError(
                "ScaleToken acts before attention, so it cannot aim at 'sink'. Find the sink in a clean run "
                "with hw.capture, and pass it as a [batch, pos] mask."
            )
        if not math.isfinite(factor):
            raise InputError(f"factor must be finite, not {factor}.")
        site = one_of(site, "site", "residual", "attention_input")
        self._freeze(layers, target=parsed, factor=float(factor), site=site, seed=seed)

    def _plan(self, host: Host) -> Plan:
        plan = super()._plan(host)
        if self.site == "residual":
            # Attention layers that share a block share the stream that enters it.
            plan.sites = list({site.block: site for site in reversed(plan.sites)}.values())
        return plan

    def _step(self, plan: Plan, forward: Forward, layer: int) -> EditStep:
        return (_ResidualStep if self.site == "residual" else _InputStep)(plan, forward, layer)

    def _changed_by(self) -> tuple[str, ...]:
        return (NORMS,) if self.site == "attention_input" else ()


class _ScaleStep(PlannedStep):
    def scaled(self, state: State, tokens: Tokens) -> State:
        chosen = self.edit.target.slots(self.forward, tokens, self.edit.seed)[:, tokens.past :]
        if not self.note(chosen):
            return state
        return torch.where(chosen[..., None].to(state.device), state * self.edit.factor, state)


class _ResidualStep(_ScaleStep):
    def residual(self, state: State, tokens: Tokens) -> State:
        return self.scaled(state, tokens)


class _InputStep(_ScaleStep):
    def attention_input(self, state: State, tokens: Tokens) -> State:
        return self.scaled(state, tokens)
