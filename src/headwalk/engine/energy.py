"""The connection energy's terms for each token, without a transport ever being built."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.gated import gated_squares
from headwalk.engine.reductions import RowMass, RowSums, squared_messages
from headwalk.engine.routing import head_results
from headwalk.engine.scales import Scales, gated, newest_scales, real_gate
from headwalk.engine.sweep import Sweep
from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.transport.frames import centred
from headwalk.transport.ov import OVWeights, is_absent, per_head
from headwalk.transport.precision import at_least_fp32

PerToken = Float[Tensor, "batch query"]
# The squared norm of each edge's messages, mixed by the given shares.
Squares = Callable[[Tile, Float[Tensor, "b head r c"]], Float[Tensor, "b r c"]]


def _weights_of_width(call: AttentionCall, state: Tensor | None, with_scales: bool) -> OVWeights:
    call.require_one_token_set()
    weights = call.transport_weights(with_scales=with_scales)
    if (weights.W_V.shape[1] if state is None else state.shape[2]) != weights.W_O.shape[2]:
        raise NotApplicableError("its input and output have different widths, so they cannot be subtracted")
    return weights


def energy_weights(call: AttentionCall) -> OVWeights:
    return _weights_of_width(call, call.state, with_scales=True)


def square_weights(call: AttentionCall, with_scales: bool = False) -> OVWeights:
    """For what needs each transport to map a space to itself."""
    return _weights_of_width(call, None, with_scales)


def real_queries(
    call: AttentionCall, tensor: Float[Tensor, "batch query d"]
) -> Float[Tensor, "batch query d"]:
    """In at least fp32, and zero at padding."""
    return call.attention.visibility.without_padding(at_least_fp32(tensor), "query_real")


def unbiased_values(call: AttentionCall, newest: int) -> Float[Tensor, "batch group newest d_head"]:
    """s x W_V for the newest keys."""
    v = at_least_fp32(newest_values(call, newest))
    b_V = call.transport_weights(with_scales=True).b_V
    if is_absent(b_V):
        return v
    if call.value_scale is None:
        return v - b_V[:, None]
    by_group = newest_scales(call, newest)[..., :: call.attention.shape[1] // len(b_V)]
    return v - by_group.mT[..., None] * b_V[:, None]


def newest_values(call: AttentionCall, newest: int) -> Float[Tensor, "batch group newest d_head"]:
    v = call.v if newest == call.v.shape[2] else call.v[:, :, -newest:]
    return real_keys(call, v.transpose(1, 2)).transpose(1, 2) if call.attention.visibility.padded else v


def real_keys(call: AttentionCall, table: Tensor) -> Tensor:
    """A `[batch, key, ...]` table of the newest keys, zero at padding."""
    return call.attention.visibility.without_padding(table, "key_real")


def of_first_key(
    v: Float[Tensor, "batch group key d"], is_first: Float[Tensor, "batch key"], heads: int
) -> Float[Tensor, "batch head 1 d"]:
    """Zero for an input whose first key is not among these."""
    first = at_least_fp32(v.take_along_dim(is_first.argmax(1).view(-1, 1, 1, 1), 2))
    return per_head(first.where(is_first.any(1).view(-1, 1, 1, 1), 0), heads, 1)


def energy_grams(call: AttentionCall, sweep: Sweep, newest: int) -> Float[Tensor, "batch newest head head"]:
    """Of the messages before any gate."""
    weights = call.transport_weights(with_scales=True)
    bias = None if is_absent(weights.b_V) else weights.b_V
    if bias is not None and call.value_scale is not None:
        return sweep.backend.message_grams(unbiased_values(call, newest), None, weights)
    return sweep.backend.message_grams(newest_values(call, newest), bias, weights)


def value_grams(call: AttentionCall, sweep: Sweep, newest: int) -> Float[Tensor, "batch newest head head"]:
    """As `energy_grams`, with the value bias."""
    weights = call.transport_weights(with_scales=True)
    return sweep.backend.message_grams(newest_values(call, newest), None, weights)


def squares_by_grams(call: AttentionCall, grams: Float[Tensor, "batch key head head"]) -> Squares:
    assert not call.has_vector_gate
    scales = Scales(real_gate(call))
    return lambda tile, shares: squared_messages(tile, grams, scales.times(tile, shares))


def squares_by_values(call: AttentionCall, v: Float[Tensor, "batch group key d_head"]) -> Squares:
    """Under a vector gate. Every edge takes a product with W_O."""
    gate = real_gate(call)
    W_O = call.transport_weights(with_scales=True).W_O
    assert gate is not None
    v = per_head(v.to(gate.dtype), len(W_O), 1)
    W_O = W_O.to(gate.dtype)
    return lambda tile, shares: gated_squares(tile, shares, v, gate, W_O)


def contributions(tile: Tile, squares: Squares) -> Float[Tensor, "b r c"]:
    # Squaring the shares, rather than the attention, cannot underflow.
    total = tile.pattern.sum(1)
    shares = tile.pattern / total[:, None].clamp(min=torch.finfo(total.dtype).tiny)
    return total * squares(tile, shares).clamp(min=0).sqrt()


def rebuilt_output(call: AttentionCall) -> Float[Tensor, "batch query d_out"]:
    weights = call.transport_weights(with_routes=True, with_scales=True)
    z = gated(call, head_results(call))
    return real_queries(call, z.flatten(2) @ weights.W_O.to(z.dtype).flatten(0, 1) + weights.b_O)


def sublayer_output(call: AttentionCall) -> Float[Tensor, "batch query d_out"]:
    """The model's own, unless dropout has changed it."""
    return rebuilt_output(call) if call.output is None else real_queries(call, call.output)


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
        self._mass = None if attention.has_full_rows else sweep.shared(RowMass, lambda: RowMass(attention))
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
    weights = call.transport_weights(with_scales=True)
    written = sublayer_output(call)
    bias = None if is_absent(weights.b_O) else weights.b_O
    if not is_absent(weights.b_V) and (gate := real_gate(call)) is not None:
        gate = gate if mass is None else gate * mass[..., None]
        if call.has_vector_gate:
            parts = per_head(weights.b_V, weights.heads)[..., None] * weights.W_O.to(gate.dtype)
        else:
            parts = weights.value_bias_outputs()[:, None]
        bias = weights.b_O + gate.flatten(2) @ parts.flatten(0, 1)
    elif not is_absent(weights.b_V):
        by_head = weights.value_bias_outputs()
        bias = weights.b_O + (by_head.sum(0) if mass is None else mass @ by_head)
    return ((written if bias is None else written - bias) * x).sum(-1) / weights.heads
