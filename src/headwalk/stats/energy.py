"""How well a layer's transported messages agree with the tokens that receive them."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from headwalk.engine.energy import PendingEnergy, energy_grams, energy_weights, real_keys
from headwalk.engine.gated import drawn_squares
from headwalk.engine.reductions import MessageGain, Spread
from headwalk.geometry.tally import SAMPLING_VARIANCE
from headwalk.stats.base import ONE_CONVENTION, Key, Keys, OverEdges
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import Sums


class Energy(OverEdges):
    """Keys: `connection_energy`, `dirichlet_energy`, `transport_gain` and `transport_alignment`.

    An untrained layer sits near 0.5. These depend on how the weights are parametrised, such as whether
    norms are folded, so compare them only under one convention. Under a vector gate the gain, and so the connection
    energy, comes from up to 512 edges of each input, and the report gives the sampling error.

    Args:
        keys: Sum only over the edges to these keys, such as `slice(1, None)` to leave out a first-token sink. Nothing
            is renormalised, so a set of keys and its complement add up to the whole.
    """

    _command = "energy"
    _question = "Do the messages agree with the tokens that receive them?"
    _keys: ClassVar[Keys] = {
        "connection_energy": Key("layer", "Σ_ij A_ij ‖x_i - x_j O_ij‖² / 2N †", "Connection energy",
            "Low where transported messages agree with the token that receives them; near 0.5 untrained.",
            ONE_CONVENTION),
        "dirichlet_energy": Key("layer", "The same with O = I †", "Dirichlet energy",
            "Low where tokens attend to states like their own.", "It ignores what the layer does to those states."),
        "transport_gain": Key("layer", "Σ_ij A_ij ‖x_j O_ij‖² / N †", "Transport gain",
            "The squared size of the transported messages, relative to the states.", ONE_CONVENTION),
        "transport_alignment": Key("layer", "Σ_i ⟨x_i, y_i⟩ / HN †", "Transport alignment",
            "Positive where the layer's output points along its input.", ONE_CONVENTION),
    }  # fmt: skip

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        at = at.of_keys(self.keys)
        call = at.call
        energy_weights(call)
        x, scales = call.compared_state, at.scales
        assert x is not None
        sample = None
        if call.has_vector_gate:
            sample = at.sample_edges(lambda tile: tile.walk[:, None])
        if (place := ("energy", at.sweep)) not in at.for_call:
            exact = None
            if sample is None:
                grams = at.with_earlier_keys("grams", lambda: energy_grams(call, at.sweep, call.tokens.new))
                exact = at.sweep.add(MessageGain(call.attention, grams, scales.gate))
            spread = Spread(call.attention, at.with_earlier_keys("x", lambda: real_keys(call, x)))
            at.for_call[place] = PendingEnergy(call, at.sweep, scales), exact, at.sweep.add(spread)
        pending, exact, spread = at.for_call[place]

        def collect() -> Sums:
            sums = {}
            if sample is None:
                gain = exact.gain
            else:
                edges = sample.edges
                drawn = drawn_squares(call, scales, edges, with_bias=False) * edges.weight
                gain = sample.sums(drawn)[:, 0].to(drawn.dtype).to(drawn.device)
                sums["variance"] = at.total(sample.covariances(drawn, drawn))
            terms = pending.terms(gain)
            parts = terms.square, terms.energy, spread.spread, terms.gain, terms.alignment
            return sums | {"terms": at.total(torch.stack([part.to(terms.square.dtype) for part in parts], 1))}

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        square, terms = sums["terms"][:, :1], sums["terms"][:, 1:]
        square = square.where(square > 0, torch.nan)
        energy, spread, gain, alignment = (terms / square).unbind(1)
        values = {
            "connection_energy": energy / 2,
            "dirichlet_energy": spread / 2,
            "transport_gain": gain,
            "transport_alignment": alignment,
        }
        if "variance" in sums:
            variance = (sums["variance"] / square**2)[:, 0]
            values["connection_energy" + SAMPLING_VARIANCE] = variance / 4
            values["transport_gain" + SAMPLING_VARIANCE] = variance
        return values
