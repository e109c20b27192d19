"""The connection energy's terms for each token.

The energy is sum_j A_ij norm(x_i - x_j O_ij)^2. Multiplied out, it needs only each state's norm, its alignment with
the layer's own output, and the size of the messages. `PendingEnergy` gets these from a sweep, for statistics.
`energy_terms` and `row_entropy` keep gradients, for penalties, and their backward pass computes each tile again.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.attending import by_tiles, recomputed
from headwalk.engine.basis import Basis
from headwalk.engine.messages import (
    Squares,
    real_queries,
    squares_by_grams,
    squares_by_values,
    sublayer_output,
    unbiased_values,
)
from headwalk.engine.reductions import RowMass, RowSums
from headwalk.engine.scales import Scales, real_gate
from headwalk.engine.sweep import Sweep
from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.record import Attention, AttentionCall
from headwalk.record.stacks import for_each_input
from headwalk.transport.frames import centred
from headwalk.transport.ov import OVWeights, is_absent, per_head
from headwalk.transport.precision import at_least_fp32

PerToken = Float[Tensor, "batch query"]


def _of_one_width(weights: OVWeights, state: Tensor | None = None) -> OVWeights:
    if (weights.W_V.shape[1] if state is None else state.shape[2]) != weights.W_O.shape[2]:
        raise NotApplicableError("its input and output have different widths, so they cannot be subtracted")
    return weights


def energy_weights(call: AttentionCall) -> OVWeights:
    """For a stack of layers, the first's."""
    call.require_one_token_set()
    return _of_one_width(call.each_weights()[0], call.state)


def square_weights(call: AttentionCall, with_scales: bool = False) -> OVWeights:
    """For what needs each transport to map a space to itself."""
    call.require_one_token_set()
    return _of_one_width(call.transport_weights() if with_scales else call.unscaled_weights())


@dataclass(frozen=True, eq=False)
class EnergyTerms:
    square: PerToken
    # <x_i, y_i> / H
    alignment: PerToken
    gain: PerToken
    # None where every row sums to 1.
    mass: PerToken | None

    @property
    def energy(self) -> PerToken:
        """sum_j A_ij norm(x_i - x_j O_ij)^2"""
        own = self.square if self.mass is None else self.mass * self.square
        return own.add(self.alignment, alpha=-2) + self.gain


def scaled_mass(tile: Tile, by_key: Float[Tensor, "batch key head"]) -> Float[Tensor, "b head r"]:
    """sum_j A^h_ij s^h_j, which is how much of its value bias a row reads."""
    return (tile.pattern @ tile.of_keys(by_key).mT[..., None])[..., 0]


class PendingEnergy:
    """Asks a sweep for what the energy needs besides the gain; `terms` is ready once it has run."""

    def __init__(self, call: AttentionCall, sweep: Sweep, scales: Scales) -> None:
        attention = call.attention
        weights = energy_weights(call)
        by_key = scales.by_key
        assert call.compared_state is not None
        self._call = call
        self._bias_mass = None
        self.x = real_queries(call, call.of_queries(call.compared_state))
        self._mass = None if attention.has_full_rows else sweep.shared(RowMass)
        if by_key is not None and not is_absent(weights.b_V):
            self._bias_mass = sweep.add(
                RowSums(attention, lambda tile: scaled_mass(tile, by_key).mT, weights.heads)
            )

    def terms(self, gain: PerToken, centres: bool) -> EnergyTerms:
        """With `centres`, the alignment is that of the centred output."""
        x = self.x
        mass = None if self._mass is None else self._mass.mass.mT
        along = centred(x) if centres else x
        return EnergyTerms(
            torch.linalg.vector_norm(x, dim=-1).square(),
            alignment(self._call, along, mass if self._bias_mass is None else self._bias_mass.sums),
            gain,
            None if mass is None else mass.mean(-1),
        )


def alignment(
    call: AttentionCall, x: Float[Tensor, "batch query d"], mass: Float[Tensor, "batch query head"] | None
) -> PerToken:
    """From the layer's own output, less its biases. `mass` is as `scaled_mass`; None where that is 1."""
    each = call.each_weights()
    weights = each[0]
    written = sublayer_output(call)
    if not is_absent(weights.b_O):
        written = written - for_each_input([own.b_O for own in each], len(x))[:, None]
    if not is_absent(weights.b_V):
        reads = mass
        if (gate := real_gate(call)) is not None:
            reads = (gate if mass is None else gate * mass[..., None]).flatten(2)
        if call.has_vector_gate:
            W_O = call.transport_weights().W_O.to(call.attention.dtype)
            parts = (per_head(weights.b_V, weights.heads)[..., None] * W_O).flatten(0, 1)[None]
        else:
            parts = for_each_input([own.value_bias_outputs() for own in each], len(x))
        written = written - (parts.sum(1, keepdim=True) if reads is None else reads @ parts)
    return torch.linalg.vecdot(written, x.to(written.dtype)) / weights.heads


def row_entropy(attention: Attention) -> Float[Tensor, "batch head query"]:
    def part(tile: Tile) -> Tensor:
        return -(tile.pattern * torch.where(tile.pattern > 0, tile.log_pattern, 0)).sum(-1, keepdim=True)

    return by_tiles(attention, part, 1, random=False)[..., 0].mT


def _squares(call: AttentionCall, weights: OVWeights) -> Squares:
    v = per_head(unbiased_values(call, call.v.shape[2]), weights.heads, dim=1)
    if call.has_vector_gate:
        return squares_by_values(call, v)
    W_O = at_least_fp32(weights.W_O)

    def gram_row(head: int) -> Tensor:
        return torch.einsum("bnk,khl,bhnl->bnh", v[:, head], torch.einsum("kd,hld->khl", W_O[head], W_O), v)

    return squares_by_grams(call, torch.stack([recomputed(gram_row, h) for h in range(weights.heads)], 2))


def energy_terms(call: AttentionCall, basis_name: str) -> EnergyTerms:
    energy_weights(call)
    basis = Basis(call, basis_name)
    call = basis.applied(call)
    weights = basis.weights
    assert call.compared_state is not None
    x = real_queries(call, call.compared_state)
    squares = _squares(call, weights)
    by_key = None if is_absent(weights.b_V) else Scales.of(call).by_key

    def part(tile: Tile) -> Tensor:
        gain, mass = (tile.walk * squares(tile, tile.shares)).sum(-1), tile.pattern.sum(-1)
        bias_mass = mass if by_key is None else scaled_mass(tile, by_key)
        return torch.stack([mass, bias_mass, gain[:, None].expand_as(mass)], -1)

    cost = call.v.shape[3] if call.has_vector_gate else 1
    mass, bias_mass, gain = by_tiles(call.attention, part, 3, random=False, cost=cost).unbind(-1)
    along = basis.scaled(alignment(call, x, bias_mass))
    return EnergyTerms(x.square().sum(-1), along, basis.scaled(gain[..., 0], 2), mass.mean(-1))
