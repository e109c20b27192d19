"""The connection energy's terms for each token, without a transport ever being built."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.reductions import MessageGain, RowMass, squared_messages
from headwalk.engine.routing import head_results
from headwalk.engine.sweep import Sweep
from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.geometry.ov import OVWeights, is_absent
from headwalk.geometry.precision import at_least_fp32
from headwalk.record import AttentionCall

PerToken = Float[Tensor, "batch query"]


def energy_weights(call: AttentionCall) -> OVWeights:
    call.require_one_token_set()
    weights = call.transport_weights()
    if weights.W_V.shape[1] != weights.W_O.shape[2]:
        raise NotApplicableError("its input and output have different widths, so they cannot be subtracted")
    return weights


def real_queries(
    call: AttentionCall, tensor: Float[Tensor, "batch query d"]
) -> Float[Tensor, "batch query d"]:
    """In at least fp32, and zero at padding."""
    visibility, tensor = call.attention.visibility, at_least_fp32(tensor)
    return (
        torch.where(visibility.real_on(tensor.device)[0][..., None], tensor, 0)
        if visibility.padded
        else tensor
    )


def unbiased_values(call: AttentionCall, newest: int) -> Float[Tensor, "batch group newest d_head"]:
    """x W_V for the newest keys."""
    return at_least_fp32(newest_values(call, newest)) - call.transport_weights().b_V[:, None]


def newest_values(call: AttentionCall, newest: int) -> Float[Tensor, "batch group newest d_head"]:
    v = call.v if newest == call.v.shape[2] else call.v[:, :, -newest:]
    return real_keys(call, v.transpose(1, 2)).transpose(1, 2) if call.attention.visibility.padded else v


def real_keys(call: AttentionCall, table: Tensor) -> Tensor:
    """A `[batch, key, ...]` table of the newest keys, zero at padding."""
    visibility = call.attention.visibility
    if not visibility.padded:
        return table
    real = visibility.real_on(table.device)[1][:, -table.shape[1] :]
    return torch.where(real.view(*real.shape, *[1] * (table.ndim - 2)), table, 0)


def energy_grams(call: AttentionCall, sweep: Sweep, newest: int) -> Float[Tensor, "batch newest head head"]:
    weights = call.transport_weights()
    bias = None if is_absent(weights.b_V) else weights.b_V
    return sweep.backend.message_grams(newest_values(call, newest), bias, weights)


def value_grams(call: AttentionCall, sweep: Sweep, newest: int) -> Float[Tensor, "batch newest head head"]:
    """As `energy_grams`, with the value bias."""
    return sweep.backend.message_grams(newest_values(call, newest), None, call.transport_weights())


def contributions(tile: Tile, grams: Float[Tensor, "batch key head head"]) -> Float[Tensor, "b r c"]:
    # Squaring the shares, rather than the attention, cannot underflow.
    total = tile.pattern.sum(1)
    shares = tile.pattern / total[:, None].clamp(min=torch.finfo(total.dtype).tiny)
    return total * squared_messages(tile, grams, shares).clamp(min=0).sqrt()


def rebuilt_output(call: AttentionCall) -> Float[Tensor, "batch query d_out"]:
    weights, z = call.transport_weights(with_routes=True), head_results(call)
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


class PendingEnergy:
    """Asks a sweep for what the energy needs; `terms` is ready once it has run."""

    def __init__(
        self, call: AttentionCall, sweep: Sweep, grams: Float[Tensor, "batch key head head"]
    ) -> None:
        assert call.x is not None
        attention = call.attention
        self._call = call
        self.x = real_queries(call, call.of_queries(call.x))
        self._gain = sweep.shared(MessageGain, lambda: MessageGain(attention, grams))
        self._mass = None if attention.has_full_rows else sweep.shared(RowMass, lambda: RowMass(attention))

    def terms(self) -> EnergyTerms:
        x, mass = self.x, None if self._mass is None else self._mass.mass.mT
        square = torch.linalg.vector_norm(x, dim=-1).square()
        return EnergyTerms(
            square,
            alignment(self._call, x, mass),
            self._gain.gain,
            None if mass is None else mass.mean(-1),
        )


def alignment(
    call: AttentionCall, x: Float[Tensor, "batch query d"], mass: Float[Tensor, "batch query head"] | None
) -> PerToken:
    """From the layer's own output, less its biases. With no `mass`, the rows are full."""
    weights = call.transport_weights()
    written, bias = sublayer_output(call), None if is_absent(weights.b_O) else weights.b_O
    if not is_absent(weights.b_V):
        by_head = weights.value_bias_outputs()
        bias = weights.b_O + (by_head.sum(0) if mass is None else mass @ by_head)
    return ((written if bias is None else written - bias) * x).sum(-1) / weights.heads
