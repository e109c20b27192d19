"""Edits to a token's state before attention reads it."""

import math
from dataclasses import KW_ONLY, dataclass, field

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import Indices, Positions, checked, one_of
from headwalk.edits.base import Edit, folded
from headwalk.edits.plan import Place
from headwalk.edits.targets import SINK, TARGET_WORDS
from headwalk.errors import InputError
from headwalk.hosts import Folding, Host
from headwalk.hosts.finding.norms import outer_norms, read_norm
from headwalk.record import EditTile, Tokens, upload, whole_numbers
from headwalk.select import Selection
from headwalk.tap.draft import State


def _has_rms_norms(host: Host) -> bool:
    like = torch.zeros(host.sizes(host.sublayers[-1]).width, device=host.device)
    norms = [read_norm(module, like) for module in outer_norms(host.sublayers[-1])]
    return bool(norms) and all(norm is not None and not norm.centres for norm in norms)


@checked
@dataclass(frozen=True, repr=False)
class ScaleToken(Edit):
    """Multiply one token's state by `factor` in each chosen layer.

    A pre-norm model normalises a scaled residual away within that layer, so the effect shows only in
    later layers. The scaled residual carries on, so choosing several layers compounds the factor.

    Args:
        target: As for `AblateSink`, but not `"sink"`: this edit acts before attention.
        site: `"residual"` is the stream entering the block. `"attention_input"` is x, for q, k and v.
        dims: Scale only these coordinates, such as those that `massive_activations` finds. `None` is all.
    """

    target: str | Positions
    factor: float
    _: KW_ONLY
    site: str = "residual"
    seed: int = 0
    dims: Indices | None = None
    heads: None = field(default=None, init=False)
    queries: None = field(default=None, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        target = Selection.parse(self.target, "target", TARGET_WORDS)
        if target == SINK:
            raise InputError(
                "ScaleToken acts before attention, so it cannot aim at 'sink'. Find the sink in a clean run "
                "with hw.capture, and pass it as a [batch, pos] mask."
            )
        if not math.isfinite(self.factor):
            raise InputError(f"factor must be finite, not {self.factor}.")
        one_of(self.site, "site", "residual", "attention_input")
        dims = None if self.dims is None else whole_numbers(self.dims, "dims")
        self._set(target=target, factor=float(self.factor), dims=dims)

    def _scaled(self, state: State) -> State:
        if self.dims is None:
            return state * self.factor
        dims = whole_numbers(self.dims, "dims")
        width = state.shape[2]
        if outside := [dim for dim in dims if not -width <= dim < width]:
            raise InputError(
                f"Coordinate {outside[0]} in dims is out of range: the state has 0 to {width - 1}."
            )
        chosen = torch.zeros(width, dtype=torch.bool, device="cpu")
        chosen[list(dims)] = True
        return torch.where(upload(chosen, state.device), state * self.factor, state)

    def residual(self, residual: State, tile: EditTile) -> State:
        return self._scaled(residual)

    def x(self, x: State, tile: EditTile) -> State:
        return self._scaled(x)

    def _own_points(self) -> tuple[str, ...]:
        return ("residual",) if self.site == "residual" else ("x",)

    def _changed_in(self, host: Host) -> Folding:
        if self.site == "attention_input":
            changes = folded(host, Folding.NORMS_FOLDED)
        elif self.dims is not None:
            # Centring moves every coordinate alike, which the model cannot see until only some of them are scaled.
            changes = folded(host, Folding.OUTPUTS_CENTRED)
        else:
            return Folding.NOTHING
        # It is a norm's bias that folding takes out of x. Its gain commutes with the factor.
        return Folding.NOTHING if changes and _has_rms_norms(host) else changes

    def _tokens(self, place: Place, tokens: Tokens) -> Bool[Tensor, "batch query"]:
        return place.target(self.target, tokens, self.seed)[:, tokens.past :]
